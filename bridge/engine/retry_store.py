"""What the engine needs of the store for retries and dead letters. `transports/database/` provides it."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from bridge.contracts import Delivery
from bridge.store.failures import FailedAttempt


class FailureKeeper(Protocol):
    def record_failures(self, failed: Sequence[tuple[Delivery, FailedAttempt]], *, plain: bool) -> list[bool]:
        """Makes retries and dead letters of these, and tells for each whether that changed anything.

        Raises Reject if the database refuses the values, and another BridgeError in an outage. With `plain`, it stores
        in a simpler form whatever may have been refused.
        """


class RetryStore(FailureKeeper, Protocol):
    """Keeps copies of the messages of sources that cannot keep them. It has one row for each, however often it comes.

    It gives each such delivery a `receipt`, by which it recognises a redelivery.
    """

    def add_untried(self, deliveries: Sequence[Delivery]) -> list[bool]:
        """Stores these as they are, for the rule to read from the store. Answers and raises as `record_failures`."""

    def end_receipts(self, receipts: Sequence[bytes]) -> None:
        """The source can no longer deliver the messages of these receipts again."""


@runtime_checkable
class StoredSource(FailureKeeper, Protocol):
    """A source whose messages have numbers, and keep a record of their earlier tries."""

    @property
    def keeps_failures(self) -> bool:
        """Does its own `record_failures` settle a failed message? Otherwise that is copied to the RetryStore."""

    @property
    def can_skip(self) -> bool:
        """May `read_at` give a message ahead of those in front of it?"""

    def span(self) -> tuple[int, int] | None:
        """The numbers of the first and the last message that could be read, if there is one."""

    def read_at(self, number: int, *, backward: bool) -> tuple[int, Delivery] | None:
        """The free message that is nearest to this number on that side, with its own number."""

    def clear_suspicion(self, deliveries: Sequence[Delivery]) -> None:
        """These ran and met an outage, so none of them is what killed an earlier instance."""
