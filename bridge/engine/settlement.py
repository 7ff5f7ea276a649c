"""Takes each batch from its outcome to its acknowledgement. Nothing else acknowledges a source."""

import time
from collections.abc import Iterable, Sequence

from bridge.contracts import Delivery, Done, NotStarted, Outcome, error_of
from bridge.engine.cycles import Cycles
from bridge.engine.destination import DestinationConnection
from bridge.engine.events import Event, Events, FailureLog, Fate
from bridge.engine.fetcher import Fetcher
from bridge.engine.receipts import ReceiptCleanup
from bridge.engine.recorder import Recorder
from bridge.engine.retry_policy import after_failure, without_a_try
from bridge.engine.source import SourceConnection
from bridge.engine.window import Batch, batches_of, joined
from bridge.errors import DeliveryError, Down, OutageError


class Settlement:
    def __init__(self, fetcher: Fetcher, destination: DestinationConnection) -> None:
        self.fetcher, self.destination = fetcher, destination
        self.plan, self.window, self.sources = plan, window, _ = fetcher.plan, fetcher.window, fetcher.sources
        self._cycles = Cycles()
        self.events = Events([*plan.listeners, plan.stats.listen, FailureLog().listen, self._cycles.listen])
        self.recorder = Recorder(plan.retry_store, window, self.events)
        self.receipts = ReceiptCleanup(window, plan.retry_store.end_receipts)
        delivered = Fate.STAGED if plan.is_staging else Fate.DELIVERED
        self._fates = {Done.DELIVERED: delivered, Done.DUPLICATE: Fate.DUPLICATE, Done.DROPPED: Fate.DROPPED}

    def collect(self) -> bool:
        """Takes in the outcomes that have come. True if there were any."""
        outcomes, busy = self.destination.outcomes, self.destination.advance()
        again: list[Delivery] = []
        while outcomes:
            deliveries, outcome = outcomes.popleft()
            if batches := self.window.end_flight(deliveries):
                again += self._apply(batches, outcome)
            busy = True
        if again:
            self.window.waiting.put_back(joined(self._current(batches_of(again))))
        return busy

    def _apply(self, batches: list[Batch], outcome: Outcome) -> list[Delivery]:
        """Returns the messages that must be written again."""
        outage, error = self.destination.outage, error_of(outcome)
        if isinstance(outcome, NotStarted):
            outage.cancel_probe(again := joined(batches))
            return again
        if isinstance(error, OutageError):
            return self._apply_outage(joined(batches), error)
        for batch in batches:
            if outcome is Done.DROPPED:  # it never reached the destination
                outage.cancel_probe(batch.deliveries)
            outage.note_answer(batch.deliveries, delivered=error is None)
        if isinstance(outcome, Done):
            self._secure(batches, self._fates[outcome])
        elif error:
            self._fail(batches, error)
        return []

    def _apply_outage(self, deliveries: list[Delivery], error: OutageError) -> list[Delivery]:
        blamed: list[Delivery] = []
        again: list[Delivery] = []
        for delivery in deliveries:
            (blamed if self.destination.outage.blames(delivery, error) else again).append(delivery)
        self._fail(batches_of(blamed), error)
        if not isinstance(error, Down):
            for source, ran in self._by_source(batches_of(again)):
                source.clear_suspicion(joined(ran))
        self.destination.fail(again, error, blamed=not again)
        self.destination.recall()
        return again

    def _secure(self, batches: list[Batch], fate: Fate) -> None:
        for batch in batches:
            self.events.publish(Event(fate, batch.deliveries))
        self.window.secured += self._current(batches)

    def _fail(self, batches: list[Batch], error: DeliveryError) -> None:
        rule = self.plan.rule
        self.window.failed += [(each, after_failure(rule, each, error)) for each in joined(self._current(batches))]

    def _current(self, batches: list[Batch]) -> list[Batch]:
        """Those whose connection still stands. The others leave the window, since their source delivers them again."""
        current = []
        for batch in batches:
            if self.fetcher.is_stale(batch.fetch):
                self.window.discard(batch.deliveries)
            else:
                current.append(batch)
        return current

    def screen(self, started: list[Batch]) -> list[Delivery]:
        """Returns the messages that may be written. The others are unreadable, expired or caught in a cycle."""
        passed: list[Delivery] = []
        for batch in started:
            passed += filter(self._passes, batch.deliveries) if batch.fetch.needs_screening else batch.deliveries
        return passed

    def _passes(self, delivery: Delivery) -> bool:
        rule = self.plan.rule
        if (failure := without_a_try(rule, delivery, time.time(), self._cycles)) is None:
            return True
        batches = self.window.end_flight([delivery])
        if failure.kind == "expired" and rule.source and rule.source.on_expiry == "delete":
            self._secure(batches, Fate.DROPPED)
        else:
            self.window.failed.append((delivery, failure))
        return False

    def settle(self) -> bool:
        """Commits the failed to the store, then acknowledges all that is secured. True if anything moved."""
        window = self.window
        before = len(window), len(window.failed)
        if window.failed:
            failures, window.failed = dict(window.failed), []
            for source, batches in self._by_source(batches_of(failures)):
                self.recorder.record(source, [(delivery, failures[delivery]) for delivery in joined(batches)])
        if window.secured:
            secured, window.secured = window.secured, []
            for source, batches in self._by_source(secured):
                deliveries = joined(batches)
                if is_acknowledged := source.ack(deliveries):
                    self.receipts.note_acknowledged(source, deliveries)
                if is_acknowledged or not source.is_open:
                    window.discard(deliveries)
                else:
                    window.secured += batches
        return before != (len(window), len(window.failed))

    def secure_at_risk(self) -> bool:
        """Moves the broker's waiting messages to the store if one of them is at risk. True if it moved any."""
        fetcher, window = self.fetcher, self.window
        if not fetcher.has_at_risk or (self.plan.is_staging and window.in_flight):  # what is in flight must stay ahead
            return False
        moved = any(delivery.at_risk for delivery in window.waiting) and self.store_waiting()
        fetcher.has_at_risk = any(delivery.at_risk for delivery in (*window.waiting, *window.in_flight))
        return moved

    def store_waiting(self) -> bool:
        """Secures in the store, untried and in order, all that waits from the broker. True if there was any."""
        window = self.window
        waiting = joined(batch for batch in window.waiting.batches if batch.fetch.source == self.fetcher.broker)
        if unreadable := [delivery for delivery in waiting if delivery.error]:
            self.screen(window.start_these(unreadable))
        if stored := self.recorder.add_untried([delivery for delivery in waiting if not delivery.error]):
            window.waiting.remove(stored)
            window.secured += batches_of(stored)
            self.fetcher.expect_rows()
        return bool(stored or unreadable)

    def release_waiting(self) -> None:
        """Hands back what has not started, except rows that the broker's messages in hand would then overtake."""
        batches, broker, strict = list(self.window.waiting.batches), self.fetcher.broker, self.plan.keeps_order
        last = max((at for at, batch in enumerate(batches) if batch.fetch.source == broker), default=-1)
        released: list[Delivery] = []
        for at, batch in enumerate(batches):
            if batch.fetch.source == broker or at > last:
                released += batch.deliveries
            elif not strict:  # a retry has lost its place already
                released += [delivery for delivery in batch.deliveries if delivery.message.attempt > 1]
        self.release(released)

    def release(self, waiting: Sequence[Delivery]) -> None:
        """Hands these back to the sources that can take them without harm."""
        for source, batches in self._by_source(batches_of(waiting)):
            if source.release(deliveries := joined(batches)):
                self.window.discard(deliveries)
                self.window.waiting.remove(deliveries)

    def renew(self) -> None:
        """Renews the deadlines of the messages in hand, at each source where that is due."""
        now = time.monotonic()
        for number, source in enumerate(self.sources):
            if now >= source.renew_at:
                source.renew(d for d in self.window if d.fetch.source == number and not self.fetcher.is_stale(d.fetch))

    def _by_source(self, batches: Iterable[Batch]) -> list[tuple[SourceConnection, list[Batch]]]:
        grouped: dict[int, list[Batch]] = {}
        for batch in batches:
            grouped.setdefault(batch.fetch.source, []).append(batch)
        return [(self.sources[number], grouped[number]) for number in sorted(grouped)]
