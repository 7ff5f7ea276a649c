"""Keeps the memory of an instance from growing with its number of rules."""

import threading
import time

from bridge.contracts import WINDOW, WINDOW_BYTES
from bridge.engine.window import Window

FEW = 8  # up to this many rules need not share
COUNT, BYTES = FEW * WINDOW, 4 * WINDOW_BYTES  # what more rules divide; smaller batches cost much more CPU a message
WHOLE = 2  # workers that may fill a whole window all the same
IDLE_AFTER = 0.2

_lock = threading.Lock()
_holders: list["MemoryBudget"] = []


class MemoryBudget:
    """How many messages one worker may have in hand, and so have its source prefetch."""

    def __init__(self, window: Window, rules: int, consumers: int) -> None:
        self._window = window
        self._rules = rules
        self._least = 2 * consumers
        self._part = self._least  # until the size of its messages is known
        self._took_at = 0.0

    def of(self, wanted: int) -> int:
        return wanted if self._rules <= FEW or self in _holders else min(wanted, self._part)

    def took(self, wanted: int) -> None:
        """A worker that its part holds back gets a whole window, if one is free or its holder has nothing to do."""
        count, self._took_at = len(self._window), time.monotonic()
        fitting = min(COUNT, BYTES * count // max(1, self._window.size))
        self._part = max(self._least, fitting // max(1, self._rules))
        allowed = self.of(wanted)
        if allowed < wanted and count >= allowed:
            with _lock:
                _holders[:] = [each for each in _holders if each._window or each._took_at > self._took_at - IDLE_AFTER]
                if len(_holders) < WHOLE:
                    _holders.append(self)

    def close(self) -> None:
        with _lock:
            _holders[:] = [each for each in _holders if each is not self]
