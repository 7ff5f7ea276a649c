"""Requests on kept-alive connections, one for each consumer, each under a deadline for the whole exchange."""

import re
import socket
import ssl
import threading
import time
from base64 import b64encode
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from http.client import HTTPException, responses
from typing import Any, NamedTuple

from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import HTTPError

from bridge import secrets
from bridge.contracts import ConfigError, Delivery, Done, Down, Outcome, Reject, Report, Setback, Unavailable
from bridge.expressions import Scope, Template
from bridge.message import Message
from bridge.pool import Pool
from bridge.settings import Tls
from bridge.tasks.base import NamedValue, one_line, presentable
from bridge.tasks.http import HttpService, HttpTask
from bridge.tasks.http_headers import content_headers, to_headers
from bridge.tasks.http_url import HttpUrl, with_references

CONNECT_WITHIN = 10.0
EXCERPT = 2000
MAX_RETRY_AFTER = 86400.0
_BROKEN = (OSError, HTTPException, HTTPError, ValueError)
_NOT_IN_HEADERS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]|^@@@SKIP")


class Response(NamedTuple):
    status: int
    headers: Any
    body: bytes  # one byte over the limit if there was more
    cut: str | None = None  # why the body broke off


class Client:
    """For one opening of a destination. Each consumer's thread makes its own requests."""

    def __init__(self, service: HttpService, url: HttpUrl) -> None:
        """Raises Down unless the server takes a connection."""
        self._service, self._timeout = service, service.timeout
        self._name, self._key = str(url), url.key
        try:
            self._target = url.target()
            self._headers = {name: _header(value) for name, value in service.headers.items()}
            tls = service.tls or Tls.model_validate({})
            self._context = tls.context(service.key) if self._target.secure else None
        except ConfigError as error:
            raise Down(str(error)) from None
        self._standard = {"User-Agent": "queue-bridge"}
        if login := self._target.login:
            self._standard["Authorization"] = f"Basic {secrets.conceal(b64encode(login.encode()).decode())}"
        self._replaced = {name.lower() for name in self._headers}
        self._idle: list[HTTPConnection] = []
        self._deadlines: dict[socket.socket, float] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._connect().close()
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            while self._idle:
                self._idle.pop().close()
        self._cut_off(float("inf"))

    def _watch(self) -> None:
        """A socket's own timeout starts again with every byte, so a server that drips would never meet it."""
        while not self._closed.wait(self._cut_off(time.monotonic())):
            pass

    def _cut_off(self, now: float) -> float:
        """Breaks off the requests that are overdue, and tells how long it is until the next can be."""
        with self._lock:
            for link in [link for link, deadline in self._deadlines.items() if deadline <= now]:
                del self._deadlines[link]
                with suppress(OSError):
                    socket.socket.shutdown(link, socket.SHUT_RDWR)  # below TLS, which another thread is inside
            return min([1.0, self._timeout / 4, *(deadline - now for deadline in self._deadlines.values())])

    def _connect(self) -> HTTPConnection:
        host, port, timeout = self._target.host, self._target.port, min(self._timeout, CONNECT_WITHIN)
        connection = (
            HTTPSConnection(host, port, timeout=timeout, ssl_context=self._context)
            if self._context
            else HTTPConnection(host, port, timeout=timeout)
        )
        try:
            connection.connect()
        except _BROKEN as error:
            connection.close()
            raise Down(f"{self._key}: cannot connect to {self._name}: {_cause(error)}") from None
        connection.timeout = self._timeout
        return connection

    def request(
        self, method: str, message: Message, headers: dict[str, str], body: bytes | None, limit: int, scope: Scope
    ) -> Response:
        """Reads at most `limit` bytes of the answer. Raises Setback if there is none."""
        path = self._target.path(message, scope)
        sent: dict[str, Any] = {k: v for k, v in (self._standard | headers).items() if k.lower() not in self._replaced}
        for name, template in self._headers.items():
            text = template.render(message, scope=scope)
            if _NOT_IN_HEADERS.search(text):
                raise Reject(f"the value for the header {name} has a line break or another control character")
            sent[name] = text.encode()
        deadline = time.monotonic() + self._timeout
        with self._lock:
            kept = self._idle.pop() if self._idle else None
        try:
            if kept and kept.is_connected:
                # The server may have closed it just now, for being idle; that deserves one fresh try.
                with suppress(ConnectionError, ssl.SSLEOFError):
                    return self._exchange(kept, method, path, sent, body, limit, deadline)
            if kept:
                kept.close()
            return self._exchange(self._connect(), method, path, sent, body, limit, deadline)
        except _BROKEN as error:
            # With TLS 1.3, a refused client certificate shows only now.
            kind = Down if type(error) is ssl.SSLError else Unavailable
            raise kind(f"{self._key}: no answer from {self._name}: {_cause(error)}") from None

    def _exchange(
        self,
        connection: HTTPConnection,
        method: str,
        path: str,
        headers: dict[str, str],
        body: bytes | None,
        limit: int,
        deadline: float,
    ) -> Response:
        link, answer, in_time, reusable = connection.sock, None, False, False
        with self._lock:
            self._deadlines[link] = deadline
        try:
            if self._closed.is_set():
                raise OSError("the rule has stopped")
            with suppress(ConnectionError, ssl.SSLEOFError):  # it may have answered, 413 say, without reading it all
                connection.request(method, path, body, headers, preload_content=False)
            answer = connection.getresponse()
            in_time = time.monotonic() < deadline  # headers that were cut off look complete
            content = answer.read(limit + 1)
            if time.monotonic() >= deadline:
                raise TimeoutError
            if len(content) <= limit and answer.length_remaining:
                raise OSError("the connection closed early")
            reusable = answer.isclosed() and not connection.is_closed
            return Response(answer.status, answer.headers, content)
        except _BROKEN as error:
            cause = TimeoutError(f"timed out after {self._timeout:g} s") if time.monotonic() >= deadline else error
            if answer is None or not in_time:
                raise cause from None
            return Response(answer.status, answer.headers, b"", _cause(cause))
        finally:
            with self._lock:
                if self._deadlines.pop(link, None) and reusable and not self._closed.is_set():
                    self._idle.append(connection)
                else:
                    connection.close()
                    if answer:
                        answer.close()

    def setback(self, response: Response) -> Setback:
        """For a status other than 2xx."""
        status = response.status
        kind = self._service.setback(status)
        reason = f"{self._name} answered {status} {responses.get(status, '')}".rstrip()
        if 300 <= status < 400:
            reason += " (redirects are not followed)"
        return kind(
            f"{self._key}: {reason}" if kind is Unavailable else reason,
            after=_retry_after(response.headers.get("Retry-After", "")),
            detail=excerpt(response),
        )


def excerpt(response: Response) -> str:
    lines = [f"{name}: {response.headers[name]}" for name in ("Location", "Content-Type") if name in response.headers]
    start = response.body[: 8 * EXCERPT].decode(errors="replace")
    return presentable("\n".join([f"HTTP {response.status}", *lines, "", start]))[:EXCERPT].strip()


def _header(value: NamedValue) -> Template:
    template = with_references(value.template)
    template.texts = [NamedValue(text, value.folder, value.key, value.name).reveal() for text in template.texts]
    if any(_NOT_IN_HEADERS.search(text) for text in template.texts):
        raise ConfigError(f"{value.key}: the value has a line break or another control character")
    return template


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return one_line(getattr(error, "strerror", None) or str(error) or type(error).__name__)


def _retry_after(text: str) -> float | None:
    try:
        if text.strip().isdigit():
            return min(float(text), MAX_RETRY_AFTER)
        when = parsedate_to_datetime(text)
        return min(max(0.0, when.replace(tzinfo=when.tzinfo or UTC).timestamp() - time.time()), MAX_RETRY_AFTER)
    except (ValueError, OverflowError):
        return None


class HttpPool(Pool):
    def __init__(self, task: HttpTask, consumers: int) -> None:
        super().__init__(consumers)
        self._task = task
        self._client: Client | None = None

    def open(self, report: Report) -> None:
        self._client = Client(self._task, self._task.http)
        super().open(report)

    def close(self) -> None:
        super().close()
        if self._client:
            self._client.close()

    def patience(self) -> float:
        return self._task.timeout + 30

    def deliver(self, batch: list[Delivery], consumer: int) -> None:
        self.report(batch, self._send(batch[0]))

    def _send(self, delivery: Delivery) -> Outcome:
        assert self._client
        task, message = self._task, delivery.message
        headers = to_headers(message) if task.metadata else content_headers(message)
        headers["Idempotency-Key"] = delivery.key.hex()
        body = None if task.method == "GET" else message.body or b""
        try:
            response = self._client.request(task.method, message, headers, body, 2**16, {})
        except Setback as setback:
            return setback
        return Done.DELIVERED if 200 <= response.status < 300 else self._client.setback(response)
