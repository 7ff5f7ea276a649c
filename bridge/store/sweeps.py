"""Removes or gives up on what has grown too old, a bounded piece at a time."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from bridge.store import progress, upgrade
from bridge.store.database import Database
from bridge.store.enqueue import FAILED
from bridge.store.failures import FailedAttempt
from bridge.store.schema import (
    alerts,
    among,
    audit,
    counters,
    id_list,
    in_state,
    instances,
    is_ready,
    messages,
    not_dead,
    now,
    one_of,
    receipts,
    reports,
    rules,
    samples,
    sorted_equal,
    unclaimed,
    workers,
)

m = messages
PIECE = 2000
MAX_REPORTS = 200_000
MAX_LEASES = 1000
DAY = 86_400_000
_FREE = sa.and_(not_dead(), unclaimed())
_EXPIRE = sa.update(m).where(m.c.id == sa.bindparam("row"), _FREE).values(**FAILED)


def _front(condition: Any) -> sa.Select[Any]:
    # Row numbers rise with time, so only the first `most` rows need to be looked at, and no index of times is needed.
    select = sa.select(m.c.id, m.c.created_at).where(
        sorted_equal(m.c.queue, sa.bindparam("queue_name", type_=sa.Text)), condition
    )
    front = select.order_by(m.c.queue, m.c.id).limit(sa.bindparam("most", type_=sa.Integer)).subquery()
    return sa.select(front.c.id).where(front.c.created_at <= now - sa.bindparam("age", type_=sa.BigInteger))


_OLD = sa.union(_front(is_ready()), _front(sa.and_(in_state("retry"), m.c.claim.is_(None))))


def expire(database: Database, queue: str, age: float, rule: str, error: str, *, discard: bool) -> int:
    """Makes dead letters of the unclaimed rows older than `age` seconds, or deletes them. Returns how many."""
    total = 0
    while True:
        with database.connect() as connection:
            old = connection.scalars(
                _OLD, {"queue_name": queue, "age": int(age * 1000), "most": PIECE if total else 50}
            ).all()
        if not old:
            return total
        with database.transaction() as connection:
            chosen = sa.and_(among(m.c.id, id_list(old)), _FREE)
            past = sa.select(m.c.id, m.c.attempts, m.c.error, m.c.detail, m.c.fingerprint, m.c.history).where(chosen)
            found = connection.execute(past.with_for_update(skip_locked=True)).all()
            if not found:
                return total
            if discard:
                connection.execute(sa.delete(m).where(among(m.c.id, id_list(row.id for row in found))))
            else:
                connection.execute(_EXPIRE, [{"row": row.id, **_expired(row, rule, error)} for row in found])
            progress.count(connection, {(rule or queue, "dropped" if discard else "dead"): len(found)})
        total += len(found)
        database.signals.send([queue])  # for an ordered rule, the rows behind them are free now
        database.signals.send([queue], dead=True)


def _expired(row: Any, rule: str, error: str) -> dict[str, Any]:
    error += f"; last error: {row.error}" if row.attempts else ""
    return FailedAttempt(rule, error, None, row.detail, row.attempts, kind="expired").columns(
        row.fingerprint, row.history
    )


def _prune(database: Database, table: sa.TableClause, key: str, condition: Any) -> None:
    piece = sa.select(table.c[key]).where(condition).limit(5 * PIECE).with_for_update(skip_locked=True).correlate(None)
    delete = sa.delete(table).where(one_of(table.c[key], piece.scalar_subquery()))
    while True:
        with database.write() as connection:
            if connection.execute(delete).rowcount < 5 * PIECE:
                return


def vacuum(database: Database) -> None:
    database.dialect.vacuum(database.connect)


def prune_receipts(database: Database) -> None:
    _prune(database, receipts, "key", receipts.c.expires_at < now)


def _delete_ended_leases(keep: float) -> sa.Delete:
    # The number is limited too, since a service may restart all day long.
    recent = sa.select(instances.c.id).order_by(instances.c.seen_at.desc()).limit(MAX_LEASES).correlate(None)
    is_old = instances.c.seen_at < now - int(keep * 1000)
    return sa.delete(instances).where(instances.c.ended.is_not(None), is_old | instances.c.id.not_in(recent))


def prune_leases(database: Database, keep: float) -> None:
    """For a database that only holds queues. A store, even another config's, is left to its own `prune_records`."""
    with database.write() as connection:
        if not upgrade.has_store(connection):
            connection.execute(_delete_ended_leases(keep))


def prune_records(database: Database, keep: float, subjects: Sequence[str]) -> None:
    """`subjects` are the rules and topics of the config, whose counters stay however long they are unchanged."""
    old = now - int(keep * 1000)
    newest_first = sa.select(reports.c.started_at).order_by(reports.c.started_at.desc())
    _prune(database, reports, "id", sa.and_(reports.c.started_at < old, reports.c.ended_at < old))
    _prune(
        database,
        reports,
        "id",
        reports.c.started_at < newest_first.offset(MAX_REPORTS).limit(1).correlate(None).scalar_subquery(),
    )
    with database.write() as connection:
        for statement in (
            _delete_ended_leases(keep),
            sa.delete(workers).where(workers.c.instance.not_in(sa.select(instances.c.id))),
            sa.delete(samples).where(samples.c.at < now - DAY),
            sa.delete(alerts).where(alerts.c.cleared_at < old),
            sa.delete(audit).where(audit.c.at < old, audit.c.at < now - 365 * DAY),
            sa.delete(rules).where(rules.c.paused_by.is_(None), rules.c.holder.is_(None)),
            sa.delete(counters).where(
                counters.c.updated_at < old,
                counters.c.subject.not_in(subjects),
                counters.c.subject.not_in(sa.select(workers.c.rule)),
            ),
        ):
            connection.execute(statement)
