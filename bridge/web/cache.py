"""Answers that cost much or may hang, worked out once for everyone who asks."""

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from bridge.common.supervisor import in_background

T = TypeVar("T")
MAX_ENTRIES = 64
FRESH_FACTOR = 4  # an answer stays fresh for this many times as long as it took
MAX_FRESH = 10.0


@dataclass
class _Entry:
    latest: "Future[Any] | None" = None
    earlier: "Future[Any] | None" = None
    fresh_until: float = 0.0


class Cache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[Hashable, _Entry] = {}

    def get(
        self, key: Hashable, compute: Callable[[], T], *, fresh: float, timeout: float, stale: float = 10
    ) -> T | None:
        """Returns the result of `compute`, or raises its error. After `timeout` it returns None, and the work goes on.

        A result is reused for `fresh` seconds. For `stale` more, it is still given while the next is being computed.
        """
        with self._lock:
            entry = self._entries[key] = self._entries.pop(key, _Entry())
            if len(self._entries) > MAX_ENTRIES:
                del self._entries[next(iter(self._entries))]
            if entry.latest is None or (entry.latest.done() and time.monotonic() > entry.fresh_until):
                entry.earlier, entry.latest = entry.latest, in_background(lambda: _timed(entry, compute, fresh))
            latest, earlier = entry.latest, entry.earlier if time.monotonic() < entry.fresh_until + stale else None
        wait([latest], min(timeout, 0.05) if earlier else timeout)
        answer = latest if latest.done() else earlier
        return answer.result() if answer else None

    def forget(self) -> None:
        with self._lock:
            self._entries.clear()


def _timed(entry: _Entry, compute: Callable[[], T], fresh: float) -> T:
    started, earned = time.monotonic(), 0.0
    try:
        answer = compute()
        earned = min(MAX_FRESH, FRESH_FACTOR * (time.monotonic() - started))
        return answer
    finally:
        entry.fresh_until = time.monotonic() + max(fresh, earned)
