"""The tables as statements see them. Keys, defaults, indexes and triggers are in the migrations.

Times are milliseconds since 1970, by the database's clock.
"""

from typing import Any

import sqlalchemy as sa
from sqlalchemy import BigInteger, Integer, LargeBinary, Text
from sqlalchemy.sql.functions import FunctionElement

VERSION = "0004"
VERSION_TABLE = "bridge_version"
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
    origin_id=Text,  # the message's id at its origin, copied out of `properties` for searches
    ordering_key=Text,  # if set, ordered claims go by this and not by group_key
    created_at=BigInteger,  # starts again when the row is replayed, or when its `due_at` comes
    inserted_at=BigInteger,  # the first `created_at`, once that has changed
    state=Text,  # ready, retry or dead
    claim=Text,  # the token of the lease under which an instance works on it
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

# The SQL of `now`, by dialect. It stands here because the released migrations import it for a column's default.
CLOCK = {
    "postgresql": "CAST(floor(date_part('epoch', statement_timestamp()) * 1000) AS BIGINT)",
    "sqlite": "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)",
}


# postgres.py and sqlite.py each give the SQL of the next six constructs.


class Now(FunctionElement[int]):
    type = BigInteger()
    inherit_cache = True


class byte_length(FunctionElement[int]):
    """byte_length(column) is the size of a value in bytes, whatever a producer has stored there."""

    type = Integer()
    inherit_cache = True


class among(FunctionElement[bool]):
    """among(column, ids) means `column IN ids`.

    `ids` is one bound value from `id_list`, so the statement, and with it its plan, is the same for any number of ids.
    """

    inherit_cache = True


class one_of(FunctionElement[bool]):
    """one_of(column, subquery) means `column IN subquery`, and runs the subquery exactly once."""

    inherit_cache = True


class in_queue(FunctionElement[bool]):
    """in_queue(column, name) means `column = name`, for a statement with ORDER BY queue, id.

    It makes the planner take that order from an index that starts with (queue, id), and not from the primary key.
    """

    inherit_cache = True


class sorted_equal(FunctionElement[bool]):
    """As `in_queue`, but also for a column that is not the first of its index, as in (state, queue, id)."""

    inherit_cache = True


now = Now()


def id_list(ids: Any) -> str:
    return ",".join(map(str, ids))


def word(text: str) -> sa.ColumnElement[str]:
    """A text constant written into the SQL. A planner cannot match a bound value to a partial index's condition."""
    return sa.literal_column(f"'{text}'", Text)


def version_of(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    version: str | None = connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}"))
    return version


# The conditions below choose the index of a statement on bridge_messages.
#
# A queue fills far faster than the planner's statistics follow. A partial index that was empty at the last ANALYZE then
# looks free to read from end to end, and may be chosen over the right one. But a planner may use a partial index only
# if it can see that the statement's WHERE implies that of the index, and it compares the two almost letter by letter.
# So one condition is written in several ways that select the same rows, and each way admits one index or none:
#
#     state <> 'dead'            with the rest of `is_ready`, admits bridge_messages_ready
#     state || '' <> 'dead'      `is_live`, admits bridge_messages_ordered
#     '' || state <> 'dead'      `not_dead`, admits none
#
# Elsewhere too, `column || ''` and `column + 0` keep a statement off that column's indexes. The indexes themselves are
# in migrations/versions/0001_first.py.


def is_live(table: sa.FromClause = messages) -> sa.ColumnElement[bool]:
    """The row is not a dead letter. Admits the index by (queue, `order_of`, id)."""
    return table.c.state + word("") != word("dead")


def not_dead(table: sa.FromClause = messages) -> sa.ColumnElement[bool]:
    """The same rows as `is_live`, for a statement whose index another condition chooses."""
    return word("") + table.c.state != word("dead")


def claimed_by(token: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
    """The row is claimed under this lease. The coalesce rules out the index of claims, so that ids find the rows."""
    return sa.func.coalesce(messages.c.claim, word("")) == token


def unclaimed() -> sa.ColumnElement[bool]:
    """No instance has claimed the row. Admits no index."""
    return claimed_by(word(""))


def is_ready(table: sa.FromClause = messages) -> sa.ColumnElement[bool]:
    """The row can be claimed now, whether it is new or a retry that is due. Admits the index by (queue, id)."""
    return sa.and_(table.c.state != word("dead"), table.c.claim.is_(None), table.c.due_at.is_(None))


def in_state(state: str, table: sa.FromClause = messages) -> sa.ColumnElement[bool]:
    """For "retry" and "dead". The first half, though redundant, admits the indexes of failed rows."""
    return sa.and_(table.c.state != word("ready"), table.c.state == word(state))


def inserted_at() -> sa.ColumnElement[int]:
    return sa.func.coalesce(messages.c.inserted_at, messages.c.created_at)


def automatic_id() -> sa.ColumnElement[str]:
    """The id of a message that was stored without one. It has the row's time, since a restore reuses row numbers."""
    database = sa.literal_column(f"(SELECT substr(id, 1, 8) FROM {store.name})", Text)
    is_timed = inserted_at() >= sa.literal_column(f"(SELECT timed_ids_from FROM {store.name})")
    time = sa.case((is_timed, word("-") + sa.cast(inserted_at(), Text)), else_=word(""))
    # This uses coalesce because SQLite 3.40 gets CASE WHEN ... IS NULL wrong in a RETURNING clause.
    return sa.func.coalesce(messages.c.message_id, database + word("-") + sa.cast(messages.c.id, Text) + time)


def order_of(table: sa.FromClause = messages) -> sa.ColumnElement[str]:
    """The group within which a row keeps its order, written exactly as in the index bridge_messages_ordered."""
    return sa.func.coalesce(table.c.ordering_key, table.c.group_key, word(""))
