"""Writes failed and untried messages to the store. What one message holds never keeps the others out."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import TypeVar

from bridge.contracts import Delivery
from bridge.engine.events import Event, Events, Fate
from bridge.engine.fault import Fault
from bridge.engine.retry_store import RetryStore
from bridge.engine.source import SourceConnection
from bridge.engine.window import Failed, Window, batches_of
from bridge.errors import BridgeError, Reject, describe
from bridge.store.failures import FailedAttempt

T = TypeVar("T")
# For each message, whether it got a row; or the error that their content caused; or None in an outage.
Written = list[bool] | Exception | None


class Recorder:
    def __init__(self, store: RetryStore, window: Window, events: Events) -> None:
        self._store, self._window, self._events = store, window, events
        self._outage: Fault | None = None
        self._refusals: dict[Delivery, Fault] = {}  # of messages that the store takes in no form

    @property
    def fault(self) -> Fault | None:
        """Why the store does not take failed messages."""
        return self._outage or next(iter(self._refusals.values()), None)

    @property
    def unstorable(self) -> int:
        """How many failed messages stay in the window, unacknowledged, because the store refuses them."""
        if self._refusals:
            failed = {delivery for delivery, _ in self._window.failed}
            self._refusals = {delivery: fault for delivery, fault in self._refusals.items() if delivery in failed}
        return len(self._refusals)

    def record(self, source: SourceConnection, failed: Failed) -> None:
        """Makes retries and dead letters of one source's failures. Those that cannot be written stay in the window."""
        now = time.monotonic()
        not_due = {delivery for delivery, fault in self._refusals.items() if now < fault.retry_at}
        self._window.failed += [failure for failure in failed if failure[0] in not_due]
        due = [failure for failure in failed if failure[0] not in not_due]
        for part, written in _by_halves(partial(self._write, source), due):
            if isinstance(written, Exception):
                part, written = self._write_plainly(source, *part[0], written)
            if isinstance(written, list):
                self._settle(source, part, written)
            elif source.is_open:
                self._window.failed += part
            else:
                self._window.discard([delivery for delivery, _ in part])

    def _write_plainly(
        self, source: SourceConnection, delivery: Delivery, failure: FailedAttempt, refusal: Exception
    ) -> tuple[Failed, Written]:
        """Tries a message that the store has refused once more, as a dead letter in the simplest form."""
        error = f"{failure.error}; it could not be stored as it was: {describe(refusal)}"
        attempts = failure.attempts if failure.attempts in range(2**31) else 1
        plain = FailedAttempt(failure.rule, error.encode("ascii", "backslashreplace").decode(), attempts=attempts)
        written = self._write(source, [(delivery, plain)], plain=True)
        if isinstance(written, Exception):
            reason = f"a failed message cannot be stored, and stays at its source: {describe(written)}"
            fault = self._refusals.get(delivery) or Fault("", time.time())
            self._refusals[delivery] = fault.backed_off(reason, time.monotonic())
        return [(delivery, plain if isinstance(written, list) else failure)], written

    def _settle(self, source: SourceConnection, failed: Failed, written: list[bool]) -> None:
        """A message that kept its own row needs no acknowledgement. Any other is now secured by its copy."""
        in_place = bool(source.stored and source.stored.keeps_failures)

        def fate_of(entry: tuple[tuple[Delivery, FailedAttempt], bool]) -> tuple[Fate | None, object]:
            (delivery, failure), is_new = entry
            if is_new:
                return Fate.DEAD if failure.wait is None else Fate.RETRIED, delivery.fetch
            return None if in_place else Fate.DUPLICATE, delivery.fetch  # another instance has it; or its row was there

        for (fate, _), run in groupby(zip(failed, written, strict=True), fate_of):
            run_deliveries, failures = zip(*[failure for failure, _ in run], strict=True)
            if fate:
                self._events.publish(Event(fate, run_deliveries, () if fate is Fate.DUPLICATE else failures))
        deliveries = [delivery for delivery, _ in failed]
        if in_place:
            self._window.discard(deliveries)
        else:
            self._window.secured += batches_of(deliveries)

    def add_untried(self, deliveries: list[Delivery]) -> list[Delivery]:
        """Returns those that the store has now. The others must run from where they are."""
        stored = []
        for part, written in _by_halves(partial(self._in_store, self._store.add_untried), deliveries):
            if isinstance(written, list):
                stored += part
            elif written:  # it would be refused again on every turn
                part[0].at_risk = False
        return stored

    def _write(self, source: SourceConnection, failed: Failed, *, plain: bool = False) -> Written:
        if source.stored and source.stored.keeps_failures:
            write = partial(source.stored.record_failures, plain=plain)
            return source.attempt(lambda: _or_refusal(write, failed)) if source.is_open else None
        return self._in_store(partial(self._store.record_failures, plain=plain), failed)

    def _in_store(self, write: Callable[[list[T]], list[bool]], items: list[T]) -> Written:
        if self._outage and time.monotonic() < self._outage.retry_at:
            return None
        try:
            written = _or_refusal(write, items)
        except BridgeError as error:
            self._outage = (self._outage or Fault("", time.time())).backed_off(str(error), time.monotonic())
            return None
        self._outage = None
        return written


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
