"""Writes failed and untried messages to the store. What one message holds never keeps the others out."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress
from typing import TypeVar

from bridge.common import log
from bridge.contracts import BridgeError, Delivery, Done, Reject
from bridge.engine.outage import Fault
from bridge.engine.plan import Plan
from bridge.engine.retry_policy import describe
from bridge.engine.source import SourceConnection
from bridge.engine.window import Window
from bridge.store.failures import FailedAttempt

LOGGED_A_MINUTE = 20  # failures of one rule; the store has them all

T = TypeVar("T")
Failed = list[tuple[Delivery, FailedAttempt]]
# For each message, whether it got a row; or the error that their content caused; or None in an outage.
Written = list[bool] | Exception | None


class Recorder:
    def __init__(self, plan: Plan, window: Window) -> None:
        self.plan = plan
        self.window = window
        self._outage: Fault | None = None
        self._refusals: dict[Delivery, Fault] = {}  # of messages that the store takes in no form
        self._log_minute, self._logged = 0.0, 0

    @property
    def fault(self) -> Fault | None:
        return self._outage or next(iter(list(self._refusals.values())), None)

    @property
    def refused(self) -> int:
        """How many failed messages stay in the window, unacknowledged, because the store refuses them."""
        if self._refusals:
            failed = {delivery for delivery, _ in self.window.failed}
            self._refusals = {delivery: fault for delivery, fault in self._refusals.items() if delivery in failed}
        return len(self._refusals)

    def record(self, feed: SourceConnection, failed: Failed) -> None:
        """Makes retries and dead letters of one source's failures. Those that cannot be written stay in the window."""
        now, refusals = time.monotonic(), self._refusals
        resting = {delivery for delivery, fault in refusals.items() if now < fault.retry_at}
        self.window.failed += [failure for failure in failed if failure[0] in resting]
        due = [failure for failure in failed if failure[0] not in resting]
        for part, written in _by_halves(partial(self._write, feed), due):
            if isinstance(written, Exception):
                [(delivery, verdict)] = part
                part = [(delivery, _plain(verdict, written))]
                written = self._write(feed, part, plain=True)
                if not isinstance(written, list):
                    part = [(delivery, verdict)]
                if isinstance(written, Exception):
                    fault = refusals.setdefault(delivery, Fault(""))
                    fault.reason = f"a failed message cannot be stored, and stays at its source: {describe(written)}"
                    fault.back_off(now)
            self._move_on(feed, part, written)

    def _move_on(self, feed: SourceConnection, failed: Failed, written: Written) -> None:
        deliveries, in_place = [delivery for delivery, _ in failed], feed.source.fail_in_place()
        if not isinstance(written, list):
            if feed.is_open:
                self.window.failed += failed
            else:
                self.window.leave(deliveries)
            return
        self._count([verdict for _, verdict in compress(failed, written)])
        if in_place:
            self.window.leave(deliveries)
        else:
            self.window.secure(deliveries)
            if not all(written):  # their rows are there from an earlier delivery
                self.plan.stats.add(Done.DUPLICATE.value, written.count(False))

    def adopt(self, deliveries: list[Delivery]) -> list[Delivery]:
        """Stores them untried, and returns those that are now secured. The others must run from where they are."""
        adopted = []
        for part, written in _by_halves(partial(self._in_store, self.plan.parking.adopt), deliveries):
            if isinstance(written, list):
                adopted += part
            elif written:  # it would be refused again on every turn
                part[0].at_risk = False
        return adopted

    def _write(self, feed: SourceConnection, failed: Failed, *, plain: bool = False) -> Written:
        if fail := feed.source.fail_in_place():
            return feed.attempt(lambda: _or_refusal(partial(fail, plain=plain), failed)) if feed.is_open else None
        return self._in_store(partial(self.plan.parking.park, plain=plain), failed)

    def _in_store(self, write: Callable[[list[T]], list[bool]], items: list[T]) -> Written:
        if self._outage and time.monotonic() < self._outage.retry_at:
            return None
        try:
            written = _or_refusal(write, items)
        except BridgeError as error:
            self._outage = self._outage or Fault("")
            self._outage.reason = str(error)
            self._outage.back_off(time.monotonic())
            return None
        self._outage = None
        return written

    def _count(self, verdicts: list[FailedAttempt]) -> None:
        if (minute := time.monotonic() // 60) != self._log_minute:
            self._log_minute, self._logged = minute, 0
        for verdict in verdicts:
            self.plan.stats.add("dead" if verdict.wait is None else "retried", 1)
            self._logged += 1
            if self._logged <= LOGGED_A_MINUTE:
                context = {"rule": verdict.rule, "attempt": verdict.attempts, "error": verdict.error[:500]}
                if verdict.wait is None:
                    log.error("dead letter", **context)
                else:
                    log.warning("failed, will retry", **context, seconds=round(verdict.wait, 2))


def _or_refusal(write: Callable[[list[T]], list[bool]], items: list[T]) -> list[bool] | Exception:
    """Raises only for an outage. Any other error is put down to what is being written."""
    try:
        return write(items)
    except Exception as error:
        if isinstance(error, BridgeError) and not isinstance(error, Reject):
            raise
        return error


def _by_halves(write: Callable[[list[T]], Written], items: list[T]) -> Iterator[tuple[list[T], Written]]:
    """Writes the items in order, and halves a batch that is refused until each refusal is that of one item."""
    if not items:
        return
    written = write(items)
    if isinstance(written, Exception) and len(items) > 1:
        yield from _by_halves(write, items[: len(items) // 2])
        yield from _by_halves(write, items[len(items) // 2 :])
    else:
        yield items, written


def _plain(verdict: FailedAttempt, cause: Exception) -> FailedAttempt:
    """A dead letter's verdict that any store can hold."""
    error = f"{verdict.error}; it could not be stored as it was: {describe(cause)}"
    attempts = verdict.attempts if verdict.attempts in range(2**31) else 1
    return FailedAttempt(verdict.rule, error.encode("ascii", "backslashreplace").decode(), attempts=attempts)
