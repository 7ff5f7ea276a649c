"""A message as AMQP properties, and back. docs/transports.md has the table of where each field goes."""

import struct
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from operator import attrgetter
from typing import Any

from bridge.errors import Reject
from bridge.message import MILLISECOND, Message, Origin, from_millis
from bridge.transports.kit import envelope
from bridge.transports.kit.headers import NO_FORM, HeaderRules, NoForm
from bridge.transports.rabbitmq import frames, properties
from bridge.transports.rabbitmq.properties import FLAGS, LAST_SECOND, short_string, to_bytes, write_value

TYPES = "amqp.types"  # the AMQP type of each number among the headers that has an unusual one
RAW_TIMESTAMP = "amqp.timestamp"  # a timestamp property that is no date, such as one in milliseconds
RAW_HEADERS = "amqp.raw_headers"

_COUNTS = ("x-delivery-count", "x-acquired-count")
_OBEYED = frozenset({"CC", "BCC", "x-death", "x-delay", *_COUNTS})  # the broker acts on these or overwrites them
_TEXTS = ("id", "content_type", "content_encoding", "correlation_id", "reply_to", "type")
_texts_of = attrgetter(*_TEXTS)
_HEADERS, _DELIVERY_MODE = FLAGS["parameters"], FLAGS["delivery_mode"]
_RARE = frozenset({"expiration", "timestamp", "user_id", "app_id", "cluster_id"})
_MAX_TTL = 3650 * 86_400_000  # milliseconds; the broker closes the channel on a longer expiration


def encode(message: Message) -> bytes:
    """The flags and properties of the header frame. Raises Reject if the message has expired."""
    native = {_DELIVERY_MODE: b"\2"}
    carried = []  # the fields that the envelope must carry
    for name, text in zip(_TEXTS, _texts_of(message)):  # noqa: B905
        if text is not None:
            try:
                native[FLAGS[name]] = short_string(to_bytes(text))
            except ValueError:
                carried.append(name)
    if message.reply_to == "amq.rabbitmq.reply-to":  # only the channel that awaits the reply may say this
        del native[FLAGS["reply_to"]]
        carried.append("reply_to")
    if message.priority is not None:
        if not 0 <= (priority := message.priority) <= 255:
            priority = min(max(priority, 0), 255)
            carried.append("priority")
        native[FLAGS["priority"]] = priority.to_bytes()
    if message.timestamp is not None:
        seconds, exact = properties.to_seconds(message.timestamp)
        if 0 <= seconds <= LAST_SECOND:
            native[FLAGS["timestamp"]] = seconds.to_bytes(8)
        if not exact:
            carried.append("timestamp")
    if message.expires_at is not None:
        _encode_expiry(message.expires_at, native)
        carried.append("expires_at")
    if message.group is not None:
        carried.append("group")
    if message.group_seq is not None:
        carried.append("group_seq")
    if message.body is None:
        carried.append("body")
    if message.is_text:
        carried.append("is_text")
    typed: dict[str, bytes] = {}
    if message.extras and not _encode_extras(message, native, typed):
        carried.append("extras")

    headers, kinds, hidden = _RULES.place(message.parameters)
    headers |= typed
    table: list[bytes] = []
    for name, value in headers.items():
        table += (_header_name(name), value)
    for name, text in envelope.seal(message, carried, kinds, hidden).items():
        table += (_envelope_header_start(name, len(text)), text.encode())
    if joined := b"".join(table):
        native[_HEADERS] = len(joined).to_bytes(4) + joined
    return properties.write_properties(native)


@lru_cache(4096)
def _header_name(name: str) -> bytes:
    """Empty for a name that a header cannot have."""
    try:
        return b"" if name in _OBEYED else short_string(to_bytes(name))
    except ValueError:
        return b""


def _header_value(value: Any) -> bytes | NoForm:
    try:
        return write_value(value)
    except ValueError:
        return NO_FORM


_RULES = HeaderRules(lambda name: bool(_header_name(name)), _header_value)


@lru_cache(1024)
def _envelope_header_start(name: str, length: int) -> bytes:
    """What comes before the header's text, which is ASCII. This saves a tenth of the time that `encode` takes."""
    return _header_name(name) + b"S" + length.to_bytes(4)


def _encode_expiry(expires_at: datetime, native: dict[int, bytes]) -> None:
    left = -((datetime.now(UTC) - expires_at) // MILLISECOND)
    if left <= 0:  # the broker would confirm it and drop it
        raise Reject(f"the message expired at {expires_at.isoformat(timespec='seconds')}")
    if left <= _MAX_TTL:
        native[FLAGS["expiration"]] = short_string(b"%d" % left)


def _encode_extras(message: Message, native: dict[int, bytes], typed: dict[str, bytes]) -> bool:
    """Writes the extras that AMQP has a place for, and tells whether that was all of them."""
    placed = 0
    for name, value in message.extras.items():
        with suppress(ValueError, TypeError, KeyError, OverflowError, struct.error):  # then the envelope has it
            if name in ("amqp.app_id", "amqp.cluster_id") and isinstance(value, str):
                native[FLAGS[name[5:]]] = short_string(to_bytes(value))
            elif name == RAW_TIMESTAMP and type(value) is int and value > LAST_SECOND and not message.timestamp:
                native[FLAGS["timestamp"]] = value.to_bytes(8)
            elif name == TYPES and value and isinstance(value, dict):
                for parameter, code in value.items():
                    typed[parameter] = _typed_number(parameter, message.parameters[parameter], code)
            else:
                continue
            placed += 1
    return placed == len(message.extras)


def _typed_number(name: str, number: Any, code: str) -> bytes:
    form = properties.NUMBERS[code]
    raw = form.pack(number)
    (back,) = form.unpack(raw)
    is_exact = back == number and type(back) is type(number)
    if not (is_exact and ord(code) != properties.usual_code(back) and _RULES.allows_name(name)):
        raise ValueError("the type no longer fits the parameter")
    write_value(number)  # refuses an infinity
    return code.encode() + raw


def earlier_deliveries(header: bytes) -> int:
    """How often a quorum queue has delivered a redelivered message before. A classic queue does not count: 0."""
    try:
        headers = properties.read_table(properties.read_properties(header).get("parameters", b""), {})
    except ValueError:
        return 1
    return max([count for name in _COUNTS if type(count := headers.get(name)) is int], default=0)


def decode(content: frames.Content, label: str, queue: str) -> tuple[int, Message, Reject | None]:
    """The delivery tag, the message, and why it is unreadable."""
    method, header, body = content
    tag, redelivered, route = frames.read_delivery(method)
    fields = properties.read_properties(header)
    fields.pop("delivery_mode", None)
    extras: dict[str, Any] = {}
    types: dict[str, str] = {}
    error = None
    try:
        headers = properties.read_table(fields.get("parameters", b""), types)
    except ValueError as cause:
        error = Reject(f"the headers cannot be read ({cause}); their bytes are in extras, as {RAW_HEADERS}")
        headers, types, extras[RAW_HEADERS] = {}, {}, fields["parameters"]
    fields["parameters"] = headers
    # The counts are the broker's notes on this hop, and no part of the message. RabbitMQ 3 also notes a count of 0.
    if redelivered or headers.get("x-delivery-count") == 0:
        for name in _COUNTS:
            headers.pop(name, None)
            types.pop(name, None)
    if types:
        extras[TYPES] = types
    if not _RARE.isdisjoint(fields):
        _decode_rare(fields, extras)
    message = envelope.unseal(Message(body, extras=extras, **fields))
    if "x-death" in headers:
        _note_death(message, headers["x-death"], fields.get("expires_at"))
    if message.origin is None:
        message.origin = Origin(label, message.id, queue)
        if route[0]:
            exchange, key = (raw.decode("utf-8", "surrogateescape") for raw in frames.read_route(route))
            message.extras = {"amqp.exchange": exchange, "amqp.routing_key": key, **message.extras}
    return tag, message, error


def _decode_rare(fields: dict[str, Any], extras: dict[str, Any]) -> None:
    if (seconds := fields.get("timestamp")) is not None:
        if seconds <= LAST_SECOND:
            fields["timestamp"] = from_millis(seconds * 1000)
        else:
            extras[RAW_TIMESTAMP] = fields.pop("timestamp")
    if (ttl := fields.pop("expiration", None)) is not None:
        try:  # AMQP does not say how long the message has waited, so this errs on the late side
            fields["expires_at"] = datetime.now(UTC) + MILLISECOND * int(ttl)
        except (ValueError, OverflowError):
            extras["amqp.expiration"] = ttl
    for name in ("user_id", "app_id", "cluster_id"):
        if name in fields:
            extras[f"amqp.{name}"] = fields.pop(name)


def _note_death(message: Message, deaths: Any, expires_at: datetime | None) -> None:
    """The broker has dead-lettered this message since any envelope was written, which also ends its expiry."""
    earlier = message.parameters["x-death"]
    if earlier is not deaths and isinstance(earlier, list) and isinstance(deaths, list):
        message.parameters["x-death"] = deaths + earlier
    message.expires_at = expires_at
