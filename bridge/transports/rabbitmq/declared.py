"""Learns how a queue or an exchange was declared.

AMQP has no question for that, but RabbitMQ names a setting's value when it refuses a request that contradicts it.
It never shows what a policy sets.
"""

import re
from typing import Any

from pika.spec import PRECONDITION_FAILED

from bridge.common import log
from bridge.transports.rabbitmq.channel import Channel, ignore
from bridge.transports.rabbitmq.queues import creation_arguments

MAX_SETTINGS = 30

_DIFFERENCE = re.compile(
    r"inequivalent arg '(?P<name>[\w-]+)' for .* but current is "
    r"(?:none|'(?P<plain>.*)'|the value '(?P<value>.*)' of type '(?P<type>\w+)')$"
)
_OPTIONS = {"durable": "durable", "auto_delete": "auto_delete", "internal": "internal", "type": "exchange_type"}


def queue_type(channel: Channel) -> str | None:
    """Returns "classic", "quorum" or "stream", or None if the broker does not say. Needs the right to read."""
    refusal = channel.attempt("basic_consume", channel.queue.name, ignore, arguments={"x-stream-offset": "first"})
    if refusal is None:  # only a server other than RabbitMQ accepts this consumer
        channel.open()
        return None
    if refusal.code != PRECONDITION_FAILED:
        raise refusal
    if "prefetch count is not set" in str(refusal):  # the argument fits a stream, which then misses a prefetch
        return "stream"
    named = re.search(r"rabbit_(classic|quorum)_queue$", str(refusal))
    return named and named[1]


def queue_settings(channel: Channel) -> dict[str, Any] | None:
    """The arguments of a queue that exists, with "durable" and "auto_delete". None without the right to configure."""
    guess = {"durable": True, "auto_delete": False, **creation_arguments(channel)}
    return _settings(channel, "queue_declare", channel.queue.name, guess)


def exchange_settings(channel: Channel) -> dict[str, Any] | None:
    """As `queue_settings`, for an exchange that exists."""
    guess = {"type": channel.queue.exchange_type or "topic", "durable": True, "auto_delete": False}
    return _settings(channel, "exchange_declare", channel.queue.exchange, guess)


def _settings(channel: Channel, method: str, name: str, settings: dict[str, Any]) -> dict[str, Any] | None:
    """Declares the queue or exchange again, and corrects one setting after each refusal until none comes."""
    for _ in range(MAX_SETTINGS):
        options = {_OPTIONS[key]: value for key, value in settings.items() if key in _OPTIONS}
        arguments = {key: value for key, value in settings.items() if key not in _OPTIONS}
        refusal = channel.attempt(method, name, arguments=arguments, **options)
        if refusal is None:
            return settings
        difference = _DIFFERENCE.search(str(refusal))
        if not difference or settings.get(difference["name"]) == (value := _value(difference)):
            break
        settings = {key: known for key, known in (settings | {difference["name"]: value}).items() if known is not None}
    return None


def _value(difference: re.Match[str]) -> str | int | bool | None:
    text = difference["plain"] if difference["value"] is None else difference["value"]
    if text is None or difference["type"] == "longstr":
        return text
    return int(text) if re.fullmatch(r"-?\d+", text) else {"true": True, "false": False}.get(text, text)


def first_return_warning(channel: Channel, settings: dict[str, Any] | None) -> str | None:
    """A warning if the queue discards every message that a consumer fetches and does not acknowledge."""
    queue, is_old = channel.queue, channel.connection.version < (4,)
    limit = (settings or {}).get("x-delivery-limit")
    if limit == 0 or (is_old and isinstance(limit, int) and limit < 0):
        reading = ", which means no limit only from RabbitMQ 4.0 on" if limit else ""
        cause = f"has x-delivery-limit = {limit}{reading}"
    elif settings is None and is_old and queue.create and queue.queue_type == "quorum":
        cause = "may have x-delivery-limit = -1 from queue-bridge 0.1.0 (set create = false if it has not)"
    else:
        return None
    return (
        f"queue {queue.name!r} {cause}, so the broker discards a message the first time that any consumer returns it; "
        "drain the queue, delete it, and let the bridge create it again"
    )


def warn_of_first_return(channel: Channel, settings: dict[str, Any] | None) -> bool:
    """Logs `first_return_warning`, and returns whether there is one."""
    if warning := first_return_warning(channel, settings):
        log.warning(channel.explain(warning))
    return bool(warning)
