"""The dump task: prints what it gets."""

import sys
import threading
from typing import Literal

from pydantic import Field

from bridge.common.display import describe_message, json_line
from bridge.contracts import Delivery, Destination, Done
from bridge.errors import Down
from bridge.message import to_json
from bridge.tasks.base import Task
from bridge.transports.kit.blocking import BlockingDestination

_printing = threading.Lock()  # all rules share standard output


class DumpTask(Task):
    """Prints each message on standard output."""

    dump: Literal[True] = Field(description='Selects this task; task = "dump" is short for it')
    format: Literal["text", "json"] = Field("text", description='"json" prints the JSON form, one message a line')

    def destination(self, consumers: int) -> Destination:
        return DumpDestination(self)

    def __str__(self) -> str:
        return "dump"


class DumpDestination(BlockingDestination):
    def __init__(self, task: DumpTask) -> None:
        super().__init__(consumers=1, batch=200)
        self._key = task.key
        self._format = describe_message if task.format == "text" else lambda message: json_line(to_json(message))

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
