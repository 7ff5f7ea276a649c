"""The time, as an object that a test can replace."""

import time


class Clock:
    def monotonic(self) -> float:
        """Seconds, for measuring waits."""
        return time.monotonic()

    def time(self) -> float:
        """Seconds since 1970, for what people read."""
        return time.time()


SYSTEM_CLOCK = Clock()
