"""What uvicorn's httptools protocol lacks: limits on a request's head, and care that its body arrives whole."""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD = 256 * 2**10


class StrictHttpProtocol(HttpToolsProtocol):
    """Only a whole head stops the idle timer, where uvicorn's stops at any byte.

    So the timer also ends a connection whose head never finishes, or which goes on sending a refused upload.
    """

    _unparsed = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # uvicorn's own parser ignores surplus bytes after "Connection: close", which would hide a wrong length.
        self.parser = httptools.HttpRequestParser(self)
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def data_received(self, data: bytes) -> None:
        self._unparsed += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            self._refuse("the request is not valid HTTP; does Content-Length count the bytes of its body?")
        else:
            if self._unparsed > MAX_HEAD:
                self._refuse(f"the headers are over the limit of {MAX_HEAD:,} bytes")

    def _parse(self, data: bytes) -> bytes:
        """Returns what remains to be parsed.

        httptools skips the body of a request that offers another protocol, as Java's HttpClient does by default with
        "Upgrade: h2c". We decline the offer by parsing the request again without it.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            kept = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
            if len(kept) == len(self.headers):  # it is a CONNECT
                raise httptools.HttpParserError from None
            start = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
            self.parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([start, *kept, b"", data[upgrade.args[0] :]])
        return b""

    def _refuse(self, reason: str) -> None:
        if self.cycle and not self.cycle.response_complete:
            self.cycle.disconnected = True  # its body may be only a part of what was meant, so it must not be used
        self.send_400_response(reason + "\n")

    def on_headers_complete(self) -> None:
        self._unparsed = 0
        if self.parser.should_upgrade():
            return
        if timer := self.timeout_keep_alive_task:
            self.timeout_keep_alive_task = None
            timer.cancel()
        super().on_headers_complete()
        self.headers = []  # the trailers of a chunked body go here, and must not pass for the request's headers

    def on_message_complete(self) -> None:
        """Marks the request as whole. The intake then needs no timer for its body, which is the usual case."""
        if not self.parser.should_upgrade():
            self.scope["is_whole"] = True  # type: ignore[typeddict-unknown-key]
            super().on_message_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)
