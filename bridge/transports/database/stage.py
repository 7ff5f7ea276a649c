"""Writes the messages that a rule takes into the store before it works on them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bridge.contracts import Delivery
from bridge.errors import BridgeError, Reject
from bridge.message import Message
from bridge.store import counts, enqueue, rows
from bridge.store.database import Database
from bridge.transports.database.deliveries import past_of
from bridge.transports.database.destination import RowDestination
from bridge.transports.database.grouping import Grouping

_PAST = "state", "cause", "attempts", "due_at", "rule", "error", "detail", "failed_at", "history"
_NO_PAST = "ready", None, 0, None, None, None, None, None, None


class StagingDestination(RowDestination):
    """Where a rule's intake puts messages that need the store's order or clocks. Takes none while it holds `limit`.

    A staged row keeps its delivery's key, so a database queue gets one copy even of a message that was staged twice.
    A row that was a retry, or waits for its time, stays so.
    """

    def __init__(self, database: Database, queue: str, keep: float, limit: int, grouping: Grouping | None) -> None:
        super().__init__(database, queue, keep)
        self.limit = limit
        self.grouping = grouping
        self._counted = limit  # so that the first look counts
        self._added = self._added_at_count = 0
        self._count_at = 0.0

    def encode(self, message: Message) -> Any:
        return rows.encode(self.queue, message, self.grouping.key(message) if self.grouping else None)

    def _prepare(self, delivery: Delivery) -> tuple[Any, bytes | None]:
        with _as_refusal():
            row, delivery.receipt = super()._prepare(delivery)
            return ((*row, delivery.key if delivery.receipt else None), _past(delivery)), delivery.receipt

    def insert(self, connection: Any, encoded: list[Any]) -> set[str]:
        if any(past for _, past in encoded):
            whole = [(*row, *(past or _NO_PAST)) for row, past in encoded]
            enqueue.add(self.database, connection, whole, "fingerprint", *_PAST)
        else:
            enqueue.add(self.database, connection, [row for row, _ in encoded], "fingerprint")
        return {self.queue}

    def commit(self, batch: list[Delivery]) -> list[bool]:
        with _as_refusal():
            new = super().commit(batch)
        self._added += sum(new)  # after the commit: a count in between may see them twice, but cannot miss them
        return new

    def room(self) -> int:
        """How many more messages it takes now. Raises BridgeError."""
        if self._room() <= 0 and (started := time.monotonic()) > self._count_at:
            self._added_at_count = self._added
            self._counted = counts.live_up_to(self.database, self.queue, self.limit)
            self._count_at = started + 20 * (time.monotonic() - started)
        return max(0, self._room())

    def _room(self) -> int:
        return self.limit - self._counted - (self._added - self._added_at_count)


@contextmanager
def _as_refusal() -> Iterator[None]:
    """A message that cannot be staged becomes a dead letter at once, since a retry would lose its place in the line."""
    try:
        yield
    except BridgeError:
        raise
    except Exception as error:
        raise Reject(f"cannot be staged: {type(error).__name__}: {error}") from error


def _past(delivery: Delivery) -> tuple[Any, ...] | None:
    """The values for `_PAST`, if the delivery is a retry or waits for its time."""
    past = past_of(delivery)
    if delivery.message.attempt == 1 and past.due_at is None:
        return None
    state, cause = "retry" if past.attempts else "ready", past.error and rows.cause_of(past.error)
    return state, cause, *(getattr(past, name) for name in _PAST[2:])
