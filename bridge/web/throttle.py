"""Slows down guesses at tokens. Only refusals wait, so no flood of them can lock a right token out."""

import asyncio
import time

from bridge.common import log

FREE_A_MINUTE = 20
WAIT = 1.0


class LoginThrottle:
    """Counts wrong tokens for all clients together: behind a proxy they share an address, and a guesser has many."""

    def __init__(self) -> None:
        self._refused = 0
        self._counted_until = 0.0

    async def delay(self, client: str | None) -> None:
        """Called before each 401 is sent. Waits if there have been too many in this minute."""
        if time.monotonic() > self._counted_until:
            self._refused, self._counted_until = 0, time.monotonic() + 60
        self._refused += 1
        if self._refused == FREE_A_MINUTE + 1:
            log.warning("many wrong tokens; their answers are slowed down", client=client)
        if self._refused > FREE_A_MINUTE:
            await asyncio.sleep(WAIT)
