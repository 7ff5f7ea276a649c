"""A message's body and parameters, for reading and for editing."""

import codecs
import json
from dataclasses import dataclass
from typing import Any

import msgspec

from bridge import values
from bridge.web.console.render import cut, visible

SHOWN = 256 * 2**10  # bytes; the rest is for the download
SHOWN_AS_HEX = 16 * 2**10
_KINDS = {"str": "text", "int": "integer", "bool": "boolean", "NoneType": "null", "dict": "map", "datetime": "time"}


@dataclass
class View:
    name: str
    text: str
    shown: int  # bytes of the body
    others: list[str]


def _text(body: bytes, *, is_whole: bool) -> str | None:
    try:
        return codecs.getincrementaldecoder("utf-8")().decode(body, is_whole)
    except UnicodeError:
        return None


def _indented(body: bytes) -> str | None:
    """Numbers keep their digits and keys their order."""
    try:
        if body.count(b"[") + body.count(b"{") > 100:
            _refuse_deep(msgspec.json.decode(body), 32)  # the indents would grow with the square of the depth
        return msgspec.json.format(body, indent=2).decode()
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return None


def _refuse_deep(value: Any, depth: int) -> None:
    if not depth:
        raise ValueError("nested too deeply")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _refuse_deep(item, depth - 1)


def _hex(body: bytes) -> str:
    parts = ((at, body[at : at + 16]) for at in range(0, len(body), 16))
    return "\n".join(
        f"{at:08x}  {part.hex(' '):47}  {''.join(chr(byte) if 32 <= byte < 127 else '.' for byte in part)}"
        for at, part in parts
    )


def view(body: bytes, size: int, wanted: str | None) -> View:
    """`body` may be only the start."""
    body = body[:SHOWN]
    text = _text(body, is_whole=len(body) == size)
    indented = _indented(body) if text and len(body) == size else None
    names = [name for name, found in (("json", indented), ("text", text), ("hex", "")) if found is not None]
    name = wanted if wanted in names else "hex" if text and "\0" in text else names[0]
    if name == "hex":
        return View(name, _hex(body[:SHOWN_AS_HEX]), min(len(body), SHOWN_AS_HEX), names)
    return View(name, (indented if name == "json" else text) or "", len(body), names)


def glimpse(body: bytes | None) -> str:
    text = _text((body or b"")[:160], is_whole=False)
    return "" if text is None or "\0" in text else " ".join(text.split())


def typed(table: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Each name with its value's kind and text."""
    most = max(200, min(2000, SHOWN // (len(table) or 1)))
    return [
        (cut(name, 200), _KINDS.get(kind := type(value).__name__, kind.lower()), cut(values.to_text(value)[0], most))
        for name, value in table.items()
    ]


def editable_body(body: bytes | None, size: int) -> str | None:
    """None unless a text box would give back exactly what it got."""
    text = _text(body or b"", is_whole=True) if size <= SHOWN else None
    if text is None or (text.count("\r\n") not in (0, text.count("\n"))):
        return None
    text = text.replace("\r\n", "\n")
    return text if visible(text) == text else None


def edited_body(old: bytes | None, text: str) -> bytes | None:
    """None if it is unchanged. Browsers send every line break as CR LF, whatever it was."""
    new = text.replace("\r\n", "\n").encode(errors="replace")
    new = new.replace(b"\n", b"\r\n") if b"\r\n" in (old or b"") else new
    return None if new == (old or b"") else new


def editable_parameters(parameters: dict[str, Any]) -> str | None:
    text = json.dumps(values.tag(parameters), indent=2, ensure_ascii=False)
    if len(text) > SHOWN:
        return None
    return text if visible(text) == text else json.dumps(values.tag(parameters), indent=2)
