"""One of a worker's sources, with its reconnects."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from bridge.contracts import (
    Cancellable,
    Checkable,
    Delivery,
    DeliveryLimited,
    Drainable,
    Holding,
    Measuring,
    Prefetching,
    Releasing,
    Renewing,
    Source,
)
from bridge.engine.fault import Fault
from bridge.engine.retry_store import StoredSource
from bridge.errors import BridgeError, Unavailable

T = TypeVar("T")
STABLE_AFTER = 30.0  # seconds without a failure, after which the waits between tries start short again


class SourceConnection:
    """Offers every optional method, whether the source has it or not.

    No method raises BridgeError: a source that fails gets a `fault`, and is left alone until that fault's time.
    """

    def __init__(self, source: Source, wake: Callable[[], None], on_close: Callable[[], None]) -> None:
        self.source = source
        self.is_open = False
        self.fault: Fault | None = None
        self.closings = 0  # the handles of a Fetch with a lower count have died with their connection
        self.opened_at = 0.0
        self.renew_at = float("inf")
        self.backlog: int | None = None
        self.held: list[str] = []
        # A test for a protocol is slow, so those that every turn needs are made once.
        self.stored = source if isinstance(source, StoredSource) else None
        self._checkable = source if isinstance(source, Checkable) else None
        self._prefetching = source if isinstance(source, Prefetching) else None
        self._limited = source if isinstance(source, DeliveryLimited) else None
        self._releasing = source if isinstance(source, Releasing) else None
        self._wake, self._on_close = wake, on_close
        self._is_connected = self._found_nothing = False
        self._prefetch = 0
        self._failures, self._failed_at = 0, 0.0

    def read(self, count: int, size: int, prefetch: int) -> list[Delivery]:
        """Connects if it has to."""

        def read() -> list[Delivery]:
            self._open()
            self._set_prefetch(prefetch)
            return self.source.read(count, size)

        deliveries = self.attempt(read)
        self._found_nothing = deliveries == []
        return deliveries or []

    def check(self, prefetch: int) -> None:
        """For a turn without a read."""

        def check() -> None:
            self._set_prefetch(prefetch)
            if self._checkable:
                self._checkable.check()

        self._found_nothing = False
        if self.is_open:
            self.attempt(check)

    def read_at_risk(self, size: int) -> list[Delivery]:
        if not ((limited := self._limited) and self.is_open) or self.fault:
            return []
        return self.attempt(lambda: limited.read_at_risk(size)) or []

    def connect(self) -> bool:
        return self._succeeds(self._open)

    def _open(self) -> None:
        if not self.is_open:
            self.is_open, self._is_connected, self._prefetch = True, False, 0
            self.source.open(self._wake)
            self._is_connected, self.opened_at = True, time.monotonic()
            if isinstance(self.source, Renewing):
                self.renew_at = self.opened_at + self.source.renew_every

    def _set_prefetch(self, count: int) -> None:
        if self._prefetching and count and count != self._prefetch:
            self._prefetching.set_prefetch(count)
            self._prefetch = count

    def ack(self, deliveries: Sequence[Delivery]) -> bool:
        return self._succeeds(self.source.ack, deliveries)

    def release(self, deliveries: Sequence[Delivery]) -> bool:
        """False if they stay with the worker. A source that is failing gets them too, and may hand them on later."""
        if not self._releasing:
            return False
        try:
            self._releasing.release(deliveries)
        except BridgeError as error:
            self._fail(error)
            return False
        return True

    def renew(self, in_hand: Iterable[Delivery]) -> None:
        assert isinstance(self.source, Renewing)
        deliveries, started = list(in_hand), time.monotonic()
        if not deliveries or self._succeeds(self.source.renew, deliveries):
            self.renew_at = started + self.source.renew_every

    def clear_suspicion(self, deliveries: Sequence[Delivery]) -> None:
        if self.stored and self.is_open:
            self._succeeds(self.stored.clear_suspicion, deliveries)

    def stop_receiving(self) -> None:
        if self.is_open and isinstance(self.source, Cancellable):
            self._succeeds(self.source.stop_receiving)

    def drained(self) -> bool:
        if not self.is_open:
            return False
        is_drained = self.attempt(self.source.drained) if isinstance(self.source, Drainable) else self._found_nothing
        return bool(is_drained) and self.measure(backlog=False)

    def measure(self, *, backlog: bool = True) -> bool:
        """Refreshes what status shows of the source."""

        def measure() -> None:
            if isinstance(self.source, Holding):
                self.held = self.source.held()
            if backlog and isinstance(self.source, Measuring):
                self.backlog = self.source.backlog()

        return self.is_open and not self.fault and self._succeeds(measure)

    def attempt(self, call: Callable[[], T]) -> T | None:
        """The result of a call to the source, or None if it fails or is not due to be tried again."""
        if self.fault and time.monotonic() < self.fault.retry_at:
            return None
        try:
            result = call()
        except BridgeError as error:
            self._fail(error)
            return None
        self.fault = None
        return result

    def _succeeds(self, call: Callable[..., object], *arguments: object) -> bool:
        return bool(self.attempt(lambda: call(*arguments) or True))

    def _fail(self, error: BridgeError) -> None:
        now = time.monotonic()
        # A source that connects and breaks again at once is still failing: reconnects can use up delivery limits.
        failures = self._failures if now - self._failed_at < STABLE_AFTER else 0
        self.fault = (self.fault or Fault("", time.time(), failures)).backed_off(str(error), now)
        self._failures, self._failed_at = self.fault.failures, now
        if not (isinstance(error, Unavailable) and self._is_connected):
            self.close()

    def close(self) -> None:
        if self.is_open:
            self.is_open, self.backlog, self.held, self.renew_at = False, None, [], float("inf")
            self.closings += 1
            try:
                self.source.close()
            finally:
                self._on_close()
