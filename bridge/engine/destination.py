"""A worker's destination, with its reconnects and the outcomes that come back from it."""

import time
from collections import deque
from collections.abc import Callable, Sequence

from bridge.contracts import BridgeError, Delivery, Destination, Down, Outcome, Unavailable
from bridge.engine.outage import Outage


class DestinationConnection:
    def __init__(self, destination: Destination, outage: Outage, wake: Callable[[], None]) -> None:
        self.destination = destination
        self.outage = outage
        self.is_open = False
        self.window = 0
        self.is_full = False  # it has said so; the window is also 0 until the first connection stands
        self.outcomes: deque[tuple[Sequence[Delivery], Outcome]] = deque()
        self._wake = wake
        self._broken = self._connected = False

    def ready(self, *, in_flight: bool) -> bool:
        """Can it take messages, or at least a probe? Connects when it is time to."""
        if self._broken:
            if in_flight:  # each still gets its outcome
                return False
            self.close()
        self.outage.begin_round(time.monotonic())
        if self.outage.fault and not self.outage.may_probe(time.monotonic()):
            return False
        try:
            if not self.is_open:
                self._open()
            self.destination.check()
            self.window = self.destination.window()
            self.is_full = not self.window
        except BridgeError as error:
            self.met([], Down(str(error)))
            return False
        return True

    def _open(self) -> None:
        outcomes = self.outcomes = deque()  # a new one, so that a late word from the last connection goes nowhere

        def report(deliveries: Sequence[Delivery], outcome: Outcome) -> None:
            outcomes.append((deliveries, outcome))
            self._wake()

        self.is_open, self._connected = True, False
        self.destination.open(report)
        self._connected = True

    def met(self, deliveries: Sequence[Delivery], error: Unavailable, *, blamed: bool = False) -> None:
        """`blamed` if it was the messages' own doing, and so no outage."""
        if not blamed:
            self.outage.note(deliveries, error, time.monotonic())
        self._broken |= isinstance(error, Down)

    def recall(self) -> None:
        if self.is_open and self._connected:  # an `open` that failed is owed only a `close`
            self.destination.recall()

    def close(self) -> None:
        if self.is_open:
            self.is_open = self._broken = False
            self.destination.close()
