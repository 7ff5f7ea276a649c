"""Feeds worker processes in batches, and pins a crash or a timeout on the message that was running."""

import threading
import time
from typing import Any

from bridge.common import streams
from bridge.contracts import Delivery, Done, Report
from bridge.errors import Crash, DeliveryError, Down, OutageError, Reject, Retry, Unavailable, Unconfirmed
from bridge.message import Message, from_json
from bridge.tasks.base import one_line, presentable
from bridge.tasks.process import LOAD_WITHIN, PythonProcess
from bridge.tasks.python_settings import PythonSettings
from bridge.transports.kit.blocking import AHEAD, BlockingDestination

BATCH = 500  # its tokens fit any pipe
BATCH_BYTES = 2**20
MAX_DETAIL = 16_000
MAX_AFTER = 3650 * 86400.0
_ERRORS: dict[str, type[DeliveryError]] = {"retry": Retry, "reject": Reject, "unavailable": Unavailable}


class PythonPool(BlockingDestination):
    """One process for each consumer. As a step, it puts what the function returned into the delivery."""

    def __init__(self, function: PythonSettings, consumers: int, *, is_step: bool = False) -> None:
        super().__init__(consumers, BATCH, stall_timeout=function.timeout + LOAD_WITHIN + 5)
        self._target, self._folder, self._key = function.python, function.folder, f"{function.key}.python"
        self._timeout = function.timeout
        self._is_step = is_step
        self._processes: dict[int, PythonProcess] = {}
        self._starting = threading.Lock()

    def open(self, report: Report) -> None:
        try:
            self._processes[0] = self._start()
            self._processes[0].await_loading()  # the others load meanwhile, once it is known that they can
            for consumer in range(1, self.consumers):
                self._processes[consumer] = self._start()
        except BaseException:
            self.close()
            raise
        super().open(report)

    def _start(self) -> PythonProcess:
        try:
            return PythonProcess(self._target, self._folder, self._key, is_step=self._is_step)
        except OSError as error:  # out of descriptors, say, which is no message's fault
            raise Down(f"{self._key}: cannot start a process: {error.strerror or error}") from None

    def close(self) -> None:
        with self._starting:
            super().close()
            processes, self._processes = list(self._processes.values()), {}
        for process in processes:
            process.hang_up()
        deadline = time.monotonic() + 1
        for process in processes:
            process.wait(deadline)
            process.close()
        streams.catch_up()

    def next_batch(self) -> list[Delivery]:
        self._batch = max(1, min(BATCH, int(AHEAD / 2 / self._seconds_each)))  # so that little needs withdrawing
        batch = super().next_batch()
        size = 0
        for count, delivery in enumerate(batch):
            size += delivery.size
            if count and size > BATCH_BYTES:
                self._waiting.extendleft(reversed(batch[count:]))
                return batch[:count]
        return batch

    def deliver(self, batch: list[Delivery], consumer: int) -> None:
        process = None
        try:
            with self._starting:
                if self._local.generation != self._generation:
                    return
                process = self._processes[consumer]
                if not process.is_alive():
                    process.close()
                    process = self._processes[consumer] = self._start()
            with process.in_use:
                if not process.loaded:
                    process.await_loading()
                self._run(process, batch)
        except Exception as error:
            if process:
                process.close()  # it may be in the middle of this batch
            if not isinstance(error, Down):
                raise
            self.report(batch, error)

    def _run(self, process: PythonProcess, batch: list[Delivery]) -> None:
        process.send([delivery.message for delivery in batch])
        failures: dict[int, DeliveryError] = {}
        finished = self._listen(process, batch, failures, time.monotonic() + AHEAD)
        first, end = 0, len(batch)  # what is still this consumer's
        if not (finished or process.ended):
            # It is slow: leave it only the message that it is on, and settle those before that.
            end -= process.withdraw(end - 1)
            deadline = time.monotonic() + self._timeout
            finished = self._listen(process, batch, failures, 0)
            first = end - 1
            self._settle(batch, failures, 0, first, batch[end:])
            finished = finished or self._listen(process, batch, failures, deadline)

        crash = None
        if not finished:
            cause = f"its process {process.ending()}" if process.ended else f"timed out after {self._timeout:g} s"
            crash = Crash(f"{self._target}: {cause}")
        started = end - process.withdraw(end)
        if crash or isinstance(failures.get(started - 1), Crash):
            process.close()
        if crash and started == 0:  # it died reading the batch, perhaps of the size of this message
            failures[0], started = Unconfirmed(f"{self._key}: {crash} before it began"), 1
        elif crash:
            failures.setdefault(started - 1, crash)
        self._settle(batch, failures, first, started, batch[started:end])

    def _listen(
        self, process: PythonProcess, batch: list[Delivery], failures: dict[int, DeliveryError], deadline: float
    ) -> bool:
        """Takes in answers until the deadline. True once the batch has ended in good order."""
        while True:
            for answer in process.receive(deadline):
                if answer is None:
                    return True
                index, kind, *content = answer
                if kind == "message":
                    batch[index].message = _returned(batch[index].message, *content)
                elif kind == "children":
                    batch[index].children = [_returned(batch[index].message, *child) for child in content[0]]
                else:
                    failures[index] = self._error(kind, *content)
            if process.ended or time.monotonic() >= deadline:
                return False

    def _error(self, kind: str, reason: str, waits: dict[str, float], detail: str) -> DeliveryError:
        detail = presentable(detail, start=-MAX_DETAIL)
        if kind == "memory":
            return Crash(f"{self._target}: ran out of memory", detail=detail)
        waits = {name: min(max(0.0, seconds), MAX_AFTER) for name, seconds in waits.items()}
        return _ERRORS[kind](one_line(reason), detail=detail, **waits)

    def _settle(
        self, batch: list[Delivery], failures: dict[int, DeliveryError], first: int, end: int, unstarted: list[Delivery]
    ) -> None:
        """Reports batch[first:end] in order. The unstarted go back before that, so that a recall finds them."""
        streams.STDOUT.catch_up()  # what a task has printed may be its result, so it is written first
        if unstarted:
            self.give_back(unstarted, halt=any(isinstance(failure, OutageError) for failure in failures.values()))
        for index in [index for index in failures if first <= index < end]:
            if first < index:
                self.report(batch[first:index], Done.DELIVERED)
            self.report([batch[index]], failures[index])
            first = index + 1
        if first < end:
            self.report(batch[first:end], Done.DELIVERED)


def _returned(given: Message, form: Any, body: bytes | None) -> Message:
    """A step may build a new message, but that is still the same journey."""
    message = from_json(form)
    return message.replace(body=body, origin=message.origin or given.origin, hops=given.hops, attempt=given.attempt)
