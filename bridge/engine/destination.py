"""A worker's destination, with its reconnects and the outcomes that come back from it."""

from collections import deque
from collections.abc import Callable, Sequence

from bridge.contracts import Delivery, Outcome
from bridge.engine.outage import Outage
from bridge.engine.plan import Plan
from bridge.errors import BridgeError, Down, OutageError, Unavailable


class DestinationConnection:
    def __init__(self, plan: Plan, outage: Outage, wake: Callable[[], None]) -> None:
        self.writer = plan.writer
        self.outage = outage
        self.is_open = False
        self.window = 0  # how many messages it takes; none until the first connection stands
        self.is_full = False  # the store has as many staged messages as the rule allows
        self.outcomes: deque[tuple[Sequence[Delivery], Outcome]] = deque()  # other threads append to it
        self._room = plan.room
        self._wake = wake
        self._is_broken = self._is_connected = False

    def ready(self, *, in_flight: bool, exact: bool) -> bool:
        """Can it take messages, or at least a probe? Connects when it is time to. `exact` is for `is_full`."""
        if self._is_broken:
            if in_flight:  # each still gets its outcome
                return False
            self.close()
        self.outage.begin_round()
        if self.outage.fault and not self.outage.may_probe():
            return False
        try:
            if not self.is_open:
                self.is_open, self._is_connected = True, False
                self.writer.open(self._report, self._wake)
                self._is_connected = True
            self.writer.check()
            self.window = min(self.writer.limits.window, self._room(exact))
            self.is_full = not self.window
        except BridgeError as error:
            self.fail([], Down(str(error)))
            return False
        return True

    def _report(self, deliveries: Sequence[Delivery], outcome: Outcome) -> None:
        self.outcomes.append((deliveries, outcome))
        self._wake()

    def advance(self) -> bool:
        """Lets the writer go on with what it has. True if that was progress which no outcome shows."""
        return self._is_connected and self.writer.advance()

    def fail(self, deliveries: Sequence[Delivery], error: OutageError, *, blamed: bool = False) -> None:
        """These messages, if any, have met this error. `blamed` if it was their own doing, and so no outage."""
        if not blamed:
            self.outage.note_failure(deliveries, error)
        self._is_broken |= not isinstance(error, Unavailable)

    def recall(self) -> None:
        if self._is_connected:  # an `open` that failed is owed only a `close`
            self.writer.recall()

    def close(self) -> None:
        if self.is_open:
            self.is_open = self._is_broken = self._is_connected = False
            self.writer.close()
