"""The settings that every queue has, and what a transport builds from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from bridge.common.settings import Duration, Settings, Text, Url
from bridge.contracts import BridgeError, Destination, Source
from bridge.message import Message

if TYPE_CHECKING:
    from bridge.store.database import Database


@dataclass(frozen=True)
class SourceContext:
    """What a transport may know of the rule that reads one of its queues."""

    rule: str
    store: "Database"
    exclusive: bool = False  # the rule keeps the queue's order
    group_by: str | None = None  # the rule's expression, as it was written
    to_database: bool = False  # the rule's first write is a row, where a receipt can stop a second copy


class Queue(Settings):
    """A [queues.NAME] table, laid over the [connections.NAME] table that it names.

    A transport adds its keys as fields. Its module must not import the driver: `source`, `destination` and `peek` do.
    """

    shows_group: ClassVar[bool] = False  # do foreign producers' groups reach `Message.group`?
    tells_backlog: ClassVar[bool] = False  # is `probe` worth asking for it?

    url: Url = Field(description="The server, with its login; several hosts are joined by commas")
    name: Text = Field("", description="The queue's name on the server; default: its key in the config")
    overdue_after: Duration | None = Field(None, description="Alert when a message has waited this long")
    expire_after: Duration | None = Field(None, description="Give up on a message that has waited this long")
    on_expiry: Literal["dead", "delete"] = Field("dead", description="What becomes of an expired message")

    # Set by the config loader.
    label: SkipJsonSchema[str] = ""  # the name that `Origin.queue` gets
    key: SkipJsonSchema[str] = ""  # the table that holds the url, such as "connections.merlin"; errors start with it

    def source(self, *, exclusive: bool = False) -> Source:
        """Does no I/O. An exclusive source gets nothing while an earlier consumer holds unacknowledged messages."""
        raise BridgeError(f"{self.key}: this transport cannot be a source")

    def source_for(self, context: SourceContext) -> Source:
        """Does no I/O. A transport overrides this in place of `source` if it needs the store or more of the rule."""
        return self.source(exclusive=context.exclusive)

    def read_by(self, context: SourceContext) -> Self:
        """This queue as that rule sees it, for `peek` and `probe`. A transport may keep a position in the store."""
        return self

    def destination(self) -> Destination:
        """Does no I/O."""
        raise BridgeError(f"{self.key}: this transport cannot be a destination")

    def peek(self) -> Iterator[Message]:
        """The waiting messages, oldest first, read lazily and left as they are. The caller may stop early."""
        raise BridgeError(f"{self.key}: this transport cannot look at messages without consuming them")

    def probe(self) -> int | None:
        """Connect and log in, creating and consuming nothing, or raise Down. Returns the backlog, if known."""
        destination = self.destination()
        try:
            destination.open(lambda deliveries, outcome: None)
        finally:
            destination.close()
        return None

    def check_source(self, context: SourceContext) -> list[str]:
        """For `check --connect`: tries every right that reading will need, and raises BridgeError if one is missing.

        Consumes nothing. Returns a warning for each setting of the server by which it may lose messages.
        """
        return []

    def check_destination(self) -> list[str]:
        """As `check_source`, for writing. Leaves no message behind."""
        return []

    def needs_subscribing(self) -> bool:
        """Does the source get only what is sent after its first `open`? Then even a paused rule opens it once."""
        return False

    def faults(self, role: Literal["source", "destination"]) -> list[str]:
        """Why these settings cannot serve in that role, for `check`."""
        return []

    def group_by_fault(self, expression: str) -> str | None:
        """Why that `group_by` can find no group in this queue's messages, for `check`."""
        return None

    def place(self, role: Literal["source", "destination"]) -> str:
        """Equal for two queues that are the same thing in that role; finds competing rules and cycles."""
        return f"{self.url} {self.name}"
