"""The drain loop. One thread runs it for each rule, whatever its transports and its mode."""

import threading
import time
from contextlib import suppress

from bridge.common import log
from bridge.contracts import WINDOW, Delivery, Down, Unconfirmed
from bridge.engine.destination import DestinationConnection
from bridge.engine.fetcher import Fetcher
from bridge.engine.outage import Outage
from bridge.engine.plan import Plan
from bridge.engine.prober import Prober
from bridge.engine.retry_policy import describe
from bridge.engine.settlement import Settlement
from bridge.engine.source import SourceConnection
from bridge.engine.window import Window

BATCH = WINDOW // 4  # so that one batch is read while others are being confirmed
GATHER = 0.05
SURVEY_EVERY = 5.0
TIDY_WITHIN = 2.0  # seconds before a close for messages at risk, and as many after it for receipts


class Worker:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._woken = threading.Event()
        self.window = Window()
        self.feeds = [SourceConnection(source, self.wake, self._forget) for source in plan.sources]
        self.outlet = DestinationConnection(plan.destination, Outage(plan.outage_wait), self.wake)
        self.admission = Fetcher(plan, self.window, self.feeds, self._wanted)
        self.settlement = Settlement(self.admission, self.outlet)
        self.prober = Prober(self.admission, self.settlement, self.outlet.outage)
        self.thread = threading.Thread(target=self._run, name=f"rule {plan.rule.name}", daemon=True)
        self.closed: tuple[str, str] | None = None  # the state and reason that the gate gives
        self.turned_at = self.moved_at = time.monotonic()
        self.asked_at = self.drained_at = 0.0  # `run --drain` asks whether anything is left, and this answers
        self.done_at_survey = 0  # the rule's count when its sources last told their backlogs
        self._stop_at: float | None = None
        self._survey_at = self._probe_at = self._gather_until = 0.0
        self._subscribed = not (plan.timer or (plan.rule.source and plan.rule.source.needs_subscribing()))

    def wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()

    def stop(self, deadline: float) -> None:
        self._stop_at = deadline
        self.wake()

    def _run(self) -> None:
        """Nothing but a stop ends this loop, not even a plugin that raises SystemExit."""
        while self._stop_at is None:
            self._woken.clear()
            try:
                rest = 0.0 if self._turn() else self._rest()
            except BaseException as error:
                self._start_over(error)
                rest = min(1.0, self.plan.rule.settings.loop_delay)
            self.turned_at = time.monotonic()
            if not rest:
                self.moved_at = self.turned_at
            elif self._stop_at is None:
                self._woken.wait(rest)
        try:
            self._finish()
        except BaseException:
            log.exception("internal error", rule=self.plan.rule.name)
        finally:
            self._close()
            self.plan.stats.end("stopped" if self.window else "")

    def _turn(self) -> bool:
        """Outcomes in, acknowledgements out, then more messages from the sources to the destination."""
        settlement = self.settlement
        busy = settlement.collect()
        self.prober.follow()
        busy |= self._rescue()
        if self._is_early():
            return busy
        busy |= settlement.settle()
        if not self._may_work() or not self.outlet.ready(in_flight=bool(self.window.in_flight)):
            self._hold()
        elif self.outlet.outage.fault:
            busy |= self._probe()
        else:
            self.admission.stuck = settlement.recorder.refused
            busy |= self.admission.take(min(BATCH, self.admission.capacity() - len(self.window)))
            settlement.rescue()
            busy |= self._submit()
            if not busy and not self.window:
                self._idle()
        settlement.handover.look()
        self._survey()
        return busy

    def _rescue(self) -> bool:
        """Secures the messages that the broker may discard at their next return. True if there were any."""
        plan = self.plan
        if plan.broker is None or (plan.exclusive and not plan.gate.holds()):
            return False
        if self.admission.exposed:  # take no more until those are safe
            return self.settlement.rescue()
        took = self.admission.take_at_risk()
        return self.settlement.rescue() or took

    def _awaits_rescue(self) -> bool:
        """An ordered intake never stages a message at risk directly, since rescued ones may be ahead of it."""
        if not (self.plan.keeps_order and self.admission.exposed):
            return False
        if fault := self.settlement.fault:
            self.outlet.met([], Down(fault.reason))
        return True

    def _is_early(self) -> bool:
        """While the destination has plenty to go on with, outcomes gather for a moment and share their round trips."""
        now, consumers = time.monotonic(), self.plan.rule.settings.consumers
        if now < self._gather_until and len(self.window.in_flight) > consumers + self.admission.capacity() * 3 // 4:
            return True
        self._gather_until = now + GATHER
        return False

    def _submit(self) -> bool:
        window, outage = self.window, self.outlet.outage
        count = 0 if self._awaits_rescue() else len(window.waiting)
        if count and not self.plan.is_intake:  # the search in an outage can leave far more in hand than is needed
            count = max(0, min(count, self.admission.capacity() - len(window.in_flight)))
        if count and outage.has_suspects:
            # What was in flight when a connection broke goes again singly, in case it is the cause.
            single = next((at for at, delivery in enumerate(window.waiting) if outage.goes_singly(delivery)), count)
            count = min(single, count) or int(not window.in_flight)
            if any(map(outage.goes_singly, window.in_flight)):
                count = 0
        if self.plan.throttle:
            count = self.plan.throttle.allow(count, time.monotonic())
        if count:
            self.moved_at = time.monotonic()  # or, until this turn ends, the idle time before it counts as a stall
        if count and (batch := self.settlement.screen(window.launch(count))):
            self._hand_over(batch)
        return count > 0

    def _hand_over(self, batch: list[Delivery]) -> None:
        try:
            self.plan.destination.submit(batch)
        except Exception as error:  # one of them may be the cause, which is found as after a broken connection
            log.exception("internal error", rule=self.plan.rule.name)
            self.outlet.outcomes.append((batch, Unconfirmed(f"internal error: {describe(error)}")))

    def _probe(self) -> bool:
        """In an outage: try one message, and prefer one that has not failed yet."""
        window, outage, now = self.window, self.outlet.outage, time.monotonic()
        if outage.is_resting and now < self._probe_at:
            self._hold()
            return False
        if self.plan.throttle and now < self.plan.throttle.next_at:
            return False
        probe = self.prober.choose()
        if self.settlement.rescue():
            return True
        if self._awaits_rescue():
            return False
        if probe is None or probe not in window.waiting:
            outage.found_none(now, in_flight=bool(window.in_flight))
            self._probe_at = now + self.plan.rule.settings.loop_delay
            self.settlement.release_waiting()
            return outage.fault is None
        if self.plan.throttle:
            self.plan.throttle.allow(1, now)
        if self.settlement.screen(window.launch_one(probe)):
            outage.probe = probe
            self._hand_over([probe])
        return True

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
        elif not self._subscribed and (not self.plan.exclusive or self.plan.gate.holds()):
            self._subscribe()
        self.admission.take(0)
        if not (self.window.in_flight or self.plan.is_intake):  # the drain is that of the worker behind an intake
            self.plan.stats.end("outage" if self.outlet.outage.is_certain else self.closed and self.closed[0])

    def _subscribe(self) -> None:
        """A subscription keeps messages only from its first connection, so a rule that cannot work yet makes that."""
        feed = next((feed for feed in self.feeds if feed.source is self.plan.broker), None)
        if feed is None or feed.opened_at:
            self._subscribed = True
        else:
            self._subscribed = feed.subscribe()
            feed.close()

    def _idle(self) -> None:
        plan, now = self.plan, time.monotonic()
        asked = self.asked_at > self.drained_at
        if (asked or plan.timer) and (not self.outlet.window or all(feed.drained() for feed in self.feeds)):
            self.drained_at = now
            if plan.timer:
                plan.timer.drained()
                plan.stats.end("")
                self._subscribed = True
                self._stop_receiving()
                self._leave()
        plan.stats.end()

    def _survey(self) -> None:
        if (now := time.monotonic()) > self._survey_at:
            self._survey_at = now + (1 if self.plan.stats.started else SURVEY_EVERY)
            for feed in self.feeds:
                feed.survey()
            self.done_at_survey = self.plan.stats.done

    def _rest(self) -> float:
        """Seconds to wait for an event."""
        plan, now = self.plan, time.monotonic()
        faults = [self.outlet.outage.fault, self.settlement.fault, *(feed.fault for feed in self.feeds)]
        times = [fault.retry_at - now for fault in faults if fault] + [self.outlet.outage.quiet_until - now]
        if plan.throttle:
            has_room = len(self.window.in_flight) < self.admission.capacity()
            is_next = self.window.waiting and has_room and not (self.closed or self.outlet.outage.fault)
            times.append(max(0.001 if is_next else 0, plan.throttle.next_at - now))
        if plan.timer:
            times.append(0.1 if plan.timer.is_open() else plan.timer.due - time.time())
        if self.asked_at > self.drained_at or self.window.secured or self.window.failed:
            times.append(GATHER)
        return min([1.0, plan.rule.settings.loop_delay, *(seconds for seconds in times if seconds > 0)])

    def _finish(self) -> None:
        """Sees the window through, so that a source with cumulative acknowledgements is left without gaps."""
        self._stop_receiving()
        while True:
            self._woken.clear()
            self.settlement.collect()
            self._rescue()
            self.settlement.settle()
            is_surplus = len(self.window.waiting) > self.admission.capacity() and not self.plan.is_intake
            if self.outlet.outage.fault or self.plan.gate.closed(self.plan.exclusive) or self.plan.throttle:
                self.outlet.recall()
                self.settlement.collect()
            elif not is_surplus:
                self._submit()
            unstored = len(self.window.failed) - self.settlement.recorder.refused
            unsettled = self.window.in_flight or self.window.secured or unstored
            if not unsettled or time.monotonic() > (self._stop_at or 0):  # a second Ctrl-C brings that forward
                break
            self._woken.wait(0.1)
        # The destination goes first: no task may still be running once its message is another instance's.
        self.outlet.close()
        self._leave()

    def _stop_receiving(self) -> None:
        for feed in self.feeds:
            if feed.is_open:
                feed.did(feed.source.stop_receiving)

    def _leave(self) -> None:
        """Closes the sources in good order, with nothing at risk left in their prefetch."""
        deadline, handover = time.monotonic() + TIDY_WITHIN, self.settlement.handover
        while self._rescue() and time.monotonic() < deadline:
            self.settlement.settle()
        self.settlement.settle()
        through = handover.through_at_close()
        self._close_feeds()
        handover.end(through, TIDY_WITHIN)

    def _forget(self, feed: SourceConnection) -> None:
        """The feed has closed, and its handles are worthless."""
        feed.first_ticket = self.admission.ticket
        self.window.forget(self.settlement.is_stale)
        if any(map(self.settlement.is_stale, self.window.in_flight)):
            self.outlet.recall()

    def _close_feeds(self) -> None:
        for feed in self.feeds:
            feed.close()

    def _close(self) -> None:
        self.admission.share.close()
        for close in (self.outlet.close, *(feed.close for feed in self.feeds)):
            with suppress(BaseException):
                close()

    def _start_over(self, error: BaseException) -> None:
        """A fault in our code or a plugin's. Nothing more is acknowledged, so the sources still have it all."""
        with suppress(Exception):
            log.exception("internal error", rule=self.plan.rule.name)
        self._close()
        self.window.clear()
        self.outlet.outcomes.clear()
        self.outlet.outage.probe = None
        self.outlet.met([], Down(f"internal error: {describe(error)}"))
