"""Finds, creates and looks into queues and exchanges."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from pika import spec

from bridge.contracts import BridgeError, Down
from bridge.message import Message
from bridge.transports.amqp import AmqpQueue, mapping, wire
from bridge.transports.amqp.link import Channel, Refused


def ignore(*_: object) -> None:
    """For callbacks that pika insists on."""


def _find(channel: Channel, kind: str, name: str) -> Any:
    """None if it is missing. Asks passively, since declaring with other arguments than it has is an error."""
    try:
        return channel.ask(f"{kind}_declare", name, passive=True)
    except Refused as refusal:
        if refusal.code != 404 or f"no {kind} " not in str(refusal):  # a queue whose node is down is a 404 too
            raise
    channel.reopen()
    return None


def _exchange_exists(channel: Channel) -> bool:
    """Raises Down if it is missing and not ours to create."""
    queue = channel.queue
    found = _find(channel, "exchange", queue.exchange) is not None
    if not (found or queue.exchange_type):
        raise Down(channel.line(f"there is no exchange {queue.exchange!r}; set exchange_type to have it created"))
    return found


def _missing(channel: Channel) -> Down:
    return Down(channel.line(f"there is no queue {channel.queue.name!r}"))


def ensure_exchange(channel: Channel) -> None:
    queue = channel.queue
    if queue.exchange and not _exchange_exists(channel):
        channel.ask("exchange_declare", queue.exchange, queue.exchange_type, durable=True)


def ensure_queue(channel: Channel) -> None:
    queue = channel.queue
    if _find(channel, "queue", queue.name):
        return
    if not queue.create:
        raise _missing(channel)
    arguments: dict[str, Any] = {"x-queue-type": queue.queue_type}
    if queue.queue_type == "quorum":
        arguments["x-delivery-limit"] = -1
    if queue.arguments.keys() & {"x-max-length", "x-max-length-bytes"}:
        arguments["x-overflow"] = "reject-publish"  # the default drops the oldest
    channel.ask("queue_declare", queue.name, durable=True, arguments=arguments | queue.arguments)


def probe(queue: AmqpQueue) -> int | None:
    with closing(Channel(queue, "consumer")) as channel:
        channel.reopen()
        if queue.exchange:
            _exchange_exists(channel)
        if queue.name and (found := _find(channel, "queue", queue.name)):
            return int(found.message_count)
        if queue.is_direct and not queue.create:
            raise _missing(channel)
        return 0 if queue.is_direct else None


class _Looker(Channel):
    _reply: Callable[[Any], None]

    def is_classic(self) -> bool:
        """AMQP has no question for a queue's type, but the broker names it when it refuses an argument for streams."""
        try:
            self.ask("basic_consume", self.queue.name, ignore, arguments={"x-stream-offset": "first"})
        except Refused as refusal:
            if refusal.code != 406:
                raise
            self.reopen()
            return str(refusal).endswith("rabbit_classic_queue")
        return False

    def get(self) -> wire.Content | None:
        def start(reply: Callable[[Any], None]) -> None:
            self._reply = reply
            wire.get(self.raw, self.queue.name)

        content: wire.Content | None = self.wait(start)
        return content

    def contents(self) -> Iterator[wire.Content]:
        self.link.call(lambda: self.raw.add_callback(lambda _: self._reply(None), [spec.Basic.GetEmpty]))
        return iter(self.get, None)

    def on_content(self, arrived: list[wire.Content]) -> None:
        self._reply(arrived[0])


def peek(queue: AmqpQueue) -> Iterator[Message]:
    """Fetches without acknowledging; closing the channel puts every message back in its place."""
    with closing(_Looker(queue, "consumer")) as channel:
        channel.reopen()
        found = _find(channel, "queue", queue.name)
        if not found:
            raise _missing(channel)
        if not channel.is_classic():
            raise BridgeError(
                channel.line(
                    f"cannot peek at {queue.name!r}: it is not a classic queue, and a quorum queue counts "
                    "each look as a delivery and discards a message at its delivery limit"
                )
            )
        for _, content in zip(range(found.message_count), channel.contents(), strict=False):
            yield mapping.decode(content, queue.label, queue.name)[1]
