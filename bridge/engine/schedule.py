"""When a rule that may work does: at the times of its schedule, and within its rate limit."""

import time

from bridge.config.timing import next_time
from bridge.engine.permit import Permit


class Schedule:
    """Open from each cron time until the drain that it starts has ended."""

    def __init__(self, cron: str, zone: str) -> None:
        self._cron, self._zone = cron, zone
        self.drained()

    def is_open(self) -> bool:
        return time.time() >= self.due

    def drained(self) -> None:
        self.due = next_time(self._cron, self._zone, time.time())


class RateLimiter:
    """Spaces deliveries evenly. The instances at work on a rule divide its rate."""

    def __init__(self, rate: float, permit: Permit) -> None:
        self._rate = rate
        self._permit = permit
        self.next_at = 0.0

    def window(self) -> int:
        """The messages of a tenth of a second."""
        return 1 + int(self._rate / self._permit.standing.sharers * 0.1)

    def allow(self, wanted: int, now: float) -> int:
        """How many of the wanted messages may go now. They count as gone."""
        if now < self.next_at or not wanted:
            return 0
        gap = self._permit.standing.sharers / self._rate
        self.next_at = max(self.next_at, now - 0.05)  # catches up after a late wake, but not after a rest
        allowed = min(wanted, 1 + int((now - self.next_at) / gap))
        self.next_at += allowed * gap
        return allowed
