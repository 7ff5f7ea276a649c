"""Takes each delivery from its outcome to its acknowledgement. Nothing else acknowledges a source."""

import time
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from operator import attrgetter

from bridge import log
from bridge.contracts import BridgeError, Delivery, Done, Down, NotStarted, Outcome, Unavailable, setback_of
from bridge.engine.feed import Feed
from bridge.engine.outage import Fault
from bridge.engine.outlet import Outlet
from bridge.engine.plan import Plan
from bridge.engine.policy import barred, judge
from bridge.engine.window import Window
from bridge.store.verdict import Verdict
from bridge.transports.database.deliveries import last_kind, past_of

LOGGED_A_MINUTE = 20  # failures of one rule; the store has them all


class Settlement:
    def __init__(self, plan: Plan, window: Window, feeds: Sequence[Feed], outlet: Outlet) -> None:
        self.plan = plan
        self.window = window
        self.feeds = feeds
        self.outlet = outlet
        self.fault: Fault | None = None  # the store will not take failed messages
        self._log_minute, self._logged = 0.0, 0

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
        outage, setback = self.outlet.outage, setback_of(outcome)
        if isinstance(setback, NotStarted):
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
            self.plan.tally.add(outcome.value, len(deliveries), time.monotonic() - deliveries[0].taken_at)
        else:
            self.plan.tally.add("staged" if outcome is Done.DELIVERED else outcome.value, len(deliveries))
        self.window.secure(self._fresh(deliveries))
        return []

    def _record_outage(self, deliveries: list[Delivery], error: Unavailable) -> list[Delivery]:
        outage, back = self.outlet.outage, []
        for delivery in deliveries:
            if outage.blames(delivery, error, blamed_before=last_kind(past_of(delivery).history) == "unavailable"):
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
            if (verdict := barred(rule, delivery, now)) is None:
                passed.append(delivery)
            elif verdict.kind == "expired" and rule.source and rule.source.on_expiry == "delete":
                self.plan.tally.add(Done.DROPPED.value, 1)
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
            self._store_failures()
        if window.secured:
            secured, window.secured = window.secured, []
            for feed, deliveries in self.by_feed(secured):
                if feed.ack(deliveries) or not feed.is_open:
                    window.leave(deliveries)
                else:
                    window.secure(deliveries)
        return before != (len(window.failed), len(window.secured))

    def _store_failures(self) -> None:
        window = self.window
        verdicts, window.failed = dict(window.failed), []
        for feed, deliveries in self.by_feed(verdicts):
            failed = [(delivery, verdicts[delivery]) for delivery in deliveries]
            if fail := feed.source.fail_in_place():
                stored = feed.did(fail, failed)
                if stored or not feed.is_open:
                    window.leave(deliveries)
            elif stored := self.in_store(self.plan.parking.park, failed, self.plan.keep):
                window.secure(deliveries)
            if stored:
                self._count([verdict for _, verdict in failed])
            elif feed.is_open:
                window.failed += failed

    def in_store(self, write: Callable[..., None], *arguments: object) -> bool:
        """Calls `write`, unless the store has just failed. False if nothing was written."""
        if self.fault and time.monotonic() < self.fault.retry_at:
            return False
        try:
            write(*arguments)
        except BridgeError as error:
            self.fault = self.fault or Fault("")
            self.fault.reason = str(error)
            self.fault.back_off(time.monotonic())
            return False
        self.fault = None
        return True

    def release_waiting(self) -> None:
        """Hands back what has not started, to the sources that can take it without harm."""
        waiting = self.window.waiting
        if waiting:
            for feed, deliveries in self.by_feed(list(waiting)):
                if feed.source.release(deliveries):
                    self.window.leave(deliveries)
                    self.window.withdraw(deliveries)

    def by_feed(self, deliveries: Iterable[Delivery]) -> list[tuple[Feed, list[Delivery]]]:
        number = attrgetter("feed")
        return [(self.feeds[at], list(group)) for at, group in groupby(sorted(deliveries, key=number), number)]

    def _count(self, verdicts: list[Verdict]) -> None:
        if (minute := time.monotonic() // 60) != self._log_minute:
            self._log_minute, self._logged = minute, 0
        for verdict in verdicts:
            self.plan.tally.add("dead" if verdict.wait is None else "retried", 1)
            self._logged += 1
            if self._logged <= LOGGED_A_MINUTE:
                context = {"rule": verdict.rule, "attempt": verdict.attempts, "error": verdict.error[:500]}
                if verdict.wait is None:
                    log.error("dead letter", **context)
                else:
                    log.warning("failed, will retry", **context, seconds=round(verdict.wait, 2))
