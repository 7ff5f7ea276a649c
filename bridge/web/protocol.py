"""What uvicorn's httptools protocol lacks: limits on a request that never gets as far as the application."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD = 256 * 2**10


class Protocol(HttpToolsProtocol):
    """uvicorn stops its idle timer at any byte. Here only a whole head does, so it also ends a refused upload."""

    _unparsed = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def data_received(self, data: bytes) -> None:
        timer, self.timeout_keep_alive_task = self.timeout_keep_alive_task, None
        cycle = self.cycle
        self._unparsed += len(data)
        super().data_received(data)
        if self.cycle is cycle:
            self.timeout_keep_alive_task = timer
        elif timer:
            timer.cancel()
        if self._unparsed > MAX_HEAD:
            self.send_400_response(f"the headers are over the limit of {MAX_HEAD:,} bytes\n")

    def on_headers_complete(self) -> None:
        self._unparsed = 0
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        """Most requests are whole before the application starts on them, and then cannot stall."""
        self.scope["is_whole"] = True  # type: ignore[typeddict-unknown-key]
        super().on_message_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)
