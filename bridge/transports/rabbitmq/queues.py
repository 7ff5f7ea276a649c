"""Finds and creates queues and exchanges, and locks a queue for one reader."""

from contextlib import closing
from typing import Any

from bridge.errors import Down
from bridge.transports.rabbitmq import RabbitMQQueue
from bridge.transports.rabbitmq.link import Channel, Refused

LOCK_SUFFIX = ".bridge-lock"


def ignore(*_: object) -> None:
    """For callbacks that pika insists on."""


def find(channel: Channel, kind: str, name: str) -> Any:
    """None if it is missing. Asks passively, since declaring with other arguments than it has is an error."""
    try:
        return channel.ask(f"{kind}_declare", name, passive=True)
    except Refused as refusal:
        if refusal.code != 404 or f"no {kind} " not in str(refusal):  # a queue whose node is down is a 404 too
            raise
    channel.reopen()
    return None


def exchange_exists(channel: Channel) -> bool:
    """Raises Down if it is missing and not ours to create."""
    queue = channel.queue
    found = find(channel, "exchange", queue.exchange) is not None
    if not (found or queue.exchange_type):
        raise Down(channel.line(f"there is no exchange {queue.exchange!r}; set exchange_type to have it created"))
    return found


def missing(channel: Channel) -> Down:
    return Down(channel.line(f"there is no queue {channel.queue.name!r}"))


def ensure_exchange(channel: Channel) -> None:
    queue = channel.queue
    if queue.exchange and not exchange_exists(channel):
        channel.ask("exchange_declare", queue.exchange, queue.exchange_type, durable=True)


def creation_arguments(channel: Channel) -> dict[str, Any]:
    """The arguments with which a missing queue is created."""
    queue = channel.queue
    arguments: dict[str, Any] = {"x-queue-type": queue.queue_type}
    if queue.queue_type == "quorum":
        arguments["x-delivery-limit"] = -1
    if queue.arguments.keys() & {"x-max-length", "x-max-length-bytes"}:
        arguments["x-overflow"] = "reject-publish"  # the default drops the oldest
    arguments |= queue.arguments
    # RabbitMQ 4 has a limit by default, and -1 lifts it. RabbitMQ 3 has none by default, and reads -1 as 0.
    if channel.link.version < (4,) and isinstance(limit := arguments.get("x-delivery-limit"), int) and limit < 0:
        del arguments["x-delivery-limit"]
    return arguments


def ensure_queue(channel: Channel) -> None:
    queue = channel.queue
    if find(channel, "queue", queue.name):
        return
    if not queue.create:
        raise missing(channel)
    channel.ask("queue_declare", queue.name, durable=True, arguments=creation_arguments(channel))


def probe(queue: RabbitMQQueue) -> int | None:
    with closing(Channel(queue, "consumer")) as channel:
        channel.reopen()
        if queue.exchange:
            exchange_exists(channel)
        if queue.name and (found := find(channel, "queue", queue.name)):
            return int(found.message_count)
        if queue.is_direct and not queue.create:
            raise missing(channel)
        return 0 if queue.is_direct else None


def lock_name(queue: RabbitMQQueue) -> str:
    return queue.name.encode()[: 255 - len(LOCK_SUFFIX)].decode(errors="ignore") + LOCK_SUFFIX


def lock(channel: Channel) -> bool:
    """Takes the queue's lock until the channel closes. False if another channel has it.

    Quorum queues ignore a consumer's exclusive flag, so the lock is an empty temporary queue that we consume.
    """
    name, arguments = lock_name(channel.queue), {"x-queue-type": "classic"}
    refusal = channel.refusal("queue_declare", name, exclusive=True, auto_delete=True, arguments=arguments)
    refusal = refusal or channel.refusal("basic_consume", name, ignore, exclusive=True)
    if refusal and refusal.code not in (404, 405) and "exclusive use" not in str(refusal):
        raise refusal
    return refusal is None
