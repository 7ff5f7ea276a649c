"""Gathers, across outages, the evidence that one message is what a destination refuses. No I/O."""

from collections.abc import Sequence

from bridge.contracts import Delivery
from bridge.errors import OutageError, Unconfirmed

MAX_SUSPECTS = 20_000


class Suspects:
    """A message is proved to be the cause when it is refused, another is then delivered, and it is refused again.

    Each attempt that it spends needs a new proof. When the destination is really down nothing is delivered, so no
    attempts are spent. A broken connection takes a further round of proof, since it hits all that is in flight.
    """

    def __init__(self) -> None:
        self.recoveries = 0  # how many outages a delivered message has ended
        self._forget_all()

    def _forget_all(self) -> None:
        self._failed_at: dict[bytes, int] = {}  # by the message's key: the number of recoveries when it was refused
        self._unconfirmed: set[bytes] = set()  # in flight when a connection broke, so they go on one at a time
        self._unconfirmed_twice: set[bytes] = set()  # and then again, which any second outage does to one of them

    @property
    def has_unconfirmed(self) -> bool:
        return bool(self._unconfirmed)

    def goes_singly(self, delivery: Delivery) -> bool:
        return delivery.key in self._unconfirmed

    def add(self, deliveries: Sequence[Delivery], error: OutageError) -> None:
        if len(self._failed_at) > MAX_SUSPECTS:
            self._forget_all()
        is_break = isinstance(error, Unconfirmed)
        for key in [delivery.key for delivery in deliveries]:
            if is_break and key in self._unconfirmed and self._another_has_passed(key):
                self._unconfirmed_twice.add(key)
            else:
                self._failed_at[key] = self.recoveries
            if is_break:
                self._unconfirmed.add(key)

    def is_proved(self, delivery: Delivery, error: OutageError) -> bool:
        """Does this new failure complete the proof?"""
        was_alone = not isinstance(error, Unconfirmed) or delivery.key in self._unconfirmed_twice
        return was_alone and self._another_has_passed(delivery.key)

    def _another_has_passed(self, key: bytes) -> bool:
        return self._failed_at.get(key, self.recoveries) < self.recoveries

    def remove(self, deliveries: Sequence[Delivery]) -> None:
        """These have got an outcome of their own."""
        if self._failed_at:
            for key in [delivery.key for delivery in deliveries]:
                self._failed_at.pop(key, None)
                self._unconfirmed.discard(key)
                self._unconfirmed_twice.discard(key)
