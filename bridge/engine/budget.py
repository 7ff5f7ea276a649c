"""Keeps the memory of an instance from growing with its number of rules."""

import threading
import time

from bridge.contracts import WINDOW, WINDOW_BYTES
from bridge.engine.window import Window

FEW = 8  # up to this many rules each get a whole window
COUNT, BYTES = FEW * WINDOW, 4 * WINDOW_BYTES  # what more rules divide; smaller batches cost much more CPU a message
WHOLE_WINDOWS = 2  # so many busy workers get a whole window however many rules there are
IDLE_AFTER = 0.2  # seconds with an empty window, after which a worker can lose its whole window to another


class MemoryBudget:
    """The instance's few whole windows, which its workers take in turn."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle_from: dict[object, float] = {}  # by holder; infinite while it has messages

    def is_held_by(self, holder: object) -> bool:
        return holder in self._idle_from

    def request(self, holder: object) -> None:
        """Grants a whole window if one is free, or if its holder has nothing to do."""
        with self._lock:
            now = time.monotonic()
            self._idle_from = {other: idle_from for other, idle_from in self._idle_from.items() if idle_from > now}
            if len(self._idle_from) < WHOLE_WINDOWS:
                self._idle_from[holder] = float("inf")

    def set_idle_from(self, holder: object, time: float) -> None:
        with self._lock:
            if holder in self._idle_from:
                self._idle_from[holder] = time


class Allowance:
    """How many messages one worker may have in its window, and so have its source prefetch."""

    def __init__(self, budget: MemoryBudget, window: Window, rules: int, consumers: int) -> None:
        self._budget, self._window, self._rules = budget, window, rules
        self._least = 2 * consumers
        self._part = self._least  # its equal part of the budget; the least until the size of its messages is known
        self._read_at = 0.0

    def of(self, wanted: int) -> int:
        return wanted if self._rules <= FEW or self._budget.is_held_by(self) else min(wanted, self._part)

    def note_read(self, wanted: int) -> None:
        """The window has grown. If the worker's part now holds it back, it asks for a whole window."""
        if self._rules <= FEW:
            return
        count, self._read_at = len(self._window), time.monotonic()
        fitting = min(COUNT, BYTES * count // max(1, self._window.size))
        self._part = max(self._least, fitting // self._rules)
        self._budget.set_idle_from(self, float("inf"))
        if count >= (allowed := self.of(wanted)) and allowed < wanted:
            self._budget.request(self)

    def note_empty(self) -> None:
        if self._budget.is_held_by(self):
            self._budget.set_idle_from(self, self._read_at + IDLE_AFTER)
