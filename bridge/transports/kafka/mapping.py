"""A message as a Kafka record, and back."""

from collections import Counter
from contextlib import suppress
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
from bridge.transports.kit.envelope import META, ORIGIN_ID, seal, unseal
from bridge.transports.kit.headers import NO_FORM, HeaderRules, NoForm

LAYOUT = "kafka.headers"  # in `extras` when a header name repeats: every name, in the record's order
TIMESTAMP = "bridge_timestamp"
# Fields that differ from message to message are headers of their own, which any consumer can read.
_FIELD_HEADERS = {f"bridge_{name}": name for name in ("id", "correlation_id", "reply_to", "type", "content_type")}
_NO_HEADERS: dict[str, Any] = {}
_OUR_NAMES = frozenset({*_FIELD_HEADERS, TIMESTAMP})
_SPECIAL_NAMES = _OUR_NAMES | content_headers.NAMES | {META}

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


class RawRecord(msgspec.Struct, gc=False):
    """A delivery's `raw`. The driver's record, with its list of pairs, would cost far more in garbage collection."""

    value: bytes | None
    key: bytes | None
    headers: dict[str, Any]
    offset: int
    millis: int
    id: str  # topic:partition:offset


class RecordDecoder:
    """Makes deliveries of a topic's records. Calling it gives a record's message, so it is their `decode`."""

    def __init__(self, label: str, cluster: str, topic: str, at_once: bool = False) -> None:
        """`at_once` if every message will be needed, since decoding costs more when it is put off."""
        self.label, self.cluster, self.topic, self._at_once = label, cluster, topic, at_once

    def deliveries(self, records: list[Any], room: int = 2**63) -> list[Delivery]:
        """For records of one partition. Adds no more once they have passed `room` bytes."""
        id_prefix, cluster = f"{self.topic}:{records[0].partition()}:", self.cluster
        deliveries = []
        for record in records:
            key, offset, millis = record.key(), record.offset(), record.timestamp()[1]
            position, size, error = f"{id_prefix}{offset}", len(record) + len(key or b""), None
            try:
                pairs: Any = _headers_of(record) or ()
            except (SystemError, UnicodeDecodeError):
                pairs, error = (), Reject(f"the headers of record {position} cannot be read: a name is not UTF-8")
            for _, value in pairs:
                size += len(value) if value else 0
            headers = _NO_HEADERS if self._at_once else dict(pairs)
            raw = RawRecord(record.value(), key, headers, offset, millis, position)
            # The worker must see the hops and the expiry in an envelope, and `raw` has no room for a repeated name.
            is_needed = self._at_once or META in headers or len(headers) < len(pairs) or error
            message = self(raw, pairs) if is_needed else None
            identity = f"kafka:{cluster}:{position}:{millis}"
            deliveries.append(Delivery(message, None, size, identity, error, raw=raw, decode=self))
            if (room := room - size) < 0:
                break
        return deliveries

    def __call__(self, record: RawRecord, pairs: Headers | None = None) -> Message:
        message, stated = Message(record.value), None
        if record.key is not None:
            message.group = record.key.decode("utf-8", "surrogateescape")
        if pairs and pairs[-1][0] in content_headers.NAMES:
            pairs, stated = content_headers.split(pairs)
        parameters = message.parameters
        for name, value in pairs or record.headers.items():
            try:
                parameters[name] = None if value is None else value.decode()
            except UnicodeDecodeError:
                parameters[name] = value
        if pairs and len(parameters) < len(pairs):
            _collect_repeated(message, pairs)
        if not _SPECIAL_NAMES.isdisjoint(parameters):
            _restore_fields(message)
            if not content_headers.NAMES.isdisjoint(parameters):
                content_headers.fill(message)
            message = unseal(message)
        if stated:
            content_headers.overrule(message, stated)
        if message.origin is None:
            message.origin = Origin(self.label, record.id, self.topic)
            if message.timestamp is None:
                message.timestamp = _time(record.millis)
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


def record_of(delivery: Delivery) -> tuple[bytes | None, bytes | None, Headers | dict[str, Any]]:
    """The value, key and headers to write. The record's own time is that of sending.

    Decoding and encoding would give an ordinary record its own key and headers again, followed by those for its time
    and origin. So if nothing has decoded it yet, only these last are made, by `encode` and once for many records.
    """
    if delivery.decoded is None and type(source := delivery.decode) is RecordDecoder:
        raw = delivery.raw
        if origin := _origin_headers(source.label, source.topic, delivery.fetch.hops, *raw.headers):
            return raw.value, raw.key, {**raw.headers, **_time_headers(raw.millis), **origin, ORIGIN_ID: raw.id}
    message = delivery.message
    return message.body, *encode(message)


@lru_cache(64)
def _time_headers(millis: int) -> dict[str, Any]:
    return dict(encode(Message(timestamp=_time(millis)))[1])


@lru_cache(1024)
def _origin_headers(label: str, topic: str, hops: int, *names: str) -> dict[str, Any] | None:
    """The envelope's headers for all records of a topic that have headers of these names, with a sample ORIGIN_ID.

    None if the envelope would differ: a header fills a field or is hidden, or an unusual name puts the id in it.
    """
    longest_id = f"{topic}:{2**31}:{2**63}"
    headers = dict(encode(Message(origin=Origin(label, longest_id, topic), hops=hops))[1])
    are_parameters = content_headers.NAMES.isdisjoint(names) and all(map(_RULES.allows_name, names))
    if not are_parameters or len(headers) > 3 or longest_id in headers[META]:
        return None
    return {name: text.encode() for name, text in headers.items()}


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
