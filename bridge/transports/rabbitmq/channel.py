"""A channel on a shared connection, with blocking requests for the thread that owns it."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from typing import Any, Literal

from pika import exceptions

from bridge.common.secrets import redact
from bridge.errors import ConfigError, Down
from bridge.transports.context import TransportContext
from bridge.transports.kit.connections import SharedConnections
from bridge.transports.rabbitmq import frames
from bridge.transports.rabbitmq.connection import CLOSE_TIMEOUT, REPLY_TIMEOUT, RabbitMQConnection, cause_of, connect
from bridge.transports.rabbitmq.settings import RabbitMQSettings

CHANNELS_PER_CONNECTION = 100

Reply = Callable[[Any], None]
Purpose = Literal["consumer", "publisher"]


def _connections() -> SharedConnections[RabbitMQConnection]:
    return SharedConnections(CHANNELS_PER_CONNECTION)


def ignore(*_: object) -> None:
    """For callbacks that pika insists on."""


class ChannelError(Down):
    code = 0  # the reply code with which the broker closed the channel, or 0 if the channel failed in another way


class Channel:
    """One user's share of a connection, and the AMQP channel that this user has there at present.

    Publishers do not share connections with consumers, because the broker stops reading theirs during an alarm.
    `fail` and the methods named `on_...` run on the I/O thread.
    """

    raw: Any = None  # pika's channel

    def __init__(self, queue: RabbitMQSettings, context: TransportContext, purpose: Purpose) -> None:
        self.queue = queue
        self.fault: Down | None = None
        self._awaited: Future[Any] = Future()
        self._connections = context.shared.get(_connections)
        try:
            address = queue.url.address()
            self._key = (address, queue.tls, queue.heartbeat, purpose)
            self.connection = self._connections.acquire(self._key, lambda: connect(queue, address, purpose))
        except ConnectionError as error:
            raise Down(self.explain(str(error))) from None
        except ConfigError as error:
            raise Down(str(error)) from None
        self.connection.channels.add(self)

    @property
    def is_usable(self) -> bool:
        return bool(self.raw and self.raw.is_open and not self.fault)

    def explain(self, cause: str) -> str:
        """The cause as one line for the user, which names the queue and has no secrets."""
        return redact(f"{self.queue.key}: {' '.join(cause.split())}")

    def check(self) -> None:
        if self.fault:
            raise self.fault.with_traceback(None)

    def open(self) -> None:
        """Opens a new AMQP channel, in place of any earlier one."""

        def start(reply: Reply) -> None:
            self._close_raw()
            self.fault = None
            self.raw = self.connection.client.channel(on_open_callback=reply)
            self.raw.add_on_close_callback(self._on_close)
            self.connection.client.receivers[self.raw.channel_number] = self.on_content

        self.wait(start)

    def request(self, method: str, *args: Any, **options: Any) -> Any:
        """Calls a method of pika's channel, and returns the broker's reply."""
        self.check()
        return self.wait(lambda reply: getattr(self.raw, method)(*args, callback=reply, **options)).method

    def attempt(self, method: str, *args: Any, expect: Sequence[int | str] = (), **options: Any) -> ChannelError | None:
        """As `request`, but returns the error with which the broker closes the channel, if any, and opens a new one.

        Given `expect`, it raises an error that has none of those reply codes and texts.
        """
        try:
            self.request(method, *args, **options)
        except ChannelError as refusal:
            if not refusal.code:
                raise
            self.open()
            texts = [sign for sign in expect if isinstance(sign, str)]
            if expect and refusal.code not in expect and not any(text in str(refusal) for text in texts):
                raise
            return refusal
        return None

    def wait(self, start: Callable[[Reply], object], timeout: float = REPLY_TIMEOUT) -> Any:
        """Runs `start(reply)` on the I/O thread, and returns the value that is passed to `reply`. Raises Down."""
        connection = self.connection
        future = self._awaited = Future()

        def run() -> None:
            try:
                start(lambda result: None if future.done() else future.set_result(result))
            except exceptions.AMQPError as error:
                self.fail(connection.describe_loss() if connection.fault else cause_of(error))

        if not connection.call(run):
            raise Down(self.explain(connection.describe_loss()))
        try:
            return future.result(timeout)
        except TimeoutError:
            self.fault = Down(self.explain(connection.alarm or f"no answer from {connection.server} in {timeout:g} s"))
            raise self.fault from None

    def interrupt(self, fault: Down) -> None:
        """Makes the call of `wait` that is under way, if any, raise `fault`."""
        if not (future := self._awaited).done():
            future.set_exception(fault)

    def close(self) -> None:
        """Waits for the broker to have dealt with all that was sent before."""

        def start(reply: Reply) -> None:
            if (raw := self._close_raw()) and not self.connection.alarm:
                raw.add_on_close_callback(lambda *_: reply(None))
            else:
                reply(None)

        with suppress(Down):
            self.wait(start, CLOSE_TIMEOUT)
        self.release()

    def release(self) -> None:
        """Closes without waiting for the broker. Any thread may call it, and more than once."""
        self.connection.call(self._close_raw)
        with suppress(KeyError):
            self.connection.channels.remove(self)
            self._connections.release(self._key, self.connection)

    def _close_raw(self) -> Any:
        """Returns pika's channel if this call has begun to close it."""
        raw, self.raw = self.raw, None
        if raw is None or raw.is_closed or raw.is_closing:
            return None
        del self.connection.client.receivers[raw.channel_number]
        frames.close(raw)
        return raw

    def fail(self, cause: str, code: int = 0) -> None:
        if (fault := self.fault) is None:
            fault = ChannelError(self.explain(cause))
            fault.code = code
            self.fault = fault
        self.on_fault()
        self.interrupt(fault)

    def _on_close(self, raw: Any, error: Exception) -> None:
        if raw is self.raw:
            connection = self.connection
            del connection.client.receivers[raw.channel_number]
            if isinstance(error, exceptions.ChannelClosed):
                self.fail(f"the broker closed the channel: {cause_of(error)}", error.reply_code)
            else:
                connection.fault = connection.fault or cause_of(error)  # first, or a woken user would get it again
                self.fail(connection.describe_loss())

    def on_content(self, arrived: list[frames.Content]) -> None:
        """The broker has delivered or returned these messages."""

    def on_fault(self) -> None:
        """The channel has failed, and `fault` says why."""

    def on_alarm(self) -> None:
        """The connection's alarm has begun or ended."""


@contextmanager
def open_channel(queue: RabbitMQSettings, context: TransportContext, purpose: Purpose) -> Iterator[Channel]:
    with closing(Channel(queue, context, purpose)) as channel:
        channel.open()
        yield channel
