"""Carries what a broker cannot, in ASCII headers that the next hop restores. docs/messages.md states the format."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from bridge import values
from bridge.message import Message, Origin, field_from_json, field_to_json

ORIGIN_ID = "OriginalUniqueID"
ORIGIN_QUEUE = "OriginalQueueName"
META = "bridge_meta"
VERSION = 1
CHUNK = 4000  # ActiveMQ refuses a header line over 10 KiB, and escaping can double a value

ascii_json = json.JSONEncoder(separators=(",", ":")).encode
_NOTHING: Mapping[str, Any] = {}


def is_reserved(name: str) -> bool:
    """A user's parameter of this name would be mistaken for ours, so it must travel hidden."""
    return name.startswith("bridge_") or name in (ORIGIN_ID, ORIGIN_QUEUE)


def is_plain(text: str) -> bool:
    """Short printable ASCII, which every broker carries unchanged."""
    return text.isascii() and text.isprintable() and len(text) <= 255


def seal(
    message: Message,
    fields: Iterable[str] = (),
    kinds: Mapping[str, str] = _NOTHING,
    hidden: Mapping[str, Any] = _NOTHING,
) -> dict[str, str]:
    """The headers to send beside the native ones.

    `fields` names the message's fields that the broker would not give back as they are; naming one that is None
    stops the broker's own value (an id, a default priority) from taking its place. `kinds` has, for each parameter
    sent as text, the kind from `values.to_text`. `hidden` has the parameters that were not sent at all.
    """
    headers = {}
    shown = None
    carried = {name: field_to_json(getattr(message, name)) for name in fields}
    if origin := message.origin:
        if is_plain(origin.queue) and is_plain(origin.id or ""):
            shown = origin.destination or ""
        if not shown or not shown.isascii():
            carried["origin"], shown = field_to_json(origin), None
        headers[ORIGIN_QUEUE] = _shown(origin.queue)
        if origin.id is not None:
            headers[ORIGIN_ID] = _shown(origin.id)
    if message.failure:
        carried["failure"] = field_to_json(message.failure)
    if not (origin or carried or kinds or hidden or message.hops):
        return headers
    text = _opening(message.hops, shown)
    for name, table in (("fields", carried), ("kinds", kinds), ("hidden", hidden and values.tag(dict(hidden)))):
        if table:
            text += f',"{name}":{ascii_json(table)}'
    text += "}"
    headers[META] = text[:CHUNK]
    for start in range(CHUNK, len(text), CHUNK):
        headers[f"{META}_{start // CHUNK}"] = text[start : start + CHUNK]
    return headers


def _shown(text: str) -> str:
    return text if is_plain(text) else text.encode("unicode_escape").decode()[:255]


@lru_cache(1024)
def _opening(hops: int, destination: str | None) -> str:
    return ascii_json({"v": VERSION, "hops": hops, **({"from": destination} if destination else {})})[:-1]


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
        meta = json.loads("".join(parts))
        if meta["v"] != VERSION:
            return message
        fields = {name: field_from_json(name, value) for name, value in meta.get("fields", _NOTHING).items()}
        queue, origin_id = parameters.pop(ORIGIN_QUEUE, None), parameters.pop(ORIGIN_ID, None)
        if "from" in meta:
            if not (type(queue) is str and type(meta["from"]) is str and isinstance(origin_id, str | None)):
                return message
            fields["origin"] = Origin(queue, origin_id, meta["from"])
        for name, kind in meta.get("kinds", _NOTHING).items():
            if name in parameters:
                parameters[name] = values.from_text(parameters[name], kind)
        if "hidden" in meta:
            parameters.update(values.untag(meta["hidden"]))
        return message.replace(parameters=parameters, hops=int(meta["hops"]), **fields)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        return message
