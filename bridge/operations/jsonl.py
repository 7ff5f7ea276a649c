"""Reads messages in their JSON form, one a line."""

from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from functools import partial
from typing import IO

import msgspec

from bridge.message import MAX_BODY, Message, from_json, validate
from bridge.operations.post import BadMessage
from bridge.operations.rows import ROW_KEYS

MAX_LINE = 2 * MAX_BODY
MAX_REST = 4 * 2**20  # of a line beside its body; decoded, JSON can take fifty times its size


class _Bodies(msgspec.Struct):
    body: msgspec.Raw = msgspec.Raw()
    body_base64: msgspec.Raw = msgspec.Raw()


_decode = msgspec.json.Decoder().decode
_decode_bodies = msgspec.json.Decoder(_Bodies).decode
_decode_raw = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def _field(name: str, raw: msgspec.Raw) -> object:
    if name.startswith("body") and memoryview(raw)[0] not in b'"n':
        if name == "body":
            bytes(raw).decode()  # to refuse what is not UTF-8
        return raw  # a JSON body stays as written, so that numbers keep their digits
    return _decode(raw)


def parse(line: bytes) -> Message:
    """Raises ValueError with the cause."""
    try:
        if len(line) > MAX_REST:
            bodies = _decode_bodies(line)
            if len(line) - len(bodies.body) - len(bodies.body_base64) > MAX_REST:
                raise ValueError(f"the parameters and fields are over the limit of {MAX_REST >> 20} MiB")
        form = _decode_raw(line)
        skipped = ROW_KEYS if "row" in form else ()
        message = from_json({name: _field(name, raw) for name, raw in form.items() if name not in skipped})
    except UnicodeError:
        raise ValueError("not UTF-8 text; save it as UTF-8") from None
    except msgspec.DecodeError as error:
        example = 'each line is one whole JSON object, such as {"body": "text", "parameters": {"n": 1}}'
        raise ValueError(f"{error}; {example}") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None
    validate(message)
    return message


def read(file: IO[bytes], name: str, copy: IO[bytes] | None = None) -> Iterator[Message]:
    """`copy` gets each good line, for a pipe that must be read twice."""
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE), b""), 1):
        try:
            if len(line) == MAX_LINE:
                raise ValueError(f"longer than the limit of {MAX_LINE >> 20} MiB")
            if line.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
                raise ValueError("not UTF-8 text; save it as UTF-8")
            line = line.removeprefix(BOM_UTF8)
            message = parse(line) if line and not line.isspace() else None
        except ValueError as error:
            raise BadMessage(f"{name}, line {number}: {error}") from None
        if copy:
            copy.write(line)
        if message is not None:
            yield message
