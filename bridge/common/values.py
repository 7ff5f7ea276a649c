"""Typed values as JSON and as header text, and back without loss. docs/messages.md states both formats."""

import math
import reprlib
from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from typing import Any

import msgspec

MAX_DEPTH = 100  # levels of nesting in what is read from a store or a broker; `post` has a lower limit

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_PLAIN = frozenset({int, bool, type(None)})
_SIMPLE = _PLAIN | {str}


class TooDeep(ValueError):
    """Lists and tables are nested beyond MAX_DEPTH."""


def _base64(data: bytes) -> str:
    return b64encode(data).decode()


def _bytes(text: str) -> bytes:
    return b64decode(text, validate=True)


def is_unicode(text: str) -> bool:
    """False if the text has lone surrogates, which is how a str holds bytes that were not UTF-8."""
    return text.isascii() or len(text.encode(errors="ignore").decode()) == len(text)


def printable(text: str) -> str:
    """The text with control characters spelt out, so that it cannot steer a terminal or forge a log line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def tag(value: Any) -> Any:
    """The value in JSON's own types; what JSON lacks becomes {"$kind": ...}."""
    if type(value) in _PLAIN or (type(value) is str and value.isascii()):
        return value
    if isinstance(value, dict):
        if all(isinstance(name, str) and is_unicode(name) for name in value) and not _is_tag(value):
            return {name: tag(item) for name, item in value.items()}
        return {"$map": [[tag(name), tag(item)] for name, item in value.items()]}
    if isinstance(value, str):
        return str.__str__(value) if is_unicode(value) else {"$text": _base64(value.encode(errors="surrogatepass"))}
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, list | tuple):
        return [tag(item) for item in value]
    if isinstance(value, float | bytes | Decimal | datetime):
        text, kind = to_text(value)
        return {f"${kind}": text}
    raise ValueError(f"a {type(value).__name__} cannot travel in a message")


def untag(value: Any, depth: int = 0) -> Any:
    """Undoes `tag`. Raises ValueError, also for a value so deep that later code could not walk it."""
    if type(value) not in (list, dict):
        return value
    if depth > MAX_DEPTH:
        raise TooDeep(f"nested deeper than the limit of {MAX_DEPTH} levels")
    if type(value) is list:
        return [untag(item, depth + 1) for item in value]
    if not _is_tag(value):
        return {name: untag(item, depth + 1) for name, item in value.items()}
    ((name, content),) = value.items()
    try:
        if name == "$map":
            return {untag(key, depth + 1): untag(item, depth + 1) for key, item in content}
        return _UNTAG[name](content)
    except TooDeep:
        raise
    except (ValueError, TypeError, ArithmeticError):
        raise ValueError(f"{reprlib.repr(content):.60} is not a valid {name}") from None


def _is_tag(table: dict[str, Any]) -> bool:
    return len(table) == 1 and next(iter(table)) in _TAGS


def encode(value: Any, encoder: Callable[[Any], bytes] = _encode) -> bytes:
    """Returns the value as JSON, with a tag on each part whose type JSON lacks."""
    if type(value) is dict and (len(value) != 1 or not _is_tag(value)):
        for name, item in value.items():
            if type(name) is not str or type(item) not in _SIMPLE:
                break
        else:  # the usual table needs no tags
            try:
                return encoder(value)
            except UnicodeEncodeError:
                pass
    return encoder(tag(value))


def dumps(value: Any) -> str:
    return encode(value).decode()


def loads(text: str | bytes) -> Any:
    """Raises ValueError, with the cause, for anything that `dumps` could not have meant."""
    try:
        value = _decode(text)
        if isinstance(text, bytes) or '"$' in text:
            return untag(value)
        may_be_deep = len(text) > 2 * MAX_DEPTH and text.count("[") + text.count("{") > MAX_DEPTH
        return untag(value) if may_be_deep else value
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None


def to_text(value: Any) -> tuple[str, str]:
    """The value as a person would read it in a header, and the kind that `from_text` needs to undo that."""
    if isinstance(value, str):
        return value, "str"
    if type(value) is int:
        return str(value), "json"
    if isinstance(value, bool):
        return ("true" if value else "false"), "json"
    if isinstance(value, int):
        return str(int(value)), "json"
    if isinstance(value, float):
        return repr(float(value)), "float"
    if isinstance(value, bytes):
        return _base64(value), "bytes"
    if isinstance(value, Decimal):
        return str(value), "decimal"
    if isinstance(value, datetime):
        return value.isoformat(), "datetime"
    return dumps(value), "json"


def from_text(text: str, kind: str) -> Any:
    try:
        return _FROM_TEXT[kind](text)
    except (KeyError, ValueError, TypeError, ArithmeticError):
        raise ValueError(f"{text!r:.60} is not a valid {kind}") from None


_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "str": str,
    "json": loads,
    "float": float,
    "bytes": _bytes,
    "utf8": str.encode,  # bytes that a broker carries as they are, and that happen to read as text
    "decimal": Decimal,
    "datetime": datetime.fromisoformat,
}
_UNTAG: dict[str, Callable[[Any], Any]] = {
    **{f"${kind}": _FROM_TEXT[kind] for kind in ("float", "bytes", "decimal", "datetime")},
    "$text": lambda text: _bytes(text).decode(errors="surrogatepass"),
}
_TAGS = frozenset({*_UNTAG, "$map"})
