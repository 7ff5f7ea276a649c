"""Sources that give a group's next row only once the one before it is settled."""

import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from bridge.contracts import Delivery
from bridge.errors import Unavailable
from bridge.store import ordered
from bridge.store.claims import ID, ClaimRequest
from bridge.store.failures import FailedAttempt
from bridge.store.lease import Lease
from bridge.store.ordered import RuleQueues
from bridge.transports.database.options import ReadOptions
from bridge.transports.database.source import RowSource

FINISH_WITHIN = 0.02  # seconds that a finished row waits to be deleted together with the next ones


class OrderedSource(RowSource):
    """Reads one of the rule's two `queues`. A row of the queue itself waits for the staged rows of its group."""

    _start = ""  # the group at which the next claim begins

    def __init__(self, lease: Lease, options: ReadOptions, queues: RuleQueues) -> None:
        super().__init__(lease, options)
        self.queues = queues
        self.can_skip = options.grouping is not None

    def _forget(self, ids: Sequence[int]) -> None:
        super()._forget(ids)
        self._may_have_rows = True  # those behind them are free now

    def drained(self) -> bool:
        """Ready rows may stand behind a retry, so only a claim can tell."""
        if self._ask(self._claims.has_work, self.options.soon, ordered=True):
            return False
        self._start, self._may_have_rows = "", True
        while self._may_have_rows:
            if claimed := self._next_rows(1, 1):
                self._release([row[ID] for row in claimed])
                return False
        return not self.lease.suspect_lock.locked()


class GroupSource(OrderedSource):
    """Gives the first row of many groups at once. It goes round the groups in the order of their keys."""

    _must_go_round = False  # a row was claimed or settled during this round, so the next may find more
    _scanned = 0  # how many groups it has passed since the last find
    _must_regroup = True  # there may be staged rows that an earlier config grouped

    def _read_row(self, row: int) -> list[Delivery]:
        """Gives the first row of that row's group in its place, or else that of the next group that is free."""
        group = self._ask(ordered.group_of, self.database, row)
        start, self._start, self._may_have_rows = self._start, group or "", True
        try:
            return self.read(1, 1)
        finally:
            self._start, self._may_have_rows, self._must_go_round = start, True, True

    def _claim(self, request: ClaimRequest) -> list[Any]:
        if self._must_regroup and (grouping := self.options.grouping):
            self._must_regroup = ordered.regroup(self.database, self.queues, grouping.key_of_row)
        groups = request.count + 64 + min(self._scanned, 5000)  # ever longer steps through groups that are all busy
        if not self._must_regroup:
            found = ordered.claim_groups(self.database, request, self.queues, self._start, groups)
            claimed, following, self._must_regroup = found
        if self._must_regroup:
            self._on_rows()
            return []
        self._must_go_round = bool(claimed or (self._start and self._must_go_round))
        self._start = following or ""
        self._scanned = 0 if claimed or following is None else self._scanned + groups
        if following is not None or self._must_go_round:
            self._on_rows()
        return claimed

    def _forget(self, ids: Sequence[int]) -> None:
        super()._forget(ids)
        self._must_go_round = True

    def close(self) -> None:
        self._must_regroup = True
        super().close()


class SingleGroupSource(OrderedSource):
    """For a queue that is all one group. Claims a run of rows, and gives them out one by one."""

    def __init__(self, lease: Lease, options: ReadOptions, queues: RuleQueues) -> None:
        super().__init__(lease, options, queues)
        self._run: deque[Any] = deque()
        self._is_one_out = False
        self._finished: list[Delivery] = []  # acknowledged, and not yet deleted
        self._finish_at = 0.0

    def check(self) -> None:
        if self._finished and time.monotonic() > self._finish_at:
            self._flush()
        super().check()

    def read(self, count: int, size: int) -> list[Delivery]:
        if not self._is_one_out:
            return super().read(count, size)
        self.check()
        return []

    def _next_rows(self, count: int, size: int) -> list[Any]:
        self._run = self._run or deque(super()._next_rows(count, size))
        self._is_one_out = bool(self._run)
        return [self._run.popleft()] if self._run else []

    def _claim(self, request: ClaimRequest) -> list[Any]:
        return ordered.claim_run(self.database, request, self.queues)

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        self._finished += deliveries
        if not self._run or time.monotonic() > self._finish_at:
            self._flush()
        self._is_one_out = False

    def _flush(self) -> None:
        if self._finished:
            super().ack(self._finished)
        self._finished, self._finish_at = [], time.monotonic() + FINISH_WITHIN

    def record_failures(self, failed: Sequence[tuple[Delivery, FailedAttempt]], *, plain: bool = False) -> list[bool]:
        self._flush()
        changed = super().record_failures(failed, plain=plain)
        super().release([])  # the rest of the run must wait behind a retry
        return changed

    def release(self, deliveries: Sequence[Delivery]) -> None:
        with suppress(Unavailable):
            self._flush()
        super().release(deliveries)

    def _release(self, ids: Sequence[int]) -> None:
        """The rest of the run goes back too."""
        behind, self._run, self._is_one_out = self._run, deque(), False
        super()._release([*ids, *(row[ID] for row in behind)])

    def _release_all(self) -> None:
        with suppress(Unavailable):
            self._flush()
        self._run, self._is_one_out, self._finished = deque(), False, []
        super()._release_all()
