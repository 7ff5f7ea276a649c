"""One connection to an HTTP server, which carries one request at a time."""

import select
import socket
import ssl
import threading
import time
from contextlib import suppress

from bridge.tasks.http_response import HttpResponse

# Seconds to wait for a body that only serves as an excerpt. A server that has declared the length has done its work,
# and if the length is too large, the rest never comes.
EXCERPT_WITHIN = 1.0
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_PIECE = 2**16


class HttpConnection:
    """One consumer's thread uses it at a time. Any thread may call `interrupt`."""

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None, timeout: float) -> None:
        """Connects, or raises OSError."""
        self._socket = socket.create_connection((host, port), timeout)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            self._socket = tls.wrap_socket(self._socket, server_hostname=host.rstrip("."))
        self._socket.setblocking(False)
        self._poll = select.poll()
        self._closing = threading.Lock()
        self.is_used = False
        self.sent_all = False  # whether the whole of the last request was sent

    def unasked(self) -> bytes | None:
        """Returns what the server has sent to an idle connection: None for nothing, and b"" if it has closed."""
        try:
            return self._socket.recv(_PIECE)
        except _WOULD_BLOCK:
            return None
        except OSError:
            return b""

    def exchange(self, head: bytes, body: bytes, response: HttpResponse, deadline: float, *, needs_body: bool) -> None:
        """Sends a request and feeds `response` until it has ended. Raises OSError, such as TimeoutError.

        It reads while it writes, because a server may answer before it has read the request. A refusal ends the
        sending. After an early success the rest is still sent, since the server may be reading on.
        """
        self.is_used, self.sent_all = True, False
        unsent: memoryview | None = memoryview(head + body)
        body_deadline = None
        while True:
            if unsent:
                unsent = self._send(unsent)
            if response.status and not response.is_success:
                unsent = None
            if response.ended and not (unsent and response.status):
                return
            if not (needs_body or unsent or body_deadline) and response.status and "content-length" in response.headers:
                deadline = body_deadline = min(deadline, time.monotonic() + EXCERPT_WITHIN)
            events = (select.POLLOUT if unsent else 0) | (0 if response.ended else select.POLLIN)
            self._poll.register(self._socket, events)
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            if self._poll.poll(min(left, 3600) * 1000) and not response.ended:
                with suppress(*_WOULD_BLOCK):
                    response.feed(self._socket.recv(_PIECE))
                if unsent and response.ended:
                    response.keeps_alive = False  # the server may take the rest of the body for another request

    def _send(self, unsent: memoryview) -> memoryview | None:
        """Returns what is left to send, or None if the server has stopped taking it."""
        try:
            while unsent:
                unsent = unsent[self._socket.send(unsent[:_PIECE]) :]
            self.sent_all = True
        except _WOULD_BLOCK:
            pass
        except OSError:
            return None  # its answer, or the error of the next read, tells why
        return unsent

    def interrupt(self) -> None:
        """Makes a running `exchange` end at once."""
        with self._closing, suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # not the TLS layer, which is in use

    def close(self) -> None:
        with self._closing:
            self._socket.close()
