"""Looks at the messages of a classic queue without consuming them."""

from collections.abc import Iterator
from contextlib import closing

from bridge.errors import BridgeError
from bridge.message import Message
from bridge.transports.rabbitmq import RabbitMQQueue, mapping
from bridge.transports.rabbitmq.declared import queue_type
from bridge.transports.rabbitmq.intake import Intake
from bridge.transports.rabbitmq.link import Channel, Refused
from bridge.transports.rabbitmq.queues import find, lock, lock_name, missing


def peek(queue: RabbitMQQueue) -> Iterator[Message]:
    """Fetches without acknowledging; closing the channel puts every message back in its place."""
    # The lock has a channel of its own, which closes last, so that the messages are back before a rule can start.
    with closing(Channel(queue, "consumer")) as guard, closing(Intake(queue, lambda: None)) as channel:
        guard.reopen()
        found = find(guard, "queue", queue.name)
        if not found:
            raise missing(guard)
        if queue_type(guard) != "classic":
            raise _refused(
                guard,
                "it is not a classic queue, and a quorum queue counts each look as a delivery "
                "and discards a message at its delivery limit",
            )
        if found.message_count and not _keep_out_ordered_rules(guard) and found.consumer_count:
            raise _refused(guard, "a rule is reading it in order, and would pass the messages that the look holds")
        channel.reopen()
        for _ in range(found.message_count):
            channel.fetch_one()
            if not channel.inbox:
                return
            yield mapping.decode(channel.take(1, 1)[0], queue.label, queue.name)[1]


def _keep_out_ordered_rules(channel: Channel) -> bool:
    """False if the lock is taken. A login that may not take it can still see that."""
    try:
        return lock(channel)
    except Refused as refusal:
        if refusal.code != 403:
            raise
    answer = channel.refusal("queue_declare", lock_name(channel.queue), passive=True)
    return answer is not None and answer.code != 405


def _refused(channel: Channel, reason: str) -> BridgeError:
    return BridgeError(channel.line(f"cannot peek at {channel.queue.name!r}: {reason}"))
