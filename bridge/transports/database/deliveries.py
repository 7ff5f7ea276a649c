"""Turns claimed rows into deliveries, with what their earlier tries mean for this one."""

import time
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from bridge.contracts import Delivery
from bridge.errors import Reject
from bridge.message import Failure, Origin, from_millis
from bridge.store import rows
from bridge.store.claims import CRASHES, CREATED_AT, FINGERPRINT, HISTORY, ID, PARAMETERS, ClaimedRow
from bridge.store.failures import MAX_CRASHES, FailedAttempt, read_history
from bridge.transports.database.options import ReadOptions

_NO_PAST = ClaimedRow(0, 0, 0, 0, None, None, None, None, None)


def row_ids(deliveries: Sequence[Delivery]) -> list[int]:
    return [delivery.handle[ID] for delivery in deliveries]


def past_of(delivery: Delivery) -> ClaimedRow:
    return ClaimedRow(*delivery.handle[ID:]) if isinstance(delivery.handle, sa.Row) else _NO_PAST


def fingerprint_of(delivery: Delivery) -> bytes:
    """What a row keeps so that a destination still knows the delivery: its key, and then any former identity."""
    return delivery.key + (delivery.former_identity or "").encode(errors="replace")


def failure_columns(delivery: Delivery, attempt: FailedAttempt, *, with_history: bool = True) -> dict[str, Any]:
    return attempt.columns(fingerprint_of(delivery), past_of(delivery).history if with_history else None)


def _last_kind(history: str | None) -> str | None:
    """How the last try ended."""
    return str(tries[-1]["kind"]) if (tries := read_history(history)) else None


def is_suspect(row: Any) -> bool:
    """Was it in work when an instance died? If only a task's process died, it is known which message it had."""
    return bool(row[CRASHES]) and _last_kind(row[HISTORY]) != "crashed"


def to_deliveries(claimed: Sequence[Any], options: ReadOptions, database_id: str) -> list[Delivery]:
    deliveries = []
    for row in claimed:
        message, error = rows.decode(row)
        if message.origin is None:
            message.origin = Origin(options.label, message.id, options.queue)
        size = len(message.body or b"") + len(row[PARAMETERS] or "")
        delivery = Delivery(message, row, size, f"{database_id} {row[ID]} {row[CREATED_AT]}", error)
        if row[CRASHES] or row[HISTORY] or len(row) > HISTORY + 1:  # a row that is claimed to be staged is longer
            try:
                _apply_past(delivery, ClaimedRow(*row[ID:]), options, database_id)
            except (ValueError, TypeError, ArithmeticError) as cause:
                delivery.error = Reject(f"the row's record of earlier tries cannot be read: {cause}")
        if (fingerprint := row[FINGERPRINT]) and type(fingerprint) is bytes and not options.dead:
            delivery.fingerprint = fingerprint[:16]
            delivery.former_identity = fingerprint[16:].decode(errors="replace") or None
        deliveries.append(delivery)
    return deliveries


def _failure_of(past: ClaimedRow) -> Failure | None:
    if past.error is None or past.failed_at is None:
        return None
    return Failure(past.rule or "", past.error, past.attempts, from_millis(past.failed_at))


def _apply_past(delivery: Delivery, past: ClaimedRow, options: ReadOptions, database_id: str) -> None:
    message, is_replayed = delivery.message, past.history and not past.attempts
    delivery.crashes, delivery.was_blamed = past.crashes, _last_kind(past.history) == "unavailable"
    if (options.dead or is_replayed) and message.expires_at and message.expires_at.timestamp() <= time.time():
        message.expires_at = None  # or it would become a dead letter again at once
    if options.dead:
        message.failure = _failure_of(past)
        return
    if past.due_at and not past.attempts:  # its due time will become its `created_at`, and its identity must not change
        delivery.identity = f"{database_id} {past.id} {max(past.created_at, past.due_at)}"
    message.attempt = past.attempts + 1
    if past.attempts and options.shows_failure and message.failure is None:
        message.failure = _failure_of(past)
    if is_replayed:  # the operator has overruled the limit on hops too
        message.hops = 0
    if past.crashes and options.runs_code:
        delivery.alone = True
        if past.crashes >= MAX_CRASHES:
            delivery.error = Reject(f"poison: the daemon died {past.crashes} times while it worked on this message")
