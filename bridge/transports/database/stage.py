"""Writes a rule's messages to the store before it works on them, where they need the store's order or its clocks."""

import time
from typing import Any

import sqlalchemy as sa

from bridge.contracts import Delivery
from bridge.store import counts, enqueue, rows
from bridge.store.database import Database
from bridge.transports.database.deliveries import past_of
from bridge.transports.database.destination import RowDestination
from bridge.transports.database.options import Grouping

_PAST = "state", "cause", "attempts", "due_at", "rule", "error", "detail", "failed_at", "history"
_NO_PAST = "ready", None, 0, None, None, None, None, None, None


class StagingDestination(RowDestination):
    """A staged row keeps its delivery's key, so a database queue gets one copy even of a message that was staged twice.

    A row that was a retry, or that waits for its time, stays so.
    """

    # Whatever goes wrong with a message makes it a dead letter at once, since a retry would lose its place.
    unstorable, refusal = (Exception,), "cannot be staged: {0}: {1}"

    def __init__(self, database: Database, queue: str, keep: float, limit: int, grouping: Grouping | None) -> None:
        super().__init__(database, queue, keep)
        self.limit, self.grouping = limit, grouping
        self._added = self._full_at = 0  # going by the last count, `limit` is reached when the two meet
        self._count_at = 0.0

    def room(self, exact: bool) -> int:
        """How many more messages may be staged now. Unless `exact`, a 0 may be out of date. Raises BridgeError."""
        if self._added >= self._full_at and ((started := time.monotonic()) > self._count_at or exact):
            self._full_at = self._added + self.limit - counts.live_up_to(self.database, self.queue, self.limit)
            self._count_at = started + 20 * (time.monotonic() - started)  # counting takes a twentieth of the time
        return max(0, self._full_at - self._added)

    def encode(self, delivery: Delivery) -> tuple[Any, bytes | None]:
        message, past = delivery.message, past_of(delivery)
        row = rows.encode(self.queue, message, self.grouping.key(message) if self.grouping else None)
        delivery.receipt = enqueue.receipt_of(self.queue, delivery)
        row += (delivery.key if delivery.receipt else None,)
        if message.attempt != 1 or past.due_at is not None:
            state, cause = "retry" if past.attempts else "ready", past.error and rows.cause_of(past.error)
            row += (state, cause, *(getattr(past, name) for name in _PAST[2:]))
        return row, delivery.receipt

    def insert(self, connection: sa.Connection, encoded: list[Any]) -> set[str]:
        short = len(rows.COLUMNS) + 1
        if any(len(row) > short for row in encoded):
            whole = [row if len(row) > short else row + _NO_PAST for row in encoded]
            enqueue.add(connection, whole, "fingerprint", *_PAST)
        else:
            enqueue.add(connection, encoded, "fingerprint")
        return {self.queue}

    def commit(self, batch: list[Delivery]) -> list[bool]:
        new = super().commit(batch)
        self._added += sum(new)  # only after the commit: a count in between may see them twice, but cannot miss them
        return new
