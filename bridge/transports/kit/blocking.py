"""The adapter that makes a Destination of a blocking client.

`Destination.write` must not wait, but a database driver, an HTTP request or a child process makes its caller wait. So
`write` only queues the deliveries, and a fixed number of threads, the consumers, take them in batches and call
`deliver`.
"""

import threading
import time
import traceback
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from functools import partial

from bridge.common.secrets import redact
from bridge.common.supervisor import start_thread
from bridge.contracts import NOT_STARTED, WINDOW, BatchRefused, Delivery, Destination, Limits, Outcome, Report
from bridge.errors import Down, OutageError, Retry

AHEAD = 0.05  # seconds of work that each consumer may have waiting; more would starve other instances


class _ConsumerState(threading.local):
    """What one consumer's thread notes about the batch that it is working on."""

    generation: int | None = None  # None on any thread that is not a consumer
    recalls = 0  # how many recalls there had been when it took the batch
    answered: list[Delivery]
    returned = 0  # how many of the batch it has given back


class BlockingDestination(Destination):
    """A subclass writes `deliver`, which runs on `consumers` threads with batches of at most `batch` messages.

    After an outage or a refused batch, no consumer starts on anything until the worker calls `recall`. The window
    follows the measured speed, so a slow destination does not hold messages that another instance could deliver.
    """

    def __init__(self, consumers: int, batch: int = 1, stall_timeout: float = 30.0) -> None:
        self.consumers = consumers
        self._batch = batch
        self._waiting: deque[Delivery] = deque()
        self._changed = threading.Condition()
        self._generation = 0  # `close` increases it, which tells the running consumers to end
        self._halted = False
        self._recalls = 0
        self._local = _ConsumerState()
        self._seconds_each = 1.0  # how long one message takes, as a moving average
        self.limits = Limits(self._window(), stall_timeout=stall_timeout)

    @abstractmethod
    def deliver(self, batch: list[Delivery], consumer: int) -> None:
        """Do the work on the thread numbered `consumer`, and call `report` once for each delivery."""

    def open(self, report: Report) -> None:
        self._report = report
        self._halted = False
        for consumer in range(self.consumers):
            try:
                start_thread(f"consumer {consumer + 1}", partial(self._consume, consumer, self._generation))
            except RuntimeError as error:  # a limit on threads, such as systemd's TasksMax
                raise Down(f"cannot start consumer {consumer + 1} of {self.consumers}: {error}") from None

    def write(self, deliveries: Sequence[Delivery]) -> None:
        with self._changed:
            self._waiting.extend(deliveries)
            self._changed.notify(len(deliveries))

    def report(self, deliveries: Sequence[Delivery], outcome: Outcome) -> None:
        state = self._local
        if state.generation not in (None, self._generation):
            return  # `close` has given these up, and they may have been written again since
        if isinstance(outcome, (OutageError, BatchRefused)):
            self._halted = True  # until the worker's recall, so that no later message overtakes these
        self._report(deliveries, outcome)
        if state.generation is not None:
            state.answered += deliveries

    def give_back(self, deliveries: Sequence[Delivery], *, halt: bool = False) -> None:
        """Lets `deliver` put deliveries that it has not started back at the front of the queue.

        Pass `halt` if an outage is about to be reported, so that no other consumer starts on them meanwhile.
        """
        state = self._local
        state.returned += len(deliveries)
        with self._changed:
            if (state.generation, state.recalls) == (self._generation, self._recalls):
                state.answered += deliveries
                self._halted |= halt
                self._waiting.extendleft(reversed(deliveries))
                self._changed.notify(len(deliveries))
                return
        self.report(deliveries, NOT_STARTED)

    def recall(self) -> None:
        with self._changed:
            skipped = list(self._waiting)
            self._waiting.clear()
            self._halted = False
            self._recalls += 1
        if skipped:
            self._report(skipped, NOT_STARTED)

    def close(self) -> None:
        with self._changed:
            self._generation += 1
            self._waiting.clear()
            self._changed.notify_all()

    def _window(self) -> int:
        """How many messages are worth having at the consumers' present speed."""
        return min(max(WINDOW, self.consumers), self.consumers + round(self.consumers * AHEAD / self._seconds_each))

    def next_batch(self) -> list[Delivery]:
        """Takes one consumer's share of the queue. It is called with the lock held and the queue not empty."""
        waiting = self._waiting
        batch = [waiting.popleft()]
        share = min(self._batch, 1 + len(waiting) // self.consumers)
        while len(batch) < share and not (batch[0].alone or waiting[0].alone):
            batch.append(waiting.popleft())
        return batch

    def _consume(self, consumer: int, generation: int) -> None:
        state = self._local
        state.generation = generation
        while True:
            batch: list[Delivery] = []  # an idle thread holds no bodies
            state.answered, state.returned = [], 0
            with self._changed:
                self._changed.wait_for(lambda: generation != self._generation or (self._waiting and not self._halted))
                if generation != self._generation:
                    return
                batch, state.recalls = self.next_batch(), self._recalls
            started = time.perf_counter()
            try:
                self.deliver(batch, consumer)
                if len(state.answered) < len(batch) and generation == self._generation:
                    raise RuntimeError(f"{type(self).__name__} gave the message no outcome")
            except BaseException as error:  # a fault of ours must not lose the thread, or leave the batch unanswered
                answered = set(state.answered)
                fault = Retry(redact(f"{type(error).__name__}: {error}"), detail=redact(traceback.format_exc()))
                self.report([delivery for delivery in batch if delivery not in answered], fault)
            seconds_each = max((time.perf_counter() - started) / max(1, len(batch) - state.returned), 1e-6)
            self._seconds_each = (self._seconds_each * seconds_each) ** 0.5
            if (window := self._window()) != self.limits.window:
                self.limits = self.limits._replace(window=window)
