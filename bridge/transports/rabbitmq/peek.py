"""Looks at the messages of a classic queue without consuming them."""

from collections.abc import Iterator
from contextlib import closing

from pika.spec import ACCESS_REFUSED, RESOURCE_LOCKED

from bridge.errors import BridgeError
from bridge.message import Message
from bridge.transports.context import TransportContext
from bridge.transports.rabbitmq import mapping
from bridge.transports.rabbitmq.channel import Channel, ChannelError, ignore, open_channel
from bridge.transports.rabbitmq.consumer import ConsumerChannel
from bridge.transports.rabbitmq.declared import queue_type
from bridge.transports.rabbitmq.queues import find, lock, lock_name, missing
from bridge.transports.rabbitmq.settings import RabbitMQSettings


def peek(queue: RabbitMQSettings, context: TransportContext) -> Iterator[Message]:
    """Fetches without acknowledging. Closing the channel puts every message back in its place."""
    # The lock has a channel of its own, which closes last, so that the messages are back before a rule can start.
    with open_channel(queue, context, "consumer") as guard, closing(ConsumerChannel(queue, context, ignore)) as channel:
        found = find(guard, "queue", queue.name)
        if not found:
            raise missing(guard)
        if queue_type(guard) != "classic":
            raise _cannot_peek(
                guard,
                "it is not a classic queue, and a quorum queue counts each look as a delivery "
                "and discards a message at its delivery limit",
            )
        if found.message_count and not _keep_out_ordered_rules(guard) and found.consumer_count:
            raise _cannot_peek(guard, "a rule is reading it in order, and would pass the messages that the look holds")
        channel.open()
        for _ in range(found.message_count):
            if not (fetched := channel.fetch_one()):
                return
            yield mapping.decode(fetched[0], queue.label, queue.name)[1]


def _keep_out_ordered_rules(channel: Channel) -> bool:
    """Takes the lock, and returns False if a rule has it. A login without the right to take it only looks."""
    try:
        return lock(channel)
    except ChannelError as refusal:
        if refusal.code != ACCESS_REFUSED:
            raise
    answer = channel.attempt("queue_declare", lock_name(channel.queue), passive=True)
    return answer is not None and answer.code != RESOURCE_LOCKED


def _cannot_peek(channel: Channel, reason: str) -> BridgeError:
    return BridgeError(channel.explain(f"cannot peek at {channel.queue.name!r}: {reason}"))
