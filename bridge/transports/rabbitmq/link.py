"""A shared connection with its I/O thread, and channels on it that a worker thread can use."""

import logging
import re
import ssl
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import unquote

import pika
from pika import exceptions
from pika.adapters.select_connection import IOLoop
from pika.credentials import ExternalCredentials

from bridge.common.secrets import Address, redact
from bridge.common.settings import tls_cause
from bridge.errors import ConfigError, Down
from bridge.transports.kit.connections import Shared
from bridge.transports.rabbitmq import RabbitMQQueue, wire

CHANNELS = 100  # queues on one connection
CONNECT_TIMEOUT = 15.0  # for all hosts together
REPLY_TIMEOUT = 10.0
CLOSE_TIMEOUT = 1.5
# Older releases take a consumer whose arguments do not fit the queue, so asking for a queue's type would consume it.
OLDEST = (3, 10)

logging.getLogger("pika").setLevel(logging.CRITICAL + 1)  # it logs tracebacks for what we report in one line


class Refused(Down):
    """The broker closed the channel, with this AMQP reply code."""

    code = 0


def _cause(error: Any) -> str:
    """The innermost of the errors that pika wraps in each other, in a user's words."""
    if isinstance(error, exceptions.ConnectionClosed | exceptions.ChannelClosed):
        login = error.reply_code == 403 and isinstance(error, exceptions.ConnectionClosed)
        return "login refused: wrong user name or password" if login else str(error.reply_text)
    if isinstance(error, ssl.SSLError):
        return tls_cause(error)
    if isinstance(error, exceptions.FrameTooLargeError):
        return "the answer is not AMQP; is this the port for amqps://?"
    if isinstance(error, exceptions.AMQPHeartbeatTimeout):
        return "no heartbeat from the broker"
    if isinstance(error, TimeoutError | exceptions.ConnectionOpenAborted) or "Timeout" in type(error).__name__:
        return "no answer in time"
    if isinstance(error, OSError):
        return str(error.strerror or error)
    inner = (*getattr(error, "exceptions", ())[-1:], getattr(error, "exception", None), error.__cause__, *error.args)
    if wrapped := next((item for item in inner if isinstance(item, BaseException)), None):
        return _cause(wrapped)
    return "the other side closed the connection" if isinstance(error, exceptions.StreamLostError) else repr(error)


class Link:
    """One connection. Only its own thread touches pika; others go through `call`."""

    connection: wire.Connection

    def __init__(self, parameters: pika.ConnectionParameters) -> None:
        self.server = f"{parameters.host}:{parameters.port}"
        self.version: tuple[int, ...] = ()  # major and minor; empty if the server is not RabbitMQ
        self.fault: str | None = None
        self.alarm: str | None = None  # why the broker has stopped reading from us
        self.channels: set[Channel] = set()
        self.loop = IOLoop()
        self._ended = False
        self._ending = threading.Lock()
        self._settled = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(parameters,), name="amqp", daemon=True)
        self._thread.start()
        if not self._settled.wait((parameters.stack_timeout or 0) + 0.5):  # pika has no deadline for DNS
            self.fault = "no answer in time"
            self.call(lambda: self.connection.abort())

    def is_broken(self) -> bool:
        return self.fault is not None

    def call(self, action: Callable[[], object]) -> bool:
        """Runs it on the I/O thread, unless that has ended."""
        with self._ending:
            if not self._ended:
                self.loop.add_callback_threadsafe(action)  # type: ignore[arg-type]
            return not self._ended

    def close(self) -> None:
        self.call(self._close)
        if threading.current_thread() is not self._thread:
            self._thread.join(CLOSE_TIMEOUT + 0.5)

    def _close(self) -> None:
        if self.connection.is_open:
            self.connection.close()
            self.loop.call_later(CLOSE_TIMEOUT, self.connection.abort)

    def _run(self, parameters: pika.ConnectionParameters) -> None:
        try:
            self.connection = wire.Connection(parameters, self._on_open, self._on_end, self._on_end, self.loop)
            self.loop.start()
        except Exception as error:  # a bug must end as an outage, not as a connection that only looks alive
            self.fault = self.fault or repr(error)
            with suppress(Exception):
                self.connection.abort()
        with self._ending:
            self._ended = True
        self._settled.set()
        for channel in list(self.channels):
            channel.fail(self.loss())
        with suppress(Exception):
            self.loop.process_timeouts()  # calls that were accepted may owe a report
        self.loop.close()

    def loss(self) -> str:
        return f"lost the connection to {self.server}: {self.fault}"

    def _on_open(self, connection: wire.Connection) -> None:
        connection.add_on_connection_blocked_callback(lambda _, frame: self._on_alarm(str(frame.method.reason)))
        connection.add_on_connection_unblocked_callback(lambda _, frame: self._on_alarm(None))
        server = connection.server_properties or {}
        if server.get("product") == "RabbitMQ":
            self.version = tuple(map(int, re.findall(r"\d+", str(server.get("version")))[:2]))
        self._settled.set()

    def _on_alarm(self, reason: str | None) -> None:
        self.alarm = reason and f"{self.server} has a resource alarm and accepts no messages: {reason}"
        for channel in list(self.channels):
            channel.on_alarm()

    def _on_end(self, connection: wire.Connection, error: BaseException) -> None:
        self.fault = self.fault or _cause(error)
        self.loop.stop()


def _connect(queue: RabbitMQQueue, address: Address, role: str) -> Link:
    secure = address.scheme == "amqps"
    context = (queue.tls.context(queue.key) if queue.tls else ssl.create_default_context()) if secure else None
    login: Any = pika.PlainCredentials(address.user or "guest", address.password or ("" if address.user else "guest"))
    if not address.user and queue.tls and queue.tls.cert_file:
        login = ExternalCredentials()
    hosts = address.hosts or (("localhost", None),)
    faults = []
    for host, port in hosts:
        timeout = min(REPLY_TIMEOUT, CONNECT_TIMEOUT / len(hosts))
        parameters = pika.ConnectionParameters(
            host=host,
            port=port or (5671 if secure else 5672),
            virtual_host=unquote(address.path[1:]) or "/",
            credentials=login,
            ssl_options=pika.SSLOptions(context, host) if context else None,
            heartbeat=round(queue.heartbeat),
            socket_timeout=timeout / 2,
            stack_timeout=timeout,
            client_properties={"connection_name": f"queue-bridge {role}"},
        )
        link = Link(parameters)
        if link.version and link.version < OLDEST:
            link.fault = "RabbitMQ {}.{} is too old to use safely; {}.{} or later is needed".format(
                *link.version, *OLDEST
            )
            link.close()
        if not link.fault:
            return link
        faults.append(f"{link.server}: {link.fault}")
    raise ConnectionError(f"cannot connect to {'; '.join(faults)}")


_links: Shared[Link] = Shared(CHANNELS)


class Channel:
    """One user's place on a shared connection, and its current channel there.

    Publishers get connections of their own, because the broker stops reading those during an alarm.
    Methods named `on_...` run on the I/O thread.
    """

    raw: Any = None  # pika's channel

    def __init__(self, queue: RabbitMQQueue, role: Literal["consumer", "publisher"]) -> None:
        self.queue = queue
        self.fault: Down | None = None
        self._waiting: set[Future[Any]] = set()
        try:
            address = queue.url.address()
            self._key = (address, queue.tls, queue.heartbeat, role)
            self.link = _links.acquire(self._key, lambda: _connect(queue, address, role))
        except ConnectionError as error:
            raise Down(self.line(str(error))) from None
        except ConfigError as error:
            raise Down(str(error)) from None
        self.link.channels.add(self)

    def line(self, cause: str) -> str:
        return redact(f"{self.queue.key}: {' '.join(cause.split())}")

    def check(self) -> None:
        if self.fault:
            raise self.fault.with_traceback(None)

    def reopen(self) -> None:
        """Gets a new channel, at first and after a refusal."""

        def start(reply: Callable[[Any], None]) -> None:
            self._leave()
            self.fault = None
            self.raw = self.link.connection.channel(on_open_callback=reply)
            self.raw.add_on_close_callback(self._on_close)
            self.link.connection.receivers[self.raw.channel_number] = self.on_content

        self.wait(start)

    def ask(self, method: str, *args: Any, **options: Any) -> Any:
        """Calls a method of pika's channel and returns the broker's reply."""
        self.check()
        return self.wait(lambda reply: getattr(self.raw, method)(*args, callback=reply, **options)).method

    def refusal(self, method: str, *args: Any, **options: Any) -> Refused | None:
        """As `ask`, for a question that the broker answers by closing the channel. A new one takes its place."""
        try:
            self.ask(method, *args, **options)
        except Refused as refusal:
            if not refusal.code:  # the connection is lost
                raise
            self.reopen()
            return refusal
        return None

    def wait(self, start: Callable[[Callable[[Any], None]], object], timeout: float = REPLY_TIMEOUT) -> Any:
        """Runs `start` on the I/O thread and waits for it to have its argument called. Raises Down."""
        future: Future[Any] = Future()

        def run() -> None:
            try:
                start(lambda result: None if future.done() else future.set_result(result))
            except exceptions.AMQPError as error:
                self.fail(self.link.loss() if self.link.fault else _cause(error))

        self._waiting.add(future)
        try:
            if not self.link.call(run):
                raise Down(self.line(self.link.loss()))
            return future.result(timeout)
        except TimeoutError:
            self.fault = Down(self.line(self.link.alarm or f"no answer from {self.link.server} in {timeout:g} s"))
            raise self.fault from None
        finally:
            self._waiting.discard(future)

    def close(self) -> None:
        """Waits for the broker to have dealt with all that was sent before."""

        def start(reply: Callable[[Any], None]) -> None:
            raw = self.raw
            if self._leave() and not self.link.alarm:
                raw.add_on_close_callback(lambda *_: reply(None))
            else:
                reply(None)

        with suppress(Down):
            self.wait(start, CLOSE_TIMEOUT)
        self.release()

    def release(self) -> None:
        self.link.call(self._leave)
        with suppress(KeyError):  # released already
            self.link.channels.remove(self)
            _links.release(self._key, self.link)

    def _leave(self) -> bool:
        raw, self.raw = self.raw, None
        if raw is None or raw.is_closed or raw.is_closing:
            return False
        del self.link.connection.receivers[raw.channel_number]
        wire.close(raw)
        return True

    def fail(self, cause: str, code: int = 0) -> None:
        if self.fault is None:
            fault = Refused(self.line(cause))
            fault.code = code
            self.fault = fault
        self.interrupt(self.fault)
        self.on_fault()

    def interrupt(self, fault: Down) -> None:
        for future in list(self._waiting):
            if not future.done():
                future.set_exception(fault)

    def _on_close(self, raw: Any, error: Exception) -> None:
        if raw is self.raw:
            del self.link.connection.receivers[raw.channel_number]
            if isinstance(error, exceptions.ChannelClosed):
                self.fail(f"the broker closed the channel: {_cause(error)}", error.reply_code)
            else:
                self.link.fault = self.link.fault or _cause(error)  # before anyone is woken to connect again
                self.fail(self.link.loss())

    def on_content(self, arrived: list[wire.Content]) -> None:
        pass

    def on_fault(self) -> None:
        pass

    def on_alarm(self) -> None:
        pass
