"""Counts, durations and messages as text, for the commands, the console, the alerts and the dump task."""

import json
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from hashlib import sha256
from typing import Any

import msgspec

from bridge.common import values
from bridge.common.body import UnreadableBody
from bridge.message import Message, encoding_of, field_to_json, from_millis

START = 200  # characters of a text body
_ALWAYS = ("id", "correlation_id", "reply_to", "type", "group", "priority")
_IF_SET = ("group_seq", "content_type", "content_encoding", "timestamp", "expires_at", "attempt", "hops", "failure")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun[:-1] + 'ie' if noun.endswith('ry') else noun}s"


def span(seconds: float) -> str:
    """A duration for people: "45s", "12m", "3h 20m", "2d 4h"."""
    minutes, hours = int(seconds // 60), int(seconds // 3600)
    if hours >= 24:
        return f"{hours // 24}d {hours % 24}h"
    return f"{hours}h {minutes % 60}m" if hours else f"{minutes}m" if minutes else f"{max(0, int(seconds))}s"


def iso_time(millis: Any) -> str | None:
    """A time column as ISO 8601. A producer's own SQL may have put anything there, which is shown as what it is."""
    if millis is None:
        return None
    try:
        return from_millis(millis).isoformat(timespec="milliseconds")
    except (OverflowError, TypeError, ValueError):
        return f"{millis!r:.40} (not a time in milliseconds since 1970)"


def read_time(time: str | datetime | None, zone: tzinfo | None = UTC) -> datetime | None:
    """Converts a time to `zone`, where None is the local one. Returns None for a time that is invalid there."""
    try:
        moment = datetime.fromisoformat(time) if isinstance(time, str) else time
        return moment.astimezone(zone) if moment else None
    except (OverflowError, ValueError, OSError):
        return None


def local_time(time: str | datetime | None) -> str:
    moment = read_time(time, None)
    return moment.strftime("%Y-%m-%d %H:%M:%S") if moment else str(time or "")


def json_line(value: Any) -> str:
    """Returns one line of JSON in printable ASCII, so that no message can send control codes to a terminal.

    msgspec is far quicker than json, but cannot escape other characters. So it is only tried first.
    """
    with suppress(UnicodeError):
        line = msgspec.json.format(msgspec.json.encode(value), indent=0).decode("ascii")
        if "\x7f" not in line:
            return line
    return json.dumps(value)


def _shown(value: Any) -> str:
    return "none" if value is None else json.dumps(field_to_json(value), ensure_ascii=False)


def _body(message: Message) -> str:
    body = message.body
    if body is None:
        return "none (a tombstone)"
    summary = f"{len(body):,} bytes, {'text' if message.is_text else 'binary'}, sha256 {sha256(body).hexdigest()}"
    try:
        start = encoding_of(message).start(body, 4 * START + 8)
    except UnreadableBody as error:
        return summary if encoding_of(message).is_plain else f"{summary}; {error}"
    return f"{summary}, {'starts' if len(start) > START else 'is'} {_shown(start[:START])}" if start else summary


def describe_message(message: Message, heading: str = "message") -> str:
    origin = message.origin
    pairs = [
        ("OriginalQueueName", origin and origin.queue),
        ("OriginalUniqueID", origin and origin.id),
        ("destination", origin and origin.destination),
        *((name, getattr(message, name)) for name in _ALWAYS),
        *((name, value) for name in _IF_SET if (value := getattr(message, name)) is not None),
        *message.extras.items(),
    ]
    lines = [
        heading,
        *(f"  {name}={_shown(value)}" for name, value in pairs),
        f"  parameters: {len(message.parameters)}",
        *(f"    {name}={_shown(value)}" for name, value in message.parameters.items()),
        f"  body: {_body(message)}",
    ]
    return "\n".join(map(values.printable, lines))
