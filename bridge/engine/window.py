"""A rule's unsettled deliveries, and what must happen to each next. No I/O."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence

from bridge.contracts import Delivery
from bridge.store.failures import FailedAttempt


class Window:
    """A delivery is in exactly one place: waiting > in flight > (failed >) secured > gone.

    Only what is secured may be acknowledged, and only `secure` puts a delivery there.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.waiting: deque[Delivery] = deque()
        self.in_flight: set[Delivery] = set()
        self.failed: list[tuple[Delivery, FailedAttempt]] = []
        self.secured: list[Delivery] = []
        self.size = 0

    def __len__(self) -> int:
        return len(self.waiting) + len(self.in_flight) + len(self.failed) + len(self.secured)

    def oldest(self) -> dict[int, int]:
        """The lowest ticket in hand, by feed."""
        oldest: dict[int, int] = {}
        for delivery in (*self.waiting, *self.in_flight, *self.secured, *(d for d, _ in self.failed)):
            oldest[delivery.feed] = min(delivery.ticket, oldest.get(delivery.feed, delivery.ticket))
        return oldest

    def enter(self, deliveries: Sequence[Delivery]) -> None:
        """They count from now on; the caller puts each in a place."""
        self.size += sum([delivery.size for delivery in deliveries])

    def launch(self, count: int) -> list[Delivery]:
        """The first that wait, now in flight."""
        waiting = self.waiting
        if count >= len(waiting):
            batch = list(waiting)
            waiting.clear()
        else:
            batch = [waiting.popleft() for _ in range(count)]
        self.in_flight.update(batch)
        return batch

    def launch_one(self, delivery: Delivery) -> list[Delivery]:
        self.waiting.remove(delivery)
        self.in_flight.add(delivery)
        return [delivery]

    def land(self, deliveries: Iterable[Delivery]) -> list[Delivery]:
        """Those of them that were in flight. The first outcome of a try stands."""
        landed = [delivery for delivery in deliveries if delivery in self.in_flight]
        self.in_flight.difference_update(landed)
        return landed

    def put_back(self, deliveries: Iterable[Delivery]) -> None:
        """To wait again, each in its old place in the line."""
        self.waiting = deque(sorted([*self.waiting, *deliveries], key=lambda delivery: delivery.ticket))

    def withdraw(self, deliveries: Iterable[Delivery]) -> None:
        gone = set(deliveries)
        self.waiting = deque(delivery for delivery in self.waiting if delivery not in gone)

    def secure(self, deliveries: Iterable[Delivery]) -> None:
        self.secured.extend(deliveries)

    def leave(self, deliveries: Sequence[Delivery]) -> None:
        """For deliveries that the caller has taken from their place."""
        self.size -= sum([delivery.size for delivery in deliveries])

    def forget(self, is_stale: Callable[[Delivery], bool]) -> None:
        """Drops what a source will deliver again, except what is in flight: that takes up room until it lands."""
        self.leave([d for d in (*self.waiting, *self.secured, *(d for d, _ in self.failed)) if is_stale(d)])
        self.waiting = deque(delivery for delivery in self.waiting if not is_stale(delivery))
        self.secured = [delivery for delivery in self.secured if not is_stale(delivery)]
        self.failed = [failure for failure in self.failed if not is_stale(failure[0])]
