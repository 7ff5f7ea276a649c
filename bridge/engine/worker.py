"""The drain loop. One thread runs it for each rule, whatever its transports and its mode."""

import threading
import time
from collections import deque
from contextlib import suppress

from bridge.common import log
from bridge.common.supervisor import start_thread
from bridge.contracts import WINDOW
from bridge.engine.destination import DestinationConnection
from bridge.engine.fetcher import Fetcher
from bridge.engine.outage import Outage, OutageState
from bridge.engine.permit import Blocked
from bridge.engine.plan import Plan
from bridge.engine.prober import Prober
from bridge.engine.settlement import Settlement
from bridge.engine.source import SourceConnection
from bridge.engine.status import AskDrained, Command, Stop, WorkerStatus
from bridge.engine.window import Window
from bridge.errors import Down, describe

BATCH = WINDOW // 4  # so that one batch is read while others are being confirmed
GATHER = 0.05  # the longest that outcomes wait for others, with which they share a commit and an acknowledgement
MEASURE_EVERY = 5.0  # seconds between questions for an idle source's backlog
PUBLISH_EVERY = 0.01  # seconds between two statuses of a worker that never rests
TIDY_WITHIN = 2.0  # seconds before a close for messages at risk, and as many after it for receipts


class Worker:
    """Other threads read `plan` and `status`, and call the five public methods. All else is the worker's thread's."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.status = WorkerStatus(time.monotonic(), time.monotonic())
        self._commands: deque[Command] = deque()
        self._woken = threading.Event()
        self._thread: threading.Thread | None = None
        self._window = Window()
        self._outage = Outage(plan.outage_wait)
        self._sources = [SourceConnection(source, self.wake, self._forget_stale) for source in plan.sources]
        self._destination = DestinationConnection(plan, self._outage, self.wake)
        self._fetcher = Fetcher(plan, self._window, self._sources, self._wanted)
        self._settlement = Settlement(self._fetcher, self._destination)
        self._prober = Prober(self._fetcher, self._settlement, self._outage)
        self._blocked: Blocked | None = None
        self._stop_at: float | None = None
        self._moved_at = 0.0
        self._asked_at = self._drained_at = 0.0
        self._measure_at = self._probe_at = self._gather_until = 0.0
        self._done_at_backlog = 0
        self._must_subscribe = bool(plan.schedule or (plan.rule.source and plan.rule.source.needs_subscribing()))

    def start(self, *, after_crash: bool = False) -> None:
        """After a crash the broker's first messages run from the store, which can count the crashes of each."""
        if after_crash and self.plan.rule.runs_code and not self.plan.is_staging:
            self._fetcher.to_secure_first = WINDOW
        self._moved_at = time.monotonic()
        self._publish_status()
        self._thread = start_thread(f"rule {self.plan.rule.name}", self._run)

    def send(self, command: Command) -> None:
        self._commands.append(command)
        self.wake()

    def wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()

    def is_alive(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def join(self, timeout: float) -> None:
        if self._thread:
            self._thread.join(timeout)

    def _run(self) -> None:
        """Nothing but a stop ends this loop, not even a plugin that raises SystemExit."""
        while self._take_commands() is None:
            try:
                rest = 0.0 if self._turn() else self._rest()
            except BaseException as error:
                self._start_over(error)
                rest = min(1.0, self.plan.rule.settings.loop_delay)
            if not rest:
                self._moved_at = time.monotonic()
            if rest or self._moved_at > self.status.turned_at + PUBLISH_EVERY:
                self._publish_status()
            if rest:
                self._woken.wait(rest)
        try:
            self._finish()
        except BaseException:
            log.exception("internal error", rule=self.plan.rule.name)
        finally:
            self._close()
            self.plan.stats.end_drain("stopped" if self._window else None)

    def _turn(self) -> bool:
        """Outcomes in, acknowledgements out, then more messages from the sources to the destination."""
        settlement, fetcher, window = self._settlement, self._fetcher, self._window
        busy = settlement.collect()
        self._prober.follow()
        settlement.renew()
        busy |= self._secure_at_risk()
        if self._lets_outcomes_gather():
            return busy
        busy |= settlement.settle()
        if not self._may_work() or not self._destination.ready(in_flight=bool(window.in_flight), exact=self._is_asked):
            self._hold()
        elif self._outage.state is not OutageState.HEALTHY:
            busy |= self._probe()
        else:
            fetcher.unstorable = settlement.recorder.unstorable
            busy |= fetcher.read(min(BATCH, fetcher.capacity() - len(window)))
            settlement.secure_at_risk()
            busy |= self._write()
            if not busy and not window:
                self._idle()
        self._tidy()
        return busy

    def _write(self) -> bool:
        window, suspects = self._window, self._outage.suspects
        count = 0 if self._awaits_store() else len(window.waiting)
        if count and not self.plan.is_staging:  # the search in an outage can leave far more in hand than is needed
            count = max(0, min(count, self._fetcher.capacity() - len(window.in_flight)))
        if count and suspects.has_unconfirmed:
            # What was in flight when a connection broke goes again singly, in case it is the cause.
            single = next((at for at, delivery in enumerate(window.waiting) if suspects.goes_singly(delivery)), count)
            count = min(single, count) or int(not window.in_flight)
            if any(map(suspects.goes_singly, window.in_flight)):
                count = 0
        if self.plan.rate_limiter:
            count = self.plan.rate_limiter.allow(count, time.monotonic())
        if count and (deliveries := self._settlement.screen(window.start(count))):
            self.plan.writer.write(deliveries)
        return count > 0

    def _probe(self) -> bool:
        """In an outage: tries one message, and prefers one that has not failed yet."""
        window, outage, limiter, now = self._window, self._outage, self.plan.rate_limiter, time.monotonic()
        if outage.state is OutageState.BACKING_OFF and now < self._probe_at:
            self._hold()
            return False
        if limiter and now < limiter.next_at:
            return False
        probe = self._prober.choose()
        if self._settlement.secure_at_risk():
            return True
        if self._awaits_store():
            return False
        if probe is None or probe not in window.waiting:
            outage.note_no_candidate(in_flight=bool(window.in_flight))
            self._probe_at = now + self.plan.rule.settings.loop_delay
            self._settlement.release_waiting()
            return outage.state is OutageState.HEALTHY
        if limiter:
            limiter.allow(1, now)
        if self._settlement.screen(window.start_these([probe])):
            outage.start_probe(probe, is_distant=self._prober.chose_distant)
            self.plan.writer.write([probe])
        return True

    def _secure_at_risk(self) -> bool:
        """Secures the messages that the broker may discard at their next return. True if there were any."""
        plan = self.plan
        if plan.broker is None or (plan.exclusive and not plan.permit.is_holder()):
            return False
        read = not self._fetcher.has_at_risk and self._fetcher.read_at_risk()  # no more until those in hand are safe
        return self._settlement.secure_at_risk() or read

    def _awaits_store(self) -> bool:
        """To keep order, a message at risk is staged only by way of the store, where earlier ones may be waiting."""
        if not (self.plan.keeps_order and self._fetcher.has_at_risk):
            return False
        if fault := self._settlement.recorder.fault:
            self._destination.fail([], Down(fault.reason))
        return True

    def _lets_outcomes_gather(self) -> bool:
        """While the destination has plenty to go on with, outcomes wait for a moment and share their round trips."""
        now, plenty = time.monotonic(), self.plan.rule.settings.consumers + self._fetcher.capacity() * 3 // 4
        if now < self._gather_until and len(self._window.in_flight) > plenty:
            return True
        self._gather_until = now + GATHER
        return False

    def _wanted(self) -> int:
        """How many messages are worth having in hand."""
        limiter, window = self.plan.rate_limiter, self._destination.window
        return min(window, self.plan.rule.settings.consumers + limiter.window()) if limiter else window

    def _may_work(self) -> bool:
        plan, was = self.plan, self._blocked
        self._blocked = plan.permit.blocked(plan.exclusive)
        if self._blocked != was:
            self._publish_status()  # now, since the rest of this turn may wait for a server
            if self._blocked is None:
                self._outage.cut_wait_short()  # pause and resume is how an operator asks for a try at once
        return self._blocked is None and (plan.schedule is None or plan.schedule.is_open())

    def _hold(self) -> None:
        """Starts nothing. The broker stays connected, since each reconnect can use up a delivery limit."""
        plan, blocked = self.plan, self._blocked
        if blocked:
            self._destination.recall()
        if self._outage.probe is None:
            self._settlement.release_waiting()
        if blocked and blocked.state != "paused":  # another instance may hold the rule now
            self._close_sources()
        elif self._must_subscribe and (not plan.exclusive or plan.permit.is_holder()):
            self._subscribe()
        self._fetcher.check()
        if self._window.in_flight or plan.is_staging:  # a drain's report is that of the worker which delivers
            return
        if cause := "outage" if self._outage.is_certain else blocked and blocked.state:
            plan.stats.end_drain(cause)
        else:
            plan.stats.end_drain_if_quiet()

    def _subscribe(self) -> None:
        """A subscription keeps messages only from its first connection, so a rule that cannot work yet makes that."""
        broker = self._sources[-1]
        self._must_subscribe = bool(self.plan.broker and not broker.opened_at)
        if self._must_subscribe:
            self._must_subscribe = not broker.connect()
            broker.close()

    @property
    def _is_asked(self) -> bool:
        """Does `run --drain` wait to hear whether anything is left?"""
        return self._asked_at > self._drained_at

    def _idle(self) -> None:
        plan, now = self.plan, time.monotonic()
        if (self._is_asked or plan.schedule) and (self._destination.is_full or all(s.drained() for s in self._sources)):
            self._drained_at = now
            if plan.schedule:
                plan.schedule.drained()
                plan.stats.end_drain()
                self._must_subscribe = False
                self._stop_receiving()
                self._leave_sources()
        plan.stats.end_drain_if_quiet()

    def _tidy(self) -> None:
        """Does what is due now and then: ends receipts, frees memory for other rules, and measures the backlog."""
        self._settlement.receipts.end_due()
        if not self._window:
            self._fetcher.allowance.note_empty()
        if (now := time.monotonic()) > self._measure_at:
            self._measure_at = now + (1 if self.plan.stats.is_draining else MEASURE_EVERY)
            for source in self._sources:
                source.measure()
            self._done_at_backlog = self.plan.stats.done

    def _rest(self) -> float:
        """Seconds to wait for an event."""
        plan, window, now = self.plan, self._window, time.monotonic()
        faults = [self._outage.fault, self._settlement.recorder.fault, *(source.fault for source in self._sources)]
        times = [fault.retry_at - now for fault in faults if fault] + [self._outage.quiet_until - now]
        times += [max(0.001, source.renew_at - now) for source in self._sources if not source.fault]
        if plan.rate_limiter:
            has_room = len(window.in_flight) < self._fetcher.capacity()
            is_next = window.waiting and has_room and not (self._blocked or self._outage.fault)
            times.append(max(0.001 if is_next else 0, plan.rate_limiter.next_at - now))
        if plan.schedule:
            times.append(0.1 if plan.schedule.is_open() else plan.schedule.due - time.time())
        if self._is_asked or window.secured or window.failed:
            times.append(GATHER)
        return min([1.0, plan.rule.settings.loop_delay, *(seconds for seconds in times if seconds > 0)])

    def _take_commands(self) -> float | None:
        """Returns the deadline of a stop, once there is one. Whatever wakes the worker from here on is not lost."""
        self._woken.clear()
        while self._commands:
            match self._commands.popleft():
                case Stop(deadline):
                    self._stop_at = deadline
                case AskDrained(at):
                    self._asked_at = at
        return self._stop_at

    def _publish_status(self) -> None:
        plan, window, sources, now = self.plan, self._window, self._sources, time.monotonic()
        # A rule that reads a broker does not need the store until a message fails.
        needed, spare = (sources[-1:], sources[:-1]) if plan.broker else (sources, [])
        faults = [
            self._outage.fault if self._outage.is_certain else None,
            self._settlement.recorder.fault if window.failed else None,
            *(source.fault for source in needed),
        ]
        self.status = WorkerStatus(
            turned_at=now,
            moved_at=self._moved_at,
            drained_at=self._drained_at,
            in_hand=len(window),
            in_flight=len(window.in_flight),
            stall_timeout=plan.writer.limits.stall_timeout,
            blocked=self._blocked,
            fault=next(filter(None, faults), None),
            store_fault=next((source.fault for source in spare if source.fault), None),
            is_probing=self._outage.probe is not None,
            is_full=self._destination.is_open and self._destination.is_full,
            next_run_at=plan.schedule.due if plan.schedule and not plan.schedule.is_open() else None,
            held=tuple(sources[-1].held),
            backlog=sources[-1].backlog,
            done_at_backlog=self._done_at_backlog,
        )

    def _finish(self) -> None:
        """Sees the window through, so that a source with cumulative acknowledgements is left without gaps."""
        plan, window, settlement = self.plan, self._window, self._settlement
        self._stop_receiving()
        while True:
            deadline = self._take_commands() or 0
            settlement.collect()
            settlement.renew()
            self._secure_at_risk()
            settlement.settle()
            if self._outage.fault or plan.permit.blocked(plan.exclusive) or plan.rate_limiter:
                self._destination.recall()
                settlement.collect()
            elif len(window.waiting) <= self._fetcher.capacity() or plan.is_staging:  # an outage can leave far more
                self._write()
            unsettled = window.in_flight or window.secured or len(window.failed) > settlement.recorder.unstorable
            if not unsettled or time.monotonic() > deadline:
                break
            self._woken.wait(0.1)
        # The destination goes first: no task may still be running once its message is another instance's.
        self._destination.close()
        self._leave_sources()

    def _stop_receiving(self) -> None:
        for source in self._sources:
            source.stop_receiving()

    def _leave_sources(self) -> None:
        """Closes the sources in good order, with nothing at risk left in their prefetch."""
        deadline, receipts = time.monotonic() + TIDY_WITHIN, self._settlement.receipts
        while self._secure_at_risk() and time.monotonic() < deadline:
            self._settlement.settle()
        self._settlement.settle()
        through = receipts.through_at_close()
        self._close_sources()
        receipts.end(through, TIDY_WITHIN)

    def _forget_stale(self) -> None:
        """A source has closed, and its handles are worthless."""
        self._window.forget(self._fetcher.is_stale)
        if any(self._fetcher.is_stale(delivery.fetch) for delivery in self._window.in_flight):
            self._destination.recall()

    def _close_sources(self) -> None:
        for source in self._sources:
            source.close()

    def _close(self) -> None:
        self._fetcher.allowance.note_empty()
        for close in (self._destination.close, *(source.close for source in self._sources)):
            with suppress(BaseException):
                close()

    def _start_over(self, error: BaseException) -> None:
        """After a fault in our code or a plugin's. Nothing more is acknowledged, so the sources still have it all."""
        with suppress(Exception):
            log.exception("internal error", rule=self.plan.rule.name)
        self._close()
        self._window.clear()
        self._destination.outcomes.clear()
        self._outage.probe = None
        self._destination.fail([], Down(f"internal error: {describe(error)}"))
