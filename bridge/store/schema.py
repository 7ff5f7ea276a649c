"""The tables as statements see them. Keys, defaults, indexes and triggers are in the migrations.

Times are milliseconds since 1970, by the database's clock.
"""

from typing import Any

import sqlalchemy as sa
from sqlalchemy import BigInteger, Integer, LargeBinary, Text
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

VERSION = "0004"
VERSION_TABLE = "bridge_version"
CHANNEL = "bridge_messages"
# The tables that every database gets. Only a store gets the others.
QUEUE_TABLES = (VERSION_TABLE, "bridge_store", "bridge_messages", "bridge_receipts", "bridge_instances")


def _table(table: str, /, **columns: Any) -> sa.TableClause:
    return sa.table(f"bridge_{table}", *(sa.column(name, kind) for name, kind in columns.items()))


store = _table("store", id=Text, timed_ids_from=BigInteger)
messages = _table(
    "messages",
    id=BigInteger,
    queue=Text,
    body=LargeBinary,
    parameters=Text,
    group_key=Text,
    message_id=Text,
    correlation_id=Text,
    content_type=Text,
    due_at=BigInteger,  # set only while the row waits for its time
    properties=Text,  # the message's other fields, in its JSON form
    origin_id=Text,  # for searches
    ordering_key=Text,  # stands in for group_key in ordered claims
    created_at=BigInteger,  # starts again when the row is replayed, or when its `due_at` comes
    inserted_at=BigInteger,  # the first `created_at`, once that has changed
    state=Text,  # ready, retry or dead
    claim=Text,  # the instance that works on it
    crashes=Integer,  # tries in a row that ended with the death of a process
    attempts=Integer,
    fingerprint=LargeBinary,  # `Delivery.key`, kept through retries
    rule=Text,
    error=Text,
    cause=Text,  # the error without its numbers, to group by
    detail=Text,
    history=Text,
    failed_at=BigInteger,
)
receipts = _table("receipts", key=LargeBinary, expires_at=BigInteger, content=LargeBinary)
instances = _table(
    "instances",
    id=Text,
    name=Text,
    host=Text,
    machine=Text,
    pid=Integer,
    session=Text,
    started_at=BigInteger,
    seen_at=BigInteger,
    lease_until=BigInteger,
    ended=Text,  # null while it lives, then "stopped" or "lost"
)
rules = _table("rules", name=Text, paused_at=BigInteger, paused_by=Text, holder=Text)
workers = _table(
    "workers", instance=Text, rule=Text, state=Text, since=BigInteger, reason=Text, backlog=BigInteger, held=Integer
)
counters = _table("counters", subject=Text, name=Text, value=BigInteger, updated_at=BigInteger)
samples = _table("samples", rule=Text, at=BigInteger, delivered=BigInteger, failed=BigInteger)
reports = _table(
    "reports",
    id=Text,
    rule=Text,
    instance=Text,
    lease=Text,
    started_at=BigInteger,
    ended_at=BigInteger,
    counts=Text,
    status=Text,
)
census = _table("census", queue=Text, state=Text, total=BigInteger, counted_at=BigInteger)
alerts = _table(
    "alerts",
    id=BigInteger,
    kind=Text,
    subject=Text,
    text=Text,
    total=BigInteger,
    raised_at=BigInteger,
    told_at=BigInteger,
    cleared_at=BigInteger,
)
audit = _table("audit", id=BigInteger, at=BigInteger, who=Text, action=Text, subject=Text, total=BigInteger)

CLOCK = {
    "postgresql": "CAST(floor(date_part('epoch', statement_timestamp()) * 1000) AS BIGINT)",
    "sqlite": "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)",
}


class _Now(FunctionElement[int]):
    type = BigInteger()
    inherit_cache = True


class among(FunctionElement[bool]):
    """among(column, ids): `ids` is one bound value from `id_list`, so the statement is the same for any number."""

    inherit_cache = True


class one_of(FunctionElement[bool]):
    """one_of(column, subquery). Given IN, PostgreSQL may run a locking subquery again, and take more than its LIMIT."""

    inherit_cache = True


@compiles(one_of)
def _compile_one_of(element: one_of, compiler: Any, **options: Any) -> str:
    column, select = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} IN {select}" if compiler.dialect.name == "sqlite" else f"{column} = ANY (ARRAY{select})"


@compiles(_Now)
def _compile_now(element: _Now, compiler: Any, **options: Any) -> str:
    return CLOCK[compiler.dialect.name]


@compiles(among)
def _compile_among(element: among, compiler: Any, **options: Any) -> str:
    column, ids = (compiler.process(clause, **options) for clause in element.clauses)
    if compiler.dialect.name == "sqlite":
        return f"{column} IN (SELECT value FROM json_each('[' || {ids} || ']'))"
    return f"{column} = ANY (CAST(string_to_array({ids}, ',') AS BIGINT[]))"


now = _Now()


def id_list(ids: Any) -> str:
    return ",".join(map(str, ids))


def word(text: str) -> sa.ColumnElement[str]:
    """A constant spelt out in the statement: a partial index is not used for a bound value."""
    return sa.literal_column(f"'{text}'", Text)


def version_of(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    version: str | None = connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}"))
    return version


def upsert(connection: sa.Connection, table: sa.TableClause) -> Any:
    """An INSERT that knows ON CONFLICT."""
    if connection.dialect.name == "sqlite":
        from sqlalchemy.dialects import sqlite

        return sqlite.insert(table)
    from sqlalchemy.dialects import postgresql

    return postgresql.insert(table)


# Conditions on bridge_messages. A queue fills far faster than PostgreSQL's statistics follow, and a partial index that
# was empty then looks free to read whole. So each condition fits one index, or none.
def is_live(table: sa.FromClause = messages) -> sa.ColumnElement[bool]:
    """Fits the index by group."""
    return table.c.state + word("") != word("dead")


def not_dead(table: sa.FromClause = messages) -> sa.ColumnElement[bool]:
    """Fits none."""
    return word("") + table.c.state != word("dead")


def claimed_by(token: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
    """Fits none, so that rows are found by their ids."""
    return sa.func.coalesce(messages.c.claim, word("")) == token


def unclaimed() -> sa.ColumnElement[bool]:
    return claimed_by(word(""))


def is_ready(table: sa.FromClause = messages) -> sa.ColumnElement[bool]:
    return sa.and_(table.c.state != word("dead"), table.c.claim.is_(None), table.c.due_at.is_(None))


def in_state(state: str, table: sa.FromClause = messages) -> sa.ColumnElement[bool]:
    """For "retry" and "dead"."""
    return sa.and_(table.c.state != word("ready"), table.c.state == word(state))


def inserted_at() -> sa.ColumnElement[int]:
    return sa.func.coalesce(messages.c.inserted_at, messages.c.created_at)


def automatic_id() -> sa.ColumnElement[str]:
    """Stands in for a missing id. It holds the row's time, since a restored database uses row numbers again."""
    database = sa.literal_column(f"(SELECT substr(id, 1, 8) FROM {store.name})", Text)
    is_timed = inserted_at() >= sa.literal_column(f"(SELECT timed_ids_from FROM {store.name})")
    time = sa.case((is_timed, word("-") + sa.cast(inserted_at(), Text)), else_=word(""))
    # Not a CASE on IS NULL, which SQLite 3.40 gets wrong in a RETURNING clause.
    return sa.func.coalesce(messages.c.message_id, database + word("-") + sa.cast(messages.c.id, Text) + time)


def order_of(table: sa.FromClause = messages) -> sa.ColumnElement[str]:
    return sa.func.coalesce(table.c.ordering_key, table.c.group_key, word(""))


class in_queue(FunctionElement[bool]):
    """in_queue(column, name), for statements that sort by (queue, id).

    Given an equality, PostgreSQL drops the queue from the sort and may walk the primary key past every other row.
    """

    inherit_cache = True


@compiles(in_queue)
def _compile_in_queue(element: in_queue, compiler: Any, **options: Any) -> str:
    column, name = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} = {name}" if compiler.dialect.name == "sqlite" else f"{column} = ANY (ARRAY[{name}])"


class just(FunctionElement[bool]):
    """As `in_queue`, for a column that is not the first of its index, where PostgreSQL 16 only filters by ANY."""

    inherit_cache = True


@compiles(just)
def _compile_just(element: just, compiler: Any, **options: Any) -> str:
    column, name = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} = {name}" if compiler.dialect.name == "sqlite" else f"{column} BETWEEN {name} AND {name}"
