"""A message as the columns of a row, and back."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
import sqlalchemy as sa

from bridge.common import values
from bridge.errors import Reject
from bridge.message import Message, field_from_json, field_to_json
from bridge.store.schema import automatic_id, messages

_FIELDS = (
    "body",
    "parameters",
    "properties",
    "message_id",
    "correlation_id",
    "content_type",
    "group_key",
)
CONTENT = *_FIELDS, "automatic_id"  # what `content` gives
COLUMNS = *_FIELDS, "origin_id", "ordering_key", "queue"  # what `encode` gives
MAX_KEY = 200  # characters; an index entry has a size limit

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Message).decode
_replace = msgspec.structs.replace
_TEXT = frozenset({str})
_BLANK = Message()
_UNFIT = (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError, msgspec.MsgspecError)
_NO_TABLE: dict[str, Any] = {}


def content() -> list[sa.ColumnElement[Any]]:
    """The columns for `decode`. In SQLite, a producer may have put text where bytes belong, or the reverse."""
    fields = [sa.type_coerce(messages.c[name], sa.types.NullType()) for name in _FIELDS]
    return [*fields, sa.type_coerce(automatic_id(), sa.types.NullType()).label("automatic_id")]


def storable(text: str) -> str:
    """The text with backslash escapes for what a text column refuses: NUL and lone surrogates."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def order_key(group: str) -> str:
    if len(group) <= MAX_KEY and storable(group) == group:
        return group
    return hashlib.sha256(group.encode(errors="surrogatepass")).hexdigest()


def encode(queue: str, message: Message, order: str | None = None) -> tuple[Any, ...]:
    m = message
    origin_id = m.origin.id if m.origin else None
    texts = f"{m.id}{m.correlation_id}{m.content_type}{m.group}{origin_id}"
    parameters = values.encode(m.parameters).decode()
    rest = _replace(
        m, body=b"", parameters=_NO_TABLE, id=None, correlation_id=None, content_type=None, group=None, attempt=1
    )
    if texts.isascii() and "\0" not in texts and not m.extras and len(m.group or "") <= MAX_KEY:
        try:
            properties = _encode(rest).decode()
            return (
                m.body,
                parameters,
                properties,
                m.id,
                m.correlation_id,
                m.content_type,
                m.group,
                origin_id,
                order,
                queue,
            )
        except UnicodeEncodeError:
            pass
    # A value that its column cannot hold is stored among the properties, which `decode` prefers. The column gets an
    # escaped or shortened form, for searches.
    shown = []
    for name in ("id", "correlation_id", "content_type", "group"):
        value = getattr(m, name)
        shown.append(value and storable(value)[: MAX_KEY if name == "group" else None])
        if shown[-1] != value:
            setattr(rest, name, value)
    if order is None and rest.group:
        order = order_key(rest.group)
    form = {
        name: field_to_json(value)
        for name, value in msgspec.structs.asdict(rest).items()
        if value != getattr(_BLANK, name)
    }
    return m.body, parameters, _encode(form).decode(), *shown, origin_id and storable(origin_id), order, queue


def encode_failed(queue: str, message: Message) -> tuple[Any, ...]:
    """As `encode`, for a message that must be kept whatever it holds. A field with no stored form is kept as text."""
    with suppress(*_UNFIT):
        return encode(queue, message)
    kept, texts = Message(message.body), {}
    for name, value in msgspec.structs.asdict(message).items():
        try:
            encode(queue, Message(**{name: value}))
            setattr(kept, name, value)
        except _UNFIT:
            texts[f"unreadable_{name}"] = _as_text(value)
    return encode(queue, _replace(kept, parameters=kept.parameters | texts))


def _as_text(value: Any) -> str:
    """As `repr`, but for any depth."""
    pieces, left = [], [(False, value)]
    while left:
        is_mark, item = left.pop()
        if isinstance(item, dict):
            pieces.append("{")
            left.append((True, "}"))
            for name, inner in reversed(item.items()):
                left += [(True, ", "), (False, inner), (True, ": "), (False, name)]
        elif isinstance(item, list | tuple):
            pieces.append("[")
            left.append((True, "]"))
            for inner in reversed(item):
                left += [(True, ", "), (False, inner)]
        else:
            pieces.append(item if is_mark else repr(item))
    return "".join(pieces)


def decode(row: Sequence[Any]) -> tuple[Message, Reject | None]:
    """The message, or as much of it as can be read together with the reason."""
    body, parameters, properties, message_id, correlation_id, content_type, group, automatic = row[:8]
    error = None
    message = Message()
    column, text = "properties", properties
    try:
        if properties:
            message = _decode(properties) if '"$' not in properties else _decode_tagged(properties)
            if message.extras or message.parameters:  # raises for a depth that no later step could walk
                values.untag(values.tag(message.extras)), values.untag(values.tag(message.parameters))
        column, text = "parameters", parameters
        if parameters and parameters != "{}":
            table = values.loads(parameters)
            if type(table) is not dict or not _TEXT.issuperset(map(type, table)):
                raise ValueError("expected a JSON object")
            message.parameters = table
    except _UNFIT as cause:
        if column == "properties":
            message = Message()
        error = Reject(f"the row's {column} cannot be read: {cause}")
        message.parameters = {f"unreadable_{column}": text}
    if type(body) is bytes or body is None:
        message.body = body
    else:
        message.body, message.is_text = str(body).encode(errors="surrogateescape"), True
    if message_id is not None and message.id is None:
        message.id = _text(message_id)
    if message.id is None and message.origin is None:
        message.id = automatic
    if correlation_id is not None and message.correlation_id is None:
        message.correlation_id = _text(correlation_id)
    if content_type is not None and message.content_type is None:
        message.content_type = _text(content_type)
    if group is not None and message.group is None:
        message.group = _text(group)
    return message, error


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="surrogateescape")


def _decode_tagged(properties: str) -> Message:
    return Message(**{name: field_from_json(name, value) for name, value in json.loads(properties).items()})


def cause_of(error: str) -> str:
    """The error without the ids and numbers that make each one unique. Short numbers, such as HTTP statuses, stay."""
    return re.sub(r"[\w.-]*\d[\w.-]{3,}|\w{3,}\d[\w.-]*|\b\d{1,2}\b", "#", error.partition("\n")[0][:400])[:160]
