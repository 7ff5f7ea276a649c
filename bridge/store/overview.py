"""Reads what instances have recorded: their states, counters, reports and alerts, and what operators did."""

from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from bridge.store.database import Database
from bridge.store.schema import (
    alerts,
    audit,
    counters,
    instances,
    messages,
    now,
    reports,
    rules,
    samples,
    workers,
)

i, w = instances, workers


def _all(database: Database, select: sa.Select[Any]) -> list[Any]:
    with database.connect() as connection:
        return list(connection.execute(select))


def clock(database: Database) -> int:
    return int(_all(database, sa.select(now))[0][0])


def instances_seen(database: Database) -> list[Any]:
    """Newest first."""
    return _all(database, sa.select(i, (i.c.lease_until < now).label("late")).order_by(i.c.seen_at.desc()))


def worker_states(database: Database, tokens: Collection[str]) -> list[Any]:
    return _all(database, sa.select(w).where(w.c.instance.in_(tokens)))


_IN_TROUBLE = sa.select(w.c.rule, w.c.reason).where(
    w.c.instance == i.c.id,
    i.c.ended.is_(None),
    w.c.state.in_(["outage", "stalled"]),
    w.c.since <= now - sa.bindparam("millis", type_=sa.BigInteger),
)


def in_trouble(database: Database, seconds: float) -> list[Any]:
    """Rules in an outage, or stalled, for that long."""
    with database.connect() as connection:
        return list(connection.execute(_IN_TROUBLE, {"millis": int(seconds * 1000)}))


def pauses(database: Database) -> dict[str, Any]:
    return {row.name: row for row in _all(database, sa.select(rules).where(rules.c.paused_by.is_not(None)))}


def totals(database: Database) -> dict[str, dict[str, int]]:
    """Counters, by rule or topic and then by name."""
    found: dict[str, dict[str, int]] = {}
    for row in _all(database, sa.select(counters)):
        found.setdefault(row.subject, {})[row.name] = row.value
    return found


def recent_samples(database: Database, minutes: int) -> list[Any]:
    """Rows of (rule, at, delivered, failed): one for each minute in which a rule did anything."""
    return _all(database, sa.select(samples).where(samples.c.at > now - minutes * 60_000).order_by(samples.c.at))


def latest_reports(database: Database, names: Collection[str] | None, limit: int) -> list[Any]:
    select = sa.select(reports).order_by(reports.c.started_at.desc()).limit(limit)
    return _all(database, select if names is None else select.where(reports.c.rule.in_(names)))


def latest_alerts(database: Database, limit: int, *, only_open: bool) -> list[Any]:
    select = sa.select(alerts).order_by(alerts.c.cleared_at.is_not(None), alerts.c.id.desc()).limit(limit)
    return _all(database, select.where(alerts.c.cleared_at.is_(None)) if only_open else select)


def latest_actions(database: Database, limit: int) -> list[Any]:
    return _all(database, sa.select(audit).order_by(audit.c.id.desc()).limit(limit))


def next_due(database: Database, queue: str) -> Any:
    """The row that waits for its time and whose time comes first."""
    m = messages
    select = sa.select(m.c.state, m.c.error, m.c.due_at, m.c.failed_at).where(
        m.c.queue == queue, m.c.due_at.is_not(None)
    )
    return next(iter(_all(database, select.order_by(m.c.due_at).limit(1))), None)
