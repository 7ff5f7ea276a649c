"""Finds and creates queues and exchanges, and locks a queue for one reader."""

from typing import Any

from pika.spec import NOT_FOUND, RESOURCE_LOCKED

from bridge.errors import Down
from bridge.transports.rabbitmq.channel import Channel, ChannelError, ignore
from bridge.transports.rabbitmq.settings import RabbitMQSettings

LOCK_SUFFIX = ".bridge-lock"


def find(channel: Channel, kind: str, name: str) -> Any:
    """The broker's answer about a queue or an exchange, or None if there is none of that name. Creates nothing."""
    try:
        return channel.request(f"{kind}_declare", name, passive=True)
    except ChannelError as refusal:
        if refusal.code != NOT_FOUND or f"no {kind} " not in str(refusal):  # the code also means that a node is down
            raise
    channel.open()
    return None


def exchange_exists(channel: Channel) -> bool:
    """Raises Down if the exchange is missing and not ours to create."""
    queue = channel.queue
    found = find(channel, "exchange", queue.exchange) is not None
    if not (found or queue.exchange_type):
        raise Down(channel.explain(f"there is no exchange {queue.exchange!r}; set exchange_type to have it created"))
    return found


def missing(channel: Channel) -> Down:
    return Down(channel.explain(f"there is no queue {channel.queue.name!r}"))


def queue_exists(channel: Channel) -> bool:
    """Raises Down if the queue is missing and not ours to create."""
    found = find(channel, "queue", channel.queue.name) is not None
    if not (found or channel.queue.create):
        raise missing(channel)
    return found


def ensure_exchange(channel: Channel) -> None:
    queue = channel.queue
    if queue.exchange and not exchange_exists(channel):
        channel.request("exchange_declare", queue.exchange, queue.exchange_type, durable=True)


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
    if channel.connection.version < (4,) and isinstance(limit := arguments.get("x-delivery-limit"), int) and limit < 0:
        del arguments["x-delivery-limit"]
    return arguments


def ensure_queue(channel: Channel) -> None:
    if not queue_exists(channel):
        channel.request("queue_declare", channel.queue.name, durable=True, arguments=creation_arguments(channel))


def lock_name(queue: RabbitMQSettings) -> str:
    return queue.name.encode()[: 255 - len(LOCK_SUFFIX)].decode(errors="ignore") + LOCK_SUFFIX


def lock(channel: Channel) -> bool:
    """Takes the queue's lock until the channel closes. False if another channel has it.

    Quorum queues ignore a consumer's exclusive flag, so the lock is an empty temporary queue that we consume.
    """
    name, classic = lock_name(channel.queue), {"x-queue-type": "classic"}
    taken = NOT_FOUND, RESOURCE_LOCKED, "exclusive use"
    return not (
        channel.attempt("queue_declare", name, exclusive=True, auto_delete=True, arguments=classic, expect=taken)
        or channel.attempt("basic_consume", name, ignore, exclusive=True, expect=taken)
    )
