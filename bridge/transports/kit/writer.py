"""Stands in front of every destination, and does what each of them would otherwise repeat."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count

from bridge.common import log
from bridge.common.clock import SYSTEM_CLOCK, Clock
from bridge.contracts import (
    NOT_STARTED,
    BatchRefused,
    Checkable,
    Delivery,
    Destination,
    Limits,
    NotStarted,
    Outcome,
    Recallable,
    Report,
    Timed,
)
from bridge.errors import Down, Unavailable, Unconfirmed, describe

MAX_RETURNS = 3  # how often in a row a destination may give messages back before that counts as an outage
_RETURNED, _BROKEN = (BatchRefused, NotStarted), (Down, Unconfirmed)
_ANY_SIZE = Limits().batch_bytes


class Writer:
    """Keeps what is not yet written, cuts it into batches, watches the confirm timeout, ignores late answers, and
    finds the message for which a batch was refused. Each delivery gets exactly one report, and never BatchRefused.

    One thread at a time, the owner, calls these methods, and only that thread calls the destination. The destination's
    reports come on any thread. They are passed on at once, and whatever must follow waits for the owner's `advance`.

    A `write` can cross a NOT_STARTED or a BatchRefused that is reported on another thread, and the new batch would then
    overtake the returned messages. So a destination that keeps order starts nothing after such a report until its
    `recall` is called, which the writer does before it writes again.
    """

    def __init__(self, destination: Destination, name: str = "", clock: Clock = SYSTEM_CLOCK) -> None:
        """`name` starts the text of the errors that the writer reports by itself."""
        self.destination = destination
        self._prefix = f"{name}: " if name else ""
        self._clock = clock
        self._checkable = destination if isinstance(destination, Checkable) else None
        self._recallable = destination if isinstance(destination, Recallable) else None
        self._timed = destination if isinstance(destination, Timed) else None
        self._lock = threading.Lock()  # guards the fields of `_reset`; nothing is called while it is held
        self._numbers = count(1)
        self._reset()

    def _reset(self) -> None:
        self._opening = object()  # reports that carry another are late answers from an earlier connection
        self._unwritten: deque[Delivery] = deque()
        self._in_flight: dict[Delivery, int] = {}  # numbered in the order in which they were written
        self._batch_ends: deque[int] = deque()  # the number of the last message of each unanswered batch
        self._recalled_through = 0  # the owner wants back the messages up to this number, if they have not started
        self._oldest, self._oldest_since = 0, 0.0  # the oldest number in flight, and when it became the oldest
        self._returned: dict[int, Delivery] = {}  # by number; they are written again once nothing is in flight
        self._refused_through = 0  # the highest number among those that came back with BatchRefused
        self._runs: deque[int] = deque()  # in a search, the lengths of the first runs of `_unwritten`
        self._trial = 0  # in a search, the length of the batch that was written last
        self._must_recall = False
        self._returns = 0  # how often messages have come back untried since the last real outcome
        self._halted_by: Outcome | None = None  # what all that is unwritten gets after an outage

    @property
    def limits(self) -> Limits:
        return self.destination.limits

    @property
    def has_work(self) -> bool:
        """Could `advance` do anything but watch the confirm timeout?"""
        return bool(self._unwritten or self._returned or self._must_recall)

    def open(self, report: Report, wake: Callable[[], None]) -> None:
        """The owner calls `advance` after each report and each `wake`, and about once a second without any."""
        with self._lock:
            self._reset()
            opening, self._report, self._wake = self._opening, report, wake
        self.destination.open(lambda deliveries, outcome: self._on_report(opening, deliveries, outcome))

    def close(self) -> None:
        with self._lock:
            self._reset()
        self.destination.close()

    def check(self) -> None:
        if self._checkable:
            self._checkable.check()

    def write(self, deliveries: Sequence[Delivery]) -> None:
        """Takes any number of messages, and never raises."""
        with self._lock:
            self._unwritten += deliveries
        self.advance()

    def recall(self) -> None:
        """Gives back all that has not started: as NOT_STARTED, or as Down if the connection has broken.

        After an Unavailable, nothing starts until this call.
        """
        with self._lock:
            self._recalled_through = next(self._numbers)
            waiting, outcome = self._take_waiting(), self._halted_by or NOT_STARTED
            if self._halted_by is NOT_STARTED:
                self._halted_by = None
        if self._recallable:
            self._recallable.recall()
        if waiting:
            self._report(waiting, outcome)

    def advance(self) -> bool:
        """Writes as many batches as the limits allow, and watches the confirm timeout. True if it wrote any."""
        wrote = False
        if self._in_flight:
            self._watch_timeout()
        while self.has_work:
            if self._must_recall and self._recallable:
                self._must_recall = False
                self._recallable.recall()
            limits, now = self.limits, self._clock.monotonic()
            with self._lock:
                halted_by = self._halted_by
                batch = self._take_waiting() if halted_by else self._start_batch(limits, now)
            if batch and halted_by:
                self._report(batch, halted_by)
            elif batch:
                self._write(batch)
                wrote = True
            elif not self._must_recall:
                break
        return wrote

    def _write(self, batch: list[Delivery]) -> None:
        try:
            self.destination.write(batch)
        except Down as error:
            self._on_report(self._opening, batch, error)
        except Exception as error:  # one of the messages may be the cause, which is found as after a broken connection
            log.exception("internal error")
            self._on_report(self._opening, batch, Unconfirmed(f"internal error: {describe(error)}"))

    def _start_batch(self, limits: Limits, now: float) -> list[Delivery]:
        """The messages to write now, if any. They count as in flight from here on."""
        in_flight, ends, runs = self._in_flight, self._batch_ends, self._runs
        if self._must_recall or (in_flight and (self._returned or self._trial)):
            return []
        if self._returned:
            self._requeue()
        oldest = next(iter(in_flight.values()), None)
        while ends and (oldest is None or ends[0] < oldest):
            ends.popleft()
        if len(ends) >= limits.batches or len(self._unwritten) < min(limits.gather, len(in_flight) + 1):
            return []
        batch = self._cut(min(runs[0], limits.batch_count) if runs else limits.batch_count, limits.batch_bytes)
        self._trial = len(batch) if runs else 0
        if runs and (rest := runs.popleft() - len(batch)):
            runs.appendleft(rest)
        batch[0].alone |= self._trial == 1
        in_flight.update(zip(batch, self._numbers, strict=False))
        ends.append(in_flight[batch[-1]])
        if oldest is None:
            self._oldest, self._oldest_since = in_flight[batch[0]], now
        return batch

    def _requeue(self) -> None:
        """Puts the returned messages back in front. After a refusal, the suspects become two runs that go in turn.

        If 1 to 8 were refused, the runs are 1-4 and 5-8. If 1-4 is refused in turn, they are 1-2, 3-4 and 5-8.
        """
        suspects = sum(number <= self._refused_through for number in self._returned)
        others = len(self._returned) - suspects if self._trial else 0  # the later runs keep their place behind these
        self._runs.extendleft(filter(None, [others, suspects - suspects // 2, suspects // 2]))
        self._unwritten.extendleft(reversed(self._take_returned()))

    def _cut(self, max_count: int, max_bytes: int) -> list[Delivery]:
        unwritten = self._unwritten
        if len(unwritten) <= max_count and max_bytes == _ANY_SIZE:
            batch = list(unwritten)
            unwritten.clear()
            return batch
        batch, size = [], 0
        for _ in range(min(len(unwritten), max_count)):
            batch.append(delivery := unwritten.popleft())
            if (size := size + delivery.size) >= max_bytes:
                break
        return batch

    def _take_returned(self) -> list[Delivery]:
        returned, self._returned = self._returned, {}
        return [returned[number] for number in sorted(returned)]

    def _take_waiting(self) -> list[Delivery]:
        """Removes and returns, in order, all that is not in flight."""
        waiting = [*self._take_returned(), *self._unwritten]
        self._runs.clear()
        self._unwritten.clear()
        return waiting

    def _on_report(self, opening: object, deliveries: Sequence[Delivery], outcome: Outcome) -> None:
        with self._lock:
            if opening is not self._opening:
                return
            if isinstance(outcome, _RETURNED):
                answered, outcome = self._keep_for_rewriting(deliveries, outcome)
            else:
                forget = self._in_flight.pop
                answered = [delivery for delivery in deliveries if forget(delivery, 0)]  # the first outcome stands
                self._returns = 0
            if answered and isinstance(outcome, _BROKEN):
                self._halted_by = Down(str(outcome))
            elif answered and isinstance(outcome, Unavailable):
                self._halted_by = self._halted_by or NOT_STARTED
            report, wake = self._report, self._wake
        if answered:
            report(answered, outcome)
        if self.has_work:
            wake()

    def _keep_for_rewriting(
        self, deliveries: Sequence[Delivery], outcome: BatchRefused | NotStarted
    ) -> tuple[list[Delivery], Outcome]:
        """Returns those of the messages that the owner gets an outcome for now, and that outcome."""
        numbered = {number: delivery for delivery in deliveries if (number := self._in_flight.pop(delivery, 0))}
        if isinstance(outcome, BatchRefused):
            self._must_recall, self._returns = self._recallable is not None, 0
            # `Delivery.alone` is no proof: it stays set after an outage, when the message may share a batch again.
            if self._trial == 1:
                return list(numbered.values()), outcome.cause
            self._refused_through = max([self._refused_through, *numbered])
            self._returned |= numbered
            return [], outcome
        kept = {number: delivery for number, delivery in numbered.items() if number > self._recalled_through}
        if kept:
            self._must_recall = self._recallable is not None
            self._returns += not self._returned  # all that comes back before the next write counts once
        if self._returns > MAX_RETURNS:
            return list(numbered.values()), Down(f"{self._prefix}the destination keeps giving messages back untried")
        self._returned |= kept
        return [delivery for number, delivery in numbered.items() if number not in kept], outcome

    def _watch_timeout(self) -> None:
        """The time runs for the oldest unanswered message, from when it became that. So a slow queue gets its time."""
        if (timeout := self.limits.confirm_timeout) is None:
            return
        now = self._clock.monotonic()
        with self._lock:
            oldest = next(iter(self._in_flight.values()), 0)
        if oldest != self._oldest:
            self._oldest, self._oldest_since = oldest, now
        elif oldest and now - self._oldest_since > timeout:
            self._oldest_since = now
            if not (self._timed and self._timed.overdue()):
                with self._lock:
                    overdue = list(self._in_flight)
                self._on_report(self._opening, overdue, Unconfirmed(f"{self._prefix}no confirmation in {timeout:g} s"))
