"""A message as a Kafka record, and back."""

from collections import Counter
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, cast

import msgspec
from confluent_kafka import Message as Record

from bridge.common import values
from bridge.contracts import Delivery
from bridge.errors import Reject
from bridge.message import Message, Origin, from_millis
from bridge.transports.kafka import content_headers
from bridge.transports.kafka.content_headers import Headers
from bridge.transports.kit.envelope import META, ORIGIN_ID, ORIGIN_QUEUE, seal, unseal
from bridge.transports.kit.headers import NO_FORM, HeaderRules, NoForm

LAYOUT = "kafka.headers"  # in `extras` when a header name repeats: every name, in the record's order
TIMESTAMP = "bridge_timestamp"
# Fields that differ from message to message are headers of their own, which any consumer can read.
_FIELD_HEADERS = {f"bridge_{name}": name for name in ("id", "correlation_id", "reply_to", "type", "content_type")}
_OUR_NAMES = frozenset({*_FIELD_HEADERS, TIMESTAMP})

# For a name that is not UTF-8, the driver returns a list with a hole in it and sets an error. Only a call that the
# interpreter cannot inline checks for that; reading the list would crash the process.
_headers_of = partial(Record.headers)


def _header_value(value: Any) -> bytes | NoForm | None:
    """Decoding gives text for a header that is UTF-8, so bytes come back as bytes only if they are not."""
    if isinstance(value, str):
        return value.encode() if value.isascii() or values.is_unicode(value) else NO_FORM
    is_binary = isinstance(value, bytes) and not values.is_unicode(value.decode(errors="surrogateescape"))
    return value if is_binary or value is None else NO_FORM


_RULES: HeaderRules[bytes | None] = HeaderRules(
    allows_name=lambda name: "\0" not in name and values.is_unicode(name),
    write=_header_value,
    as_text=lambda value: (value.decode(), "utf8") if isinstance(value, bytes) else values.to_text(value),
)


class RecordDecoder:
    """Makes deliveries of one partition's records. Calling it gives a record's message, so it is their `decode`."""

    def __init__(self, label: str, cluster: str, topic: str, partition: int) -> None:
        self.label, self.topic = label, topic
        self.id_prefix = f"{topic}:{partition}:"  # with the offset behind it, this is a record's `origin.id`
        self._identity_prefix = f"kafka:{cluster}:{self.id_prefix}"

    def deliveries(self, records: list[Record], room: int = 2**63) -> list[Delivery]:
        """Stops once past `room` bytes. Only an envelope can hold hops or an expiry, so the rest stay undecoded."""
        deliveries = []
        for record in records:
            size = len(record) + len(record.key() or b"")
            identity = f"{self._identity_prefix}{record.offset()}:{record.timestamp()[1]}"
            message = error = headers = None
            try:
                headers = _headers_of(record)
            except (SystemError, UnicodeDecodeError):
                message, position = self(record, has_headers=False), f"{self.id_prefix}{record.offset()}"
                error = Reject(f"the headers of record {position} cannot be read: a name is not UTF-8")
            for name, value in cast(Headers, headers or ()):
                if value:
                    size += len(value)
                if name == META:
                    message = message or self(record)
            deliveries.append(Delivery(message, None, size, identity, error, raw=record, decode=self))
            if (room := room - size) < 0:
                break
        return deliveries

    def __call__(self, record: Record, has_headers: bool = True) -> Message:
        message = Message(record.value())
        if (key := record.key()) is not None:
            message.group = key.decode("utf-8", "surrogateescape")
        headers: Any = has_headers and record.headers()
        if headers:
            stated = None
            if headers[-1][0] in content_headers.NAMES:
                headers, stated = content_headers.split(headers)
            parameters = message.parameters
            for name, value in headers:
                try:
                    parameters[name] = None if value is None else value.decode()
                except UnicodeDecodeError:
                    parameters[name] = value
            if len(parameters) < len(headers):
                _collect_repeated(message, headers)
            if not _OUR_NAMES.isdisjoint(parameters):
                _restore_fields(message)
            if not content_headers.NAMES.isdisjoint(parameters):
                content_headers.fill(message)
            if META in parameters:
                message = unseal(message)
            if stated:
                content_headers.overrule(message, stated)
        if message.origin is None:
            message.origin = Origin(self.label, f"{self.id_prefix}{record.offset()}", self.topic)
            if message.timestamp is None:
                message.timestamp = _time(record.timestamp()[1])
        return message


def _collect_repeated(message: Message, headers: Headers) -> None:
    """A repeated header becomes a list."""
    columns: dict[str, list[Any]] = {}
    for name, value in headers:
        columns.setdefault(name, []).append(value.decode() if _header_value(value) is NO_FORM else value)
    message.parameters.update({name: column for name, column in columns.items() if len(column) > 1})
    message.extras[LAYOUT] = [name for name, _ in headers]


def _restore_fields(message: Message) -> None:
    """Moves our own headers to their fields. One that makes no sense stays among the parameters."""
    parameters = message.parameters
    for name in _OUR_NAMES.intersection(parameters):
        if type(value := parameters[name]) is not str:
            continue
        if name != TIMESTAMP:
            setattr(message, _FIELD_HEADERS[name], parameters.pop(name))
            continue
        with suppress(ValueError):
            if (time := datetime.fromisoformat(value)).tzinfo:
                message.timestamp = time
                del parameters[name]


@lru_cache(64)  # neighbours in a partition mostly share their millisecond
def _time(millis: int) -> datetime | None:
    try:
        return from_millis(millis) if millis >= 0 else None
    except OverflowError:
        return None


def record_of(delivery: Delivery) -> tuple[bytes | None, bytes | None, Headers]:
    """The value, key and headers to write. The record's own time is that of sending.

    Decoding and encoding would give an ordinary record its own key and headers again, followed by those for its time
    and origin. So if nothing has decoded it yet, only these last are made, by `encode` and once for many records.
    """
    if delivery.decoded is None and type(source := delivery.decode) is RecordDecoder:
        record = delivery.raw
        headers = record.headers() or ()
        origin = _origin_headers(source.label, source.topic, delivery.fetch.hops)
        if origin and _pass_unchanged(*[name for name, _ in headers]):
            origin_id, time = f"{source.id_prefix}{record.offset()}", _time_headers(record.timestamp()[1])
            return record.value(), record.key(), [*headers, *time, origin[0], (ORIGIN_ID, origin_id), origin[1]]
    message = delivery.message
    return message.body, *encode(message)


@lru_cache(1024)
def _pass_unchanged(*names: str) -> bool:
    """Does each of these headers become one parameter, and fill no field?"""
    return (
        len(set(names)) == len(names)
        and content_headers.NAMES.isdisjoint(names)
        and all(map(_RULES.allows_name, names))
    )


@lru_cache(64)
def _time_headers(millis: int) -> Headers:
    return encode(Message(timestamp=_time(millis)))[1]


@lru_cache(1024)
def _origin_headers(label: str, topic: str, hops: int) -> Headers | None:
    """The headers before and after ORIGIN_ID. None if the envelope has the id too, as for an unusual name."""
    longest_id = f"{topic}:{2**31}:{2**63}"
    headers = encode(Message(origin=Origin(label, longest_id, topic), hops=hops))[1]
    is_shared = [name for name, _ in headers] == [ORIGIN_QUEUE, ORIGIN_ID, META] and longest_id not in headers[2][1]
    return [(name, text.encode()) for name, text in headers[::2]] if is_shared else None


def encode(message: Message) -> tuple[bytes | None, Headers]:
    """The record's key and headers."""
    parameters, headers = message.parameters, Headers()
    sealed: list[str] = []  # the fields that travel in the envelope
    stated, outdated = Headers(), dict[str, Any]()
    has_content_header = not content_headers.NAMES.isdisjoint(parameters)
    if has_content_header or message.content_type or message.content_encoding:
        stated, outdated = content_headers.headers_for(message)
        if outdated:
            parameters = {name: value for name, value in parameters.items() if name not in outdated}
        if (has_content_header and message.content_type is None) or (stated and message.origin is None):
            sealed.append("content_type")  # so that no parameter fills it, and so that there is an envelope
    if message.extras or has_content_header:
        sealed.append("extras")
        headers, parameters = _spread_repeated(parameters, message.extras.get(LAYOUT))
    placed, kinds, hidden = _RULES.place(parameters)
    headers += placed.items()

    for name, field in _FIELD_HEADERS.items():
        if (text := getattr(message, field)) is not None:
            try:
                headers.append((name, text.encode()))
            except UnicodeEncodeError:
                sealed.append(field)
    if message.timestamp is not None:
        # Retention goes by the record's own time, so an old one there could have the record deleted at once.
        headers.append((TIMESTAMP, msgspec.to_builtins(message.timestamp)))
    if message.content_encoding is not None or has_content_header:
        sealed.append("content_encoding")
    for field in ("priority", "expires_at", "group_seq"):
        if getattr(message, field) is not None:
            sealed.append(field)
    if message.is_text:
        sealed.append("is_text")

    key = None
    if (group := message.group) is not None:
        try:
            key = group.encode(errors="surrogateescape")
        except UnicodeEncodeError:
            key = group.encode(errors="surrogatepass")
        if not group.isascii() and key.decode(errors="surrogateescape") != group:
            sealed.append("group")
    headers += seal(message, sealed, kinds, outdated | hidden).items()
    return key, headers + stated


def _spread_repeated(parameters: dict[str, Any], layout: Any) -> tuple[Headers, dict[str, Any]]:
    """The headers as the layout has them, and the parameters left over, such as those that a step has changed."""
    if not (isinstance(layout, list) and all(isinstance(name, str) for name in layout)):
        return [], parameters
    columns = {}
    for name, count in Counter(layout).items():
        if name in parameters and _RULES.allows_name(name):
            column = parameters[name] if count > 1 else [parameters[name]]
            if isinstance(column, list) and len(column) == count and NO_FORM not in map(_header_value, column):
                columns[name] = map(_header_value, column)
    headers = [(name, next(columns[name])) for name in layout if name in columns]
    return headers, {name: value for name, value in parameters.items() if name not in columns}
