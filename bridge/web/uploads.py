"""Reads request bodies within limits of size, time, memory and disk."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.types import Message, Receive

from bridge.web.errors import HttpError

SMALL = 64 * 2**10  # a larger body waits on disk until it is whole, and there is room for it in memory
MEMORY = 64 * 2**20  # bytes of all large bodies in memory; one is let through whatever its size
DISK = 2 * 2**30
SLOWEST = 10_000  # bytes a second, on average, so that a slow upload cannot go on for ever


def _part(event: Message) -> tuple[bytes, bool]:
    if event["type"] != "http.request":
        raise HttpError(400, "the upload was cut short")
    return event["body"], event["more_body"]


def check_framing(headers: dict[str, str]) -> None:
    """Raises HttpError if the bytes that the server will read as the body may not be the message that was meant."""
    coding = headers.get("transfer-encoding")
    if coding is not None and coding.lower() != "chunked":
        raise HttpError(501, "the only Transfer-Encoding is chunked; declare a compression in Content-Encoding")
    if coding is None and "content-length" not in headers and "content-type" in headers:
        raise HttpError(411, "send Content-Length, or the body in chunks")
    if "content-range" in headers:
        raise HttpError(400, "a message must come in one request, without Content-Range")


def bounded(receive: Receive, declared: str | None, limit: int, timeout: float) -> Receive:
    """A `receive` that raises HttpError for a body that is too large, stalls or is cut short."""
    if declared and int(declared) > limit:
        raise HttpError(413, f"the body has {int(declared):,} bytes; the limit is {limit:,}")
    loop = asyncio.get_running_loop()
    size, started = 0, loop.time()

    async def read() -> Message:
        nonlocal size
        try:
            async with asyncio.timeout_at(min(loop.time(), started + size / SLOWEST) + timeout):
                event = await receive()
        except TimeoutError:
            raise HttpError(408, f"the upload stalled after {size:,} bytes") from None
        size += len(_part(event)[0])
        if size > limit:
            raise HttpError(413, f"the body is over the limit of {limit:,} bytes")
        return event

    return read


async def read_small(receive: Receive) -> tuple[bytes, bool]:
    """The start of the body, and whether there is more."""
    body, more = b"", True
    while more and len(body) <= SMALL:
        chunk, more = _part(await receive())
        body += chunk
    return body, more


class Uploads:
    def __init__(self) -> None:
        self._on_disk = self._in_memory = 0
        self._room = asyncio.Condition()

    @asynccontextmanager
    async def read_rest(self, start: bytes, receive: Receive, timeout: float) -> AsyncIterator[bytes]:
        """The whole body, which counts against the memory for as long as the context lasts."""
        size, chunk, more = 0, start, True
        try:
            with tempfile.TemporaryFile() as file:
                while True:
                    size += len(chunk)
                    self._on_disk += len(chunk)
                    if self._on_disk > DISK:
                        raise HttpError(503, "too many large uploads at once")
                    file.write(chunk)
                    if not more:
                        break
                    chunk, more = _part(await receive())
                async with asyncio.timeout(timeout), self._room:
                    await self._room.wait_for(lambda: not self._in_memory or self._in_memory + size <= MEMORY)
                file.seek(0)
                body = file.read()
        except TimeoutError:
            raise HttpError(503, "too many large uploads at once") from None
        except OSError as error:
            raise HttpError(503, f"no room for the upload: {error.strerror}") from None
        finally:
            self._on_disk -= size
        self._in_memory += size
        try:
            yield body
        finally:
            self._in_memory -= size
            async with self._room:
                self._room.notify_all()
