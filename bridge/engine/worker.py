"""The drain loop. One thread runs it for each rule, whatever its transports and its mode."""

import threading
import time
from contextlib import suppress

from bridge import log
from bridge.contracts import WINDOW, WINDOW_BYTES, Delivery, Down
from bridge.engine.feed import Feed
from bridge.engine.outage import Outage
from bridge.engine.outlet import Outlet
from bridge.engine.plan import Plan
from bridge.engine.settlement import Settlement
from bridge.engine.share import Share
from bridge.engine.window import Window

BATCH = WINDOW // 4  # so that one batch is read while others are being confirmed
GATHER = 0.05
PROBE_BATCH = 16
SURVEY_EVERY = 5.0


class Worker:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._woken = threading.Event()
        self.window = Window()
        self.share = Share(self.window, plan.rules, plan.rule.settings.consumers)
        self.feeds = [Feed(source, self.wake, self._forget) for source in plan.sources]
        self.outlet = Outlet(plan.destination, Outage(plan.outage_wait), self.wake)
        self.settlement = Settlement(plan, self.window, self.feeds, self.outlet)
        self.thread = threading.Thread(target=self._run, name=f"rule {plan.rule.name}", daemon=True)
        self.closed: tuple[str, str] | None = None  # the state and reason that the gate gives
        self.detour = 0  # messages still to be run from the store, after a crash that one of them may have caused
        self.turned_at = self.moved_at = time.monotonic()
        self.asked_at = self.drained_at = 0.0  # `run --drain` asks whether anything is left, and this answers
        self.done_at_survey = 0  # the rule's count when its sources last told their backlogs
        self._stop_at: float | None = None
        self._ticket = self._turns = 0
        self._survey_at = self._probe_at = self._gather_until = 0.0
        self._subscribed = plan.timer is None

    def wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()

    def stop(self, deadline: float) -> None:
        self._stop_at = deadline
        self.wake()

    def _run(self) -> None:
        while self._stop_at is None:
            self._woken.clear()
            try:
                busy = self._turn()
            except Exception as error:
                self._start_over(error)
                busy = False
            self.turned_at = time.monotonic()
            if busy:
                self.moved_at = self.turned_at
            elif self._stop_at is None:
                self._woken.wait(self._rest())
        try:
            self._finish()
        except Exception:
            log.exception("internal error", rule=self.plan.rule.name)
        finally:
            self._close()
            self.plan.tally.end("stopped" if self.window else "")

    def _turn(self) -> bool:
        """Outcomes in, acknowledgements out, then more messages from the sources to the destination."""
        busy = self.settlement.collect()
        if self._is_early():
            return busy
        busy |= self.settlement.settle()
        if not self._may_work() or not self.outlet.ready(in_flight=bool(self.window.in_flight)):
            self._hold()
        elif self.outlet.outage.fault:
            busy |= self._probe()
        else:
            busy |= self._take(min(BATCH, self._capacity() - len(self.window)))
            busy |= self._submit()
            if not busy and not self.window:
                self._idle()
        self._survey()
        return busy

    def _is_early(self) -> bool:
        """While the destination has plenty to go on with, outcomes gather for a moment and share their round trips."""
        now, consumers = time.monotonic(), self.plan.rule.settings.consumers
        if now < self._gather_until and len(self.window.in_flight) > consumers + self._capacity() * 3 // 4:
            return True
        self._gather_until = now + GATHER
        return False

    def _take(self, count: int) -> bool:
        window, capacity, took = self.window, self._capacity(), False
        # Retries and fresh messages take turns at going first.
        self._turns = 0 if self.detour else self._turns + 1
        for offset in range(len(self.feeds)):
            number = (self._turns + offset) % len(self.feeds)
            room = WINDOW_BYTES - window.size
            deliveries = self.feeds[number].take(
                max(0, count) if room > 0 else 0, min(room, WINDOW_BYTES // 2), capacity
            )
            if deliveries:
                self._admit(deliveries, number)
                count, took = count - len(deliveries), True
        return took

    def _admit(self, deliveries: list[Delivery], feed: int) -> None:
        plan, now, hop = self.plan, time.monotonic(), int(not self.plan.is_intake)
        for ticket, delivery in enumerate(deliveries, self._ticket):
            delivery.feed, delivery.ticket, delivery.taken_at = feed, ticket, now
            delivery.message.hops += hop
        self._ticket += len(deliveries)
        if plan.rule.settings.dedupe == "id":
            for delivery in deliveries:
                if (trusted := delivery.message.id) is not None:
                    delivery.identify(f"id {trusted}")
        plan.tally.begin()
        self.window.enter(deliveries)
        if self.feeds[feed].source is plan.broker and not plan.is_intake:  # an intake stores them anyway, in order
            deliveries = self._divert(deliveries)
        self.window.waiting.extend(deliveries)
        self.share.took(self._wanted())  # only now does the window count them

    def _divert(self, deliveries: list[Delivery]) -> list[Delivery]:
        """Secures in the store, untried, those that are not safe to run from the broker. Returns the rest."""
        diverted = [d for d in deliveries if (self.detour or d.at_risk) and not d.error]
        self.detour = max(0, self.detour - len(deliveries))
        if not (diverted and self.settlement.in_store(self.plan.parking.adopt, diverted, self.plan.keep)):
            return deliveries
        self.window.secure(diverted)
        gone = set(diverted)
        return [delivery for delivery in deliveries if delivery not in gone]

    def _submit(self) -> bool:
        window, outage = self.window, self.outlet.outage
        count = len(window.waiting)
        if count and outage.has_suspects:
            # What was in flight when a connection broke goes again singly, in case it is the cause.
            single = next((at for at, delivery in enumerate(window.waiting) if outage.goes_singly(delivery)), count)
            count = single or int(not window.in_flight)
            if any(map(outage.goes_singly, window.in_flight)):
                count = 0
        if self.plan.throttle:
            count = self.plan.throttle.allow(count, time.monotonic())
        if count:
            self.moved_at = time.monotonic()  # or, until this turn ends, the idle time before it counts as a stall
        if count and (batch := self.settlement.screen(window.launch(count))):
            self.plan.destination.submit(batch)
        return count > 0

    def _probe(self) -> bool:
        """In an outage: try one message, and prefer one that has not failed yet."""
        window, outage, now = self.window, self.outlet.outage, time.monotonic()
        if outage.is_resting and now < self._probe_at:
            self._hold()
            return False
        probe, look_further = outage.choose(window.waiting)
        while look_further and len(window) < BATCH and self._take(PROBE_BATCH):
            probe, look_further = outage.choose(window.waiting)
        if probe is None:
            outage.found_none(now, in_flight=bool(window.in_flight))
            self._probe_at = now + self.plan.rule.settings.loop_delay
            self.settlement.release_waiting()
            return outage.fault is None
        if self.plan.throttle and not self.plan.throttle.allow(1, now):
            return False
        if self.settlement.screen(window.launch_one(probe)):
            outage.probe = probe
            self.plan.destination.submit([probe])
        return True

    def _capacity(self) -> int:
        return self.share.of(self._wanted())

    def _wanted(self) -> int:
        throttle = self.plan.throttle
        if not throttle:
            return self.outlet.window
        return min(self.outlet.window, self.plan.rule.settings.consumers + throttle.window())

    def _may_work(self) -> bool:
        plan, was = self.plan, self.closed
        self.closed = plan.gate.closed(plan.exclusive)
        if self.closed is None and was:
            self.outlet.outage.try_now()  # pause and resume is how an operator cuts a long wait short
        return self.closed is None and (plan.timer is None or plan.timer.is_open())

    def _hold(self) -> None:
        """Start nothing. Broker sources stay connected: each reconnect can use up a delivery limit."""
        if self.closed:
            self.outlet.recall()
        if self.outlet.outage.probe is None:
            self.settlement.release_waiting()
        if self.closed and self.closed[0] != "paused":  # another instance may hold the rule now
            self._close_feeds()
        elif not self.closed and not self._subscribed:
            self._subscribe()
        self._take(0)
        if not (self.window.in_flight or self.plan.is_intake):  # the drain is that of the worker behind an intake
            self.plan.tally.end("outage" if self.outlet.outage.is_certain else self.closed and self.closed[0])

    def _subscribe(self) -> None:
        """Before its first run, a scheduled rule connects once: a subscription keeps messages only from then on."""
        self._subscribed = all(feed.subscribe() for feed in self.feeds)
        self._close_feeds()

    def _idle(self) -> None:
        plan, now = self.plan, time.monotonic()
        asked = self.asked_at > self.drained_at
        if (asked or plan.timer) and (not self.outlet.window or all(feed.drained() for feed in self.feeds)):
            self.drained_at = now
            if plan.timer:
                plan.timer.drained()
                plan.tally.end("")
                self._subscribed = True
                self._close_feeds()
        plan.tally.end()

    def _survey(self) -> None:
        if (now := time.monotonic()) > self._survey_at:
            self._survey_at = now + (1 if self.plan.tally.started else SURVEY_EVERY)
            for feed in self.feeds:
                feed.survey()
            self.done_at_survey = self.plan.tally.done

    def _rest(self) -> float:
        """Seconds to wait for an event."""
        plan, now = self.plan, time.monotonic()
        faults = [self.outlet.outage.fault, self.settlement.fault, *(feed.fault for feed in self.feeds)]
        times = [fault.retry_at - now for fault in faults if fault] + [self.outlet.outage.quiet_until - now]
        if plan.throttle and self.window.waiting:
            times.append(max(0.001, plan.throttle.next_at - now))
        if plan.timer:
            times.append(0.1 if plan.timer.is_open() else plan.timer.due - time.time())
        if self.asked_at > self.drained_at or self.window.secured or self.window.failed:
            times.append(GATHER)
        return min([1.0, plan.rule.settings.loop_delay, *(seconds for seconds in times if seconds > 0)])

    def _finish(self) -> None:
        """Sees the window through, so that a source with cumulative acknowledgements is left without gaps."""
        while True:
            self._woken.clear()
            self.settlement.collect()
            self.settlement.settle()
            if self.outlet.outage.fault or self.plan.gate.closed(self.plan.exclusive) or self.plan.throttle:
                self.outlet.recall()
                self.settlement.collect()
            elif self.window.waiting:
                self._submit()
            unsettled = self.window.in_flight or self.window.secured or self.window.failed
            if not unsettled or time.monotonic() > (self._stop_at or 0):  # a second Ctrl-C brings that forward
                return
            self._woken.wait(0.1)

    def _forget(self, feed: Feed) -> None:
        """The feed has closed, and its handles are worthless."""
        feed.first_ticket = self._ticket
        self.window.forget(self.settlement.is_stale)
        if any(map(self.settlement.is_stale, self.window.in_flight)):
            self.outlet.recall()

    def _close_feeds(self) -> None:
        for feed in self.feeds:
            feed.close()

    def _close(self) -> None:
        self.share.close()
        # The destination goes first: no task may still be running once its message is another instance's.
        for close in (self.outlet.close, *(feed.close for feed in self.feeds)):
            with suppress(Exception):
                close()

    def _start_over(self, error: Exception) -> None:
        """A fault in our code or a plugin's. Nothing more is acknowledged, so the sources still have it all."""
        log.exception("internal error", rule=self.plan.rule.name)
        self._close()
        self.window.clear()
        self.outlet.outcomes.clear()
        self.outlet.outage.probe = None
        self.outlet.met([], Down(f"internal error: {type(error).__name__}: {error}"))
