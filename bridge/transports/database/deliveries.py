"""Claimed rows as deliveries, with what their past means for this try."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from bridge.contracts import Delivery
from bridge.errors import Reject
from bridge.message import Failure, Message, Origin, from_millis
from bridge.store import rows
from bridge.store.claims import CRASHES, CREATED_AT, FINGERPRINT, HISTORY, ID, PARAMETERS, ClaimedRow
from bridge.store.failures import MAX_CRASHES, read_history

_NO_PAST = ClaimedRow(0, 0, 0, 0, None, None, None, None, None)
_USUAL_LENGTH = HISTORY + 1


@dataclass(frozen=True)
class ReadOptions:
    """Which rows a source reads, and for what kind of rule."""

    queue: str
    label: str  # for `Origin.queue`
    dead: bool = False
    in_store: bool = True
    in_order: bool = False  # the rule relies on the order of claims
    runs_code: bool = False  # a message can crash the rule
    shows_failure: bool = False  # a task is told why the last try failed; a copy stays as it was


def past_of(delivery: Delivery) -> ClaimedRow:
    return ClaimedRow(*delivery.handle[ID:]) if isinstance(delivery.handle, sa.Row) else _NO_PAST


def fingerprint_of(delivery: Delivery) -> bytes:
    """What a row keeps so that a destination still knows the delivery: its key, and then any former identity."""
    return delivery.key + (delivery.former_identity or "").encode(errors="replace")


def last_kind(history: str | None) -> str | None:
    """How the last try ended."""
    tries = read_history(history)
    return str(tries[-1]["kind"]) if tries else None


def is_suspect(row: Any) -> bool:
    """Was it in work when an instance died? A task process that dies is known by its message, and needs no search."""
    return bool(row[CRASHES]) and last_kind(row[HISTORY]) != "crashed"


def to_deliveries(claimed: Sequence[Any], reading: ReadOptions, database_id: str) -> list[Delivery]:
    deliveries = []
    for row in claimed:
        message, error = rows.decode(row)
        if message.origin is None:
            message.origin = Origin(reading.label, message.id, reading.queue)
        size = len(message.body or b"") + len(row[PARAMETERS] or "")
        delivery = Delivery(message, row, size, f"{database_id} {row[ID]} {row[CREATED_AT]}", error)
        if row[CRASHES] or row[HISTORY] or len(row) > _USUAL_LENGTH:
            try:
                _recall_past(delivery, ClaimedRow(*row[ID:]), reading, database_id)
            except (ValueError, TypeError, ArithmeticError) as cause:
                delivery.error = Reject(f"the row's record of earlier tries cannot be read: {cause}")
        if (fingerprint := row[FINGERPRINT]) and type(fingerprint) is bytes and not reading.dead:
            delivery.fingerprint = fingerprint[:16]
            delivery.former_identity = fingerprint[16:].decode(errors="replace") or None
        deliveries.append(delivery)
    return deliveries


def failure_of(past: ClaimedRow) -> Failure | None:
    if past.error is None or past.failed_at is None:
        return None
    return Failure(past.rule or "", past.error, past.attempts, from_millis(past.failed_at))


def _recall_past(delivery: Delivery, past: ClaimedRow, reading: ReadOptions, database_id: str) -> None:
    message = delivery.message
    delivery.crashes, delivery.was_blamed = past.crashes, last_kind(past.history) == "unavailable"
    if reading.dead:
        message.failure = failure_of(past)
        _lift_expiry(message)
        return
    if past.due_at and not past.attempts:  # when it falls due, that becomes its `created_at`; its identity must stay
        delivery.identity = f"{database_id} {past.id} {max(past.created_at, past.due_at)}"
    message.attempt = past.attempts + 1
    if past.attempts and reading.shows_failure and message.failure is None:
        message.failure = failure_of(past)
    if past.history and not past.attempts:  # replayed: the operator has overruled both limits
        message.hops = 0
        _lift_expiry(message)
    if past.crashes and reading.runs_code:
        delivery.alone = True
        if past.crashes >= MAX_CRASHES:
            delivery.error = Reject(f"poison: the daemon died {past.crashes} times while it worked on this message")


def _lift_expiry(message: Message) -> None:
    if message.expires_at and message.expires_at.timestamp() <= time.time():
        message.expires_at = None
