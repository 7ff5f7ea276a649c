"""An HTTP service on loopback that answers as a test tells it to, in any of the forms that real servers use."""

import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException, parse_headers

from tests.brokers.base import HOST, free_port


def _head(status, *headers):
    # Servers send Retry-After: 0 to mean "whenever you like", which must not shorten the wait of a rule.
    hint = ["Retry-After: 0"] if status == 500 else []
    return "\r\n".join([f"HTTP/1.1 {status} Answer", *headers, *hint, "", ""]).encode()


def _plain(status, body=b"ok", *headers):
    return _head(status, f"Content-Length: {len(body)}", *headers) + body


# For each form of answer: the pieces that are written for a status, and whether the connection stays open.
FORMS = {
    "plain": (lambda status: [_plain(status)], True),
    "early hints": (lambda status: [_head(103, "Link: </a.css>; rel=preload"), _plain(status)], True),
    "two interim answers": (lambda status: [_head(100) + _head(102), _plain(status)], True),
    "chunked": (lambda status: [_head(status, "Transfer-Encoding: chunked") + b"2\r\nok\r\n", b"0\r\n\r\n"], True),
    "large body": (lambda status: [_plain(status, bytes(200_000))], True),
    "announced close": (lambda status: [_plain(status, b"ok", "Connection: close")], False),
    "silent close": (lambda status: [_plain(status)], False),
    "no length": (lambda status: [_head(status) + b"ok"], False),
    "length too large": (lambda status: [_head(status, "Content-Length: 50") + b"ok"], False),
    # The surplus reads as a confirmation of the next request on this connection.
    "length too small": (lambda status: [_plain(status) + _plain(200)], True),
    "request unread": (lambda status: [_plain(status)], False),
    "no answer": (lambda status: [], False),
}
ODD_FORMS = [form for form in FORMS if form != "plain"]


@dataclass(frozen=True)
class Answer:
    status: int
    form: str = "plain"

    @property
    def accepts(self):
        return self.status == 200 and self.form != "no answer"


class Service:
    """Calls `decide(headers)` for the Answer to each request, and `accept(headers, body)` before it confirms one."""

    def __init__(self, decide, accept):
        self.delay = 0  # seconds that each request takes
        self._decide, self._accept = decide, accept
        self._connections = set()
        self._acceptor = None

    def __enter__(self):
        self.port = free_port()
        self._listener = socket.create_server((HOST, self.port))
        self.listen()
        return self

    def __exit__(self, *_):
        self.refuse()
        self._listener.close()

    def listen(self):
        if not self._acceptor:
            self._listener.listen(128)
            self._acceptor = threading.Thread(target=self._take_connections, daemon=True)
            self._acceptor.start()

    def refuse(self):
        """Breaks every connection and refuses new ones until `listen`. The port stays ours."""
        if self._acceptor:
            self._listener.shutdown(socket.SHUT_RDWR)
            self._acceptor.join()
            self._acceptor = None
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _take_connections(self):
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                self._connections.add(connection)
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection):
        with suppress(OSError, HTTPException), connection, connection.makefile("rb") as stream:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while stream.readline() and self._exchange(connection, stream):
                pass
        self._connections.remove(connection)

    def _exchange(self, connection, stream):
        """Handles one request, and tells whether the connection stays open."""
        headers = parse_headers(stream)
        if not {"Content-Length", "Bridge-Attempt", "Bridge-Param-label"} <= set(headers):
            return False  # the sender was killed in the middle of its request
        answer, length = self._decide(headers), int(headers["Content-Length"])
        if answer.accepts or answer.form != "request unread":
            if len(body := stream.read(length)) < length:
                return False
            if answer.accepts:
                self._accept(headers, body)
        time.sleep(self.delay)
        pieces, stays_open = FORMS[answer.form]
        for number, piece in enumerate(pieces(answer.status)):
            time.sleep(0.02 * number)  # so that the client reads the pieces apart
            connection.sendall(piece)
        return stays_open
