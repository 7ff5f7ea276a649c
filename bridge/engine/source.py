"""One of a worker's sources, with its own reconnects."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from bridge.contracts import BridgeError, Delivery, Down, Source, Unavailable
from bridge.engine.outage import Fault

T = TypeVar("T")


class SourceConnection:
    """No method raises: a source that fails gets a `fault`, and is left alone until its time."""

    def __init__(
        self, source: Source, wake: Callable[[], None], on_close: Callable[["SourceConnection"], None]
    ) -> None:
        self.source = source
        self.is_open = False
        self.fault: Fault | None = None
        self.first_ticket = 0  # deliveries before it came over an earlier connection
        self.opened_at = 0.0
        self.backlog: int | None = None
        self.held: list[str] = []
        self._wake = wake
        self._on_close = on_close
        self._connected = False
        self._wanted = 0
        self._failures, self._failed_at = 0, 0.0

    def take(self, count: int, size: int, window: int) -> list[Delivery]:
        def take() -> list[Delivery]:
            self._open()
            if window and window != self._wanted:
                self.source.want(window)
                self._wanted = window
            return self.source.take(count, size)

        return (self.attempt(take) or []) if self.is_open or count else []

    def subscribe(self) -> bool:
        return self.did(self._open)

    def _open(self) -> None:
        if not self.is_open:
            self.is_open, self._connected, self._wanted = True, False, 0
            self.source.open(self._wake)
            self._connected, self.opened_at = True, time.monotonic()

    def ack(self, deliveries: Sequence[Delivery]) -> bool:
        return self.did(self.source.ack, deliveries)

    def did(self, call: Callable[..., object], *arguments: object) -> bool:
        return bool(self.attempt(lambda: call(*arguments) or True))

    def drained(self) -> bool:
        return self.is_open and bool(self.attempt(self.source.drained)) and self.survey(backlog=False)

    def survey(self, *, backlog: bool = True) -> bool:
        """Refreshes what status shows of the source."""

        def survey() -> None:
            self.held = self.source.held()
            if backlog:
                self.backlog = self.source.backlog()

        return self.is_open and not self.fault and self.did(survey)

    def attempt(self, call: Callable[[], T]) -> T | None:
        if self.fault and time.monotonic() < self.fault.retry_at:
            return None
        try:
            result = call()
        except BridgeError as error:
            self._fail(error)
            return None
        self.fault = None
        return result

    def _fail(self, error: BridgeError) -> None:
        now = time.monotonic()
        # A source that connects and breaks again at once is still failing: reconnects can use up delivery limits.
        self.fault = self.fault or Fault("", failures=self._failures if now - self._failed_at < 30 else 0)
        self.fault.reason = str(error)
        self.fault.back_off(now)
        self._failures, self._failed_at = self.fault.failures, now
        if isinstance(error, Down) or not isinstance(error, Unavailable) or not self._connected:
            self.close()

    def close(self) -> None:
        if self.is_open:
            self.is_open, self.backlog, self.held = False, None, []
            try:
                self.source.close()
            finally:
                self._on_close(self)
