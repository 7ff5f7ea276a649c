"""Reads and writes the properties and the header table of an AMQP message, faster and more exactly than pika."""

import math
import struct
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

from pika import data, exceptions

from bridge.message import EPOCH, MAX_NESTING

HEADER_START = 12  # in a header frame, the class, the weight and the body's size come before the properties
LAST_SECOND = 253402300799  # of the year 9999
# The formats of numbers, by AMQP's type codes.
NUMBERS = {code: struct.Struct(f">{form}") for code, form in zip("bBsUuIilLfd", "bBhhHiIqqfd", strict=True)}

_read_u32 = struct.Struct(">I").unpack_from
_read_i32 = struct.Struct(">i").unpack_from
_read_u64 = struct.Struct(">Q").unpack_from
_sized = struct.Struct(">cI").pack
_int32 = struct.Struct(">ci").pack
_OCTETS = [bytes([octet]) for octet in range(256)]

# Properties in wire order, named as Message names them; the first has the highest flag.
_PROPERTIES = (
    *("content_type", "content_encoding", "parameters", "delivery_mode", "priority", "correlation_id", "reply_to"),
    *("expiration", "id", "timestamp", "type", "user_id", "app_id", "cluster_id"),
)
FLAGS = {name: 0x8000 >> index for index, name in enumerate(_PROPERTIES)}
_WIDTHS = {"parameters": 4, "delivery_mode": 1, "priority": 1, "timestamp": 8}  # the others are short strings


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
    """Joins the encoded properties, which are given by their flags."""
    flags = sum(encoded)
    return flags.to_bytes(2) + b"".join([encoded[flag] for flag in _in_wire_order(flags)])


@lru_cache(256)
def _in_wire_order(flags: int) -> list[int]:
    return [flag for flag in FLAGS.values() if flags & flag]


def read_table(table: bytes, types: dict[str, str], depth: int = 0) -> dict[str, Any]:
    """Raises ValueError. `types` gets the type code of each number that `write_value` would give another."""
    found: dict[str, Any] = {}
    at, end = 0, len(table)
    try:
        while at < end:
            start = at + 1
            at = start + table[at]
            name = table[start:at].decode("utf-8", "surrogateescape")
            code = table[at]
            if code == 83:  # "S", text
                start = at + 5
                at = start + _read_u32(table, at + 1)[0]
                found[name] = table[start:at].decode("utf-8", "surrogateescape")
            elif code == 73:  # "I", a 32-bit integer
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
    """The type code that `write_value` gives this number."""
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
