"""A message's body and parameters, for reading and for editing."""

import json
from dataclasses import dataclass
from typing import Any

import msgspec

from bridge.common import values
from bridge.common.body import UnreadableBody
from bridge.message import Message, encoding_of
from bridge.web.console.render import cut, visible

SHOWN = 256 * 2**10  # bytes; the rest is for the download
SHOWN_AS_HEX = 16 * 2**10
_KINDS = {"str": "text", "int": "integer", "bool": "boolean", "NoneType": "null", "dict": "map", "datetime": "time"}


@dataclass
class BodyView:
    name: str
    text: str
    cut_at: int | None  # the bytes that are shown, unless that is all
    others: list[str]


def _start(message: Message, size: int) -> str | None:
    try:
        return encoding_of(message).start(message.body or b"", size)
    except UnreadableBody:
        return None


def _whole(message: Message, size: int) -> str | None:
    """The whole text, if it is short enough to show. `size` is that of the stored body, which may have been cut."""
    try:
        return encoding_of(message).text(message.body or b"", SHOWN) if size <= SHOWN else None
    except UnreadableBody:
        return None


def _indented(body: bytes) -> str | None:
    """Returns a JSON body indented, or None for any other. Numbers keep their digits and keys their order."""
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


def view(message: Message, size: int, wanted: str | None) -> BodyView:
    """Text and JSON are read as the message declares; hex shows the bytes as they are stored."""
    body, whole = message.body or b"", _whole(message, size)
    text = _start(message, SHOWN) if whole is None else whole
    if whole is None and size <= SHOWN and not encoding_of(message).compressions:
        text = None  # it ends in the middle of a character
    indented = _indented(whole.encode(errors="replace")) if whole else None
    names = [name for name, found in (("json", indented), ("text", text), ("hex", "")) if found is not None]
    name = wanted if wanted in names else "hex" if text and "\0" in text else names[0]
    if name == "hex":
        return BodyView(name, _hex(body[:SHOWN_AS_HEX]), SHOWN_AS_HEX if size > SHOWN_AS_HEX else None, names)
    return BodyView(name, (indented if name == "json" else text) or "", SHOWN if whole is None else None, names)


def preview(message: Message) -> str:
    text = _start(message, 160)
    return "" if text is None or "\0" in text else " ".join(text.split())


def typed(table: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Each name with its value's kind and text."""
    most = max(200, min(2000, SHOWN // (len(table) or 1)))
    return [
        (cut(name, 200), _KINDS.get(kind := type(value).__name__, kind.lower()), cut(values.to_text(value)[0], most))
        for name, value in table.items()
    ]


def editable_body(message: Message, size: int) -> str | None:
    """Returns the body as text for the editor, or None if a text box would not give it back exactly."""
    text = _whole(message, size)
    if text is None or (text.count("\r\n") not in (0, text.count("\n"))):
        return None
    text = text.replace("\r\n", "\n")
    return text if visible(text) == text else None


def edited_body(message: Message, text: str) -> str | None:
    """Returns the edited text, or None if it is unchanged. Browsers send each line break as CR LF, which is undone."""
    old, new = message.text(), text.replace("\r\n", "\n").encode(errors="replace").decode()
    new = new.replace("\n", "\r\n") if "\r\n" in old else new
    return None if new == old else new


def editable_parameters(parameters: dict[str, Any]) -> str | None:
    text = json.dumps(values.tag(parameters), indent=2, ensure_ascii=False)
    if len(text) > SHOWN:
        return None
    return text if visible(text) == text else json.dumps(values.tag(parameters), indent=2)
