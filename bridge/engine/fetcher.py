"""Takes messages from a worker's sources into its window, in the order in which they should run."""

import time
from collections.abc import Callable, Sequence

from bridge.contracts import WINDOW_BYTES, Delivery
from bridge.engine.budget import MemoryBudget
from bridge.engine.plan import Plan
from bridge.engine.source import SourceConnection
from bridge.engine.window import Window

RETRIES_IN_A_ROW = 8  # takes that may give only retries before the store stops going first


class Fetcher:
    """Retries and fresh messages take turns at going first. Untried rows of an earlier source always go first.

    Such rows were staged under an earlier config, or were moved to the store from the front of the broker's queue.
    Either way they are older than all that the later sources still have.
    """

    def __init__(
        self, plan: Plan, window: Window, feeds: Sequence[SourceConnection], wanted: Callable[[], int]
    ) -> None:
        self.plan = plan
        self.window = window
        self.feeds = feeds
        self.share = MemoryBudget(window, plan.rules, plan.rule.settings.consumers)
        self.broker = next((number for number, feed in enumerate(feeds) if feed.source is plan.broker), None)
        self.ticket = 0  # the next delivery's
        self.reach = 0  # in an outage, a prefetch that is larger than the rule's capacity
        self.stuck = 0  # failed messages that the store refuses; they must not use up the capacity
        self.detour = 0  # messages still to be run from the store, after a crash that one of them may have caused
        self.exposed = False  # the window may hold a delivery that is at risk
        self._wanted = wanted
        self._turns = 0
        self._in_order = RETRIES_IN_A_ROW  # takes for which the sources are still asked in their order

    @property
    def store_is_ahead(self) -> bool:
        return self._in_order > 0

    def expect_rows(self) -> None:
        """The store has untried rows that are older than what the broker has."""
        self._in_order = RETRIES_IN_A_ROW

    def capacity(self) -> int:
        return self.share.of(self._wanted()) + self.stuck

    def take(self, count: int) -> bool:
        """Takes up to `count` messages, and tells whether there were any."""
        feeds, strict = self.feeds, self.plan.keeps_order
        self._turns = 0 if self._in_order or strict else self._turns + 1
        asked, took, rows, untried = count > 0 and self.window.size < WINDOW_BYTES, False, False, False
        for offset in range(len(feeds)):
            number = (self._turns + offset) % len(feeds)
            deliveries = self.take_from(number, 0 if untried else count)
            count, took = count - len(deliveries), took or bool(deliveries)
            if number < len(feeds) - 1:
                rows |= bool(deliveries)
                untried |= any(delivery.message.attempt == 1 for delivery in deliveries)
                untried |= strict and bool(deliveries or feeds[number].fault)
        if untried:
            self.expect_rows()
        elif asked and self._in_order:
            self._in_order = self._in_order - 1 if rows else 0
        return took

    def take_from(self, number: int, count: int) -> list[Delivery]:
        room = WINDOW_BYTES - self.window.size
        count, prefetch = max(0, count) if room > 0 else 0, max(self.capacity(), self.reach)
        return self.admit(self.feeds[number].take(count, min(room, WINDOW_BYTES // 2), prefetch), number)

    def take_at_risk(self) -> bool:
        """Takes what the broker has prefetched and may discard, whatever room the window has."""
        if self.broker is None or not (feed := self.feeds[self.broker]).is_open or feed.fault:
            return False
        return bool(self.admit(feed.attempt(lambda: feed.source.take_at_risk(WINDOW_BYTES // 2)) or [], self.broker))

    def admit(self, deliveries: list[Delivery], feed: int) -> list[Delivery]:
        if not deliveries:
            return deliveries
        plan, now, hop = self.plan, time.monotonic(), int(not self.plan.is_intake)
        for ticket, delivery in enumerate(deliveries, self.ticket):
            delivery.feed, delivery.ticket, delivery.taken_at = feed, ticket, now
            delivery.message.hops += hop
        self.ticket += len(deliveries)
        if plan.rule.settings.dedupe == "id":
            for delivery in deliveries:
                if (trusted := delivery.message.id) is not None:
                    delivery.identify(f"id {trusted}")
        if feed == self.broker:
            if self.detour:
                self.detour = max(0, self.detour - len(deliveries))
                for delivery in deliveries:
                    delivery.at_risk = True
            self.exposed |= any([delivery.at_risk for delivery in deliveries])  # noqa: C419
        plan.stats.begin()
        self.window.enter(deliveries)
        self.window.waiting.extend(deliveries)
        self.share.took(self._wanted())  # only now does the window count them
        return deliveries
