"""Call a source or a destination as the worker does, but on the test's own thread and with no engine."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Self

from bridge.contracts import (
    WINDOW,
    WINDOW_BYTES,
    Checkable,
    Delivery,
    Destination,
    Outcome,
    Prefetching,
    Releasing,
    Renewing,
    Source,
)
from bridge.errors import Down, OutageError, Unavailable
from bridge.message import Message
from bridge.transports.kit.writer import Writer

TURN = 0.05  # seconds between calls where no event tells a runner to make the next one


class SourceRunner:
    """Use it in a `with` block, which opens and closes the source.

    After an empty read it waits for the source to call `wake`. With `polls`, it reads again soon even if that call
    does not come. `timeout` bounds each wait for messages, in seconds.
    """

    def __init__(self, source: Source, *, polls: bool = False, timeout: float = 30) -> None:
        self.source = source
        self.is_open = False
        self.woken = threading.Event()
        self._polls, self._timeout = polls, timeout
        self._renewing = source if isinstance(source, Renewing) else None
        self._to_renew: set[Delivery] = set()
        self._renewed_at = 0.0

    def __enter__(self) -> Self:
        self.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(self) -> None:
        """A source is owed a `close` even if its `open` fails, and gets it here."""
        self.is_open = True
        try:
            self.source.open(self.woken.set)
            if isinstance(self.source, Prefetching):
                self.source.set_prefetch(WINDOW)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._to_renew.clear()
            self.source.close()

    def read(self, count: int = WINDOW, size: int = WINDOW_BYTES) -> list[Delivery]:
        """One call of `Source.read`."""
        self._renew()
        deliveries = self.source.read(count, size)
        if self._renewing:
            self._to_renew.update(deliveries)
        return deliveries

    def next_batch(self, count: int, size: int = WINDOW_BYTES, timeout: float | None = None) -> list[Delivery]:
        """The result of the first read that gives any message, or an empty list once the time is up."""
        deadline = time.monotonic() + (self._timeout if timeout is None else timeout)
        while True:
            self.woken.clear()
            if batch := self.read(count, size):
                return batch
            while not self.woken.wait(TURN) and not self._polls and time.monotonic() < deadline:
                self._renew()
            if time.monotonic() >= deadline:
                return []

    def take(self, count: int, timeout: float | None = None) -> list[Delivery]:
        """Reads until it has `count` messages, and fails the test if they do not come."""
        deadline = time.monotonic() + (self._timeout if timeout is None else timeout)
        taken: list[Delivery] = []
        while len(taken) < count:
            batch = self.next_batch(count - len(taken), timeout=deadline - time.monotonic())
            assert batch, f"got {len(taken)} of {count} messages"
            taken += batch
        return taken

    def idle(self) -> None:
        """What the source gets on a turn on which the worker has no room for messages."""
        self._renew()
        if isinstance(self.source, Checkable):
            self.source.check()

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        self.source.ack(deliveries)
        self._to_renew.difference_update(deliveries)

    def release(self, deliveries: Sequence[Delivery]) -> None:
        assert isinstance(self.source, Releasing)
        self.source.release(deliveries)
        self._to_renew.difference_update(deliveries)

    def attempt(self, call: Callable[[], object]) -> bool:
        """Makes the call, after opening the source if it is closed. Returns False in an outage.

        After Down the source is closed, and its deliveries can no longer be acknowledged.
        """
        try:
            if not self.is_open:
                self.open()
            call()
        except Down:
            self.close()
            return False
        except Unavailable:
            return False
        return True

    def _renew(self) -> None:
        now = time.monotonic()
        if not self._to_renew:
            self._renewed_at = now
        elif self._renewing and now - self._renewed_at >= self._renewing.renew_every:
            self._renewed_at = now
            self._renewing.renew(list(self._to_renew))


class WriterRunner:
    """Use it in a `with` block, which opens and closes the destination. A bare destination is put behind a Writer.

    `timeout` bounds the wait for the next outcome, in seconds.
    """

    def __init__(self, destination: Destination | Writer, *, timeout: float = 60) -> None:
        self.writer = Writer(destination) if isinstance(destination, Destination) else destination
        self.is_open = False
        self._timeout = timeout
        self._woken = threading.Event()
        self._reports: deque[tuple[list[Delivery], Outcome]] = deque()

    def __enter__(self) -> Self:
        self.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(self) -> None:
        """A destination is owed a `close` even if its `open` fails, and gets it here."""
        self.is_open = True
        self._reports.clear()
        try:
            self.writer.open(self._report, self._woken.set)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.writer.close()

    def start(self, messages: Iterable[Message]) -> list[Delivery]:
        """Writes the messages, and does not wait for their outcomes."""
        deliveries = [Delivery(message, size=len(message.body or b"")) for message in messages]
        self.writer.write(deliveries)
        return deliveries

    def wait_for(self, deliveries: Sequence[Delivery]) -> list[Outcome]:
        """The outcome of each, which must be all that are unanswered."""
        outcomes: dict[Delivery, Outcome] = {}
        deadline = time.monotonic() + self._timeout
        while len(outcomes) < len(deliveries):
            self._woken.clear()
            self.writer.advance()
            if not self._reports:
                assert time.monotonic() < deadline, f"got {len(outcomes)} of {len(deliveries)} outcomes"
                self._woken.wait(TURN)
            while self._reports:
                batch, outcome = self._reports.popleft()
                assert outcomes.keys().isdisjoint(batch), "reported twice"
                outcomes |= dict.fromkeys(batch, outcome)
                deadline = time.monotonic() + self._timeout
                if isinstance(outcome, OutageError):
                    self.writer.recall()
        return [outcomes[delivery] for delivery in deliveries]

    def write(self, messages: Iterable[Message]) -> list[Outcome]:
        """Writes the messages, and returns the outcome of each."""
        return self.wait_for(self.start(messages))

    def _report(self, deliveries: Sequence[Delivery], outcome: Outcome) -> None:
        self._reports.append((list(deliveries), outcome))
        self._woken.set()
