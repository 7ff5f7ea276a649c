"""Takes each delivery from its outcome to its acknowledgement. Nothing else acknowledges a source."""

import time
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter

from bridge.contracts import Delivery, Done, Down, GivenBack, Outcome, Unavailable, error_of
from bridge.engine.cycles import Cycles
from bridge.engine.destination import DestinationConnection
from bridge.engine.fetcher import Fetcher
from bridge.engine.outage import Fault
from bridge.engine.receipts import ReceiptCleanup
from bridge.engine.recorder import Recorder
from bridge.engine.retry_policy import barred, describe, judge
from bridge.engine.source import SourceConnection
from bridge.store.failures import FailedAttempt
from bridge.transports.database.deliveries import was_blamed


class Settlement:
    def __init__(self, admission: Fetcher, outlet: DestinationConnection) -> None:
        self.admission = admission
        self.plan, self.window, self.feeds = admission.plan, admission.window, admission.feeds
        self.outlet = outlet
        self.recorder = Recorder(self.plan, self.window)
        self.handover = ReceiptCleanup(self.window, self.plan.parking.end_receipts)
        self._cycles = Cycles()

    @property
    def fault(self) -> Fault | None:
        """Why the store does not take failed messages."""
        return self.recorder.fault

    def is_stale(self, delivery: Delivery) -> bool:
        """Its handle died with its connection; the source will deliver it again."""
        return delivery.ticket < self.feeds[delivery.feed].first_ticket

    def _fresh(self, deliveries: list[Delivery]) -> list[Delivery]:
        oldest = min([delivery.ticket for delivery in deliveries], default=0)
        if all(feed.first_ticket <= oldest for feed in self.feeds):
            return deliveries
        self.window.leave([delivery for delivery in deliveries if self.is_stale(delivery)])
        return [delivery for delivery in deliveries if not self.is_stale(delivery)]

    def collect(self) -> bool:
        """Takes in the outcomes that have come. True if there were any."""
        outcomes = self.outlet.outcomes
        if not outcomes:
            return False
        back: list[Delivery] = []
        while outcomes:
            deliveries, outcome = outcomes.popleft()
            if landed := self.window.land(deliveries):
                back += self._record(landed, outcome)
        if back:
            self.window.put_back(self._fresh(back))
        return True

    def _record(self, deliveries: list[Delivery], outcome: Outcome) -> list[Delivery]:
        """Returns those that must be submitted again."""
        outage, setback = self.outlet.outage, error_of(outcome)
        if isinstance(setback, GivenBack):
            if outage.probe in deliveries:
                outage.probe = None
            return deliveries
        if isinstance(setback, Unavailable):
            return self._record_outage(deliveries, setback)
        outage.clear(deliveries)
        if outage.probe in deliveries:
            if outcome is Done.DROPPED:  # it never reached the destination
                outage.probe = None
            else:
                outage.end(proven=setback is None)
        if setback:
            self.window.failed += [(d, judge(self.plan.rule, d, setback)) for d in self._fresh(deliveries)]
            return []
        assert isinstance(outcome, Done)
        if outcome is Done.DELIVERED and not self.plan.is_intake:
            self._cycles.count(deliveries)
            self.plan.stats.add(outcome.value, len(deliveries), time.monotonic() - deliveries[0].taken_at)
        else:
            self.plan.stats.add("staged" if outcome is Done.DELIVERED else outcome.value, len(deliveries))
        self.window.secure(self._fresh(deliveries))
        return []

    def _record_outage(self, deliveries: list[Delivery], error: Unavailable) -> list[Delivery]:
        outage, back = self.outlet.outage, []
        for delivery in deliveries:
            if outage.blames(delivery, error, blamed_before=was_blamed(delivery)):
                self.window.failed += [(d, judge(self.plan.rule, d, error)) for d in self._fresh([delivery])]
                if outage.probe is delivery:
                    outage.probe = None
            else:
                back.append(delivery)
        for feed, ran in self.by_feed([] if type(error) is Down else back):
            if feed.is_open:
                feed.did(feed.source.acquit, ran)
        self.outlet.met(back, error, blamed=not back)
        self.outlet.recall()
        return back

    def screen(self, launched: list[Delivery]) -> list[Delivery]:
        """Those that may go to the destination; the others are unreadable, expired or caught in a cycle."""
        now, rule, passed = time.time(), self.plan.rule, []
        for delivery in launched:
            try:
                verdict = barred(rule, delivery, now, self._cycles)
            except Exception as error:
                verdict = FailedAttempt(rule.name, f"its fields cannot be read: {describe(error)}")
            if verdict is None:
                passed.append(delivery)
            elif verdict.kind == "expired" and rule.source and rule.source.on_expiry == "delete":
                self.plan.stats.add(Done.DROPPED.value, 1)
                self.window.secure(self.window.land([delivery]))
            else:
                self.window.land([delivery])
                self.window.failed.append((delivery, verdict))
        return passed

    def settle(self) -> bool:
        """Commits the failed to the store, then acknowledges all that is secured. True if anything moved."""
        window = self.window
        before = len(window.failed), len(window.secured)
        if window.failed:
            verdicts, window.failed = dict(window.failed), []
            for feed, deliveries in self.by_feed(verdicts):
                self.recorder.record(feed, [(delivery, verdicts[delivery]) for delivery in deliveries])
        if window.secured:
            secured, window.secured = window.secured, []
            for feed, deliveries in self.by_feed(secured):
                if acknowledged := feed.ack(deliveries):
                    self.handover.acknowledged(feed, deliveries)
                if acknowledged or not feed.is_open:
                    window.leave(deliveries)
                else:
                    window.secure(deliveries)
        return before != (len(window.failed), len(window.secured))

    def rescue(self) -> bool:
        """Moves the broker's waiting messages to the store if one of them is at risk. True if it moved any."""
        admission, window = self.admission, self.window
        if not admission.exposed or (self.plan.is_intake and window.in_flight):  # what is in flight must stay ahead
            return False
        moved = any(delivery.at_risk for delivery in window.waiting) and self.adopt_waiting()
        admission.exposed = any(delivery.at_risk for delivery in (*window.waiting, *window.in_flight))
        return moved

    def adopt_waiting(self) -> bool:
        """Secures in the store, untried and in order, all that waits from the broker. True if there was any."""
        window = self.window
        waiting = [delivery for delivery in window.waiting if delivery.feed == self.admission.broker]
        if unreadable := [delivery for delivery in waiting if delivery.error]:
            window.withdraw(unreadable)
            window.in_flight.update(unreadable)
            self.screen(unreadable)
        if adopted := self.recorder.adopt([delivery for delivery in waiting if not delivery.error]):
            window.withdraw(adopted)
            window.secure(adopted)
            self.admission.expect_rows()
        return bool(adopted or unreadable)

    def release_waiting(self) -> None:
        """Hands back what has not started, except rows that the broker's messages in hand would then overtake."""
        waiting, broker, strict = self.window.waiting, self.admission.broker, self.plan.keeps_order
        last = next((delivery.ticket for delivery in reversed(waiting) if delivery.feed == broker), -1)
        self.release(
            [d for d in waiting if d.feed == broker or d.ticket > last or (d.message.attempt > 1 and not strict)]
        )

    def release(self, waiting: Sequence[Delivery]) -> None:
        """Hands these back to the sources that can take them without harm."""
        for feed, deliveries in self.by_feed(waiting):
            if feed.source.release(deliveries):
                self.window.leave(deliveries)
                self.window.withdraw(deliveries)

    def by_feed(self, deliveries: Iterable[Delivery]) -> list[tuple[SourceConnection, list[Delivery]]]:
        number = attrgetter("feed")
        return [(self.feeds[at], list(group)) for at, group in groupby(sorted(deliveries, key=number), number)]
