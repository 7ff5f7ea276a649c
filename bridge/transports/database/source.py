"""Reads the rows of one queue under the instance's lease: its messages, its retries or its dead letters."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from bridge.contracts import Delivery, Source
from bridge.errors import BridgeError, Down, Reject, Unavailable
from bridge.store import counts, ordered
from bridge.store.claims import ID, ClaimRequest, Claims
from bridge.store.failures import FailedAttempt
from bridge.store.lease import Lease
from bridge.store.signals import Waiter
from bridge.transports.database.deliveries import failure_columns, is_suspect, row_ids, to_deliveries
from bridge.transports.database.options import ReadOptions

P = ParamSpec("P")
T = TypeVar("T")
NO_LIMIT = 2**31 - 1
RECONCILE_EVERY = 5.0  # seconds between looks for claims that committed after an error, or came back with a restore
LOOK_BACK = 20_000  # row numbers before the last claim at which the next one starts, since rows commit out of order


class RowSource(Source):
    """Claims the oldest ready rows. With `in_order` it serves a staging worker, and takes waiting retries too."""

    def __init__(self, lease: Lease, options: ReadOptions) -> None:
        self.lease, self.options = lease, options
        self.database, self.queue = lease.database, options.queue
        self.can_skip = not options.in_order
        self.keeps_failures = options.in_store and not options.dead
        self._claims = Claims(self.database, self.queue, "", options.dead)  # `open` gives it the lease's token
        self._claimed: set[int] = set()
        self._may_have_rows = True
        self._in_doubt = False  # the database may hold claims of ours that are not in `_claimed`
        self._has_failed = False  # a statement failed since `open`, and may yet commit
        self._suspect: int | None = None  # the row that runs alone, under the lease's `suspect_lock`
        self._limit = NO_LIMIT  # claims shrink at a suspect, since the rows behind it have to be released again
        self._after, self._rewind_at = 0, 0.0  # claims start after this row, until that time

    def open(self, wake: Callable[[], None]) -> None:
        def on_rows() -> None:
            self._may_have_rows = True
            wake()

        token, self._in_doubt = self.lease.current(), self.lease.inherit(self.queue, self.options.dead)
        self._claims, self._has_failed = Claims(self.database, self.queue, token, self.options.dead), False
        self._reconcile_at = time.monotonic() + RECONCILE_EVERY
        self._may_have_rows, self._rewind_at, self._on_rows = True, 0, on_rows
        self.database.signals.add(self, Waiter(self.queue, self.options.dead, self.options.poll_every, on_rows))

    def check(self) -> None:
        if self.lease.token != self._claims.token:
            raise Down(f"{self.database.url.key}: this instance lost its lease, and its claims with it")
        if self.lease.fault:
            raise Unavailable(self.lease.fault)

    def read(self, count: int, size: int) -> list[Delivery]:
        self.check()
        claimed = self._next_rows(count, size) if self._suspect is None else []
        return to_deliveries(claimed, self.options, self.database.id)

    def span(self) -> tuple[int, int] | None:
        if (first := self._ask(self._claims.nearest, 0, backward=False)) is None:
            return None
        return first, max(first, self._ask(self._claims.nearest, 2**63 - 1, backward=True) or first)

    def read_at(self, number: int, *, backward: bool) -> tuple[int, Delivery] | None:
        row = self._ask(self._claims.nearest, number, backward=backward)
        found = [] if row is None else self._read_row(row)
        return (found[0].handle[ID], found[0]) if found else None

    def _read_row(self, row: int) -> list[Delivery]:
        self._after, self._rewind_at, self._may_have_rows = row - 1, float("inf"), True
        try:
            return self.read(1, 1)
        finally:
            self._rewind_at = 0

    def _next_rows(self, count: int, size: int) -> list[Any]:
        if time.monotonic() > self._reconcile_at:
            self._reconcile_at = time.monotonic() + RECONCILE_EVERY
            if self._ask(self._claims.has_others, self._claimed):
                self._in_doubt = self._may_have_rows = True
        if not self._may_have_rows:
            return []
        self._may_have_rows = False
        if self._in_doubt:
            self._ask(self._release_unknown)
        max_age = int((self.options.max_age or NO_LIMIT) * 1000)
        max_crashes = 0 if self.options.runs_code and self.lease.suspect_lock.locked() else NO_LIMIT
        request = ClaimRequest(self.queue, self._claims.token, min(count, self._limit), size, max_age, max_crashes)
        claimed, known = self._ask(self._claim, request), len(self._claimed)
        self._claimed.update(row[ID] for row in claimed)
        if len(self._claimed) < known + len(claimed):  # acknowledging the old delivery would delete the new row
            raise Down(f"{self.database.url.key}: a row in work was claimed again; the database may have been restored")
        self._may_have_rows |= bool(claimed)
        return self._isolate_suspect(claimed) if self.options.runs_code and claimed else claimed

    def _claim(self, request: ClaimRequest) -> list[Any]:
        if self.options.in_order:
            return ordered.claim_to_stage(self.database, request)
        # Deleted rows stay in an index until a vacuum, so only one claim a second starts at the very front.
        if time.monotonic() > self._rewind_at:
            self._after, self._rewind_at = 0, time.monotonic() + 1
        if claimed := self._claims.claim_oldest(request._replace(after=self._after)):
            self._after = claimed[0][ID] - LOOK_BACK
        elif self._after > 0:
            self._after, self._may_have_rows = 0, True
        return claimed

    def _isolate_suspect(self, claimed: list[Any]) -> list[Any]:
        """A row that was in work when an instance died runs with no other, so that the next death points at it."""
        keep = next((at for at, row in enumerate(claimed) if is_suspect(row)), None)
        self._limit = min(self._limit * 2, NO_LIMIT) if keep is None else 1
        if keep == 0 and self.lease.suspect_lock.acquire(blocking=False):
            keep, self._suspect = 1, claimed[0][ID]
        if keep is not None:
            self._release([row[ID] for row in claimed[keep:]])
        return claimed[:keep]

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        self._ask(self._claims.finish, ids := row_ids(deliveries), self.lease.renewed_at)
        self._forget(ids)

    def release(self, deliveries: Sequence[Delivery]) -> None:
        with suppress(Unavailable):  # then they are released with the next claim
            self._release(row_ids(deliveries))

    def _release(self, ids: Sequence[int]) -> None:
        self._forget(ids)
        if ids:
            self._may_have_rows, self._rewind_at = True, 0
            self._ask(self._claims.release, ids)

    def clear_suspicion(self, deliveries: Sequence[Delivery]) -> None:
        if self._suspect is not None and self._suspect in row_ids(deliveries):
            self._ask(self._claims.clear_crashes, [self._suspect])
            self._suspect = None
            self.lease.suspect_lock.release()

    def record_failures(self, failed: Sequence[tuple[Delivery, FailedAttempt]], *, plain: bool = False) -> list[bool]:
        """Changes the rows in place, and tells for each whether it was still ours. `plain` drops their history."""
        changes = [
            (each.handle[ID], failure_columns(each, attempt, with_history=not plain)) for each, attempt in failed
        ]
        try:
            changed = self._claims.fail(changes)
        except Reject:
            raise
        except BridgeError as error:
            raise self._outage(error) from error
        self._forget([row for row, _ in changes])
        self.expect([attempt.wait for _, attempt in failed])
        return changed

    def expect(self, waits: Collection[float | None]) -> None:
        """The queue has got rows that are due in these many seconds. None stands for a dead letter."""
        if None in waits:
            self.database.signals.send([self.queue], dead=True)
        if 0 in waits:
            self._may_have_rows, self._rewind_at = True, 0
        if later := [wait for wait in waits if wait]:
            self.database.signals.on_due(min(later))

    def _forget(self, ids: Sequence[int]) -> None:
        self._claimed.difference_update(ids)
        if self._suspect is not None and self._suspect not in self._claimed:
            self._suspect = None
            self.lease.suspect_lock.release()

    def drained(self) -> bool:
        has_work = self._ask(self._claims.has_work, self.options.soon, ordered=False)
        self._may_have_rows |= has_work
        return not has_work

    def backlog(self) -> int | None:
        """None for a queue in the store, whose rows `status` counts by itself."""
        return None if self.options.in_store else self._ask(counts.of_queue, self.database, self.queue).backlog

    def close(self) -> None:
        self.database.signals.remove(self)
        self.lease.close_source(self.queue, self.options.dead, self._release_all)

    def _release_all(self) -> None:
        self._in_doubt |= self._has_failed or bool(self._claimed)
        self._forget(list(self._claimed))
        if self._in_doubt and not self.lease.fault:
            with suppress(BridgeError):
                self._release_unknown()
        if self._in_doubt:
            self.lease.abandon(self.queue, self.options.dead)

    def _release_unknown(self) -> None:
        released = self._claims.release_others(self._claimed)
        self._in_doubt, self._rewind_at = False, 0
        if released:
            self.database.announce(self.queue)

    def _ask(self, operation: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
        try:
            return operation(*arguments, **options)
        except BridgeError as error:
            raise self._outage(error) from error

    def _outage(self, error: BridgeError) -> Unavailable:
        """Claims outlive a connection, so this is not Down, which would make the worker forget them."""
        self._in_doubt = self._has_failed = self._may_have_rows = True
        return Unavailable(str(error))
