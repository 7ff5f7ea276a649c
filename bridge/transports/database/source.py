"""Reads the rows of one queue under the instance's lease: its messages, its retries or its dead letters."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import inf
from typing import Any

from bridge.contracts import Delivery, Source
from bridge.errors import BridgeError, Down, Reject, Unavailable
from bridge.store import claims, counts
from bridge.store.claims import ID, ClaimRequest
from bridge.store.failures import FailedAttempt
from bridge.store.lease import Lease
from bridge.store.signals import Waiter
from bridge.transports.database.deliveries import ReadOptions, fingerprint_of, is_suspect, past_of, to_deliveries

NO_LIMIT = 2**31 - 1
LAST_ROW = 2**63 - 1
# Seconds between looks for claims that we do not know of. A claim whose connection broke can commit late, and a
# restore brings back old ones.
RECONCILE_EVERY = 5.0
LOOK_BACK = 20_000  # ids; a row can commit after later ones


@dataclass
class RowSource(Source):
    """Claims the oldest ready rows, in any number at once. Subclasses claim in order."""

    lease: Lease
    reading: ReadOptions
    poll: float = 1.0
    max_age: float | None = None  # older rows are left for the sweep that expires them
    soon: float = 0.0  # a row due within this time still counts as work left

    def __post_init__(self) -> None:
        self.database = self.lease.database
        self.queue = self.reading.queue
        self._reader: Waiter | None = None
        self._token: str | None = None
        self._mine: set[int] = set()
        self._hinted = True
        self._in_doubt = False  # a statement failed, so the database may hold claims that we never heard of
        self._has_doubted = False  # since it was opened
        self._doubt_at = 0.0
        self._suspect: int | None = None
        self._limit = NO_LIMIT
        self._after, self._rewind_at = 0, 0.0

    def open(self, wake: Callable[[], None]) -> None:
        self._token = self.lease.current()
        self._in_doubt = self.lease.inherit(self.queue, self.reading.dead)
        self._has_doubted, self._doubt_at = False, time.monotonic() + RECONCILE_EVERY

        def hint() -> None:
            self._hinted = True
            wake()

        self._hinted, self._rewind_at = True, 0
        self._reader = Waiter(self.queue, self.reading.dead, self.poll, hint)
        self.database.signals.add(self._reader)
        self.database.signals.on_due(0)

    def check(self) -> None:
        self.read(0, 0)

    def read(self, count: int, size: int) -> list[Delivery]:
        if self.lease.token != self._token:
            raise Down(f"{self.database.url.key}: this instance lost its lease, and its claims with it")
        if self.lease.fault:
            raise Unavailable(self.lease.fault)
        if not count or self._suspect is not None:
            return []
        return to_deliveries(self._next_rows(count, size), self.reading, self.database.id)

    @property
    def can_skip(self) -> bool:
        """May `read_at` give a row ahead of those in front of it?"""
        return not self.reading.in_order

    def span(self) -> tuple[int, int] | None:
        """The numbers of the first and the last row that could be claimed, if there is one."""
        first = self._nearest(0, backward=False)
        return None if first is None else (first, max(first, self._nearest(LAST_ROW, backward=True) or first))

    def read_at(self, number: int, *, backward: bool) -> tuple[int, Delivery] | None:
        """The one free row that is nearest to this number on that side, whatever is in front of it."""
        found = self._nearest(number, backward=backward)
        return next(((each.handle[ID], each) for each in ([] if found is None else self._take_row(found))), None)

    def _take_row(self, row: int) -> list[Delivery]:
        self._after, self._rewind_at, self._hinted = row - 1, inf, True
        try:
            return self.read(1, 1)
        finally:
            self._rewind_at = 0

    def _nearest(self, row: int, *, backward: bool) -> int | None:
        with self._asking(), self.database.connect() as connection:
            return claims.nearest(connection, self.queue, row, backward=backward, dead=self.reading.dead)

    def _next_rows(self, count: int, size: int) -> list[Any]:
        if time.monotonic() > self._doubt_at:
            self._doubt_at = time.monotonic() + RECONCILE_EVERY
            with self._asking() as token, self.database.connect() as connection:
                if claims.has_others(connection, token, self.queue, self._mine, dead=self.reading.dead):
                    self._in_doubt = self._hinted = True
        if not self._hinted:
            return []
        self._hinted = False
        with self._asking() as token:
            if self._in_doubt:
                self._release_all_but(self._mine)
            max_age = int((self.max_age or NO_LIMIT) * 1000)
            max_crashes = 0 if self.reading.runs_code and self.lease.alone.locked() else NO_LIMIT
            claimed = self.claim(ClaimRequest(self.queue, token, min(count, self._limit), size, max_age, max_crashes))
        known = len(self._mine)
        self._mine.update(row[ID] for row in claimed)
        if len(self._mine) < known + len(claimed):  # acknowledging the old delivery would delete the new row
            raise Down(f"{self.database.url.key}: a row in work was claimed again; the database may have been restored")
        self._hinted |= bool(claimed)
        return self._isolate(claimed) if self.reading.runs_code and claimed else claimed

    def claim(self, request: ClaimRequest) -> list[Any]:
        # Deleted rows linger in PostgreSQL's index until a vacuum, so most claims start close behind the last one.
        if time.monotonic() > self._rewind_at:
            self._after, self._rewind_at = 0, time.monotonic() + 1
        with self.database.write() as connection:
            claimed = claims.claim_oldest(connection, request._replace(after=self._after), dead=self.reading.dead)
        if claimed and not self.reading.in_order:
            self._after = claimed[0][ID] - LOOK_BACK
        elif self._after > 0:
            self._after, self._hinted = 0, True
        return claimed

    def _isolate(self, claimed: list[Any]) -> list[Any]:
        """A row that was in work when an instance died runs with no other, so that the next death points at it."""
        first = next((at for at, row in enumerate(claimed) if is_suspect(row)), None)
        if first is None:
            self._limit = min(self._limit * 2, NO_LIMIT)
            return claimed
        keep, self._limit = first, 1
        if first == 0 and self.lease.alone.acquire(blocking=False):
            keep, self._suspect = 1, claimed[0][ID]
        self._release([row[ID] for row in claimed[keep:]])
        return claimed[:keep]

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        self._finish([delivery.handle[ID] for delivery in deliveries])

    def _finish(self, ids: Sequence[int]) -> None:
        with self._asking() as token, self.database.write() as connection:
            claims.finish(connection, token, self.queue, ids)
        self._forget(ids)

    def release(self, deliveries: Sequence[Delivery]) -> None:
        with suppress(Unavailable):  # then they are released with the next claim
            self._release([delivery.handle[ID] for delivery in deliveries])

    def _release(self, ids: Sequence[int]) -> None:
        self._forget(ids)
        if ids:
            self._hinted, self._rewind_at = True, 0
            with self._asking() as token, self.database.write() as connection:
                claims.release(connection, token, self.queue, ids)

    def clear_suspicion(self, deliveries: Sequence[Delivery]) -> None:
        """A suspect among them is cleared, or no other row could be tried beside it."""
        if (row := self._suspect) in [delivery.handle[ID] for delivery in deliveries]:
            with self._asking() as token, self.database.write() as connection:
                claims.clear_crashes(connection, token, self.queue, row or 0)
            self._suspect = None
            self.lease.alone.release()

    @property
    def keeps_failures(self) -> bool:
        return self.reading.in_store and not self.reading.dead

    def record_failures(self, failed: Sequence[tuple[Delivery, FailedAttempt]], *, plain: bool = False) -> list[bool]:
        """Turns rows that this source gave into retries or dead letters, where they are. `plain` drops their history.

        Tells for each whether it was still this instance's. Raises Reject if the database refuses the values.
        """
        changes = [
            (d.handle[ID], v.columns(fingerprint_of(d), None if plain else past_of(d).history)) for d, v in failed
        ]
        with self._asking(passing=Reject) as token, self.database.transaction() as connection:
            changed = claims.fail(connection, token, self.queue, changes)
        self._forget([row for row, _ in changes])
        self.expect([attempt.wait for _, attempt in failed])
        return changed

    def expect(self, waits: Collection[float | None]) -> None:
        """The queue has rows that are due in these many seconds; None stands for a dead letter."""
        if None in waits:
            self.database.signals.send([self.queue], dead=True)
        if 0 in waits:
            self._hinted, self._rewind_at = True, 0
        if later := [wait for wait in waits if wait]:
            self.database.signals.on_due(min(later))

    def _forget(self, ids: Sequence[int]) -> None:
        self._mine.difference_update(ids)
        if self._suspect is not None and self._suspect not in self._mine:
            self._suspect = None
            self.lease.alone.release()

    def drained(self) -> bool:
        with self._asking(), self.database.connect() as connection:
            busy = claims.has_work(connection, self.queue, dead=self.reading.dead, soon=self.soon, ordered=False)
        self._hinted |= busy
        return not busy

    def backlog(self) -> int | None:
        if self.reading.in_store:
            return None  # `status` counts those rows itself
        with self._asking():
            return counts.of_queue(self.database, self.queue).backlog

    def close(self) -> None:
        if self._reader:
            self.database.signals.remove(self._reader)
            self._reader = None
        if self._mine or self._in_doubt or self._has_doubted:
            self._in_doubt = True
            self._forget(list(self._mine))
            if not self.lease.fault:
                with suppress(BridgeError):
                    self._release_all_but(set())
            if self._in_doubt:
                self.lease.abandon(self.queue, self.reading.dead)

    def _release_all_but(self, kept: set[int]) -> None:
        with self.database.write() as connection:
            released = claims.release_others(connection, self._token or "", self.queue, kept, dead=self.reading.dead)
        self._in_doubt, self._rewind_at = False, 0
        if released:
            self.database.announce(self.queue)

    @contextmanager
    def _asking(self, passing: type[BridgeError] | tuple[()] = ()) -> Iterator[str]:
        """Claims outlive a connection, so its loss is no reason for the worker to forget them."""
        try:
            yield self._token or ""
        except passing:
            raise
        except BridgeError as error:
            self._in_doubt = self._has_doubted = self._hinted = True
            raise Unavailable(str(error)) from error
