"""Reads messages in their JSON form, one a line."""

from collections.abc import Iterator
from functools import partial
from typing import TextIO

import msgspec

from bridge.message import MAX_BODY, Message, from_json, validate
from bridge.operations.post import BadMessage
from bridge.operations.rows import ROW_KEYS

MAX_LINE = 2 * MAX_BODY
_decode = msgspec.json.Decoder().decode
_decode_raw = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def parse(text: str) -> Message:
    """Raises ValueError with the cause."""
    try:
        form = _decode(text)
        if isinstance(form, dict):
            if not isinstance(form.get("body"), str | None):
                form["body"] = _decode_raw(text)["body"]  # as written, so that numbers keep their digits
            if "row" in form:
                form = {name: value for name, value in form.items() if name not in ROW_KEYS}
        message = from_json(form)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None
    except RecursionError:
        raise ValueError("nested too deeply") from None
    validate(message)
    return message


def read(file: TextIO, name: str) -> Iterator[Message]:
    number = 0
    try:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE), ""), 1):  # noqa: B007
            if len(line) == MAX_LINE:
                raise ValueError(f"longer than the limit of {MAX_LINE >> 20} MiB")
            if not line.isspace():
                yield parse(line)
    except UnicodeError:
        raise BadMessage(f"{name}: not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise BadMessage(f"{name}, line {number}: {error}") from None
