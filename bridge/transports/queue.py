"""The settings that every queue has, and what a transport builds from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from bridge.common.settings import Duration, Settings, Text, Url
from bridge.contracts import Destination, Source
from bridge.errors import BridgeError
from bridge.message import Message
from bridge.transports.context import TransportContext

Role = Literal["source", "destination"]


@dataclass(frozen=True)
class Capabilities:
    """What a transport declares of itself. These choose the cases of the transport suite, and `check` goes by them."""

    identity: bool = False  # a redelivered message can be recognised, so a database queue gets exactly one copy
    order: bool = False  # one reader gets the messages in the order in which they were written
    exclusive: bool = False  # an exclusive source never passes a message that an earlier reader has left unsettled
    groups: bool = False  # other producers' groups reach `Message.group`
    backlog: bool = False  # `probe` tells how many messages wait
    wake: bool = False  # the source calls `wake` when messages arrive, so they do not wait for the next poll
    cumulative_ack: bool = False  # all behind an unsettled message comes again with it, even if it was acknowledged


class Driver(NamedTuple):
    """A client library that a transport imports on first use, and that may not be installed."""

    module: str  # its top-level module
    requirement: str  # what pip must install to get it, such as "queue-bridge[sqs]"


class Queue(Settings):
    """A [queues.NAME] table, laid over the [connections.NAME] table that it names.

    A transport adds its keys as fields. Its module must not import the driver: the methods that need it do.
    """

    capabilities: ClassVar[Capabilities] = Capabilities()
    driver: ClassVar[Driver | None] = None

    url: Url = Field(description="The server, with its login; several hosts are joined by commas")
    name: Text = Field("", description="The queue's name on the server; default: its key in the config")
    overdue_after: Duration | None = Field(None, description="Alert when a message has waited this long")
    expire_after: Duration | None = Field(None, description="Give up on a message that has waited this long")
    on_expiry: Literal["dead", "delete"] = Field("dead", description="What becomes of an expired message")

    # The config loader sets these two.
    label: SkipJsonSchema[str] = ""  # the name that `Origin.queue` gets
    key: SkipJsonSchema[str] = ""  # the table that holds the url, such as "connections.merlin"; errors start with it

    def source(self, context: TransportContext) -> Source:
        """Builds the source of one rule. It does no I/O: connecting is for `Source.open`."""
        raise BridgeError(f"{self.key}: this transport cannot be a source")

    def destination(self, context: TransportContext) -> Destination:
        """Builds the destination of one rule or command. It does no I/O: connecting is for `Destination.open`."""
        raise BridgeError(f"{self.key}: this transport cannot be a destination")

    def peek(self, context: TransportContext) -> Iterator[Message]:
        """The waiting messages, oldest first, read lazily and left as they are. The caller may stop early."""
        raise BridgeError(f"{self.key}: this transport cannot look at messages without consuming them")

    def probe(self, context: TransportContext) -> int | None:
        """Connects and logs in, creating and consuming nothing, or raises Down. Returns the backlog, if known."""
        destination = self.destination(context)
        try:
            destination.open(lambda deliveries, outcome: None)
        finally:
            destination.close()
        return None

    def check_source(self, context: TransportContext) -> list[str]:
        """For `check --connect`: tries every right that reading will need, and raises BridgeError if one is missing.

        Consumes nothing. Returns a warning for each setting of the server by which it may lose messages.
        """
        return []

    def check_destination(self, context: TransportContext) -> list[str]:
        """As `check_source`, for writing. Leaves no message behind."""
        return []

    def needs_subscribing(self) -> bool:
        """Does the source get only what is sent after its first `open`? Then even a paused rule opens it once."""
        return False

    def faults(self, role: Role) -> list[str]:
        """Why these settings cannot serve in that role, for `check`."""
        return []

    def group_by_fault(self, expression: str) -> str | None:
        """Why that `group_by` can find no group in this queue's messages, for `check`."""
        return None

    def place(self, role: Role) -> str:
        """A text that is equal for two queues that are one in that role. `check` finds rivals and cycles by it."""
        return f"{self.url} {self.name}"

    @property
    def has_receipts(self) -> bool:
        """Does the destination recognise a message that it has taken before, by a receipt in the same transaction?"""
        return False
