"""A destination for work that blocks: threads that share one queue of deliveries."""

import threading
import time
import traceback
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence

from bridge.contracts import SKIPPED, WINDOW, Delivery, Destination, Outcome, Report, Retry, Unavailable

AHEAD = 0.05  # seconds of work that each consumer may have waiting; more would starve other instances


class Pool(Destination):
    """Runs `deliver` on `consumers` threads, in batches of at most `batch`."""

    def __init__(self, consumers: int, batch: int = 1) -> None:
        self.consumers = consumers
        self._batch = batch
        self._waiting: deque[Delivery] = deque()
        self._changed = threading.Condition()
        self._generation = 0  # threads of an earlier `open` end when they see it move
        self._halted = False
        self._pace = 1.0  # seconds a message, smoothed

    @abstractmethod
    def deliver(self, batch: list[Delivery], consumer: int) -> None:
        """Do the work on the thread numbered `consumer`, and call `report` once for each delivery."""

    def open(self, report: Report) -> None:
        self._report = report
        self._halted = False
        for consumer in range(self.consumers):
            threading.Thread(target=self._consume, args=(consumer, self._generation), daemon=True).start()

    def submit(self, deliveries: Sequence[Delivery]) -> None:
        with self._changed:
            self._waiting.extend(deliveries)
            self._changed.notify(len(deliveries))

    def report(self, deliveries: Sequence[Delivery], outcome: Outcome) -> None:
        if isinstance(outcome, Unavailable):
            self._halted = True  # until the worker has seen it, so that nothing overtakes these
        self._report(deliveries, outcome)

    def recall(self) -> None:
        with self._changed:
            skipped = list(self._waiting)
            self._waiting.clear()
            self._halted = False
        if skipped:
            self._report(skipped, SKIPPED)

    def close(self) -> None:
        with self._changed:
            self._generation += 1
            self._waiting.clear()
            self._changed.notify_all()

    def window(self) -> int:
        return min(max(WINDOW, self.consumers), self.consumers + round(self.consumers * AHEAD / self._pace))

    def next_batch(self) -> list[Delivery]:
        """A fair share of what waits. Called with the lock held and at least one delivery waiting."""
        waiting = self._waiting
        batch = [waiting.popleft()]
        share = min(self._batch, 1 + len(waiting) // self.consumers)
        while len(batch) < share and not (batch[0].alone or waiting[0].alone):
            batch.append(waiting.popleft())
        return batch

    def _consume(self, consumer: int, generation: int) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: generation != self._generation or (self._waiting and not self._halted))
                if generation != self._generation:
                    return
                batch = self.next_batch()
            started = time.perf_counter()
            try:
                self.deliver(batch, consumer)
            except Exception as error:  # a fault of ours must not lose the thread, or leave the batch unanswered
                self.report(batch, Retry(f"{type(error).__name__}: {error}", detail=traceback.format_exc()))
            pace = max((time.perf_counter() - started) / len(batch), 1e-6)
            self._pace = (self._pace * pace) ** 0.5
