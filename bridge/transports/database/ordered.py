"""Sources that give a group's next row only once the one before it is settled."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from bridge.contracts import Delivery
from bridge.errors import Unavailable
from bridge.store import claims, ordered
from bridge.store.claims import ID, ClaimRequest
from bridge.store.failures import FailedAttempt
from bridge.store.ordered import RuleQueues
from bridge.transports.database.grouping import Grouping
from bridge.transports.database.source import RowSource

FINISH_WITHIN = 0.02  # seconds that a finished row waits to be deleted together with the next ones


class StagingSource(RowSource):
    """For the intake of an ordered rule. It also gives the rows that wait for their time, in their place."""

    def claim(self, request: ClaimRequest) -> list[Any]:
        return ordered.claim_to_stage(self.database, request)


@dataclass(kw_only=True)
class _Ordered(RowSource):
    """Reads one of the rule's two `queues`. A row of the queue itself waits for the staged rows of its group."""

    queues: RuleQueues
    grouping: Grouping | None = None

    def _forget(self, ids: Sequence[int]) -> None:
        super()._forget(ids)
        self._hinted = True  # those behind them are free now

    def drained(self) -> bool:
        """Ready rows may stand behind a retry, so only a claim can tell."""
        with self._asking(), self.database.connect() as connection:
            if claims.has_work(connection, self.queue, dead=False, soon=self.soon, ordered=True):
                return False
        self.rewind()
        while self._hinted:
            if claimed := self._next_rows(1, 1):
                self._release([row[ID] for row in claimed])
                return False
        return not self.lease.alone.locked()

    def rewind(self) -> None:
        self._hinted = True


class GroupSource(_Ordered):
    """Many groups at once, one row of each, going round them in turn."""

    _start = ""
    _found = False
    _scanned = 0  # groups passed since the last find
    _must_regroup = True

    def open(self, wake: Callable[[], None]) -> None:
        super().open(wake)
        self._must_regroup = True

    @property
    def can_skip(self) -> bool:
        return True

    def _take_row(self, row: int) -> list[Delivery]:
        """Gives the head of that row's group in its place, or else of the next group that is free."""
        with self._asking():
            group = ordered.group_of(self.database, row)
        start, self._start, self._hinted = self._start, group or "", True
        try:
            return self.read(1, 1)
        finally:
            self._start, self._hinted, self._found = start, True, True

    def rewind(self) -> None:
        self._start, self._hinted = "", True

    def claim(self, request: ClaimRequest) -> list[Any]:
        if self._must_regroup and self.grouping:
            self._must_regroup = ordered.regroup(self.database, self.queues, self.grouping.key_of_row)
            if self._must_regroup:
                return self._come_again()
        groups = request.count + 64 + min(self._scanned, 5000)  # hurry through long runs of groups that wait
        from_the_top = not self._start
        claimed, following, self._must_regroup = ordered.claim_groups(
            self.database, request, self.queues, self._start, groups
        )
        if self._must_regroup:
            return self._come_again()
        self._start = following or ""
        self._scanned = 0 if claimed or following is None else self._scanned + groups
        # Rest only after a whole round that began after the last find.
        if from_the_top:
            self._found = False
        self._found |= bool(claimed)
        if following is not None or self._found:
            self._come_again()
        return claimed

    def _come_again(self) -> list[Any]:
        if self._reader:
            self._reader.wake()
        return []

    def _forget(self, ids: Sequence[int]) -> None:
        super()._forget(ids)
        self._found = True


class SingleGroupSource(_Ordered):
    """One group. Claims a run of rows, and gives them out one by one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._run: deque[Any] = deque()
        self._out = False
        self._finished: list[int] = []
        self._finish_at = 0.0

    def read(self, count: int, size: int) -> list[Delivery]:
        if self._finished and time.monotonic() > self._finish_at:
            self._flush()
        return super().read(0 if self._out else count, size)

    def _next_rows(self, count: int, size: int) -> list[Any]:
        if not self._run:
            self._run.extend(super()._next_rows(count, size))
        self._out = bool(self._run)
        return [self._run.popleft()] if self._run else []

    def claim(self, request: ClaimRequest) -> list[Any]:
        return ordered.claim_run(self.database, request, self.queues)

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        self._finished += [delivery.handle[ID] for delivery in deliveries]
        if not self._run or time.monotonic() > self._finish_at:
            self._flush()
        self._out = False

    def _flush(self) -> None:
        if self._finished:
            self._finish(self._finished)
        self._finished, self._finish_at = [], time.monotonic() + FINISH_WITHIN

    def record_failures(self, failed: Sequence[tuple[Delivery, FailedAttempt]], *, plain: bool = False) -> list[bool]:
        self._flush()
        changed = super().record_failures(failed, plain=plain)
        with suppress(Unavailable):  # then they are released with the next claim
            self._release([])
        return changed

    def release(self, deliveries: Sequence[Delivery]) -> None:
        with suppress(Unavailable):
            self._flush()
        super().release(deliveries)

    def _release(self, ids: Sequence[int]) -> None:
        """The rest of the run goes back too."""
        behind = [row[ID] for row in self._run]
        self._run.clear()
        self._out = False
        super()._release([*ids, *behind])

    def close(self) -> None:
        with suppress(Unavailable):
            self._flush()
        self._run.clear()
        self._out, self._finished = False, []
        super().close()
