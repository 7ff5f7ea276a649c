"""Reads messages from a worker's sources into its window, in the order in which they should run."""

import time
from collections.abc import Callable, Sequence

from bridge.contracts import WINDOW_BYTES, Delivery, Fetch, digest
from bridge.engine.budget import Allowance
from bridge.engine.plan import Plan
from bridge.engine.source import SourceConnection
from bridge.engine.window import Batch, Window

RETRIES_IN_A_ROW = 8  # reads that may give only retries before the store stops going first


class Fetcher:
    """Retries and fresh messages take turns at going first. Untried rows of an earlier source always go first.

    Such rows were staged under an earlier config, or were moved to the store from the front of the broker's queue.
    Either way they are older than all that the later sources still have.
    """

    def __init__(
        self, plan: Plan, window: Window, sources: Sequence[SourceConnection], wanted: Callable[[], int]
    ) -> None:
        self.plan, self.window, self.sources = plan, window, sources
        self.allowance = Allowance(plan.budget, window, plan.rules, plan.rule.settings.consumers)
        self.broker = len(sources) - 1 if plan.broker else None  # its number among the sources
        self.outage_prefetch = 0  # in an outage, a prefetch that is larger than the rule's capacity
        self.unstorable = 0  # failed messages that the store refuses; they must not use up the capacity
        self.to_secure_first = 0  # after a crash, so many of the broker's messages count as at risk
        self.has_at_risk = False  # the window may hold a delivery that is at risk
        self._wanted = wanted
        self._sequence = 0
        self._turns = 0
        self._in_order = RETRIES_IN_A_ROW  # reads for which the sources are still asked in their order

    @property
    def store_is_ahead(self) -> bool:
        return self._in_order > 0

    def expect_rows(self) -> None:
        """The store has untried rows that are older than what the broker has."""
        self._in_order = RETRIES_IN_A_ROW

    def capacity(self) -> int:
        return self.allowance.of(self._wanted()) + self.unstorable

    def is_stale(self, fetch: Fetch) -> bool:
        """Have the handles of these messages died with their connection? Their source will deliver them again."""
        return fetch.connection != self.sources[fetch.source].closings

    def read(self, count: int) -> bool:
        """Reads up to `count` messages, and tells whether there were any."""
        sources, strict = self.sources, self.plan.keeps_order
        self._turns = 0 if self._in_order or strict else self._turns + 1
        asked, got_any, got_rows, store_first = count > 0 and self.window.size < WINDOW_BYTES, False, False, False
        for offset in range(len(sources)):
            number = (self._turns + offset) % len(sources)
            deliveries = self.read_from(number, 0 if store_first else count)
            count, got_any = count - len(deliveries), got_any or bool(deliveries)
            if number < len(sources) - 1:
                got_rows |= bool(deliveries)
                store_first |= any(delivery.message.attempt == 1 for delivery in deliveries)
                store_first |= strict and bool(deliveries or sources[number].fault)
        if store_first:
            self.expect_rows()
        elif asked and self._in_order:
            self._in_order = self._in_order - 1 if got_rows else 0
        return got_any

    def read_from(self, number: int, count: int) -> list[Delivery]:
        """A source is only checked if the window has no room."""
        source, room, prefetch = self.sources[number], WINDOW_BYTES - self.window.size, self._prefetch()
        if count <= 0 or room <= 0:
            source.check(prefetch)
            return []
        return self.admit(source.read(count, min(room, WINDOW_BYTES // 2), prefetch), number)

    def check(self) -> None:
        for source in self.sources:
            source.check(self._prefetch())

    def _prefetch(self) -> int:
        return max(self.capacity(), self.outage_prefetch)

    def read_at_risk(self) -> bool:
        """Reads what the broker has prefetched and may discard, whatever room the window has."""
        assert self.broker is not None
        return bool(self.admit(self.sources[self.broker].read_at_risk(WINDOW_BYTES // 2), self.broker))

    def admit(self, deliveries: list[Delivery], number: int) -> list[Delivery]:
        """Puts what one read of that source gave into the window, as one batch."""
        if not deliveries:
            return deliveries
        plan, hops = self.plan, int(not self.plan.is_staging)
        fetch, at_risk = Fetch(number, self.sources[number].closings, time.monotonic(), hops), False
        for sequence, delivery in enumerate(deliveries, self._sequence):
            delivery.fetch, delivery.sequence = fetch, sequence
            at_risk |= delivery.at_risk
            if message := delivery.decoded:
                message.hops += hops
                if message.hops > 1 or message.expires_at or delivery.error:
                    fetch.needs_screening = True
        self._sequence += len(deliveries)
        if plan.rule.settings.dedupe == "id":
            for delivery in deliveries:
                if (message := delivery.message).id is not None:
                    # The children of a split share their parent's id, and are no copies of each other.
                    child = f" {digest('', message).hex()}" if "split_index" in message.parameters else ""
                    delivery.identify(f"id {message.id}{child}")
        if number == self.broker:
            self.has_at_risk |= at_risk or self.to_secure_first > 0
            if self.to_secure_first:
                self.to_secure_first = max(0, self.to_secure_first - len(deliveries))
                for delivery in deliveries:
                    delivery.at_risk = True
        plan.stats.begin_drain()
        self.window.add(Batch(fetch, deliveries))
        self.allowance.note_read(self._wanted())
        return deliveries
