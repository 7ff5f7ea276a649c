"""What `check --connect` tries: each right that a rule will need, with requests that change nothing.

The broker answers NOT_FOUND only to a login that has the right, so that answer passes.
"""

import uuid
from typing import Any

from pika.spec import ACCESS_REFUSED, NOT_FOUND, RESOURCE_LOCKED

from bridge.errors import BridgeError
from bridge.transports.context import TransportContext
from bridge.transports.rabbitmq import declared, queues
from bridge.transports.rabbitmq.channel import Channel, ChannelError, Reply, ignore, open_channel
from bridge.transports.rabbitmq.settings import RabbitMQSettings

# RabbitMQ checks the rights for a declaration before its arguments, so one with an invalid argument tries the rights
# and creates nothing. It checks this argument of a queue after the others, which are thereby tried as well.
_INVALID_FOR_QUEUE = "x-queue-leader-locator"
_INVALID_FOR_EXCHANGE = "alternate-exchange"


def probe(queue: RabbitMQSettings, context: TransportContext) -> int | None:
    with open_channel(queue, context, "consumer") as channel:
        if queue.exchange:
            queues.exchange_exists(channel)
        if queue.name and (found := queues.find(channel, "queue", queue.name)):
            return int(found.message_count)
        if queue.is_direct and not queue.create:
            raise queues.missing(channel)
        return 0 if queue.is_direct else None


def check_source(queue: RabbitMQSettings, context: TransportContext) -> list[str]:
    with open_channel(queue, context, "consumer") as channel:
        exists = _try_queue(channel)
        if not exists:
            _try_reading(channel, queue.name)
        elif declared.queue_type(channel) == "stream":
            raise BridgeError(channel.explain(f"{queue.name!r} is a stream, which cannot be a source"))
        if queue.exchange:
            _try_exchange(channel)
            for key in queue.bindings:
                # Unbinding needs the same rights as binding, and no binding has these arguments.
                unique = {uuid.uuid4().hex: True}
                channel.attempt("queue_unbind", queue.name, queue.exchange, key, unique, expect=[NOT_FOUND])
        if context.exclusive:
            _try_creating(channel, queues.lock_name(queue), {})
            _try_reading(channel, queues.lock_name(queue))
        return _queue_warnings(channel, exists)


def check_destination(queue: RabbitMQSettings, context: TransportContext) -> list[str]:
    with open_channel(queue, context, "publisher") as channel:
        warnings = []
        if queue.is_direct:
            warnings = _queue_warnings(channel, _try_queue(channel))
        elif queue.exchange:
            warnings = _exchange_warnings(channel) if _try_exchange(channel) else []
        elif not queue.is_templated and not queues.find(channel, "queue", queue.route):
            raise BridgeError(channel.explain(f"there is no queue {queue.route!r} for the routing key"))
        _try_publishing(channel)
        return warnings


def _try_queue(channel: Channel) -> bool:
    """Returns whether the queue exists. Raises if it does not and cannot be created."""
    if queues.queue_exists(channel):
        return True
    _try_creating(channel, channel.queue.name, queues.creation_arguments(channel))
    return False


def _try_creating(channel: Channel, name: str, arguments: dict[str, Any]) -> None:
    expect = _INVALID_FOR_QUEUE, RESOURCE_LOCKED, "inequiv"  # a running rule's lock is in use, and is not durable
    channel.attempt("queue_declare", name, durable=True, arguments=arguments | {_INVALID_FOR_QUEUE: 0}, expect=expect)


def _try_exchange(channel: Channel) -> bool:
    """Returns whether the exchange exists. Raises if it does not and cannot be created."""
    if queues.exchange_exists(channel):
        return True
    name, kind, invalid = channel.queue.exchange, channel.queue.exchange_type, _INVALID_FOR_EXCHANGE
    channel.attempt("exchange_declare", name, kind, durable=True, arguments={invalid: 0}, expect=[invalid])
    return False


def _try_reading(channel: Channel, name: str) -> None:
    """Tries the right to read a missing queue or a lock. The consumer never starts: its argument fits only a stream."""
    refusal = channel.attempt("basic_consume", name, ignore, arguments={"x-stream-offset": "first"})
    if refusal and refusal.code == ACCESS_REFUSED:
        raise refusal


def _try_publishing(channel: Channel) -> None:
    """Publishes in a transaction and rolls it back. The broker checks the right at once, but routes on a commit."""
    queue = channel.queue

    def publish(reply: Reply) -> None:
        channel.raw.basic_publish(queue.exchange, "" if queue.is_templated else queue.route, b"")
        channel.raw.tx_rollback(reply)

    channel.request("tx_select")
    try:
        channel.wait(publish)
    except ChannelError as refusal:
        is_about_key = queue.is_templated and "access to topic" in str(refusal)  # each message will have its own key
        if refusal.code != NOT_FOUND and not is_about_key:
            raise


def _queue_warnings(channel: Channel, exists: bool) -> list[str]:
    settings = declared.queue_settings(channel) if exists else queues.creation_arguments(channel)
    first_return = declared.first_return_warning(channel, settings)
    if settings is None:
        risks = ["does not show this login its arguments, so a length limit or a TTL would go unnoticed"]
    else:
        risks = _risks(settings)
    lines = [first_return] if first_return else []
    return [channel.explain(line) for line in lines + [f"queue {channel.queue.name!r} {risk}" for risk in risks]]


def _risks(settings: dict[str, Any]) -> list[str]:
    def shown(*names: str) -> str:
        return ", ".join(f"{name} = {settings[name]}" for name in names if name in settings)

    kind, overflow = settings.get("x-queue-type"), settings.get("x-overflow")
    refuses = overflow == "reject-publish" or (overflow == "reject-publish-dlx" and kind != "quorum")
    drops = "dead-letters" if "x-dead-letter-exchange" in settings else "drops"
    length, age = shown("x-max-length", "x-max-length-bytes"), shown("x-message-ttl", "x-max-age")
    limit = settings.get("x-delivery-limit")
    checks = (
        (settings.get("durable") is False, "is transient, so a restart of the broker loses its messages"),
        (settings.get("auto_delete"), "is deleted with its messages when its last consumer leaves (auto-delete)"),
        ("x-expires" in settings, f"is deleted with its messages when it goes unused ({shown('x-expires')})"),
        (length and not refuses, f"{drops} its oldest message when it is full ({length})"),
        (age, f"{drops} a message that has waited too long ({age})"),
        (
            isinstance(limit, int) and limit > 0,
            f"{drops} a message that is returned too often (x-delivery-limit = {limit})",
        ),
    )
    return [risk for found, risk in checks if found]


def _exchange_warnings(channel: Channel) -> list[str]:
    alternate = (declared.exchange_settings(channel) or {}).get("alternate-exchange")
    if alternate is None:
        return []
    return [
        channel.explain(
            f"exchange {channel.queue.exchange!r} passes what it cannot route to the alternate exchange {alternate!r}, "
            "and a message that reaches a queue there counts as delivered"
        )
    ]
