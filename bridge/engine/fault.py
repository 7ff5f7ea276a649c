"""Why a source, a destination or the store cannot be used, and when to try it next."""

from collections.abc import Callable
from typing import NamedTuple


def usual_wait(failures: int) -> float:
    """Seconds: 0.25 after the first failure, and twice as long after each further one, up to 10."""
    return float(min(0.25 * 2 ** min(failures - 1, 10), 10))


class Fault(NamedTuple):
    reason: str
    since: float  # seconds since 1970
    failures: int = 0
    retry_at: float = 0.0  # monotonic

    def backed_off(self, reason: str, now: float, wait: Callable[[int], float] = usual_wait) -> "Fault":
        """This fault after one more failure."""
        return Fault(reason, self.since, self.failures + 1, now + wait(self.failures + 1))
