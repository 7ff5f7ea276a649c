"""Replaces pika's inner loops for message content: splitting frames, and coding properties and header tables.

pika makes a dozen objects a message, and rejects one with deeply nested headers unseen, which deletes it. Everything
but content is still pika's. All use of its private parts is in this file.
"""

import math
import struct
from collections.abc import Callable
from datetime import datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any

from pika import SelectConnection, data, exceptions, spec
from pika.channel import Channel

from bridge.message import EPOCH, MAX_NESTING

Content = tuple[bytes, bytes, bytes]  # the payloads of the method frame and the header frame, and the body

DELIVER, RETURN, GET_OK = (kind.INDEX.to_bytes(4) for kind in (spec.Basic.Deliver, spec.Basic.Return, spec.Basic.GetOk))
HEADER_START = 12  # class, weight and body size come before the properties
LAST_SECOND = 253402300799  # of the year 9999
# By AMQP's type codes.
NUMBERS = {code: struct.Struct(f">{form}") for code, form in zip("bBsUuIilLfd", "bBhhHiIqqfd", strict=True)}

_WITH_CONTENT = frozenset({DELIVER, RETURN, GET_OK})
_frame = struct.Struct(">BHI")
_header_frame = struct.Struct(">BHIHxxQ").pack
_read_u32 = struct.Struct(">I").unpack_from
_read_i32 = struct.Struct(">i").unpack_from
_read_u64 = struct.Struct(">Q").unpack_from
_sized = struct.Struct(">cI").pack
_int32 = struct.Struct(">ci").pack
_OCTETS = [bytes([octet]) for octet in range(256)]


class Connection(SelectConnection):
    """Hands whole messages, undecoded and in batches, to `receivers[channel number]`."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self.receivers: dict[int, Callable[[list[Content]], None]] = {}
        self._rest = b""
        self._partial: dict[int, list[bytes]] = {}  # by channel: the frames so far of an incomplete message
        self._missing: dict[int, int] = {}  # and how many bytes its body lacks
        super().__init__(*args, **options)

    def write(self, frames: bytes) -> None:
        self._adapter_emit_data(frames)

    def abort(self) -> None:
        if not self.is_closed:
            self._terminate_stream(exceptions.ConnectionClosedByClient(200, "closed"))

    def _proto_connection_made(self, transport: Any) -> None:
        # Each system call gives up the GIL, and getting it back from a busy worker takes milliseconds.
        transport._MAX_RECV_BYTES = transport._MAX_CONSUME_BYTES = 2**20
        super()._proto_connection_made(transport)

    def _on_data_available(self, data_in: bytes) -> None:
        if not self._opened:
            super()._on_data_available(data_in)
            self._rest = bytes(self._frame_buffer) if self._opened else b""
            del self._frame_buffer[: len(self._rest)]
            return
        self.bytes_received += len(data_in)  # the heartbeat check reads this
        buffer = self._rest + data_in
        at, end = 0, len(buffer)
        unpack, partial, missing = _frame.unpack_from, self._partial, self._missing
        arrived: list[Content] = []
        arrived_on = 0
        while at + 8 <= end:
            kind, channel, size = unpack(buffer, at)
            stop = at + 7 + size
            if stop >= end:
                break
            if buffer[stop] != 0xCE:
                raise exceptions.InvalidFrameError("a frame lacks its end marker")
            payload = buffer[at + 7 : stop]
            start, at = at, stop + 1
            if kind == 3:
                left = missing[channel] - size
            elif kind == 2:
                left = _read_u64(payload, 4)[0]
            elif kind == 1 and payload[:4] in _WITH_CONTENT:
                partial[channel] = [payload]
                continue
            else:
                arrived = self._hand_over(arrived_on, arrived)  # first, since a Return must precede its Ack
                super()._on_data_available(buffer[start:at])
                continue
            parts = partial[channel]
            if left > 0:
                parts.append(payload)
                missing[channel] = left
                continue
            if channel != arrived_on:
                arrived, arrived_on = self._hand_over(arrived_on, arrived), channel
            if kind == 2:
                arrived.append((parts[0], payload, b""))
            elif len(parts) == 2:
                arrived.append((parts[0], parts[1], payload))
            else:
                arrived.append((parts[0], parts[1], b"".join([*parts[2:], payload])))
                parts.clear()
        self._rest = buffer[at:]
        self._hand_over(arrived_on, arrived)

    def _hand_over(self, channel: int, arrived: list[Content]) -> list[Content]:
        if arrived and (receiver := self.receivers.get(channel)):
            receiver(arrived)
        return []


def close(channel: Channel) -> None:
    """Without first cancelling the consumers, on which a quorum queue requeues later messages ahead of earlier ones."""
    channel._consumers.clear()
    channel.close()


def get(channel: Channel, queue: str) -> None:
    """Basic.Get without pika's bookkeeping, which would wait for content that it never sees."""
    channel._send_method(spec.Basic.Get(queue=queue))


def publish_frame(channel: int, exchange: bytes, routing_key: bytes) -> bytes:
    """Basic.Publish, mandatory."""
    method = b"\0\x3c\0\x28\0\0" + short_string(exchange) + short_string(routing_key) + b"\1"
    return _frame.pack(1, channel, len(method)) + method + b"\xce"


def add_content(frames: list[bytes], channel: int, properties: bytes, body: bytes, frame_room: int) -> None:
    size = len(body)
    frames += (_header_frame(2, channel, HEADER_START + len(properties), 60, size), properties, b"\xce")
    if size > frame_room:
        for start in range(0, size, frame_room):
            part = body[start : start + frame_room]
            frames += (_frame.pack(3, channel, len(part)), part, b"\xce")
    elif size:
        frames += (_frame.pack(3, channel, size), body, b"\xce")


def read_delivery(method: bytes) -> tuple[int, int, bytes]:
    """From Basic.Deliver or Basic.GetOk: the tag, the redelivered flag, and the rest for `read_route`."""
    at = 5 + method[4] if method[3] == 60 else 4
    return _read_u64(method, at)[0], method[at + 8], method[at + 9 :]


def redelivered(arrived: list[Content]) -> list[Content]:
    """Those of a consumer's deliveries that the broker has delivered before."""
    return [content for content in arrived if (method := content[0])[3] == 60 and method[13 + method[4]]]


def read_route(route: bytes) -> tuple[bytes, bytes]:
    """The exchange and the routing key."""
    at = 1 + route[0]
    return route[1:at], route[at + 1 : at + 1 + route[at]]


def returned_key(method: bytes) -> bytes:
    return read_route(method[7 + method[6] :])[1]


# Properties in wire order, named as Message names them; the first has the highest flag.
_PROPERTIES = (
    *("content_type", "content_encoding", "parameters", "delivery_mode", "priority", "correlation_id", "reply_to"),
    *("expiration", "id", "timestamp", "type", "user_id", "app_id", "cluster_id"),
)
FLAGS = {name: 0x8000 >> index for index, name in enumerate(_PROPERTIES)}
_WIDTHS = {"parameters": 4, "delivery_mode": 1, "priority": 1, "timestamp": 8}


@lru_cache(256)
def _layout(flags: int) -> tuple[tuple[str, int], ...]:
    return tuple((name, _WIDTHS.get(name, 0)) for name, flag in FLAGS.items() if flags & flag)


def read_properties(header: bytes) -> dict[str, Any]:
    """The properties that a header frame has. The header table, "parameters", is left as bytes for `read_table`."""
    found: dict[str, Any] = {}
    at = HEADER_START + 2
    for name, width in _layout(header[12] << 8 | header[13]):
        if not width:
            start = at + 1
            at = start + header[at]
            found[name] = header[start:at].decode("utf-8", "surrogateescape")
        elif width == 1:
            found[name] = header[at]
            at += 1
        elif width == 4:
            start = at + 4
            at = start + _read_u32(header, at)[0]
            found[name] = header[start:at]
        else:
            found[name] = _read_u64(header, at)[0]
            at += 8
    return found


def write_properties(encoded: dict[int, bytes]) -> bytes:
    """From the encoded properties by their flags."""
    flags = sum(encoded)
    return flags.to_bytes(2) + b"".join([encoded[flag] for flag in _in_wire_order(flags)])


@lru_cache(256)
def _in_wire_order(flags: int) -> list[int]:
    return [flag for flag in FLAGS.values() if flags & flag]


def read_table(table: bytes, types: dict[str, str], depth: int = 0) -> dict[str, Any]:
    """Notes in `types` the numbers that `write_value` would give another width. Raises ValueError."""
    found: dict[str, Any] = {}
    at, end = 0, len(table)
    try:
        while at < end:
            start = at + 1
            at = start + table[at]
            name = table[start:at].decode("utf-8", "surrogateescape")
            code = table[at]
            if code == 83:  # S
                start = at + 5
                at = start + _read_u32(table, at + 1)[0]
                found[name] = table[start:at].decode("utf-8", "surrogateescape")
            elif code == 73:  # I
                found[name] = _read_i32(table, at + 1)[0]
                at += 5
            else:
                value, at = _read_value(table, at, depth + 1)
                found[name] = value
                if chr(code) in NUMBERS and code != usual_code(value):
                    types[name] = chr(code)
    except (IndexError, struct.error):
        at = -1
    if at != end:
        raise ValueError("a value is cut short")
    return found


def usual_code(number: float) -> int:
    return ord("d" if isinstance(number, float) else "I" if -(2**31) <= number < 2**31 else "l")


def _read_value(raw: bytes, at: int, depth: int) -> tuple[Any, int]:
    code = chr(raw[at])
    if number := NUMBERS.get(code):
        return number.unpack_from(raw, at + 1)[0], at + 1 + number.size
    if code in "tVxDT":
        return data.decode_value(raw, at)  # a timestamp past the year 9999 comes as an integer
    if code not in "SAF":
        raise ValueError(f"a value has the unknown type {code!r}")
    end = at + 5 + _read_u32(raw, at + 1)[0]
    content = raw[at + 5 : end]
    if code == "S":
        return content.decode("utf-8", "surrogateescape"), end
    if depth > MAX_NESTING:
        raise ValueError(f"nested deeper than the limit of {MAX_NESTING} levels")
    if code == "F":
        return read_table(content, {}, depth), end
    items, at = [], 0
    while at < len(content):
        item, at = _read_value(content, at, depth + 1)
        items.append(item)
    if at != len(content):
        raise ValueError("a value is cut short")
    return items, end


def to_bytes(text: str) -> bytes:
    """Raises ValueError for text that would be read back as other text."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        raw = text.encode("utf-8", "surrogateescape")
        if raw.decode("utf-8", "surrogateescape") != text:
            raise
        return raw


def short_string(raw: bytes) -> bytes:
    if len(raw) > 255:
        raise ValueError("longer than 255 bytes")
    return _OCTETS[len(raw)] + raw


def from_seconds(seconds: int) -> datetime:
    return EPOCH + timedelta(0, seconds)


def to_seconds(time: datetime) -> tuple[int, bool]:
    """An AMQP timestamp, which may be out of range, and whether it says all that `time` does."""
    since = time - EPOCH
    seconds = since.days * 86400 + since.seconds
    return seconds, seconds >= 0 and not time.microsecond and not time.utcoffset()


def write_value(value: Any, depth: int = 1) -> bytes:
    """Raises ValueError for a value that would not be read back exactly."""
    if isinstance(value, str):
        raw = to_bytes(value)
        return _sized(b"S", len(raw)) + raw
    if type(value) is int and -(2**31) <= value < 2**31:
        return _int32(b"I", value)
    if isinstance(value, dict | list | tuple):
        return _write_nested(value, depth)
    if isinstance(value, datetime) and not (value.tzinfo and to_seconds(value)[1]):
        raise ValueError("not whole seconds in UTC")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("not finite")
    pieces: list[bytes] = []
    try:
        data.encode_value(pieces, value)
    except exceptions.AMQPError as error:
        raise ValueError(repr(error)) from None
    raw = b"".join(pieces)
    # Other clients read a decimal's digits as unsigned, and none keeps a positive exponent or the sign of zero.
    if isinstance(value, Decimal) and (value.is_signed() or str(data.decode_value(raw, 0)[0]) != str(value)):
        raise ValueError("not a plain decimal")
    return raw


def _write_nested(value: dict[Any, Any] | list[Any] | tuple[Any, ...], depth: int) -> bytes:
    if depth > MAX_NESTING:
        raise ValueError("nested too deeply")
    if not isinstance(value, dict):
        code, raw = b"A", b"".join([write_value(item, depth + 1) for item in value])
    elif all(isinstance(name, str) for name in value):
        pairs = [short_string(to_bytes(name)) + write_value(item, depth + 1) for name, item in value.items()]
        code, raw = b"F", b"".join(pairs)
    else:
        raise ValueError("a name is not text")
    return _sized(code, len(raw)) + raw
