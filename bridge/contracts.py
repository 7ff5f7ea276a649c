"""What the drain loop asks of a source and a destination, and what they may answer."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from datetime import timedelta
from enum import Enum
from hashlib import sha256
from typing import Any

import msgspec

from bridge.common import values
from bridge.message import Message

WINDOW = 4000  # unsettled messages of one rule
WINDOW_BYTES = 16 * 2**20  # their size; one message is let through whatever its size

_sorted_json = msgspec.json.Encoder(order="sorted").encode


class BridgeError(Exception):
    """A fault whose text is fit to show to a user as it is."""


class ConfigError(BridgeError):
    def __init__(self, *faults: str) -> None:
        super().__init__("\n".join(faults))
        self.faults = faults


class DeliveryError(BridgeError):
    """Why a message was not delivered. `detail` holds a traceback or a response.

    `after` is the user's own wait in seconds, and replaces that of the retry policy. `not_before` is the wait that a
    server asked for, also in seconds: it can make a wait longer, but never shorter.
    """

    def __init__(
        self,
        reason: str = "",
        *,
        after: float | timedelta | None = None,
        not_before: float | None = None,
        detail: str | None = None,
    ) -> None:
        super().__init__(reason or type(self).__name__)
        self.after = after.total_seconds() if isinstance(after, timedelta) else None if after is None else float(after)
        self.not_before = max(0.0, not_before or 0.0)
        self.detail = detail


class Retry(DeliveryError):
    """This message failed: spend an attempt and try it later."""


class Crash(Retry):
    """This message killed or hung its process: two more tries, each alone, whatever the retry policy."""


class Reject(DeliveryError):
    """This message can never succeed: make it a dead letter now."""


class Unavailable(DeliveryError):
    """An outage: back off as a rule and spend no attempt, unless other messages prove to pass meanwhile."""


class Down(Unavailable):
    """An outage that no message can have caused, such as a refused connection: close, back off, open again."""


class Unconfirmed(Down):
    """The connection broke with this message unconfirmed: it may have arrived, and may be the cause."""


class GivenBack(Unavailable):
    """The destination gave the message back without trying it, so it can be submitted again at once."""


class Done(Enum):
    """Ways in which a message is finished with. The values name the counters."""

    DELIVERED = "delivered"
    DUPLICATE = "duplicates"  # the destination has a receipt for it
    DROPPED = "dropped"  # on the user's order


class NotStarted:
    """The destination did not start on this message and gives it back."""


NOT_STARTED = NotStarted()
Outcome = Done | DeliveryError | NotStarted


def error_of(outcome: object) -> DeliveryError | None:
    """Returns None if the outcome finishes its message, and otherwise the reason why it does not.

    Every reader of outcomes asks this function, so that nothing but `Done` can pass for a confirmation.
    """
    if isinstance(outcome, Done):
        return None
    if isinstance(outcome, DeliveryError):
        return outcome
    if isinstance(outcome, NotStarted):
        return GivenBack("the destination gave the message back without trying it")
    return Down(f"the destination reported a {type(outcome).__name__}, which is not an outcome")


class Delivery(msgspec.Struct, eq=False):
    """A message on its way through one rule. A source fills the first seven fields."""

    message: Message
    handle: Any = None  # what the source needs to acknowledge it
    size: int = 0  # bytes, roughly
    identity: str | None = None  # names the physical source and this message in it; the same on every redelivery
    error: Reject | None = None  # the source could not decode it: `message` holds all there was, for a dead letter
    at_risk: bool = False  # it was delivered before, and the source may discard it at its next return
    former_identity: str | None = None  # what release 0.1.0 called it; a receipt under that name counts too
    original: Message | None = None  # set by steps before they replace `message`
    alone: bool = False  # suspected of a crash, so never batched with others
    fingerprint: bytes | None = None
    content: bytes | None = None  # a digest, where the producer chose the fingerprint and must not reuse it
    receipt: bytes | None = None  # of the row that was parked or staged for it; it ends after the acknowledgement
    feed: int = 0  # the worker's own notes: which of its sources, in what order and when
    ticket: int = 0
    taken_at: float = 0.0

    @property
    def taken(self) -> Message:
        """The message as the source gave it."""
        return self.original or self.message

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
    """One rule's intake from one queue. Only that rule's worker thread calls it.

    A method that cannot do its work raises Down within 30 seconds. The worker then forgets every delivery it has
    from this source, calls `close`, and later `open` again. A source whose handles outlive its connection raises plain
    Unavailable instead, and gets the same call again later.
    """

    @abstractmethod
    def open(self, wake: Callable[[], None]) -> None:
        """Connect and subscribe. Call `wake`, from any thread, when messages arrive or the connection breaks."""

    @abstractmethod
    def take(self, count: int, size: int) -> list[Delivery]:
        """What is there now, in source order, each with an origin: at most `count`, and no more once past `size` bytes.

        Never waits for messages. With a count of 0 it only reports a broken connection.
        """

    @abstractmethod
    def ack(self, deliveries: Sequence[Delivery]) -> None:
        """These are secured elsewhere. They come in any order; others taken earlier may still be unsettled."""

    @abstractmethod
    def close(self) -> None:
        """See the acknowledgements through and leave the rest with the broker. Never raises; takes 5 s at most."""

    @abstractmethod
    def drained(self) -> bool:
        """Asked when all that was taken is acknowledged: is nothing left but `held` messages? May ask the broker."""

    def want(self, count: int) -> None:  # noqa: B027
        """How many messages the rule can have in hand at its present pace: a hint for the prefetch.

        In an outage the worker raises it to look behind messages that are refused, and acknowledges nothing meanwhile.
        """

    def take_at_risk(self, size: int) -> list[Delivery]:
        """Like `take`, but only for prefetched messages that are `at_risk`, and those that must stay ahead of them.

        The worker asks on every turn and secures what it gets, even if its rule is paused, full or stopping. So this
        never subscribes or waits.
        """
        return []

    def stop_receiving(self) -> None:  # noqa: B027
        """The worker is about to close the source: let no more messages arrive, even after an acknowledgement."""

    def release(self, deliveries: Sequence[Delivery]) -> bool:
        """Hand these back, if that costs them nothing. False leaves them with the worker."""
        return False

    def fail_in_place(self) -> Callable[..., list[bool]] | None:
        """For rows in the store: what makes retries or dead letters of them. Other failures are copied there."""
        return None

    def acquit(self, deliveries: Sequence[Delivery]) -> None:  # noqa: B027
        """These ran and met an outage, so none of them is what killed an earlier instance."""

    def backlog(self) -> int | None:
        """Messages that wait at the broker, if it tells. Asked every few seconds."""
        return None

    def held(self) -> list[str]:
        """One line for each message that stays unacknowledged at the source because it cannot be read."""
        return []


class Destination(ABC):
    """Where one rule hands its messages: a queue, a topic or a task. One thread at a time calls it."""

    @abstractmethod
    def open(self, report: Report) -> None:
        """Connect, or raise Down within 30 seconds. `report` only enqueues, so any thread may call it."""

    @abstractmethod
    def submit(self, deliveries: Sequence[Delivery]) -> None:
        """Start on these, in order, without waiting for them. Never raises.

        Each gets exactly one report, in bounded time. DELIVERED means durably confirmed.
        """

    @abstractmethod
    def close(self) -> None:
        """Give up what is in flight; no more reports are owed. Never raises; takes 5 s at most."""

    def check(self) -> None:  # noqa: B027
        """Raise Down if the connection is known to be lost or blocked. Called on every turn, so does no I/O."""

    def window(self) -> int:
        """How many messages are worth having in flight."""
        return WINDOW

    def recall(self) -> None:  # noqa: B027
        """Report NOT_STARTED for all that has not started. The worker calls it on a pause, a stop and each Unavailable."""

    def patience(self) -> float:
        """Seconds without any report after which the rule counts as stalled."""
        return 30.0
