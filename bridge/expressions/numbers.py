"""JSON whose numbers keep their digits: a fraction is a Decimal, and is written as it was read."""

import decimal
import math
import re
from decimal import Decimal
from typing import Any

import msgspec

from bridge.common import values

NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
MAX_EXPONENT = 4000  # ceil(1e999999999) would fill the memory
# The precision suffices to add the largest number to the smallest. A result that would need rounding raises Inexact.
EXACT = decimal.Context(prec=10_000, traps=[decimal.Inexact, decimal.InvalidOperation, decimal.DivisionByZero])


class VerbatimDecimal(Decimal):
    """A number that keeps its text, because Decimal would spell it differently: 0.00000001 as 1E-8."""

    text: str

    def __str__(self) -> str:
        return self.text


def read_number(text: str) -> Decimal:
    number = Decimal(text)
    if abs(number.adjusted()) > MAX_EXPONENT:
        raise ValueError(f"the number {text:.40} is out of range")
    if str(number) != text:
        number = VerbatimDecimal(text)
        number.text = text
    return number


def _encodable(value: Any) -> Any:
    return msgspec.Raw(value.text) if isinstance(value, VerbatimDecimal) else str(value)


_decode = msgspec.json.Decoder(float_hook=read_number).decode
write_json = msgspec.json.Encoder(decimal_format="number", enc_hook=_encodable).encode


def read_json(data: bytes) -> Any:
    """Fractions come as Decimal, which `write_json` gives back as written. Raises ValueError."""
    try:
        return _decode(data.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, ArithmeticError) as error:
        raise ValueError(str(error).removeprefix("JSON is malformed: ")) from None
    except RecursionError:
        raise ValueError("nested too deeply") from None


def as_text(value: Any) -> str:
    """Text as it is; any other value as JSON."""
    return value if isinstance(value, str) else write_json(value).decode()


def as_json(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {name: item if type(item) is str else as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, msgspec.Struct):
        return as_json(msgspec.structs.asdict(value))
    if (isinstance(value, float) and math.isfinite(value)) or (isinstance(value, Decimal) and value.is_finite()):
        return read_number(str(value))
    return values.to_text(value)[0]
