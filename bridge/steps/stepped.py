"""A destination with steps in front of it."""

import queue
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from bridge.contracts import (
    NOT_STARTED,
    WINDOW,
    Delivery,
    DeliveryError,
    Destination,
    Done,
    Outcome,
    Reject,
    Report,
    Unavailable,
)
from bridge.message import Message
from bridge.steps.base import Edit, SlowStep, Step
from bridge.tasks.base import one_line, presentable


class Stepped(Destination):
    """Applies the steps to each message as it was taken, and hands the result to `inner`.

    Each slow step is a stage with `consumers` threads, and the edits after it run on those threads. Stages work on
    stand-ins for the deliveries, so a recall can give everything back at once and ignore what comes of it later.

    With one consumer, messages reach `inner` in order. `ordered` keeps that so with several, at the price that a slow
    message holds up those behind it. Either way a message that fails steps aside.
    """

    def __init__(self, steps: Sequence[Step], inner: Destination, consumers: int, ordered: bool) -> None:
        self.inner = inner
        self._consumers = consumers
        self._ordered = ordered
        self._stages: list[Destination] = []
        self._edits: list[list[Edit]] = [[]]  # before the first stage, and after each
        for step in steps:
            if isinstance(step, SlowStep):
                self._stages.append(step.stage(consumers))
                self._edits.append([])
            elif isinstance(step, Edit):
                self._edits[-1].append(step)
        self._lock = threading.RLock()  # `inner` gets one call at a time
        self._held: OrderedDict[Delivery, bool] = OrderedDict()  # stand-ins; true once through all the steps
        self._halted = False

    def open(self, report: Report) -> None:
        self._report = report
        self._halted = False
        try:
            self.inner.open(report)
            for number, stage in enumerate(self._stages):
                stage.open(partial(self._leave_stage, number))
        except BaseException:
            self.close()
            raise

    def submit(self, deliveries: Sequence[Delivery]) -> None:
        stand_ins = [Delivery(each.taken, handle=each, size=each.size, alone=each.alone) for each in deliveries]
        with self._lock:
            self._held.update(dict.fromkeys(stand_ins, False))
        self._advance(0, stand_ins)

    def _advance(self, number: int, stand_ins: Sequence[Delivery]) -> None:
        """Through the edits before the stage of that number, and into it; `inner` comes after the last."""
        passed, dropped = [], []
        for stand_in in stand_ins:
            for edit in self._edits[number]:
                try:
                    message = edit.apply(stand_in.message)
                except Exception as error:
                    self._finish([stand_in], _rejection(edit, error))
                    break
                if message is None:
                    dropped.append(stand_in)
                    break
                stand_in.message = message
            else:
                passed.append(stand_in)
        self._finish(dropped, Done.DROPPED)
        with self._lock:
            passed = [stand_in for stand_in in passed if stand_in in self._held]
            if number < len(self._stages):
                self._stages[number].submit(passed)
            else:
                self._held.update(dict.fromkeys(passed, True))
                self._hand_on(passed)

    def _leave_stage(self, number: int, stand_ins: Sequence[Delivery], outcome: Outcome) -> None:
        if outcome is Done.DELIVERED:
            self._advance(number + 1, stand_ins)
        elif not self._finish(stand_ins, outcome) and isinstance(outcome, Unavailable):
            self._stages[number].recall()  # it has halted over a message that was recalled, so nobody else will

    def _finish(self, stand_ins: Sequence[Delivery], outcome: Outcome) -> bool:
        """False if they were all given back already."""
        with self._lock:
            deliveries = [stand_in.handle for stand_in in stand_ins if self._held.pop(stand_in, None) is not None]
            if deliveries:
                self._halted |= isinstance(outcome, Unavailable)
                self._report(deliveries, outcome)
                self._hand_on([])
        return bool(deliveries)

    def _hand_on(self, ready: list[Delivery]) -> None:
        if self._halted:
            return
        if self._ordered:
            ready = []
            for stand_in, is_ready in self._held.items():
                if not is_ready:
                    break
                ready.append(stand_in)
        for stand_in in ready:
            del self._held[stand_in]
            delivery = stand_in.handle
            delivery.original, delivery.message = delivery.taken, stand_in.message
        if ready:
            self.inner.submit([stand_in.handle for stand_in in ready])

    def recall(self) -> None:
        with self._lock:
            self.inner.recall()
            self._finish(list(self._held), NOT_STARTED)
            self._halted = False
            for stage in self._stages:
                stage.recall()

    def close(self) -> None:
        with self._lock:
            self._held.clear()
        for destination in (*self._stages, self.inner):
            destination.close()

    def check(self) -> None:
        with self._lock:
            self.inner.check()

    def window(self) -> int:
        with self._lock:
            window = self.inner.window()
        if not (window and self._stages):
            return window
        # Enough for the slowest part, and a few more for those that are in the others meanwhile.
        slowest = min(window, *(stage.window() for stage in self._stages))
        return min(WINDOW, slowest + self._consumers * len(self._stages))

    def patience(self) -> float:
        with self._lock:
            return sum(destination.patience() for destination in (*self._stages, self.inner))


def _rejection(edit: Edit, error: Exception) -> Reject:
    step = edit.key.rpartition(".")[2]
    if isinstance(error, Reject):
        return Reject(one_line(f"{step}: {error}"))
    return Reject(one_line(f"{step}: {type(error).__name__}: {error}"), detail=presentable(traceback.format_exc()))


class _Nowhere(Destination):
    def open(self, report: Report) -> None:
        self._report = report

    def submit(self, deliveries: Sequence[Delivery]) -> None:
        self._report(deliveries, Done.DELIVERED)

    def close(self) -> None:
        pass


@contextmanager
def pipeline(steps: Sequence[Step]) -> Iterator[Callable[[Message], Message | None]]:
    """Yields a function that takes one message through the steps: None if they drop it. Both may raise DeliveryError."""
    stepped = Stepped(steps, _Nowhere(), consumers=1, ordered=False)
    outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()

    def apply(message: Message) -> Message | None:
        delivery = Delivery(message)
        stepped.submit([delivery])
        outcome = outcomes.get()
        if isinstance(outcome, DeliveryError):
            stepped.recall()
            raise outcome
        return delivery.message if outcome is Done.DELIVERED else None

    stepped.open(lambda deliveries, outcome: outcomes.put(outcome))
    try:
        yield apply
    finally:
        stepped.close()
