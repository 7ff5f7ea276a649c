"""Replaces stomp.py's frame reader, which is slow, quadratic in a binary body, and believes every content-length.

Classic sends a text message with no length of its own, so a NUL in the text, or a property named content-length,
makes the frame seem to end elsewhere. Every subscription and receipt id of a connection therefore holds a random
mark. No body can contain it, so no frame is ever taken for part of another, which makes cumulative acks safe.
"""

import re
import sys

import msgspec

REPEAT = "\0"  # stands before the name of a header that came a second time

_COMMANDS = (b"MESSAGE\n", b"RECEIPT\n", b"ERROR\n", b"CONNECTED\n")
_BOUNDARY = re.compile(rb"\0\n*(?:MESSAGE|RECEIPT|ERROR)\n")
_BEFORE_ERROR = re.compile(rb"\0\n+ERROR\n")
_IDLE = re.compile(rb"\0\n+\Z")
_ESCAPE = re.compile(r"\\[nrc\\]")
_ESCAPED = {r"\n": "\n", r"\r": "\r", r"\c": ":", "\\\\": "\\"}
_NEVER = sys.maxsize
_TAIL = 64  # longer than a mark, so that one which two reads have split is found


class Frame(msgspec.Struct, gc=False):
    command: str
    headers: dict[str, str]
    body: bytes
    size: int  # bytes on the wire


class StompError(Exception):
    """The connection cannot be used. The text is the cause, without a config key."""


class StompRefusal(StompError):
    """The broker answered with an ERROR frame."""


class StompTimeout(StompError):
    """The broker did not answer in time."""


def escape(value: str) -> str:
    return value.replace("\\", "\\\\").replace(":", r"\c").replace("\n", r"\n").replace("\r", r"\r")


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda found: _ESCAPED[found[0]], text)


def _parse_headers(text: str) -> dict[str, str]:
    flat = text.replace(":", "\n").replace(r"\c", ":")
    if "\\" not in flat:  # One split does it, unless a name repeats or a line has other than one colon.
        parts = flat.split("\n")
        pairs = iter(parts)
        headers = dict(zip(pairs, pairs))  # noqa: B905
        if len(parts) == 2 * len(headers) == 2 * text.count("\n") + 2:
            return headers
    headers = {}
    for line in filter(None, text.split("\n")):
        name, _, value = map(_unescape, line.partition(":"))
        headers.setdefault(REPEAT + name if name in headers else name, value)
    return headers


class StompParser:
    def __init__(self, mark: str) -> None:
        self._mark = mark.encode()
        self._chunks: list[bytes] = []  # the parts of an unfinished frame
        self._tail = b""
        self._missing = 0  # bytes that must come before parsing again is worthwhile, unless a mark comes
        self._until_nul = False  # A NUL makes it worthwhile too.

    def needs_next_frame(self) -> bool:
        """The last frame may be whole, but only another frame after it can tell."""
        return self._tail.rstrip(b"\n").endswith(b"\0")

    def feed(self, data: bytes) -> list[Frame]:
        """The frames that these bytes complete."""
        if self._chunks:
            self._chunks.append(data)
            self._missing -= len(data)
            marked = self._mark in self._tail + data[:_TAIL] or self._mark in data
            if self._missing > 0 and not marked and not (self._until_nul and b"\0" in data):
                self._tail = (self._tail + data[-_TAIL:])[-_TAIL:]
                return []
            data = b"".join(self._chunks)
            self._chunks.clear()
        frames: list[Frame] = []
        rest = data[self._split(data, frames) :]
        if rest:
            if not any(command.startswith(rest[: len(command)]) for command in _COMMANDS):
                raise StompError("the answer is not STOMP; is this the broker's STOMP port?")
            self._chunks.append(rest)
        self._tail = rest[-_TAIL:]
        return frames

    def _split(self, data: bytes, frames: list[Frame]) -> int:
        """Adds the whole frames to `frames`, and returns where the unfinished one starts."""
        find, size, mark, start = data.find, len(data), self._mark, 0
        self._missing, self._until_nul = 0, False
        while True:
            while start < size and data[start] == 10:
                start += 1
            body = find(b"\n\n", start) + 2
            if body == 1:
                return start
            command, _, text = data[start : body - 2].decode("utf-8", "replace").partition("\n")
            headers = _parse_headers(text)
            length = headers.get("content-length", "")
            following = find(mark, body)
            if length.isdecimal() and len(length) < 12:
                end = body + int(length)
                if following < 0 and end >= size:
                    self._missing = end + 1 - size
                    return start
                sure = (following < 0 or end < following) and data[end] == 0
            else:
                end = find(b"\0", body)
                if end < 0:
                    self._missing, self._until_nul = _NEVER, True
                    return start
                if command != "MESSAGE":
                    sure = True
                elif following >= 0:
                    sure = find(b"\0", end + 1, following) < 0 or bool(_BEFORE_ERROR.match(data, end))
                elif end + 1 == size:
                    return start
                else:
                    sure = bool(_IDLE.match(data, end) or _BEFORE_ERROR.match(data, end))
            if not sure:  # The frame ends at the last boundary before the next frame's mark.
                if following < 0:
                    self._missing = _NEVER
                    return start
                end = max((found.start() for found in _BOUNDARY.finditer(data, body, following)), default=-1)
                if end < 0:
                    raise StompError("the broker sent a frame that has no end")
            frames.append(Frame(command, headers, data[body:end], end - start))
            start = end + 1
