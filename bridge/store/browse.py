"""Finds rows for an operator, and changes those that no instance has claimed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import sqlalchemy as sa

from bridge.message import Message
from bridge.store import counts, rows
from bridge.store.database import Database
from bridge.store.enqueue import FAILED
from bridge.store.failures import FailedAttempt
from bridge.store.schema import (
    among,
    audit,
    automatic_id,
    byte_length,
    id_list,
    in_state,
    inserted_at,
    is_ready,
    messages,
    now,
    sorted_equal,
    unclaimed,
    word,
)

m = messages
PIECE = 5000  # rows changed in one transaction, so that the rules never wait long
WINDOW = 40_000  # rows that one page reads through where no index helps
State = Literal["backlog", "retry", "dead", "live", "any"]
_STATES = {
    "backlog": ["ready"],
    "retry": ["retry"],
    "dead": ["dead"],
    "live": ["ready", "retry"],
    "any": ["ready", "retry", "dead"],
}
_BACKLOG = [is_ready(), m.c.claim.is_not(None), sa.and_(m.c.state == word("ready"), m.c.due_at.is_not(None))]
_KINDS = {  # for each state, conditions that cover its rows between them, and that each have an index
    "backlog": _BACKLOG,
    "retry": [in_state("retry")],
    "dead": [in_state("dead")],
    "live": [*_BACKLOG, in_state("retry")],
    "any": [*_BACKLOG, in_state("retry"), in_state("dead")],
}
_DETAILS = [
    *(m.c.id, m.c.queue, m.c.state, m.c.claim, m.c.created_at, m.c.due_at),
    *(m.c.attempts, m.c.rule, m.c.error, m.c.failed_at, m.c.detail, m.c.history),
]


@dataclass(frozen=True)
class Selection:
    """Rows in a state that meet every condition given."""

    state: State
    queues: Sequence[str] | None = None  # as the store names them
    ids: Sequence[str] = ()  # any of: "row-N", a message's id, or the id at its origin
    search: str | None = None  # one such id, or a correlation id
    error: str | None = None  # a part of the error, in any case
    cause: str | None = None  # with `rule`, a whole group as `summary` gives it
    rule: str | None = None  # the rule in which they failed
    since: int | None = None  # failed at or after this time
    until: int | None = None  # came in, and last failed, no later than this
    limit: int | None = None
    after: int = 0  # the last row of the page before


def _has(column: Any, text: str) -> sa.ColumnElement[bool]:
    """column = text, written for the indexes of ids, which hold only the first 200 characters."""
    one, most = sa.literal_column("1", sa.Integer), sa.literal_column("200", sa.Integer)
    start = sa.func.substr(column, one, most) == sa.func.substr(rows.storable(text), one, most)
    # Given a plain `column = text`, SQLite would replace the column by the text inside substr too, and miss the index.
    return sa.and_(start, column.is_not(None), column + word("") == rows.storable(text))


def _named(database: Database, text: str) -> list[sa.ColumnElement[bool]]:
    if row := re.fullmatch(r"row-(\d{1,18})", text):
        return [m.c.id == int(row[1])]
    ways = [_has(m.c.message_id, text), _has(m.c.origin_id, text)]
    if automatic := re.fullmatch(rf"{database.id[:8]}-(\d{{1,18}})(-\d+)?", text):
        ways.append(sa.and_(m.c.id == int(automatic[1]), automatic_id() == text))
    return ways


def _mentions(text: str) -> sa.ColumnElement[bool]:
    """The text is part of the row's error, or is its whole cause as `summary` shows that."""
    text = rows.storable(text)
    return m.c.error.icontains(text, autoescape=True) | (m.c.cause == text)


def _ways(database: Database, selection: Selection) -> list[sa.ColumnElement[bool]]:
    """The conditions of which a row must meet one to match the selection's ids, or its search."""
    if selection.search and not selection.ids:
        return [*_named(database, selection.search), _has(m.c.correlation_id, selection.search)]
    return [way for text in selection.ids for way in _named(database, text)]


def _is_in(state: State) -> sa.ColumnElement[bool]:
    """Admits no index, so that the planner finds the rows by a condition that narrows them further."""
    return (m.c.state + word("")).in_(_STATES[state])


def _conditions(selection: Selection) -> list[sa.ColumnElement[bool]]:
    conditions = []
    if selection.error:
        conditions.append(_mentions(selection.error))
    for column, text in ((m.c.cause, selection.cause), (m.c.rule, selection.rule)):
        if text is not None:
            conditions.append(column == rows.storable(text))
    if selection.since is not None:
        conditions.append(m.c.failed_at >= selection.since)
    if selection.until is not None:
        conditions += [m.c.created_at <= selection.until, sa.func.coalesce(m.c.failed_at, 0) <= selection.until]
    return conditions


def _is_lookup(selection: Selection) -> bool:
    """Are the rows found by id, and not by a walk? Only failed rows have indexes of ids, to keep inserts fast."""
    return bool(selection.ids or (selection.search and selection.state in ("retry", "dead")))


def _walks(connection: sa.Connection, selection: Selection) -> list[sa.Select[Any]]:
    """Queries that each walk one range of an index in the order of row numbers. Together they cover the selection."""

    def along(column: Any, value: str, *fixed: sa.ColumnElement[bool]) -> sa.Select[Any]:
        select = sa.select(m.c.id).where(*fixed, sorted_equal(column, value), m.c.id > selection.after)
        return select.order_by(column, m.c.id)

    queues = counts.queues(connection) if selection.queues is None else selection.queues
    if _is_group(selection):
        group = in_state(selection.state), m.c.rule == rows.storable(selection.rule or "")
        return [along(m.c.cause, rows.storable(selection.cause or ""), *group, m.c.queue == name) for name in queues]
    return [along(m.c.queue, name, kind) for name in queues for kind in _KINDS[selection.state]]


def _is_group(selection: Selection) -> bool:
    return selection.state in ("retry", "dead") and None not in (selection.cause, selection.rule)


def _filters(database: Database, selection: Selection) -> list[sa.ColumnElement[bool]]:
    """What a walk leaves to be checked row by row."""
    conditions = _conditions(replace(selection, cause=None, rule=None) if _is_group(selection) else selection)
    if selection.state == "backlog":  # a retry that is due is among the ready rows too
        conditions.append(_is_in("backlog"))
    return [*conditions, sa.or_(*_ways(database, selection))] if selection.search else conditions


def _ids(database: Database, selection: Selection, most: int, edge: int | None = None) -> list[int]:
    """The first rows of the selection. Each way to match is a query of its own, so that each can use its index."""
    with database.connect() as connection:
        if _is_lookup(selection):
            # Adding "" and 0 keeps the search off the indexes that would only narrow it to the queue.
            here = sa.true() if selection.queues is None else (m.c.queue + word("")).in_(selection.queues)
            conditions = [here, _is_in(selection.state), *_conditions(selection), m.c.id + 0 > selection.after]
            ways = _ways(database, selection)
            if selection.state in ("retry", "dead"):
                conditions.append(m.c.state != word("ready"))
            else:  # no index helps, so one pass over the rows tests every way
                ways = [sa.or_(*ways)]
            selects = [sa.select(m.c.id).where(way, *conditions).order_by(m.c.id + 0) for way in ways]
        else:
            conditions = _filters(database, selection) + ([m.c.id <= edge] if edge else [])
            selects = [walk.where(*conditions) for walk in _walks(connection, selection)]
        return sorted({row for select in selects for row in connection.scalars(select.limit(most))})[:most]


def page(database: Database, selection: Selection, size: int) -> tuple[list[int], int | None]:
    """Up to `size` rows, in bounded time, and the `after` that goes on from there unless the end is reached."""
    edge = None
    if not _is_lookup(selection):
        with database.connect() as connection:
            walks = _walks(connection, selection)
            long = [walk for walk in walks if connection.scalar(walk.offset(WINDOW // len(walks)).limit(1))]
            edges = (connection.scalar(walk.offset(WINDOW // len(long)).limit(1)) for walk in long)
            edge = min(filter(None, edges), default=None)
    ids = _ids(database, selection, size + 1, edge)
    return ids[:size], ids[size - 1] if len(ids) > size else edge


def count(database: Database, selection: Selection) -> int:
    if _is_lookup(selection) or selection.limit or selection.state in ("live", "any"):
        return sum(map(len, pieces(database, selection, 10 * PIECE)))
    with database.connect() as connection:
        walks = [walk.where(*_filters(database, selection)) for walk in _walks(connection, selection)]
        return sum(connection.scalar(walk.with_only_columns(sa.func.count()).order_by(None)) or 0 for walk in walks)


def pieces(database: Database, selection: Selection, size: int) -> Iterator[list[int]]:
    """The selection's row numbers, oldest first."""
    left, after = selection.limit, selection.after
    while left is None or left > 0:
        most = size if left is None else min(size, left)
        ids = _ids(database, replace(selection, after=after), most)
        if ids:
            yield ids
        if len(ids) < most:
            return
        left, after = left and left - len(ids), ids[-1]


def find(database: Database, selection: Selection, body_bytes: int | None = None) -> Iterator[Any]:
    for ids in pieces(database, selection, 1000):
        yield from read(database, ids, body_bytes)


def read(database: Database, ids: Sequence[int], body_bytes: int | None, *, skim: bool = False) -> Iterator[Any]:
    """Rows with `rows.content` and then their details. With `body_bytes`, bodies are cut short; `size` is not.

    With `skim`, bodies over 1 MiB are left out, since a database may read a whole value to give its start.
    """
    content = rows.content()
    size = byte_length(m.c.body)
    if body_bytes is not None:
        start = sa.func.substr(m.c.body, 1, sa.cast(body_bytes, sa.Integer))
        body = sa.case((size <= body_bytes, m.c.body), (size <= 2**20 if skim else sa.true(), start))
        content[0] = sa.type_coerce(body, sa.types.NullType())
    runs = [ids]
    if body_bytes is None:
        with database.connect() as connection:
            sizes = sa.select(m.c.id, sa.func.length(m.c.body)).where(among(m.c.id, id_list(ids))).order_by(m.c.id)
            runs = list(_runs(connection.execute(sizes).all()))
    for run in runs:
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
    select = sa.select(*groups, sa.func.count().label("total")).where(
        in_state(selection.state), *_conditions(selection)
    )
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
    return sa.and_(among(m.c.id, id_list(ids)), _is_in(state), unclaimed())


def delete(connection: sa.Connection, state: State, ids: Sequence[int]) -> list[str]:
    """This function, `replay`, `retry_now` and `reject` return the queue of each row that they changed."""
    return list(connection.scalars(sa.delete(m).where(_free(state, ids)).returning(m.c.queue)))


def replay(
    connection: sa.Connection, ids: Sequence[int], waits: Sequence[int] | None = None, edit: Message | None = None
) -> list[str]:
    """Dead letters become ready, with their attempts and clocks reset. `waits` are milliseconds, one for each."""
    values: dict[str, Any] = {"state": "ready", "attempts": 0, "crashes": 0, "created_at": now}
    values["inserted_at"] = inserted_at()
    if edit:
        # Other content is another message, to the destination's receipts and to a service's idempotency keys.
        values |= dict(zip(rows.COLUMNS[:9], rows.encode("", edit), strict=False), fingerprint=None)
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
    changes = []
    for row in found:
        attempt = FailedAttempt(row.rule, f"rejected by {who}; last error: {row.error}", None, row.detail, row.attempts)
        changes.append({"row": row.id} | attempt.columns(row.fingerprint, row.history))
    if changes:
        connection.execute(sa.update(m).where(m.c.id == sa.bindparam("row")).values(**FAILED), changes)
    return [row.queue for row in found]
