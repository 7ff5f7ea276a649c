"""The answer to one HTTP request. httptools parses the bytes; this file decides which of them belong to the request."""

import time
from datetime import UTC
from email.utils import parsedate_to_datetime

import httptools

from bridge.common.body import Encoding, UnreadableBody, declared
from bridge.tasks.base import presentable

MAX_HEAD = 2**20  # bytes before the body, interim answers included
MAX_RETRY_AFTER = 86400.0
EXCERPT = 2000


class HttpResponse:
    """`feed` takes what the server sends after a request, until `ended`. Interim answers, such as 103, are skipped."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.status = 0  # it stays 0 until the head of the final answer has arrived
        self.headers: dict[str, str] = {}  # by lower-case name
        self.body = bytearray()  # reading stops once it is longer than the limit
        self.ended = False
        self.fault: str | None = None  # why the answer is missing or its body cannot be trusted
        self.keeps_alive = False  # the answer is whole and beyond doubt, and the server will take another request
        self.has_surplus = False  # more bytes followed the answer
        self.has_second = False  # those bytes are another answer
        self.is_empty = True
        self._status_line = 0  # the status of the head that is being read
        self._head_size = 0
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        # The first lets a final answer follow an interim one in HTTP/1.0. The others accept sloppy line ends and
        # folded headers, as other clients do.
        self._parser.set_dangerous_leniencies(
            lenient_keep_alive=True,
            lenient_headers=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    def feed(self, data: bytes) -> None:
        """Empty data means that the server has closed the connection."""
        if self._parser is None:
            return
        if not data:
            is_framed = "content-length" in self.headers or "transfer-encoding" in self.headers
            return self.end("the connection closed early" if is_framed or not self.status else None)
        self.is_empty = False
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            self.ended = True
        except httptools.HttpParserError as error:
            if self.ended and not self.has_second:
                self.fault = "it is longer than it declares"
            elif not self.ended:
                if not self.status and self._status_line >= 200:
                    self.status = self._status_line  # a malformed header leaves no doubt about the status before it
                self.end(f"it is not valid HTTP ({error})")
        if not self.status:
            self._head_size += len(data)
        if self._head_size > MAX_HEAD:
            self.end(f"its head is over {MAX_HEAD >> 20} MiB")
        elif self.ended or len(self.body) > self.limit:
            self.end(self.fault)

    def end(self, fault: str | None) -> None:
        self.ended, self.fault = True, fault
        self.keeps_alive &= not (fault or self.has_surplus)
        self._parser = None  # it refers back to this object, which would keep the body until the next collection

    # httptools calls the methods from here to on_message_complete.

    def on_message_begin(self) -> None:
        if self.ended:
            self.has_surplus = True
        else:
            self.headers, self._status_line = {}, 0

    def on_status(self, reason: bytes) -> None:
        assert self._parser
        self._status_line = self._parser.get_status_code()
        self.has_second = self.ended

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            key, text = name.decode("latin-1").lower(), value.decode("latin-1").strip()
            self.headers[key] = f"{self.headers[key]}, {text}" if key in self.headers else text

    def on_headers_complete(self) -> None:
        assert self._parser
        status = self._parser.get_status_code()
        if self.ended:
            self.has_second = True
        elif status == 101 or status >= 200:
            self.status = status
            self._asks_to_keep = self._parser.should_keep_alive()

    def on_body(self, data: bytes) -> None:
        if self.status and not self.ended:
            self.body += data

    def on_message_complete(self) -> None:
        if self.status and not self.ended:
            self.ended = True
            # A 204 or 304 has no body, but a server that declares one may yet send it.
            may_go_on = self.status in (204, 304) and (
                self.headers.get("content-length", "0") != "0" or "transfer-encoding" in self.headers
            )
            self.keeps_alive = self._asks_to_keep and self.status != 101 and not may_go_on

    def encoding(self) -> Encoding:
        return declared(self.headers.get("content-type"), self.headers.get("content-encoding"))

    def excerpt(self) -> str:
        """The status, the headers that explain it and the start of the body, to keep with an error."""
        shown = [
            f"{name.title()}: {self.headers[name]}" for name in ("location", "content-type") if name in self.headers
        ]
        try:
            start = self.encoding().start(bytes(self.body), 2**16)
        except UnreadableBody:
            start = self.body[: 2**16].decode(errors="replace")
        return presentable("\n".join([f"HTTP {self.status}", *shown, "", start]), end=EXCERPT)[:EXCERPT].strip()

    def retry_after(self) -> float | None:
        """The seconds that Retry-After asks for. A date counts from the answer's own Date, since clocks differ."""
        text = self.headers.get("retry-after", "")
        if text.isascii() and text.replace(".", "", 1).isdigit():
            return min(float(text), MAX_RETRY_AFTER)
        if (when := _seconds_of(text)) is None:
            return None
        return min(when - (_seconds_of(self.headers.get("date", "")) or time.time()), MAX_RETRY_AFTER)


def _seconds_of(date: str) -> float | None:
    try:
        when = parsedate_to_datetime(date)
        return when.replace(tzinfo=when.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
