"""The dump task: prints what it gets."""

import json
import sys
import threading
from hashlib import sha256
from typing import Any, Literal

from pydantic import Field

from bridge import values
from bridge.contracts import Delivery, Destination, Done, Down
from bridge.message import Message, field_to_json, to_json
from bridge.pool import Pool
from bridge.tasks.base import Task

START = 200  # characters of a text body
_ALWAYS = ("id", "correlation_id", "reply_to", "type", "group", "priority")
_IF_SET = ("group_seq", "content_type", "content_encoding", "timestamp", "expires_at", "attempt", "hops", "failure")
_printing = threading.Lock()  # all rules share standard output


class DumpTask(Task):
    """Prints each message on standard output."""

    dump: Literal[True] = Field(description='Selects this task; task = "dump" is short for it')
    format: Literal["text", "json"] = Field("text", description='"json" prints the JSON form, one message a line')

    def destination(self, consumers: int) -> Destination:
        return DumpPool(self)

    def __str__(self) -> str:
        return "dump"


def _shown(value: Any) -> str:
    return "none" if value is None else json.dumps(field_to_json(value), ensure_ascii=False)


def _body(message: Message) -> str:
    body = message.body
    if body is None:
        return "none (a tombstone)"
    summary = f"{len(body):,} bytes, {'text' if message.is_text else 'binary'}, sha256 {sha256(body).hexdigest()}"
    start = body[: 4 * START + 4].decode(errors="surrogateescape")
    if not (body and values.is_unicode(start[:START])):
        return summary
    return f"{summary}, {'starts' if len(start) > START else 'is'} {_shown(start[:START])}"


def describe(message: Message, heading: str = "message") -> str:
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


class DumpPool(Pool):
    def __init__(self, task: DumpTask) -> None:
        super().__init__(consumers=1, batch=200)
        self._key = task.key
        self._format = describe if task.format == "text" else lambda message: json.dumps(to_json(message))

    def deliver(self, batch: list[Delivery], consumer: int) -> None:
        text = "".join(f"{self._format(delivery.message)}\n" for delivery in batch)
        try:
            with _printing:
                encoding = sys.stdout.encoding or "utf-8"
                sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
                sys.stdout.flush()
        except OSError as error:
            return self.report(batch, Down(f"{self._key}: cannot write to standard output: {error.strerror}"))
        self.report(batch, Done.DELIVERED)
