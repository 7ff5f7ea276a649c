"""What instances tell each other through the store: rule states, counters, reports, pauses and who holds a rule."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from bridge.store.database import Database
from bridge.store.dialect import dialect_of
from bridge.store.rows import storable
from bridge.store.schema import counters, instances, now, reports, rules, samples, workers

i, w, r = instances, workers, rules
MINUTE = 60_000


class WorkerState(NamedTuple):
    state: str
    since: int
    reason: str | None = None
    backlog: int | None = None
    held: int = 0


class DrainReport(NamedTuple):
    id: str
    rule: str
    instance: str
    started_at: int
    ended_at: int
    counts: dict[str, int]
    status: str


def _put(connection: sa.Connection, table: sa.TableClause, key: Sequence[str], rows: list[dict[str, Any]]) -> None:
    if rows:
        insert = dialect_of(connection).upsert(table)
        changed = {name: insert.excluded[name] for name in rows[0] if name not in key}
        connection.execute(insert.on_conflict_do_update(index_elements=key, set_=changed), rows)


def count(connection: sa.Connection, amounts: Mapping[tuple[str, str], int]) -> None:
    """Adds to counters, by (subject, name)."""
    if amounts:
        insert = dialect_of(connection).upsert(counters).values(updated_at=now)
        total = {"value": counters.c.value + insert.excluded.value, "updated_at": now}
        rows = [
            {"subject": subject, "name": name, "value": value} for (subject, name), value in sorted(amounts.items())
        ]
        connection.execute(insert.on_conflict_do_update(index_elements=["subject", "name"], set_=total), rows)


def publish(
    database: Database,
    token: str,
    states: Mapping[str, WorkerState | None],
    amounts: Mapping[tuple[str, str], int],
    drains: Iterable[DrainReport],
) -> None:
    """One transaction for all that changed in an instance since the last call. None removes a rule's state."""
    with database.transaction(reserved=True) as connection:
        told = [
            {"instance": token, "rule": rule, **state._asdict(), "reason": state.reason and storable(state.reason)}
            for rule, state in states.items()
            if state
        ]
        _put(connection, w, ["instance", "rule"], told)
        if removed := [rule for rule, state in states.items() if not state]:
            connection.execute(sa.delete(w).where(w.c.instance == token, w.c.rule.in_(removed)))
        count(connection, amounts)
        _sample(connection, amounts)
        rows = [{**drain._asdict(), "lease": token, "counts": json.dumps(drain.counts)} for drain in drains]
        _put(connection, reports, ["id"], rows)


def _sample(connection: sa.Connection, amounts: Mapping[tuple[str, str], int]) -> None:
    rows = [
        {
            "rule": rule,
            "delivered": amounts.get((rule, "delivered"), 0),
            "failed": amounts.get((rule, "retried"), 0) + amounts.get((rule, "dead"), 0),
        }
        for rule in sorted({rule for rule, _ in amounts})
    ]
    if rows:
        insert = dialect_of(connection).upsert(samples).values(at=now - now % MINUTE)
        totals = {name: samples.c[name] + insert.excluded[name] for name in ("delivered", "failed")}
        connection.execute(insert.on_conflict_do_update(index_elements=["at", "rule"], set_=totals), rows)


class Control(NamedTuple):
    rule: str
    paused_by: str | None
    holder: str | None
    holder_name: str | None
    holder_seen_at: int | None


_CONTROLS = (
    sa.select(r.c.name, r.c.paused_by, i.c.id, i.c.name, i.c.seen_at)
    .select_from(r.outerjoin(i, (i.c.id == r.c.holder) & i.c.ended.is_(None)))
    .where(r.c.paused_by.is_not(None) | r.c.holder.is_not(None))
)


def controls(database: Database) -> dict[str, Control]:
    """The rules that are paused or held."""
    with database.connect(reserved=True) as connection:
        return {row[0]: Control(*row) for row in connection.execute(_CONTROLS)}


def sharers(database: Database, names: Iterable[str], token: str) -> dict[str, int]:
    """How many other instances are at work on each of these rules."""
    active = sa.and_(
        w.c.instance == i.c.id, i.c.id != token, i.c.ended.is_(None), w.c.state.in_(["running", "stalled"])
    )
    select = sa.select(w.c.rule, sa.func.count()).where(active, w.c.rule.in_(names)).group_by(w.c.rule)
    with database.connect(reserved=True) as connection:
        return {rule: total for rule, total in connection.execute(select)}  # noqa: C416


def hold(database: Database, token: str, rule: str) -> bool:
    """Makes this instance the one that runs the rule, unless another is."""
    with database.write(reserved=True) as connection:
        insert = dialect_of(connection).upsert(r).values(name=rule, holder=token)
        # After a restore, the holder can be a lease that has no row in the store.
        is_free = r.c.holder.is_(None) | r.c.holder.not_in(sa.select(i.c.id).where(i.c.ended.is_(None)))
        take = insert.on_conflict_do_update(index_elements=["name"], set_={"holder": token}, where=is_free)
        return connection.scalar(take.returning(r.c.name)) is not None


def let_go(database: Database, token: str, rule: str) -> None:
    with database.write(reserved=True) as connection:
        connection.execute(sa.update(r).where(r.c.name == rule, r.c.holder == token).values(holder=None))


def set_paused(connection: sa.Connection, rule: str, by: str | None) -> None:
    """Pauses the rule, or with None resumes it."""
    values = {"paused_by": by, "paused_at": by and now}
    insert = dialect_of(connection).upsert(r).values(name=rule, **values)
    changes = r.c.paused_by.is_(None) if by else None
    connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_=values, where=changes))


def paused_rules(connection: sa.Connection) -> dict[str, str]:
    """Who paused each rule that is paused."""
    return {name: by for name, by in connection.execute(sa.select(r.c.name, r.c.paused_by)) if by}


def rules_after_crash(database: Database) -> set[str]:
    """Rules that an instance was running when it died, where none has since stopped in good order."""
    with database.connect(reserved=True) as connection:
        runs = connection.execute(
            sa.select(w.c.rule, i.c.ended, sa.func.max(i.c.seen_at))
            .where(w.c.instance == i.c.id)
            .group_by(w.c.rule, i.c.ended)
        ).all()
    stopped = {rule: at for rule, ended, at in runs if ended == "stopped"}
    return {rule for rule, ended, at in runs if ended == "lost" and at >= stopped.get(rule, 0)}
