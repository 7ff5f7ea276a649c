"""Carries what a broker cannot, in ASCII headers that the next hop restores. docs/messages.md states the format."""

import json
from collections.abc import Collection
from datetime import datetime
from typing import Any

import msgspec

from bridge.common import values
from bridge.message import Message, Origin, field_from_json, field_to_json

ORIGIN_ID = "OriginalUniqueID"
ORIGIN_QUEUE = "OriginalQueueName"
META = "bridge_meta"
VERSION = 1
CHUNK = 4000  # ActiveMQ refuses a header line over 10 KiB, and escaping can double a value


class _Meta(msgspec.Struct, omit_defaults=True, gc=False):
    v: int
    hops: int
    place: str | None = msgspec.field(default=None, name="from")  # `Origin.destination`, if headers have the rest of it
    fields: dict[str, Any] = {}
    kinds: dict[str, str] = {}
    hidden: dict[str, Any] = {}


ascii_json = json.JSONEncoder(separators=(",", ":")).encode
_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder(_Meta).decode
_AS_THEY_ARE = frozenset({int, bool, datetime, type(None)})  # msgspec writes these as `field_to_json` would
_NOTHING: dict[str, Any] = {}


def is_reserved(name: str) -> bool:
    """A user's parameter of this name would be mistaken for ours, so it must travel hidden."""
    return name.startswith("bridge_") or name in (ORIGIN_ID, ORIGIN_QUEUE)


def is_plain(text: str) -> bool:
    """Short printable ASCII, which every broker carries unchanged."""
    return text.isascii() and text.isprintable() and len(text) <= 255


def seal(
    message: Message,
    fields: Collection[str] = (),
    kinds: dict[str, str] = _NOTHING,
    hidden: dict[str, Any] = _NOTHING,
) -> dict[str, str]:
    """The headers to send beside the native ones.

    `fields` names the message's fields that the broker would not give back as they are; naming one that is None
    stops the broker's own value (an id, a default priority) from taking its place. `kinds` has, for each parameter
    sent as text, the kind from `values.to_text`. `hidden` has the parameters that were not sent at all.
    """
    origin = message.origin
    if not (origin or fields or kinds or hidden or message.hops or message.failure):
        return {}
    headers, carried, place = {}, {}, None
    for name in fields:
        value = getattr(message, name)
        carried[name] = value if type(value) in _AS_THEY_ARE else field_to_json(value)
    if origin:
        headers[ORIGIN_QUEUE] = origin.queue
        if origin.id is not None:
            headers[ORIGIN_ID] = origin.id
        place = origin.destination
        if not (place and place.isascii() and is_plain(origin.queue) and is_plain(origin.id or "")):
            # The headers are then only for people to read, and the exact origin travels as a field.
            headers = {name: _printable(text) for name, text in headers.items()}
            carried["origin"], place = field_to_json(origin), None
    if message.failure:
        carried["failure"] = field_to_json(message.failure)
    meta = _Meta(VERSION, message.hops, place, carried, kinds, hidden and values.tag(hidden))
    text = _encode(meta).decode()
    if not text.isascii() or "\x7f" in text:
        text = ascii_json(msgspec.to_builtins(meta))
    headers[META] = text[:CHUNK]
    if len(text) > CHUNK:
        headers |= {f"{META}_{at // CHUNK}": text[at : at + CHUNK] for at in range(CHUNK, len(text), CHUNK)}
    return headers


def _printable(text: str) -> str:
    return text if is_plain(text) else text.encode("unicode_escape").decode()[:255]


def unseal(message: Message) -> Message:
    """Undoes `seal` on a message whose parameters are the headers as read, ours as text.

    An envelope that makes no sense stays among the parameters, so nothing is lost with it.
    """
    if META not in message.parameters:
        return message
    parameters = dict(message.parameters)
    try:
        parts = [parameters.pop(META)]
        while (part := parameters.pop(f"{META}_{len(parts)}", None)) is not None:
            parts.append(part)
        meta = _decode("".join(parts))
        if meta.v != VERSION or meta.hops < 0 or "attempt" in meta.fields:  # `seal` writes neither
            return message
        fields = {name: field_from_json(name, value) for name, value in meta.fields.items()}
        queue, origin_id = parameters.pop(ORIGIN_QUEUE, None), parameters.pop(ORIGIN_ID, None)
        if meta.place is not None:
            if not (type(queue) is str and (origin_id is None or type(origin_id) is str)):
                return message
            fields["origin"] = Origin(queue, origin_id, meta.place)
        for name, kind in meta.kinds.items():
            if name in parameters:
                parameters[name] = values.from_text(parameters[name], kind)
        if meta.hidden:
            parameters.update(field_from_json("parameters", meta.hidden))
        return msgspec.structs.replace(message, parameters=parameters, hops=meta.hops, **fields)
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError, msgspec.DecodeError):
        return message
