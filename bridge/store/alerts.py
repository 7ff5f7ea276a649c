"""One open alert for each kind and subject, however many messages or instances it concerns."""

from collections.abc import Container, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from bridge.common.display import plural
from bridge.message import Message, from_millis
from bridge.store import enqueue, rows
from bridge.store.database import Database
from bridge.store.schema import alerts, now

a = alerts
_OPEN = sa.select(a, now.label("now")).where(a.c.cleared_at.is_(None))
_SKIPPED = sa.and_(a.c.kind == "skipped", a.c.cleared_at.is_(None))


class Condition(NamedTuple):
    kind: str  # dead, overdue, outage, orphaned or skipped
    subject: str
    text: str
    total: int = 0


def _changes(
    connection: sa.Connection, conditions: Sequence[Condition], queues: Container[str], repeat: float
) -> list[tuple[str, Condition, Any]]:
    """What must change, each as a status, the condition and its open alert. An empty status is not worth telling."""
    standing = {(row.kind, row.subject): row for row in connection.execute(_OPEN)}
    changes: list[tuple[str, Condition, Any]] = []
    for key, condition in {condition[:2]: condition for condition in conditions}.items():
        row = standing.pop(key, None)
        if row is None:
            changes.append(("raised", condition, row))
        elif condition.total > row.total and row.now - row.told_at >= repeat * 1000:
            changes.append(("worse", condition, row))
        elif condition.total < row.total:
            changes.append(("", condition, row))
    for (kind, subject), row in standing.items():
        if kind == "skipped":
            if row.told_at is None:
                changes.append(("raised", Condition(kind, subject, row.text, row.total), row))
        elif kind != "overdue" or subject in queues or row.now - row.told_at > 86_400_000:
            # An overdue queue that this config lacks may be another config's, so its alert is left for a day.
            changes.append(("cleared", Condition(kind, subject, f"cleared: {row.text}"), row))
    return changes


def reconcile(
    database: Database, conditions: Sequence[Condition], queues: Container[str], repeat: float, to: str | None
) -> list[tuple[str, Condition]]:
    """Makes the open alerts match `conditions`. Each one raised, worse or cleared is posted to `to` and returned."""
    with database.connect() as connection:
        if not _changes(connection, conditions, queues, repeat):
            return []
    told = []
    with database.transaction() as connection:
        database.lock(connection, "alerts")
        for status, condition, row in _changes(connection, conditions, queues, repeat):
            if row is None:
                connection.execute(sa.insert(a).values(**condition._asdict(), raised_at=now, told_at=now))
            else:
                values: dict[str, Any] = {
                    "text": condition.text,
                    "total": condition.total,
                    "told_at": now if status else row.told_at,
                }
                connection.execute(
                    sa.update(a).where(a.c.id == row.id).values({"cleared_at": now} if status == "cleared" else values)
                )
            if status:
                told.append((status, condition))
                if to:
                    since = from_millis(row.raised_at) if row else datetime.now(UTC)
                    enqueue.add(connection, [rows.encode(to, _message(status, condition, since))])
    database.signals.send([to] if to else [])
    return told


def note_skipped(database: Database, connection: sa.Connection, rule: str, count: int, reason: str) -> None:
    """Records in the caller's transaction that a rule's source discarded messages that the rule had not read.

    No later event can show that this is mended, so the alert stays open until an operator dismisses it.
    """
    database.lock(connection, "alerts")
    before = connection.execute(sa.select(a.c.id, a.c.total).where(_SKIPPED, a.c.subject == rule)).first()
    total = count + (before.total if before else 0)
    text = f"{rule} skipped {plural(total, 'message') if total else 'messages'}: {reason}"
    text += f"; `queue-bridge dismiss {rule}` clears this alert"
    values = {"text": rows.storable(text), "total": total, "told_at": None}  # `reconcile` posts an alert that is untold
    if before:
        connection.execute(sa.update(a).where(a.c.id == before.id).values(values))
    else:
        connection.execute(sa.insert(a).values(kind="skipped", subject=rule, raised_at=now, **values))


def rename_skipped(connection: sa.Connection, old: str, new: str) -> None:
    """Lets the alert about skipped messages follow a rule to its new name."""
    if not connection.scalar(sa.select(sa.exists().where(_SKIPPED, a.c.subject == new))):
        text = sa.func.replace(a.c.text, f"dismiss {old}`", f"dismiss {new}`")
        connection.execute(sa.update(a).where(_SKIPPED, a.c.subject == old).values(subject=new, text=text))


def dismiss(connection: sa.Connection, rule: str) -> int | None:
    """Clears a rule's alert about skipped messages. Returns their number, or None if there was no such alert."""
    clear = sa.update(a).where(_SKIPPED, a.c.subject == rule).values(cleared_at=now)
    total: int | None = connection.scalar(clear.returning(a.c.total))
    return total


def _message(status: str, condition: Condition, since: datetime) -> Message:
    parameters = {"alert": condition.kind, "status": status, "subject": condition.subject}
    body = msgspec.json.encode({**parameters, "text": condition.text, "count": condition.total, "since": since})
    return Message(body, parameters, type="bridge.alert", content_type="application/json", is_text=True)
