"""The message and its JSON form."""

from base64 import b64decode, b64encode
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from types import NoneType
from typing import Any

import msgspec

from bridge.common import values
from bridge.common.body import MAX_BODY as MAX_BODY
from bridge.common.body import Encoding, declared, without_charset

MAX_PARAMETERS = 1000
MAX_NESTING = 32
MAX_DIGITS = 4000  # Python refuses to write or read an integer of much more
_TOO_LONG = 10**MAX_DIGITS

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MILLISECOND = timedelta(milliseconds=1)
_JSON_BODIES = (dict, list, tuple, int, float, Decimal)
_encode_body = msgspec.json.Encoder(decimal_format="number").encode


class Origin(msgspec.Struct, frozen=True, gc=False):
    """Where a message first entered the bridge: the queue's config name, and its id and address there."""

    queue: str
    id: str | None = None
    destination: str | None = None


class Failure(msgspec.Struct, frozen=True, gc=False):
    rule: str
    error: str
    attempts: int
    at: datetime


class Message(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """Text that a broker gave as bytes other than UTF-8 (a Kafka key, say) is held with "surrogateescape"."""

    body: bytes | None = b""  # None is a Kafka tombstone
    parameters: dict[str, Any] = {}
    id: str | None = None
    correlation_id: str | None = None
    reply_to: str | None = None
    type: str | None = None
    content_type: str | None = None
    content_encoding: str | None = None
    priority: int | None = None
    timestamp: datetime | None = None
    expires_at: datetime | None = None
    group: str | None = None
    group_seq: int | None = None
    is_text: bool = False  # a JMS TextMessage rather than a BytesMessage
    extras: dict[str, Any] = {}  # properties that only one transport has, such as "amqp.app_id"
    attempt: int = 1
    hops: int = 0  # copies so far, so that a cycle ends
    origin: Origin | None = None
    failure: Failure | None = None

    def __post_init__(self) -> None:
        body: object = self.body
        if type(body) is bytes:
            return
        if isinstance(body, str):
            self.body, self.is_text = body.encode(), True
        elif isinstance(body, bytes | bytearray | memoryview):
            self.body = bytes(body)
        elif isinstance(body, _JSON_BODIES):
            self.body, self.is_text = _write_json(body), True
            self.content_type = self.content_type or "application/json"

    def text(self) -> str:
        """The body, decompressed and decoded as the message declares. Raises ValueError."""
        return encoding_of(self).text(self.body or b"")

    def json(self) -> Any:
        """The body's JSON value, which is None for a tombstone. Raises ValueError."""
        return None if self.body is None else msgspec.json.decode(encoding_of(self).utf8(self.body))

    def replace(self, **changes: Any) -> "Message":
        """A changed copy. A new body given as text or JSON does not inherit the old one's compression or charset."""
        body = changes.get("body")
        if not isinstance(body, (str, bytearray, memoryview, *_JSON_BODIES)):
            return msgspec.structs.replace(self, **changes)
        fields = msgspec.structs.asdict(self)
        if not isinstance(body, bytearray | memoryview):
            fields |= plain_declaration(self)
            if not isinstance(body, str) and "json" not in (self.content_type or "").lower():
                fields["content_type"] = None
        return Message(**fields | changes)


_TEXT_FIELDS = ("id", "correlation_id", "reply_to", "type", "content_type", "content_encoding", "group")
_KINDS: dict[str, type] = {
    **dict.fromkeys(_TEXT_FIELDS, str),
    **dict.fromkeys(("priority", "group_seq", "attempt", "hops"), int),
    **dict.fromkeys(("timestamp", "expires_at"), datetime),
    **{"body": bytes, "is_text": bool, "parameters": dict, "extras": dict, "origin": Origin, "failure": Failure},
}
_NEVER_NONE = frozenset({"parameters", "extras", "is_text", "attempt", "hops"})
_SCALARS = frozenset({str, int, bool, float, bytes, NoneType})
_AS_THEY_ARE = frozenset({int, bool, NoneType})  # in the JSON form


def encoding_of(message: Message) -> Encoding:
    return declared(message.content_type, message.content_encoding, message.is_text)


def plain_declaration(message: Message) -> dict[str, Any]:
    """The changes that make the message's fields true of a new body in uncompressed UTF-8."""
    if encoding_of(message).is_plain:
        return {}
    return {"content_type": without_charset(message.content_type), "content_encoding": None}


def _write_json(content: Any) -> bytes:
    try:
        body = _encode_body(content)
        if (
            b"null" in body or b"NaN" in body or b"Infinity" in body
        ):  # msgspec writes a float that is not finite as null
            _check_finite(content)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the body cannot be written as JSON: {error}") from None
    return body


def _check_finite(value: Any) -> None:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _check_finite(item)
    elif isinstance(value, float | Decimal) and not Decimal(value).is_finite():
        raise ValueError(f"JSON has no number {value}")


def from_millis(millis: int) -> datetime:
    return EPOCH + MILLISECOND * millis


def to_millis(time: datetime) -> int:
    return (time - EPOCH) // MILLISECOND


def validate(message: Message) -> None:
    """Raises ValueError unless a message made by a user's code is well typed and within the limits."""
    if not isinstance(message, Message):
        raise ValueError(f"expected a Message, not {type(message).__name__}")
    _check_types(*map(type, msgspec.structs.astuple(message)))
    if message.timestamp or message.expires_at:
        _check_zone("timestamp", message.timestamp)
        _check_zone("expires_at", message.expires_at)
    if origin := message.origin:
        _check_type("origin.queue", type(origin.queue), str)
        if type(origin.id) not in (str, NoneType) or type(origin.destination) not in (str, NoneType):
            raise ValueError("origin.id and origin.destination must be str or None")
    for number in (message.priority, message.group_seq, message.hops):
        if number:
            _check_value(number, 1)
    if message.body and len(message.body) > MAX_BODY:
        raise ValueError(f"the body has {len(message.body):,} bytes; the limit is {MAX_BODY >> 20} MiB")
    if len(message.parameters) > MAX_PARAMETERS:
        raise ValueError(f"{len(message.parameters):,} parameters; the limit is {MAX_PARAMETERS:,}")
    for name, value in (*message.parameters.items(), *message.extras.items()):
        if not isinstance(name, str):
            raise ValueError(f"parameter name {name!r} is not text")
        if type(value) not in _SCALARS or (type(value) is int and abs(value) >= _TOO_LONG):
            try:
                _check_value(value, 1)
            except ValueError as error:
                raise ValueError(f"parameter {name!r}: {error}") from None


@lru_cache(256)  # messages come in few shapes
def _check_types(*types: type) -> None:
    for name, given in zip(Message.__struct_fields__, types, strict=False):
        if given is not NoneType or name in _NEVER_NONE:
            _check_type(name, given, _KINDS[name])


def _check_type(name: str, given: type, kind: type) -> None:
    if not issubclass(given, kind) or (kind is int and given is bool):
        raise ValueError(f"{name} must be {kind.__name__}, not {given.__name__}")
    if given is not kind and kind in (str, int, datetime) and not issubclass(given, Enum):  # msgspec cannot write it
        raise ValueError(f"{name} must be a plain {kind.__name__}, not {given.__name__}")


def _check_zone(name: str, time: datetime | None) -> None:
    if time and time.tzinfo is None:
        raise ValueError(f"{name} needs a time zone")
    if time and (offset := time.utcoffset()) and offset % timedelta(minutes=1):
        raise ValueError(f"{name} has a time zone that is not whole minutes from UTC")


def _check_value(value: Any, depth: int) -> None:
    if isinstance(value, int) and abs(value) >= _TOO_LONG:
        raise ValueError(f"an integer has more than the limit of {MAX_DIGITS:,} digits")
    if not isinstance(value, dict | list | tuple):
        values.tag(value)
    elif depth > MAX_NESTING:
        raise ValueError(f"nested deeper than the limit of {MAX_NESTING} levels")
    else:
        for item in value.values() if isinstance(value, dict) else value:
            _check_value(item, depth + 1)


def field_to_json(value: Any) -> Any:
    """One field of a message in the JSON form."""
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, (Origin, Failure)):
        return {name: field_to_json(getattr(value, name)) for name in value.__struct_fields__}
    return values.tag(value)


def field_from_json(name: str, value: Any) -> Any:
    """Undoes `field_to_json`; raises ValueError for an unknown name or a wrong type."""
    kind = _KINDS.get(name)
    if kind is None:
        raise ValueError(f"unknown field {name!r}; a message has {', '.join(Message.__struct_fields__)}")
    if (value is None and name not in _NEVER_NONE) or (type(value) is kind and kind in (str, int, bool)):
        return value
    try:
        value = values.untag(value)
        if kind in (datetime, Origin, Failure):
            value = msgspec.convert(value, kind)
    except (msgspec.ValidationError, ValueError) as error:
        raise ValueError(f"{name}: {error}") from None
    _check_type(name, type(value), kind)
    if kind is datetime:
        _check_zone(name, value)
    elif kind is dict and not all(isinstance(key, str) for key in value):
        raise ValueError(f"{name} has a name that is not text")
    return value


def to_json(message: Message) -> dict[str, Any]:
    """The JSON form: what `peek --json` prints and `post --jsonl` reads."""
    form: dict[str, Any]
    try:
        form = {"body": None if message.body is None else message.body.decode()}
    except UnicodeDecodeError:
        form = {"body_base64": b64encode(message.body or b"").decode()}
    for name in Message.__struct_fields__[1:]:
        value = getattr(message, name)
        form[name] = value if type(value) in _AS_THEY_ARE else field_to_json(value)
    return form


def from_json(form: Any) -> Message:
    """Raises ValueError with the cause. A `body` that is an object, list or number is taken as a JSON body."""
    if not isinstance(form, dict):
        raise ValueError('a message is a JSON object such as {"body": "text", "parameters": {"n": 1}}')
    fields = dict(form)
    message = Message()
    if "body_base64" in fields:
        if "body" in fields:
            raise ValueError("give body or body_base64, not both")
        try:
            message.body = b64decode(fields.pop("body_base64"), validate=True)
        except (ValueError, TypeError):
            raise ValueError("body_base64 is not base64") from None
    elif isinstance(body := fields.pop("body", ""), str):
        message.body, message.is_text = body.encode(), "body" in form
    elif body is None:
        message.body = None
    else:
        message.body, message.is_text, message.content_type = _write_json(body), True, "application/json"
    for name, value in fields.items():
        if value is not None:
            setattr(message, name, field_from_json(name, value))
    return message
