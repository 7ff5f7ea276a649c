"""What a name in a filter stands for."""

import re
from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from difflib import get_close_matches
from operator import attrgetter
from typing import Any

from bridge.message import Message, to_millis

Evaluate = Callable[[Message], Any]  # None stands for NULL, and for SQL's truth value "unknown"

JMS_FIELDS = {
    "JMSMessageID": "id",
    "JMSCorrelationID": "correlation_id",
    "JMSReplyTo": "reply_to",
    "JMSType": "type",
    "JMSPriority": "priority",
    "JMSTimestamp": "timestamp",
    "JMSExpiration": "expires_at",
    "JMSXGroupID": "group",
    "JMSXGroupSeq": "group_seq",
    "JMSXDeliveryCount": "attempt",
    # Artemis has names of its own for the filters in its configuration.
    "AMQPriority": "priority",
    "AMQTimestamp": "timestamp",
    "AMQExpiration": "expires_at",
    "AMQGroupID": "group",
}
# In JMS these headers are numbers that cannot be null, so a broker has these values where the producer set none.
_UNSET = {"priority": 4, "timestamp": 0, "expires_at": 0, "group_seq": 0}
JMS_DEFAULTS = {name: _UNSET[field] for name, field in JMS_FIELDS.items() if field in _UNSET}
ADDRESSES = ("JMSDestination", "JMSReplyTo")

# These names hide a parameter of the same name, unless their value is NULL.
_BEFORE_PARAMETERS: dict[str, Evaluate] = {
    **{name: attrgetter(field) for name, field in JMS_FIELDS.items()},
    "OriginalQueueName": lambda message: message.origin and message.origin.queue,
    "OriginalUniqueID": lambda message: message.origin and message.origin.id,
    "JMSDestination": lambda message: message.origin and message.origin.destination,
}
# These names are used only if the message has no parameter of the same name.
_AFTER_PARAMETERS: dict[str, Evaluate] = {
    **{field: attrgetter(field) for field in (*JMS_FIELDS.values(), "content_type", "content_encoding")},
    **{field: attrgetter(field) for field in ("hops", "is_text")},
    # The transports turn headers of these names into fields, so they are seldom among the parameters.
    **{
        header: attrgetter(header.replace("-", "_"))
        for header in ("content-type", "content-encoding", "correlation-id", "reply-to")
    },
}
_NOT_KEPT = re.compile(r"JMS(DeliveryMode|Redelivered|DeliveryTime|ActiveMQ\w+|XProducerTXID)|AMQ(Durable|Size)")
_COMPARABLE_TYPES = frozenset({str, int, bool, type(None)})


def problem_with(name: str, *, is_quoted: bool) -> str | None:
    """Why the name would be NULL for every message, which would make the filter discard them all."""
    if _NOT_KEPT.fullmatch(name):
        return f"the bridge does not keep {name}"
    if name.startswith(("body.", "parameters.")):
        return "a filter cannot see the body's JSON, and names a parameter without parameters. in front"
    if is_quoted or name == "body" or name in _BEFORE_PARAMETERS:
        return None
    if re.fullmatch(r"\$[A-Z][A-Z0-9_]+", name):
        return f'{name} is not filled in inside a filter (write "{name}" for a parameter of that name)'
    known = {word.lower(): word for word in (*_BEFORE_PARAMETERS, "body")}
    # JMS reserves the names that start with JMS, other than JMSX and JMS_, for its own headers.
    if name.lower() in known or re.match(r"JMS[^X_]", name):
        close = get_close_matches(name.lower(), known, 1, 0)[0]
        return f'{name} is not known (write {known[close]}, or "{name}" for a parameter of that name)'
    return None


def reader(name: str) -> Evaluate:
    before, after, default = _BEFORE_PARAMETERS.get(name), _AFTER_PARAMETERS.get(name), JMS_DEFAULTS.get(name)

    def read(message: Message) -> Any:
        value = before(message) if before else None
        if value is None:
            value = message.parameters.get(name, after(message) if after else default)
        return value if type(value) in _COMPARABLE_TYPES else _comparable(value)

    return read


def body_reader(*, as_text: bool) -> Evaluate:
    """The body, unless a parameter is named "body". A test for NULL needs no text, so it works on any bytes."""
    parameter = reader("body")

    def read(message: Message) -> Any:
        if "body" in message.parameters:
            return parameter(message)
        return message.text() if as_text and message.body is not None else message.body

    return read


def jms_address(address: Any) -> Any:
    """The address as a JMS broker writes it: "/topic/T" is "topic://T", and a bare "Q" is "queue://Q"."""
    if not isinstance(address, str) or "://" in address:
        return address
    stomp = re.match(r"/(?:remote-)?((?:temp-)?(?:queue|topic))/", address)
    return f"{stomp[1]}://{address[stomp.end() :]}" if stomp else f"queue://{address}"


def _comparable(value: Any) -> Any:
    if isinstance(value, float):
        return Decimal(repr(float(value)))
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, str | int):  # an enum, in a message that is posted from Python
        return str.__str__(value) if isinstance(value, str) else int(value)
    return to_millis(value) if isinstance(value, datetime) and value.tzinfo else value
