"""The messages that a worker has read and not yet acknowledged, and what must happen to each next. No I/O."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby
from operator import attrgetter

import msgspec

from bridge.contracts import Delivery, Fetch
from bridge.store.failures import FailedAttempt

_fetch_of, _size_of, _sequence_of = attrgetter("fetch"), attrgetter("size"), attrgetter("sequence")
Failed = list[tuple[Delivery, FailedAttempt]]


class Batch(msgspec.Struct):
    """Messages that one read gave, and that have fared alike so far. It is split only when their fates part."""

    fetch: Fetch
    deliveries: list[Delivery]


def batches_of(deliveries: Iterable[Delivery]) -> list[Batch]:
    return [Batch(fetch, list(run)) for fetch, run in groupby(deliveries, _fetch_of)]


def joined(batches: Iterable[Batch]) -> list[Delivery]:
    deliveries: list[Delivery] = []
    for batch in batches:
        deliveries += batch.deliveries
    return deliveries


class Waiting:
    """The batches that have not been written, in the order in which they were read."""

    def __init__(self) -> None:
        self.batches: deque[Batch] = deque()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Delivery]:
        return iter(joined(self.batches))

    def append(self, batch: Batch) -> None:
        self.batches.append(batch)
        self._count += len(batch.deliveries)

    def pop_first(self, count: int) -> list[Batch]:
        popped = []
        while count > 0 and self.batches:
            batch = self.batches.popleft()
            if len(batch.deliveries) > count:
                self.batches.appendleft(Batch(batch.fetch, batch.deliveries[count:]))
                batch = Batch(batch.fetch, batch.deliveries[:count])
            popped.append(batch)
            count, self._count = count - len(batch.deliveries), self._count - len(batch.deliveries)
        return popped

    def put_back(self, deliveries: Iterable[Delivery]) -> None:
        """Each gets its old place again."""
        self._replace(sorted([*self, *deliveries], key=_sequence_of))

    def remove(self, deliveries: Iterable[Delivery]) -> None:
        gone = set(deliveries)
        self._replace([delivery for delivery in self if delivery not in gone])

    def _replace(self, deliveries: list[Delivery]) -> None:
        self.batches, self._count = deque(batches_of(deliveries)), len(deliveries)


class Window:
    """A delivery is in exactly one place: waiting > in flight > (failed >) secured > gone.

    Only what is secured may be acknowledged: the destination has confirmed it, or the store has a row for it.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.waiting = Waiting()
        self.in_flight: set[Delivery] = set()
        self.failed: Failed = []
        self.secured: list[Batch] = []
        self.size = 0  # in bytes
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Delivery]:
        return chain(self.waiting, self.in_flight, joined(self.secured), [delivery for delivery, _ in self.failed])

    def oldest(self) -> dict[int, int]:
        """The lowest sequence number in the window, by the number of the source."""
        return {each.fetch.source: each.sequence for each in sorted(self, key=_sequence_of, reverse=True)}

    def add(self, batch: Batch) -> None:
        self.waiting.append(batch)
        self._count += len(batch.deliveries)
        self.size += sum(map(_size_of, batch.deliveries))

    def start(self, count: int) -> list[Batch]:
        """Moves the first messages that wait into flight, and returns them."""
        batches = self.waiting.pop_first(count)
        for batch in batches:
            self.in_flight.update(batch.deliveries)
        return batches

    def start_these(self, deliveries: Sequence[Delivery]) -> list[Batch]:
        self.waiting.remove(deliveries)
        self.in_flight.update(deliveries)
        return batches_of(deliveries)

    def end_flight(self, deliveries: Sequence[Delivery]) -> list[Batch]:
        """Returns those of them that were in flight, so that the first outcome of a try stands."""
        if not self.in_flight.issuperset(deliveries):
            deliveries = [delivery for delivery in deliveries if delivery in self.in_flight]
        self.in_flight.difference_update(deliveries)
        return batches_of(deliveries)

    def discard(self, deliveries: Sequence[Delivery]) -> None:
        """These no longer count. The caller has removed them from their place."""
        self._count -= len(deliveries)
        self.size -= sum(map(_size_of, deliveries))

    def forget(self, is_stale: Callable[[Fetch], bool]) -> None:
        """Drops what a source will deliver again, except what is in flight: that takes up room until its outcome."""
        stale = [delivery for delivery in self if is_stale(delivery.fetch) and delivery not in self.in_flight]
        self.discard(stale)
        self.waiting.remove(stale)
        self.secured = [batch for batch in self.secured if not is_stale(batch.fetch)]
        self.failed = [failure for failure in self.failed if not is_stale(failure[0].fetch)]
