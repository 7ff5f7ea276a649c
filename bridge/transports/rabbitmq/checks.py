"""What `check --connect` tries: each right that a rule will need, with requests that change nothing."""

import uuid
from collections.abc import Callable
from contextlib import closing
from typing import Any

from bridge.errors import BridgeError
from bridge.transports.rabbitmq import RabbitMQQueue, declared
from bridge.transports.rabbitmq.link import Channel, Refused
from bridge.transports.rabbitmq.queues import creation_arguments, exchange_exists, find, ignore, lock_name, missing

# RabbitMQ checks the rights for a declaration before its arguments, so one with an invalid argument tries the rights
# and creates nothing. It checks this argument of a queue after the others, which are thereby tried as well.
_INVALID_FOR_QUEUE = "x-queue-leader-locator"
_INVALID_FOR_EXCHANGE = "alternate-exchange"


def check_source(queue: RabbitMQQueue, exclusive: bool) -> list[str]:
    with closing(Channel(queue, "consumer")) as channel:
        channel.reopen()
        exists = _try_queue(channel)
        if not exists:
            _try_reading(channel, queue.name)
        elif declared.queue_type(channel) == "stream":
            raise BridgeError(channel.line(f"{queue.name!r} is a stream, which cannot be a source"))
        if queue.exchange:
            _try_exchange(channel)
            for key in queue.binding_keys or [queue.route]:
                # Unbinding needs the same rights as binding, and no binding has these arguments.
                refusal = channel.refusal("queue_unbind", queue.name, queue.exchange, key, {uuid.uuid4().hex: True})
                _raise_unless_missing(refusal)
        if exclusive:
            _try_creating(channel, lock_name(queue), {})
            _try_reading(channel, lock_name(queue))
        return _queue_warnings(channel, exists)


def check_destination(queue: RabbitMQQueue) -> list[str]:
    with closing(Channel(queue, "publisher")) as channel:
        channel.reopen()
        warnings = []
        if queue.is_direct:
            warnings = _queue_warnings(channel, _try_queue(channel))
        elif queue.exchange:
            warnings = _exchange_warnings(channel) if _try_exchange(channel) else []
        elif not queue.is_templated and not find(channel, "queue", queue.route):
            raise BridgeError(channel.line(f"there is no queue {queue.route!r} for the routing key"))
        _try_publishing(channel)
        return warnings


def _raise_unless_missing(refusal: Refused | None) -> None:
    """The broker says that something is missing only to a login that has the right to it."""
    if refusal and refusal.code != 404:
        raise refusal


def _try_queue(channel: Channel) -> bool:
    """Returns whether the queue exists. Raises if it does not and cannot be created."""
    if find(channel, "queue", channel.queue.name):
        return True
    if not channel.queue.create:
        raise missing(channel)
    _try_creating(channel, channel.queue.name, creation_arguments(channel))
    return False


def _try_creating(channel: Channel, name: str, arguments: dict[str, Any]) -> None:
    refusal = channel.refusal("queue_declare", name, durable=True, arguments=arguments | {_INVALID_FOR_QUEUE: 0})
    # A lock that a running rule holds is refused for being in use, or for being temporary.
    if refusal and refusal.code != 405 and not any(word in str(refusal) for word in (_INVALID_FOR_QUEUE, "inequiv")):
        raise refusal


def _try_exchange(channel: Channel) -> bool:
    """As `_try_queue`."""
    if exchange_exists(channel):
        return True
    queue, invalid = channel.queue, {_INVALID_FOR_EXCHANGE: 0}
    refusal = channel.refusal("exchange_declare", queue.exchange, queue.exchange_type, durable=True, arguments=invalid)
    if refusal and _INVALID_FOR_EXCHANGE not in str(refusal):
        raise refusal
    return False


def _try_reading(channel: Channel, name: str) -> None:
    """For a queue that is missing or a lock. The consumer's argument fits neither, so it never starts."""
    refusal = channel.refusal("basic_consume", name, ignore, arguments={"x-stream-offset": "first"})
    if refusal and refusal.code == 403:
        raise refusal


def _try_publishing(channel: Channel) -> None:
    """In a transaction that is rolled back. The broker checks the right at once, and routes only on a commit."""
    queue = channel.queue

    def publish(reply: Callable[[Any], None]) -> None:
        channel.raw.basic_publish(queue.exchange, "" if queue.is_templated else queue.route, b"")
        channel.raw.tx_rollback(reply)

    channel.ask("tx_select")
    try:
        channel.wait(publish)
    except Refused as refusal:
        if not (queue.is_templated and "access to topic" in str(refusal)):  # each message will have its own key
            _raise_unless_missing(refusal)


def _queue_warnings(channel: Channel, exists: bool) -> list[str]:
    settings = declared.queue_settings(channel) if exists else creation_arguments(channel)
    first_return = declared.first_return_warning(channel, settings)
    if settings is None:
        risks = ["does not show this login its arguments, so a length limit or a TTL would go unnoticed"]
    else:
        risks = _risks(settings)
    lines = [first_return] if first_return else []
    return [channel.line(line) for line in lines + [f"queue {channel.queue.name!r} {risk}" for risk in risks]]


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
        channel.line(
            f"exchange {channel.queue.exchange!r} passes what it cannot route to the alternate exchange {alternate!r}, "
            "and a message that reaches a queue there counts as delivered"
        )
    ]
