"""Slows down guesses at tokens. Only refusals wait, so no flood of them can lock a right token out."""

import asyncio
import time

from bridge.common import log

FREE_A_MINUTE = 20
WAIT = 1.0


class LoginThrottle:
    """One count for all clients: behind a proxy they have one address, and a guesser can have many."""

    def __init__(self) -> None:
        self._refused = 0
        self._counted_until = 0.0

    async def delay(self, client: str | None) -> None:
        """Comes before each 401."""
        if time.monotonic() > self._counted_until:
            self._refused, self._counted_until = 0, time.monotonic() + 60
        self._refused += 1
        if self._refused == FREE_A_MINUTE + 1:
            log.warning("many wrong tokens; their answers are slowed down", client=client)
        if self._refused > FREE_A_MINUTE:
            await asyncio.sleep(WAIT)
