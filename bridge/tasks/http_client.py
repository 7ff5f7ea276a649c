"""Requests to one HTTP service on kept-alive connections, and the http task's use of them."""

import ssl
import threading
import time
from base64 import b64encode
from http.client import responses

from bridge.common import secrets
from bridge.common.settings import Tls
from bridge.contracts import Delivery, Done, Outcome, Report
from bridge.errors import ConfigError, DeliveryError, Down, Reject, Retry, Unavailable
from bridge.expressions import Scope, Template
from bridge.message import Message
from bridge.tasks.base import NamedValue, one_line
from bridge.tasks.http_connection import HttpConnection
from bridge.tasks.http_headers import content_headers, to_headers
from bridge.tasks.http_response import HttpResponse
from bridge.tasks.http_settings import NOT_IN_HEADERS, SEE_ELSEWHERE, HttpService, HttpTaskSettings
from bridge.tasks.http_url import HttpUrl, with_references
from bridge.transports.kit.blocking import BlockingDestination

CONNECT_WITHIN = 10.0
DISTRUST_FOR = 300.0  # seconds without kept connections, after a server has sent bytes that no request asked for

# With these statuses, and by closing, a server says that it could not make out a request. On a kept connection the
# cause may be an earlier body that it left unread, or its idle timeout.
_NOT_UNDERSTOOD = {400, 408, 414, 501, 505}


class HttpClient:
    """Makes requests for all the consumers of a destination, from its `open` to its `close`.

    HTTP/1.1 ties an answer to its request only by their order on the connection. So a connection is kept only after
    an exchange that left no doubt, and is used again only if it has been silent since. docs/tasks.md has the rules,
    and says which of them each client library breaks.
    """

    def __init__(self, service: HttpService, url: HttpUrl) -> None:
        """Raises Down unless the server takes a connection."""
        self._service, self._timeout = service, service.timeout
        self._name, self._key = str(url), url.key
        try:
            self._url = url.resolve()
            self._headers = {name: _header(value) for name, value in service.headers.items()}
            tls = service.tls or Tls.model_validate({})
            self._context = tls.context(service.key) if self._url.secure else None
        except ConfigError as error:
            raise Down(str(error)) from None
        self._standard = {"Host": self._url.authority, "User-Agent": "queue-bridge", "Accept-Encoding": "identity"}
        if login := self._url.login:
            self._standard["Authorization"] = f"Basic {secrets.conceal(b64encode(login.encode()).decode())}"
        self._replaced = {name.lower() for name in self._headers}
        self._lock = threading.Lock()
        self._idle: list[HttpConnection] = []
        self._busy: set[HttpConnection] = set()
        self._distrusted_until = 0.0
        self._closed = False
        self._connect().close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().close()
            for connection in self._busy:
                connection.interrupt()

    def request(
        self,
        method: str,
        message: Message,
        headers: dict[str, str],
        body: bytes | None,
        scope: Scope,
        *,
        record_limit: int | None = None,
    ) -> HttpResponse:
        """Sends one request and returns its answer, whatever the status. Raises DeliveryError if none comes.

        A lookup passes `record_limit` because it needs the body, of up to that many bytes. Without it, the body is only
        read as an excerpt for an error.
        """
        head = self._head(method, message, headers, body, scope)
        deadline = time.monotonic() + self._timeout
        connection = self._kept() or self._connect()
        is_kept = connection.is_used
        response = self._exchange(connection, head, body, deadline, record_limit)
        if is_kept and _is_in_doubt(response) and time.monotonic() < deadline:
            connection = self._connect()
            response = self._exchange(connection, head, body, deadline, record_limit)
        if not response.status:
            raise Unavailable(f"{self._key}: no answer from {self._name}: {response.fault}")
        if response.is_success and not connection.sent_all:
            raise Retry(f"{self._answered(response)} before it had the whole message", detail=response.excerpt())
        return response

    def _head(self, method: str, message: Message, headers: dict[str, str], body: bytes | None, scope: Scope) -> bytes:
        lines = [f"{method} {self._url.path(message, scope)} HTTP/1.1"]
        lines += [f"{k}: {v}" for k, v in (self._standard | headers).items() if k.lower() not in self._replaced]
        for name, template in self._headers.items():
            text = template.render(message, scope=scope)
            if NOT_IN_HEADERS.search(text):
                raise Reject(f"the value for the header {name} has a line break or another control character")
            lines.append(f"{name}: {text}")
        if body is not None:
            lines.append(f"Content-Length: {len(body)}")
        return "\r\n".join([*lines, "\r\n"]).encode()

    def _kept(self) -> HttpConnection | None:
        """Takes an idle connection that can be trusted, if there is one. Closes those that cannot."""
        while True:
            with self._lock:
                if not self._idle:
                    return None
                connection = self._idle.pop()
            unasked = connection.unasked()
            if unasked is None and time.monotonic() >= self._distrusted_until:
                return connection
            connection.close()
            if unasked and unasked.strip() and unasked[9:12] != b"408":  # a 408 only announces an idle timeout
                self._distrusted_until = time.monotonic() + DISTRUST_FOR

    def _connect(self) -> HttpConnection:
        if self._closed:
            raise Down(f"{self._key}: the rule has stopped")
        try:
            return HttpConnection(self._url.host, self._url.port, self._context, min(self._timeout, CONNECT_WITHIN))
        except OSError as error:
            raise Down(f"{self._key}: cannot connect to {self._name}: {_cause(error)}") from None

    def _exchange(
        self, connection: HttpConnection, head: bytes, body: bytes | None, deadline: float, record_limit: int | None
    ) -> HttpResponse:
        response = HttpResponse(record_limit or 2**16)
        with self._lock:
            self._busy.add(connection)
            if self._closed:
                connection.interrupt()
        try:
            connection.exchange(head, body or b"", response, deadline, needs_body=record_limit is not None)
        except TimeoutError:
            response.end(f"timed out after {self._timeout:g} s")
        except OSError as error:
            response.end(_cause(error))
            if type(error) is ssl.SSLError and response.is_empty:
                # With TLS 1.3, a refused client certificate shows only now.
                raise Down(f"{self._key}: no answer from {self._name}: {response.fault}") from None
        finally:
            if response.has_surplus:
                self._distrusted_until = time.monotonic() + DISTRUST_FOR
            # A server that refuses a request often leaves its body unread.
            reusable = response.keeps_alive and connection.sent_all and (response.is_success or not body)
            with self._lock:
                self._busy.remove(connection)
                if reusable and not self._closed:
                    self._idle.append(connection)
                else:
                    connection.close()
        return response

    def _answered(self, response: HttpResponse) -> str:
        return f"{self._name} answered {response.status} {responses.get(response.status, '')}".rstrip()

    def error_for(self, response: HttpResponse) -> DeliveryError:
        """Returns the error for an answer whose status is not 2xx."""
        status = response.status
        kind, reason = self._service.error_class(status), self._answered(response)
        if status in SEE_ELSEWHERE and isinstance(self._service, HttpTaskSettings) and self._service.method != "GET":
            reason += f": the server may have taken the message; if it has, set done_on = [{status}]"
        elif 300 <= status < 400:
            reason += " (redirects are not followed)"
        return kind(
            f"{self._key}: {reason}" if kind is Unavailable else reason,
            not_before=response.retry_after(),
            detail=response.excerpt(),
        )


def _is_in_doubt(response: HttpResponse) -> bool:
    """Whether what came on a kept connection may be due to an earlier request, or to the time that it lay idle."""
    was_not_understood = response.status in _NOT_UNDERSTOOD and not response.keeps_alive
    return not response.status or response.has_second or was_not_understood


def _header(value: NamedValue) -> Template:
    template = with_references(value.template)
    template.texts = [NamedValue(text, value.folder, value.key, value.name).reveal() for text in template.texts]
    if any(NOT_IN_HEADERS.search(text) for text in template.texts):
        raise ConfigError(f"{value.key}: the value has a line break or another control character")
    return template


def _cause(error: OSError) -> str:
    return one_line(error.strerror or str(error) or type(error).__name__)


class HttpDestination(BlockingDestination):
    def __init__(self, task: HttpTaskSettings, consumers: int) -> None:
        super().__init__(consumers, stall_timeout=task.timeout + 30)
        self._task = task
        self._client: HttpClient | None = None

    def open(self, report: Report) -> None:
        self._client = HttpClient(self._task, self._task.http)
        super().open(report)

    def close(self) -> None:
        super().close()
        if self._client:
            self._client.close()

    def deliver(self, batch: list[Delivery], consumer: int) -> None:
        self.report(batch, self._send(batch[0]))

    def _send(self, delivery: Delivery) -> Outcome:
        assert self._client
        task, message = self._task, delivery.message
        # An error's text may name hosts, queries and customers, which the endpoint has no business to see.
        shown = message.replace(failure=None) if message.failure and not task.reads_dead_letters else message
        headers = to_headers(shown) if task.metadata else content_headers(shown)
        headers["Idempotency-Key"] = delivery.key.hex()
        body: bytes | None = message.body or b""
        if task.method == "GET":
            body, headers = None, {name: text for name, text in headers.items() if not name.startswith("Content-")}
        try:
            response = self._client.request(task.method, message, headers, body, {})
        except DeliveryError as error:
            return error
        return Done.DELIVERED if task.is_done(response.status) else self._client.error_for(response)
