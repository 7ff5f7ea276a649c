"""Finds rows for an operator, and changes those that no instance has claimed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa

from bridge.message import Message
from bridge.store import counts, rows
from bridge.store.database import Database
from bridge.store.enqueue import FAILED
from bridge.store.schema import among, audit, id_list, in_queue, in_state, is_live, is_ready, messages, now, word
from bridge.store.verdict import Verdict

m = messages
PIECE = 5000  # rows changed in one transaction, so that the rules never wait long
State = Literal["backlog", "retry", "dead", "live", "any"]
_STATES: dict[str, sa.ColumnElement[bool]] = {
    "backlog": m.c.state == word("ready"),
    "retry": in_state("retry"),
    "dead": in_state("dead"),
    "live": is_live(),
    "any": sa.true(),
}
_DETAILS = [
    m.c[name]
    for name in (
        "id",
        "queue",
        "state",
        "claim",
        "created_at",
        "due_at",
        "attempts",
        "rule",
        "error",
        "failed_at",
        "detail",
        "history",
    )
]


@dataclass(frozen=True)
class Selection:
    """Rows in a state that meet every condition given."""

    state: State
    queues: Sequence[str] | None = None  # as the store names them
    ids: Sequence[str] = ()  # any of: "row-N", a message's id, or the id at its origin
    search: str | None = None  # one such id, a correlation id, or a part of the error
    error: str | None = None  # a part of the error, in any case
    cause: str | None = None  # a whole group, as `summary` gives it
    since: int | None = None  # failed at or after this time
    limit: int | None = None
    after: int = 0  # the last row of the page before


def _has(column: Any, text: str) -> sa.ColumnElement[bool]:
    one, most = sa.literal_column("1", sa.Integer), sa.literal_column("200", sa.Integer)
    return sa.and_(sa.func.substr(column, one, most) == rows.storable(text)[:200], column == rows.storable(text))


def _named(database: Database, text: str) -> list[sa.ColumnElement[bool]]:
    if row := re.fullmatch(r"row-(\d{1,18})", text):
        return [m.c.id == int(row[1])]
    ways = [_has(m.c.message_id, text), _has(m.c.origin_id, text)]
    if automatic := re.fullmatch(rf"{database.id[:8]}-(\d{{1,18}})", text):
        ways.append(sa.and_(m.c.id == int(automatic[1]), m.c.message_id.is_(None)))
    return ways


def _mentions(text: str) -> sa.ColumnElement[bool]:
    """In the error, or in its group as `summary` shows it."""
    text = rows.storable(text)
    return m.c.error.icontains(text, autoescape=True) | (m.c.cause == text)


def _conditions(selection: Selection) -> list[sa.ColumnElement[bool]]:
    conditions = [_STATES[selection.state]]
    if selection.error:
        conditions.append(_mentions(selection.error))
    if selection.cause:
        conditions.append(m.c.cause == rows.storable(selection.cause))
    if selection.since is not None:
        conditions.append(m.c.failed_at >= selection.since)
    return conditions


def _ids(database: Database, selection: Selection, most: int) -> list[int]:
    """The first rows of the selection. Each way to match is a query of its own, so that each can use its index."""
    conditions = [*_conditions(selection), m.c.id > selection.after]
    with database.connect() as connection:

        def first(ways: list[Any]) -> list[int]:
            return sorted({row for way in ways for row in connection.scalars(way.where(*conditions).limit(most))})[
                :most
            ]

        def looked_up(ways: list[Any]) -> list[int]:
            # Adding "" and 0 keeps the search off the indexes that would only narrow it to the queue.
            here = sa.true() if selection.queues is None else (m.c.queue + word("")).in_(selection.queues)
            if selection.state not in ("retry", "dead"):  # only failed rows have indexes for ids: read through once
                ways = [sa.or_(*ways)]
            return first([sa.select(m.c.id).where(here, way).order_by(m.c.id + 0) for way in ways])

        if selection.ids:
            return looked_up([way for text in selection.ids for way in _named(database, text)])
        if selection.search:
            found = looked_up([*_named(database, selection.search), _has(m.c.correlation_id, selection.search)])
            if found or selection.state == "backlog":
                return found
            conditions.append(_mentions(selection.search))
        queues = counts.queues(connection) if selection.queues is None else selection.queues
        by_id = [
            sa.select(m.c.id).where(in_queue(m.c.queue, queue), kind).order_by(m.c.queue, m.c.id)
            for queue in queues
            for kind in _kinds(selection.state)
        ]
        return first(by_id)


def _kinds(state: State) -> list[sa.ColumnElement[bool]]:
    """The state, split along the indexes."""
    live = [is_ready(), m.c.claim.is_not(None), m.c.due_at.is_not(None)]
    return [sa.true()] if state in ("retry", "dead") else [*live, in_state("dead")] if state == "any" else live


def pieces(database: Database, selection: Selection, size: int) -> Iterator[list[int]]:
    """The selection's row numbers, oldest first."""
    left, after = selection.limit, selection.after
    while left is None or left > 0:
        most = size if left is None else min(size, left)
        ids = _ids(database, Selection(**{**vars(selection), "after": after}), most)
        if ids:
            yield ids
        if len(ids) < most:
            return
        left, after = left and left - len(ids), ids[-1]


def find(database: Database, selection: Selection, body_bytes: int | None = None) -> Iterator[Any]:
    """Rows with `rows.content` and then their details. With `body_bytes`, bodies are cut short; `size` is not."""
    content = rows.content()
    if body_bytes is not None:
        content[0] = sa.type_coerce(sa.func.substr(m.c.body, 1, sa.cast(body_bytes, sa.Integer)), sa.types.NullType())
    size = sa.func.length(sa.cast(m.c.body, sa.LargeBinary)) if database.is_sqlite else sa.func.length(m.c.body)
    for ids in pieces(database, selection, 1000):
        with database.connect() as connection:
            sizes = connection.execute(
                sa.select(m.c.id, sa.func.length(m.c.body)).where(among(m.c.id, id_list(ids))).order_by(m.c.id)
            ).all()
        for run in _runs(sizes if body_bytes is None else [(row, 0) for row, _ in sizes]):
            with database.connect() as connection:
                select = sa.select(*content, *_DETAILS, size.label("size")).where(among(m.c.id, id_list(run)))
                found = connection.execute(select.order_by(m.c.id)).all()
            yield from found


def _runs(sizes: Sequence[Any]) -> Iterator[list[int]]:
    """Row numbers in runs whose bodies fit in memory together."""
    run, total = [], 0
    for row, size in sizes:
        run.append(row)
        total += size or 0
        if total > 2**24:
            yield run
            run, total = [], 0
    if run:
        yield run


def summary(database: Database, selection: Selection) -> list[Any]:
    """Rows of (queue, rule, cause, total) for retries or dead letters, the largest group first."""
    groups = (m.c.queue, m.c.rule, m.c.cause)
    select = sa.select(*groups, sa.func.count().label("total")).where(*_conditions(selection))
    if selection.queues is not None:
        select = select.where(m.c.queue.in_(selection.queues))
    if selection.ids or selection.search:
        select = select.where(among(m.c.id, id_list(row for ids in pieces(database, selection, PIECE) for row in ids)))
    with database.connect() as connection:
        found = connection.execute(select.group_by(m.c.state, *groups)).all()
    return sorted(found, key=lambda group: -group.total)[: selection.limit]


def last_row(database: Database) -> int:
    with database.connect() as connection:
        return connection.scalar(sa.select(sa.func.max(m.c.id))) or 0


def record(connection: sa.Connection, who: str, action: str, subject: str, total: int, entry: int | None = None) -> int:
    """Notes who did what. Given the `entry` that it returned, brings that one's total up to date."""
    values = {"who": rows.storable(who), "action": action, "subject": rows.storable(subject)[:1000], "total": total}
    change = sa.update(audit).where(audit.c.id == entry) if entry else sa.insert(audit)
    return int(connection.execute(change.values(at=now, **values).returning(audit.c.id)).scalar_one())


def _free(state: State, ids: Sequence[int]) -> sa.ColumnElement[bool]:
    # Adding "" keeps the search on the primary key.
    states = {"backlog": ["ready"], "live": ["ready", "retry"], "any": ["ready", "retry", "dead"]}.get(state, [state])
    return sa.and_(among(m.c.id, id_list(ids)), (m.c.state + word("")).in_(states), m.c.claim.is_(None))


def delete(connection: sa.Connection, state: State, ids: Sequence[int]) -> list[str]:
    """This and the next three return the queue of each row that they changed."""
    return list(connection.scalars(sa.delete(m).where(_free(state, ids)).returning(m.c.queue)))


def replay(
    connection: sa.Connection, ids: Sequence[int], waits: Sequence[int] | None = None, edit: Message | None = None
) -> list[str]:
    """Dead letters become ready, with their attempts and clocks reset. `waits` are milliseconds, one for each."""
    values: dict[str, Any] = {"state": "ready", "attempts": 0, "crashes": 0, "created_at": now}
    if edit:
        # Other content is another message, to the destination's receipts and to a service's idempotency keys.
        values |= dict(zip(rows.COLUMNS[:8], rows.encode("", edit), strict=False), fingerprint=None)
    update = sa.update(m).where(_free("dead", ids)).values(values).returning(m.c.id, m.c.queue)
    won = {row.id: row.queue for row in connection.execute(update)}
    if waits and won:
        spread = [{"row": row, "wait": wait} for row, wait in zip(ids, waits, strict=True) if row in won]
        connection.execute(sa.update(m).where(m.c.id == sa.bindparam("row")).values(due_at=FAILED["due_at"]), spread)
    return list(won.values())


def retry_now(connection: sa.Connection, ids: Sequence[int]) -> list[str]:
    return list(connection.scalars(sa.update(m).where(_free("retry", ids)).values(due_at=None).returning(m.c.queue)))


def reject(connection: sa.Connection, ids: Sequence[int], who: str) -> list[str]:
    """Retries become dead letters."""
    past = sa.select(m.c.id, m.c.queue, m.c.rule, m.c.error, m.c.detail, m.c.attempts, m.c.fingerprint, m.c.history)
    found = connection.execute(past.where(_free("retry", ids)).with_for_update()).all()
    changes = [
        {"row": row.id}
        | Verdict(row.rule, f"rejected by {who}; last error: {row.error}", None, row.detail, row.attempts).columns(
            row.fingerprint, row.history
        )
        for row in found
    ]
    if changes:
        connection.execute(sa.update(m).where(m.c.id == sa.bindparam("row")).values(**FAILED), changes)
    return [row.queue for row in found]
