"""Claims rows under a lease, and settles them only while the claim still stands."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import bindparam

from bridge.store import rows
from bridge.store.database import Database
from bridge.store.enqueue import FAILED
from bridge.store.schema import (
    among,
    claimed_by,
    id_list,
    in_queue,
    in_state,
    instances,
    is_ready,
    messages,
    not_dead,
    now,
    one_of,
    sorted_equal,
    unclaimed,
    word,
)

m = messages
QUEUE = bindparam("queue_name", type_=sa.Text)
TOKEN = bindparam("token", type_=sa.Text)
IDS = bindparam("ids", type_=sa.Text)


class ClaimedRow(NamedTuple):
    """The columns of a claimed row that follow `rows.content`."""

    id: int
    created_at: int
    crashes: int
    attempts: int
    fingerprint: bytes | None
    rule: str | None
    error: str | None
    failed_at: int | None
    history: str | None
    due_at: int | None = None  # this and `detail` are read only for a row that is claimed to be staged
    detail: str | None = None


# Positions in a claimed row. SQLAlchemy gives a column several times faster by position than by name.
ID, CREATED_AT, CRASHES, FINGERPRINT, HISTORY, PARAMETERS = map(
    (*rows.CONTENT, *ClaimedRow._fields).index, ("id", "created_at", "crashes", "fingerprint", "history", "parameters")
)


def size_of(table: sa.FromClause) -> sa.ColumnElement[int]:
    return sa.func.coalesce(sa.func.length(table.c.body), 0) + sa.func.coalesce(sa.func.length(table.c.parameters), 0)


def claiming(chosen: sa.ColumnElement[bool], *, to_stage: bool = False) -> sa.Update:
    """The UPDATE that claims the chosen rows, if they are free and the lease stands, and returns their columns."""
    past = [name for name in ClaimedRow._fields if to_stage or name not in ClaimedRow._field_defaults]
    lease_stands = sa.exists().where(instances.c.id == TOKEN, instances.c.ended.is_(None))
    update = sa.update(m).where(chosen, unclaimed(), lease_stands).values(claim=TOKEN)
    return update.returning(*rows.content(), *(m.c[name] for name in past))


def is_fit(table: sa.FromClause) -> sa.ColumnElement[bool]:
    """The row has not expired, and has been in no more crashes than the claimer can accept now."""
    return sa.and_(
        table.c.created_at > now - bindparam("max_age", type_=sa.BigInteger),
        table.c.crashes <= bindparam("max_crashes", type_=sa.Integer),
    )


def _is_free(row: sa.FromClause, dead: bool) -> sa.ColumnElement[bool]:
    if dead:
        return sa.and_(sorted_equal(row.c.queue, QUEUE), in_state("dead", row), row.c.claim.is_(None))
    return sa.and_(in_queue(row.c.queue, QUEUE), is_ready(row))


@cache
def _claim_oldest(dead: bool) -> sa.Update:
    """Takes up to `count` rows, and stops after the one with which their running total passes `size`."""
    row = m.alias("candidate")
    free = _is_free(row, dead) if dead else sa.and_(_is_free(row, dead), is_fit(row))
    oldest = (
        sa.select(row.c.id, size_of(row).label("size"))
        .where(free, row.c.id > bindparam("after", type_=sa.BigInteger))
        .order_by(row.c.queue, row.c.id)
        .limit(bindparam("count", type_=sa.Integer))
        .with_for_update(skip_locked=True)
        .subquery()
    )
    before = sa.func.sum(oldest.c.size).over(order_by=oldest.c.id) - oldest.c.size
    summed = sa.select(oldest.c.id, before.label("before")).subquery()
    fitting = sa.select(summed.c.id).where(summed.c.before < bindparam("size", type_=sa.BigInteger))
    return claiming(one_of(m.c.id, fitting.scalar_subquery()))


class ClaimRequest(NamedTuple):
    """The bound values of a claim."""

    queue_name: str
    token: str
    count: int  # type: ignore[assignment]
    size: int
    max_age: int  # milliseconds
    max_crashes: int
    after: int = 0  # only rows with a higher number


def in_order(claimed: Iterable[Any]) -> list[Any]:
    return sorted(claimed, key=itemgetter(ID))  # RETURNING promises no order


# The queue is compared because a restore can give a row number to another queue. Appending '' to it rules out the
# indexes by queue, so that the primary key finds the rows.
_OURS = sa.and_(claimed_by(TOKEN), m.c.queue + word("") == QUEUE)
_MINE = sa.and_(among(m.c.id, IDS), _OURS)
_OTHERS = sa.and_(m.c.queue == QUEUE, m.c.claim == TOKEN, ~among(m.c.id, IDS))
# If the lease's last renewal is missing, the database has been restored. That may have undone the copy of a row for
# which it is being finished, so the row must stay.
_IS_RESTORED = sa.exists().where(
    instances.c.id == TOKEN, instances.c.seen_at < bindparam("renewed", type_=sa.BigInteger)
)
_FINISH = sa.delete(m).where(_MINE, ~_IS_RESTORED)
_RELEASE = sa.update(m).where(_MINE).values(claim=None)
_STILL_MINE = sa.select(m.c.id).where(_MINE).with_for_update()
_FAIL = sa.update(m).where(m.c.id == bindparam("row"), claimed_by(TOKEN)).values(claim=None, **FAILED)
_CLEAR_CRASHES = sa.update(m).where(_MINE).values(crashes=0)


@cache
def _others(dead: bool) -> tuple[sa.Select[Any], sa.Update]:
    """The statements that find and that release a lease's claims on a queue, apart from the listed rows."""
    chosen = sa.and_(_OTHERS, ~not_dead() if dead else not_dead())
    return sa.select(sa.exists().where(chosen)), sa.update(m).where(chosen).values(claim=None)


@dataclass(frozen=True)
class Claims:
    """One lease's claims on the live rows of one queue, or on its dead letters. It changes no other's rows."""

    database: Database
    queue: str
    token: str
    dead: bool = False

    def _bound(self, ids: Iterable[int]) -> dict[str, str]:
        return {"token": self.token, "queue_name": self.queue, "ids": id_list(ids)}

    def _write(self, statement: sa.Update | sa.Delete, ids: Iterable[int], *, reserved: bool = False) -> int:
        with self.database.write(reserved=reserved) as connection:
            return connection.execute(statement, self._bound(ids)).rowcount

    def _scalar(self, select: sa.Select[Any], arguments: dict[str, str] | None = None) -> Any:
        with self.database.connect() as connection:
            return connection.scalar(select, arguments)

    def claim_oldest(self, request: ClaimRequest) -> list[Any]:
        with self.database.write() as connection:
            return in_order(connection.execute(_claim_oldest(self.dead), request._asdict()).all())

    def finish(self, ids: Iterable[int], renewed_at: int = 0) -> None:
        """Deletes these rows. `renewed_at` is the database's time of the lease's last renewal."""
        with self.database.write() as connection:
            connection.execute(_FINISH, {**self._bound(ids), "renewed": renewed_at})

    def release(self, ids: Iterable[int]) -> None:
        self._write(_RELEASE, ids)

    def clear_crashes(self, ids: Iterable[int]) -> None:
        """These rows have run and the instance is still alive, so they did not cause the earlier deaths."""
        self._write(_CLEAR_CRASHES, ids)

    def has_others(self, kept: Iterable[int]) -> bool:
        """Would `release_others` find any? Asking needs no write lock."""
        return bool(self._scalar(_others(self.dead)[0], self._bound(kept)))

    def release_others(self, kept: Iterable[int], *, reserved: bool = False) -> int:
        """Releases all claims but these, including any whose answer never arrived. Returns how many."""
        return self._write(_others(self.dead)[1], kept, reserved=reserved)

    def fail(self, failed: Sequence[tuple[int, dict[str, Any]]]) -> list[bool]:
        """Turns claimed rows into retries or dead letters, each by the values from `FailedAttempt.columns`.

        Tells for each whether its claim still stood.
        """
        with self.database.transaction() as connection:
            mine = set(connection.scalars(_STILL_MINE, self._bound(row for row, _ in failed)))
            if changes := [{"row": row, "token": self.token, **columns} for row, columns in failed if row in mine]:
                connection.execute(_FAIL, changes)
        return [row in mine for row, _ in failed]

    def nearest(self, start: int, *, backward: bool) -> int | None:
        """The first row that could be claimed, going forward or backward from the row number `start`."""
        side, order = (m.c.id <= start, sa.desc) if backward else (m.c.id >= start, sa.asc)
        select = sa.select(m.c.id).where(_is_free(m, self.dead), side).order_by(order(m.c.queue), order(m.c.id))
        found: int | None = self._scalar(select.limit(1), {"queue_name": self.queue})
        return found

    def has_work(self, soon: float, *, ordered: bool) -> bool:
        """Is a row claimed by anyone, due within `soon` seconds, or ready?

        If `ordered`, ready rows do not count: they may stand behind a retry, which only an attempt to claim shows.
        """
        here = m.c.queue == self.queue
        if self.dead:
            return bool(self._scalar(sa.select(sa.exists().where(here, in_state("dead")))))
        kinds = [m.c.claim.is_not(None) & not_dead(), m.c.due_at <= now + int(soon * 1000)]
        if not ordered:
            kinds.append(is_ready())
        return bool(self._scalar(sa.select(sa.or_(*(sa.exists().where(here, kind) for kind in kinds)))))


def others_at_work(connection: sa.Connection, token: str, queue: str) -> bool:
    theirs = sa.exists().where(m.c.queue == queue, m.c.claim != token, not_dead())
    return bool(connection.scalar(sa.select(theirs)))
