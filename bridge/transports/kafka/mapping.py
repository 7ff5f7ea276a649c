"""A message as a Kafka record, and back."""

from collections import Counter
from datetime import datetime
from functools import lru_cache, partial
from typing import Any

import msgspec
from confluent_kafka import Message as Record

from bridge.common import values
from bridge.contracts import Delivery
from bridge.errors import Reject
from bridge.message import Message, Origin, from_millis
from bridge.transports.kafka import content_headers
from bridge.transports.kafka.content_headers import Headers
from bridge.transports.kit.envelope import META, is_reserved, seal, unseal

LAYOUT = "kafka.headers"  # in `extras` when a header name repeats: every name, in the record's order
TIMESTAMP = "bridge_timestamp"
# Fields that differ from message to message are headers of their own: any consumer can read them, and the envelope
# stays the same for a whole stream, which makes it cheap.
_SHOWN = {f"bridge_{name}": name for name in ("id", "correlation_id", "reply_to", "type", "content_type")}
_SHOWN_NAMES = frozenset({*_SHOWN, TIMESTAMP})

# For a name that is not UTF-8, the driver returns a list with a hole in it and sets an error. Only a call that the
# interpreter cannot inline checks for that; reading the list would crash the process.
_headers_of = partial(Record.headers)


def encode(message: Message) -> tuple[bytes | None, Headers]:
    """The record's key and headers. Its value is the body, and its time is that of sending."""
    headers: Headers = []
    kinds: dict[str, str] = {}
    hidden: dict[str, Any] = {}
    fields: list[str] = []
    parameters = message.parameters
    stated: Headers = []
    is_declared = not content_headers.NAMES.isdisjoint(parameters)
    if is_declared or message.content_type or message.content_encoding:
        stated, untrue = content_headers.headers_for(message)
        if untrue:
            hidden = {name: parameters[name] for name in untrue}
            parameters = {name: value for name, value in parameters.items() if name not in hidden}
        if (is_declared and message.content_type is None) or (stated and message.origin is None):
            fields.append("content_type")  # so that no parameter fills it, and so that there is an envelope
    if message.extras or is_declared:
        fields.append("extras")
        headers, parameters = _repeat(parameters, message.extras.get(LAYOUT))
    for name, value in parameters.items():
        try:
            if not _fits(name):
                hidden[name] = value
            elif type(value) is str:
                headers.append((name, value.encode()))
            elif _is_raw(value):
                headers.append((name, value))
            elif isinstance(value, bytes):
                headers.append((name, value))
                kinds[name] = "utf8"
            else:
                text, kind = values.to_text(value)
                headers.append((name, text.encode()))
                kinds[name] = kind
        except UnicodeEncodeError:
            hidden[name] = value

    if message.id is not None:
        _show("id", message.id, headers, fields)
    if message.correlation_id is not None:
        _show("correlation_id", message.correlation_id, headers, fields)
    if message.reply_to is not None:
        _show("reply_to", message.reply_to, headers, fields)
    if message.type is not None:
        _show("type", message.type, headers, fields)
    if message.content_type is not None:
        _show("content_type", message.content_type, headers, fields)
    if message.timestamp is not None:
        # Retention goes by the record's own time, so an old one there could have the record deleted at once.
        headers.append((TIMESTAMP, msgspec.to_builtins(message.timestamp)))
    if message.content_encoding is not None or is_declared:
        fields.append("content_encoding")
    if message.priority is not None:
        fields.append("priority")
    if message.expires_at is not None:
        fields.append("expires_at")
    if message.group_seq is not None:
        fields.append("group_seq")
    if message.is_text:
        fields.append("is_text")

    key = None
    if (group := message.group) is not None:
        try:
            key = group.encode()
        except UnicodeEncodeError:
            key = _binary_key(group, fields)
    headers += seal(message, fields, kinds, hidden).items()
    return key, headers + stated if stated else headers


@lru_cache(4096)
def _fits(name: str) -> bool:
    return not is_reserved(name) and "\0" not in name and values.is_unicode(name)


def _is_raw(value: Any) -> bool:
    """Is this what `decode` makes of a header that is null or not UTF-8?"""
    return value is None or (isinstance(value, bytes) and not values.is_unicode(value.decode(errors="surrogateescape")))


def _show(field: str, text: str, headers: Headers, fields: list[str]) -> None:
    try:
        headers.append((f"bridge_{field}", text.encode()))
    except UnicodeEncodeError:
        fields.append(field)


def _binary_key(group: str, fields: list[str]) -> bytes:
    try:
        key = group.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        key = group.encode(errors="surrogatepass")
    if key.decode(errors="surrogateescape") != group:
        fields.append("group")
    return key


def _repeat(parameters: dict[str, Any], layout: Any) -> tuple[Headers, dict[str, Any]]:
    """The headers as the layout has them, and the parameters left over, such as those that a step has changed."""
    if not (isinstance(layout, list) and all(isinstance(name, str) for name in layout)):
        return [], parameters
    columns = {}
    for name, count in Counter(layout).items():
        if name in parameters and _fits(name):
            column = parameters[name] if count > 1 else [parameters[name]]
            if isinstance(column, list) and len(column) == count and all(map(_is_header, column)):
                columns[name] = (value.encode() if isinstance(value, str) else value for value in column)
    headers = [(name, next(columns[name])) for name in layout if name in columns]
    return headers, {name: value for name, value in parameters.items() if name not in columns}


def _is_header(value: Any) -> bool:
    return values.is_unicode(value) if isinstance(value, str) else _is_raw(value)


def decode(record: Record, label: str, cluster: str, handle: Any = None) -> Delivery:
    topic, body, key, millis = record.topic(), record.value(), record.key(), record.timestamp()[1]
    position = f"{topic}:{record.partition()}:{record.offset()}"
    size = len(record)
    message = Message(body)
    error = None
    if key is not None:
        message.group = key.decode("utf-8", "surrogateescape")
        size += len(key)
    try:
        headers: Any = _headers_of(record)
    except (SystemError, UnicodeDecodeError):
        headers, error = None, Reject(f"the headers of record {position} cannot be read: a name is not UTF-8")
    if headers:
        stated = None
        if headers[-1][0] in content_headers.NAMES:
            headers, stated = content_headers.split(headers)
        parameters = message.parameters
        for name, value in headers:
            if value is None:
                parameters[name] = None
                continue
            size += len(value)
            try:
                parameters[name] = value.decode()
            except UnicodeDecodeError:
                parameters[name] = value
        if len(parameters) < len(headers):
            _gather(message, headers)
        if not _SHOWN_NAMES.isdisjoint(parameters):
            _restore(message)
        if not content_headers.NAMES.isdisjoint(parameters):
            content_headers.fill(message)
        if META in parameters:
            message = unseal(message)
        if stated:
            content_headers.overrule(message, stated)
    if message.origin is None:
        message.origin = Origin(label, position, topic)
        if message.timestamp is None:
            message.timestamp = _time(millis)
    return Delivery(message, handle, size, f"kafka:{cluster}:{position}:{millis}", error)


def _gather(message: Message, headers: Headers) -> None:
    """A repeated header becomes a list."""
    columns: dict[str, list[Any]] = {}
    for name, value in headers:
        columns.setdefault(name, []).append(value if _is_raw(value) else value.decode())
    message.parameters.update({name: column for name, column in columns.items() if len(column) > 1})
    message.extras[LAYOUT] = [name for name, _ in headers]


def _restore(message: Message) -> None:
    """A header of ours that makes no sense stays among the parameters."""
    parameters = message.parameters
    for name in _SHOWN_NAMES.intersection(parameters):
        value = parameters[name]
        if type(value) is not str:
            continue
        if name != TIMESTAMP:
            setattr(message, _SHOWN[name], parameters.pop(name))
        elif time := _parse_time(value):
            message.timestamp = time
            del parameters[name]


def _parse_time(text: str) -> datetime | None:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        return None
    return time if time.tzinfo else None


@lru_cache(64)  # neighbours in a partition mostly share their millisecond
def _time(millis: int) -> datetime | None:
    try:
        return from_millis(millis) if millis >= 0 else None
    except OverflowError:
        return None
