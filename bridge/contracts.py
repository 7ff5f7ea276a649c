"""What the drain loop asks of a source and a destination, and what they may answer.

A source has four methods and a destination three. Each may also have the methods of the protocols at the end of this
file. It need not inherit from those: having the methods is enough.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from hashlib import sha256
from typing import Any, NamedTuple, Protocol, runtime_checkable

import msgspec

from bridge.common import values
from bridge.errors import DeliveryError, Down, Reject, Unavailable
from bridge.message import Message

WINDOW = 4000  # the most messages that one rule has read and not yet acknowledged
WINDOW_BYTES = 16 * 2**20  # the most bytes of them; one message is let through whatever its size

_sorted_json = msgspec.json.Encoder(order="sorted").encode


class Done(Enum):
    """The outcomes that finish a message."""

    DELIVERED = "delivered"  # durably confirmed
    DUPLICATE = "duplicate"  # the destination has a receipt for it
    DROPPED = "dropped"  # on the user's order


class NotStarted:
    """The destination gives the message back without having tried it, so it can be written again at once."""


class BatchRefused(NamedTuple):
    """The server refused these messages together because of one of them, and did not say which. None has arrived.

    They are written again in ever smaller batches. A message that is refused while it is `alone` gets `cause`.
    """

    cause: Reject


NOT_STARTED = NotStarted()
Outcome = Done | DeliveryError | NotStarted | BatchRefused


def error_of(outcome: object) -> DeliveryError | None:
    """Returns None if the outcome finishes its message, and otherwise the reason why it does not.

    Every reader of outcomes asks this function, so that nothing but `Done` can pass for a confirmation.
    """
    if isinstance(outcome, Done):
        return None
    if isinstance(outcome, DeliveryError):
        return outcome
    if isinstance(outcome, NotStarted):
        return Unavailable("the destination gave the message back without trying it")
    return Down(f"the destination reported a {type(outcome).__name__}, which is not an outcome")


@dataclass(eq=False, slots=True)
class Fetch:
    """What the worker notes of one call of `Source.read`. All the deliveries of that call share it."""

    source: int = 0  # which of the worker's sources
    connection: int = 0  # how often that source had been closed before
    at: float = 0.0  # the monotonic time
    hops: int = 0  # what the worker adds to `Message.hops`
    needs_screening: bool = False  # one of the messages may be unreadable, expired or caught in a cycle


_NO_FETCH = Fetch()


class Delivery(msgspec.Struct, eq=False):
    """A message on its way through one rule. A source fills the fields down to `was_blamed`.

    A source may leave `decoded` as None and give `raw` and `decode`, so that the message is decoded only if something
    asks for it. It may do so only if it knows that decoding will succeed, and that the message has no hops and no
    expiry, since the worker does not look into such a message.
    """

    decoded: Message | None
    handle: Any = None  # what the source needs to acknowledge it
    size: int = 0  # bytes, roughly
    identity: str | None = None  # names the physical source and this message in it; the same on every redelivery
    error: Reject | None = None  # the source could not decode it: `message` holds all there was, for a dead letter
    at_risk: bool = False  # it was delivered before, and the source may discard it at its next return
    raw: Any = None  # the message as the driver gave it
    decode: Callable[[Any], Message] | None = None  # makes the message of `raw`, on any thread
    former_identity: str | None = None  # what release 0.1.0 called it; a receipt under that name counts too
    fingerprint: bytes | None = None  # the `key`, once it is known
    crashes: int = 0  # how many of its last tries in a row ended in a crash
    was_blamed: bool = False  # its last try was refused as in an outage, while other messages passed
    original: Message | None = None  # set by steps before they replace `message`
    children: list[Message] | None = None  # set by a slow step that splits `message`; an empty list drops it
    alone: bool = False  # it is suspected of a crash or a refusal, so it must not share a batch
    content: bytes | None = None  # a digest, where the producer chose the fingerprint and must not reuse it
    receipt: bytes | None = None  # of the row that the store got for it; it ends after the acknowledgement
    fetch: Fetch = _NO_FETCH
    sequence: int = 0  # its number among all that the worker has read

    @property
    def message(self) -> Message:
        return self.decoded or self._decode()

    @message.setter
    def message(self, message: Message) -> None:
        self.decoded = message

    def _decode(self) -> Message:
        assert self.decode
        message = self.decode(self.raw)
        message.hops += self.fetch.hops
        self.decoded = message
        return message

    @property
    def taken(self) -> Message:
        """The message as the source gave it."""
        return self.original or self.decoded or self._decode()

    @property
    def key(self) -> bytes:
        """16 bytes that stay the same through retries and, given an identity, through redeliveries.

        The content is part of it because producers can forge or reuse what a broker shows as an id.
        """
        if self.fingerprint is None:
            self.fingerprint = os.urandom(16) if self.identity is None else digest(self.identity, self.taken)
        return self.fingerprint

    def identify(self, name: str) -> None:
        """Makes the key depend on `name` alone, where the user trusts producers to give each message its own."""
        self.identity, self.fingerprint = name, sha256(ascii(name).encode()).digest()[:16]
        self.former_identity = None


def digest(identity: str, message: Message) -> bytes:
    texts = f"{identity!r}{message.correlation_id!r}{message.group!r}{message.type!r}{message.body is None}"
    try:
        parameters = values.encode(message.parameters, _sorted_json)
    except (ValueError, TypeError, RecursionError):  # even such a message needs a key to become a dead letter
        parameters = b""
    hashed = sha256(texts.encode() + parameters)
    hashed.update(message.body or b"")
    return hashed.digest()[:16]


Report = Callable[[Sequence[Delivery], Outcome], None]


class Source(ABC):
    """Gives one rule the messages of one queue. Only that rule's worker thread calls it.

    A method that cannot do its work raises Down within 30 seconds. The worker then forgets every delivery that it has
    from this source, calls `close`, and later `open` again. A source whose handles outlive its connection raises
    Unavailable instead, and gets the same call again later.
    """

    @abstractmethod
    def open(self, wake: Callable[[], None]) -> None:
        """Connects and subscribes. Call `wake`, from any thread, when messages arrive or the connection breaks."""

    @abstractmethod
    def read(self, count: int, size: int) -> list[Delivery]:
        """Returns what is there now, in the queue's order and each with an origin. It never waits for messages.

        It returns at most `count`, which is 1 or more, and adds none once they have passed `size` bytes.
        """

    @abstractmethod
    def ack(self, deliveries: Sequence[Delivery]) -> None:
        """These are secured elsewhere. They come in any order, and others that were read earlier may be unsettled."""

    @abstractmethod
    def close(self) -> None:
        """Sees the acknowledgements through, and leaves the rest with the broker. Never raises; takes 5 s at most."""


class Limits(NamedTuple):
    """What a destination declares of itself. `kit/writer.py` keeps to it, and reads it anew for each batch."""

    window: int = WINDOW  # how many messages are worth having in flight; 1 or more
    batch_count: int = 2**31  # the most messages in one `write`
    batch_bytes: int = 2**63  # a batch ends with the message that takes it to this size
    batches: int = 2**31  # the most batches that may be unanswered at once
    gather: int = 1  # a smaller batch waits while more messages than it has are unanswered, to save requests
    confirm_timeout: float | None = None  # the oldest message's wait for its outcome, after which all are Unconfirmed
    stall_timeout: float = 30.0  # seconds without any outcome after which status calls the rule stalled


class Destination(ABC):
    """Where one rule hands its messages: a queue, a topic or a task. One thread at a time calls it."""

    limits = Limits()  # it may be replaced at any time, from any thread

    @abstractmethod
    def open(self, report: Report) -> None:
        """Connects, or raises Down within 30 seconds. `report` never blocks, so any thread may call it."""

    @abstractmethod
    def write(self, batch: Sequence[Delivery]) -> None:
        """Starts on these, in order, and need not wait for them. Each is owed one report.

        It must come in bounded time, unless `limits` has a confirm timeout. DELIVERED means durably confirmed. Raising
        Down reports that for the batch, and so means that none of it was sent.
        """

    @abstractmethod
    def close(self) -> None:
        """Gives up what is in flight; no more reports are owed. Never raises; takes 5 s at most."""


@runtime_checkable
class Checkable(Protocol):
    """A source or a destination that learns of a lost connection between two calls."""

    def check(self) -> None:
        """Raises Down if the connection is known to be lost or blocked. Called very often, so it asks no server.

        A source gets this call on each turn of the worker on which it gets no `read`.
        """


@runtime_checkable
class Prefetching(Protocol):
    """A source to which the broker sends messages before they are read."""

    def set_prefetch(self, count: int) -> None:
        """The rule can have about this many messages in hand at its present pace.

        In an outage the worker raises the count to look behind refused messages, and acknowledges nothing meanwhile.
        """


@runtime_checkable
class Drainable(Protocol):
    """A source whose `read` can come back empty while the queue is not. Any other source is taken at its word."""

    def drained(self) -> bool:
        """Is nothing left but held messages? Asked once all that was read is acknowledged. May ask the broker."""


@runtime_checkable
class Releasing(Protocol):
    """A source that can take messages back at no cost to them, for example during a pause."""

    def release(self, deliveries: Sequence[Delivery]) -> None:
        """These were not started. Any reader may have them now."""


@runtime_checkable
class Renewing(Protocol):
    """A source whose broker gives a message to another reader once a deadline has passed."""

    @property
    def renew_every(self) -> float:
        """Seconds between calls of `renew`. A third of the deadline leaves room for a slow turn of the worker."""

    def renew(self, deliveries: Sequence[Delivery]) -> None:
        """Starts the deadline anew for these, which are all that the worker has from this source."""


@runtime_checkable
class Measuring(Protocol):
    def backlog(self) -> int | None:
        """How many messages wait at the broker, if it tells. Asked every few seconds."""


@runtime_checkable
class Holding(Protocol):
    def held(self) -> list[str]:
        """One line for each message that stays unacknowledged at the source because it cannot be read."""


@runtime_checkable
class DeliveryLimited(Protocol):
    """A source whose broker discards a message that has been returned too often."""

    def read_at_risk(self, size: int) -> list[Delivery]:
        """Like `read`, but only for prefetched messages that are `at_risk`, and those that must stay ahead of them.

        The worker asks on every turn and secures what it gets, even if its rule is paused, full or stopping. So this
        never subscribes or waits.
        """


@runtime_checkable
class Cancellable(Protocol):
    def stop_receiving(self) -> None:
        """The source is about to be closed, so no more messages should arrive, even after an acknowledgement."""


@runtime_checkable
class Recallable(Protocol):
    """A destination that keeps what it is given in a queue of its own, as a pool of consumers does."""

    def recall(self) -> None:
        """Reports NOT_STARTED for all that has not started. Called on a pause, a stop and an outage.

        It is also called after each BatchRefused or NOT_STARTED of its own, before anything more is written.
        """


@runtime_checkable
class Timed(Protocol):
    """A destination that knows more about an overdue confirmation than that it has not come."""

    def overdue(self) -> bool:
        """The confirm timeout has passed. True asks for that time again, for example while an upload makes progress.

        Before it returns False, it may report more exact outcomes than the Unconfirmed that all the others then get.
        """
