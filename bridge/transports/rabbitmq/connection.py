"""A connection to the broker, which many channels share, and its I/O thread."""

import logging
import re
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol
from urllib.parse import unquote

import pika
from pika import exceptions
from pika.adapters.select_connection import IOLoop
from pika.credentials import ExternalCredentials

from bridge.common.secrets import Address
from bridge.common.settings import tls_cause
from bridge.common.supervisor import start_thread
from bridge.transports.rabbitmq.frames import BatchingConnection
from bridge.transports.rabbitmq.settings import RabbitMQSettings

CONNECT_TIMEOUT = 15.0  # for all hosts together
REPLY_TIMEOUT = 10.0
CLOSE_TIMEOUT = 1.5
# Older releases accept a consumer whose arguments do not fit the queue, so asking for a queue's type would consume it.
OLDEST = (3, 10)

logging.getLogger("pika").setLevel(logging.CRITICAL + 1)  # pika logs tracebacks for what we report in one line


class ConnectionListener(Protocol):
    def fail(self, cause: str) -> None: ...

    def on_alarm(self) -> None: ...


class RabbitMQConnection:
    """Only the connection's own thread touches pika. Other threads go through `call`."""

    client: BatchingConnection

    def __init__(self, parameters: pika.ConnectionParameters) -> None:
        """Returns once it is open or has a `fault`."""
        self.server = f"{parameters.host}:{parameters.port}"
        self.version: tuple[int, ...] = ()  # major and minor; empty if the server is not RabbitMQ
        self.fault: str | None = None
        self.alarm: str | None = None  # why the broker has stopped reading from this connection
        self.channels: set[ConnectionListener] = set()
        self.loop = IOLoop()
        self._has_ended = False
        self._end_lock = threading.Lock()
        self._opened_or_ended = threading.Event()
        self._thread = start_thread("amqp", lambda: self._run(parameters))
        if not self._opened_or_ended.wait((parameters.stack_timeout or 0) + 0.5):  # pika has no deadline for DNS
            self.fault = "no answer in time"
            self.call(lambda: self.client.abort())

    def is_broken(self) -> bool:
        return self.fault is not None

    def describe_loss(self) -> str:
        return f"lost the connection to {self.server}: {self.fault}"

    def call(self, action: Callable[[], object]) -> bool:
        """Has the I/O thread run `action`. Returns False if that thread has ended."""
        with self._end_lock:
            if not self._has_ended:
                self.loop.add_callback_threadsafe(action)  # type: ignore[arg-type]
            return not self._has_ended

    def close(self) -> None:
        self.call(self._close)
        if threading.current_thread() is not self._thread:
            self._thread.join(CLOSE_TIMEOUT + 0.5)

    def _close(self) -> None:
        if self.client.is_open:
            self.client.close()
            self.loop.call_later(CLOSE_TIMEOUT, self.client.abort)

    def _run(self, parameters: pika.ConnectionParameters) -> None:
        try:
            self.client = BatchingConnection(parameters, self._on_open, self._on_end, self._on_end, self.loop)
            self.loop.start()
        except Exception as error:  # a bug must end as an outage, not as a connection that only looks alive
            self.fault = self.fault or repr(error)
            with suppress(Exception):
                self.client.abort()
        with self._end_lock:
            self._has_ended = True
        self._opened_or_ended.set()
        for channel in list(self.channels):
            channel.fail(self.describe_loss())
        with suppress(Exception):
            self.loop.process_timeouts()  # runs the actions that `call` has accepted, since they may owe a report
        self.loop.close()

    def _on_open(self, client: BatchingConnection) -> None:
        client.add_on_connection_blocked_callback(lambda _, frame: self._on_alarm(str(frame.method.reason)))
        client.add_on_connection_unblocked_callback(lambda _, frame: self._on_alarm(None))
        server = client.server_properties or {}
        if server.get("product") == "RabbitMQ":
            self.version = tuple(map(int, re.findall(r"\d+", str(server.get("version")))[:2]))
        self._opened_or_ended.set()

    def _on_alarm(self, reason: str | None) -> None:
        self.alarm = reason and f"{self.server} has a resource alarm and accepts no messages: {reason}"
        for channel in list(self.channels):
            channel.on_alarm()

    def _on_end(self, client: BatchingConnection, error: BaseException) -> None:
        self.fault = self.fault or cause_of(error)
        self.loop.stop()


def connect(queue: RabbitMQSettings, address: Address, role: str) -> RabbitMQConnection:
    """Tries the hosts in turn. Raises ConnectionError, or ConfigError for a certificate that cannot be read."""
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
        opened = RabbitMQConnection(parameters)
        if (version := opened.version) and version < OLDEST:
            opened.fault = "RabbitMQ {}.{} is too old to use safely; {}.{} or later is needed".format(*version, *OLDEST)
            opened.close()
        if not opened.fault:
            return opened
        faults.append(f"{opened.server}: {opened.fault}")
    raise ConnectionError(f"cannot connect to {'; '.join(faults)}")


def cause_of(error: Any) -> str:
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
        return cause_of(wrapped)
    return "the other side closed the connection" if isinstance(error, exceptions.StreamLostError) else repr(error)
