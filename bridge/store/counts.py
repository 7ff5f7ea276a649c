"""How many rows each queue has in each state, at a cost that does not grow with them."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import sqlalchemy as sa

from bridge.store.database import Database
from bridge.store.schema import census, in_state, is_live, is_ready, messages, now, sorted_equal

m = messages
EXACT_UP_TO = 20_000  # rows; a larger total is read from the census, which a running instance takes now and then
CENSUS_LASTS = 120_000
_STATES = {"live": is_live(), "retry": in_state("retry"), "dead": in_state("dead")}
_QUEUE = sa.bindparam("queue_name", type_=sa.Text)
_UP_TO = {
    state: sa.select(sa.func.count()).select_from(
        sa.select(m.c.queue)
        .where(m.c.queue == _QUEUE, condition)
        .limit(sa.bindparam("most", type_=sa.BigInteger))
        .subquery()
    )
    for state, condition in _STATES.items()
}
_ALL = {state: sa.select(sa.func.count()).where(m.c.queue == _QUEUE, condition) for state, condition in _STATES.items()}
_CENSUS = sa.select(census.c.total, census.c.counted_at).where(
    census.c.queue == _QUEUE, census.c.state == sa.bindparam("kind"), census.c.counted_at > now - CENSUS_LASTS
)


def _first(column: Any, condition: Any) -> Any:
    select = sa.select(now - column).where(sorted_equal(m.c.queue, _QUEUE), condition).order_by(m.c.queue, m.c.id)
    return select.limit(1).scalar_subquery()


_AGES = sa.select(
    _first(m.c.created_at, is_ready()),
    _first(m.c.created_at, in_state("retry")),
    sa.select(sa.func.max(now - m.c.created_at)).where(m.c.queue == _QUEUE, m.c.claim.is_not(None)).scalar_subquery(),
    _first(m.c.failed_at, in_state("dead")),
)


@dataclass
class Counts:
    backlog: int = 0
    retrying: int = 0
    dead: int = 0
    oldest: float | None = None  # seconds since the oldest live row came in
    oldest_dead: float | None = None
    counted_at: int | None = None  # set if a figure is from the census

    def __add__(self, other: "Counts") -> "Counts":
        def most(name: str) -> Any:
            return max(
                (value for value in (getattr(self, name), getattr(other, name)) if value is not None), default=None
            )

        totals = self.backlog + other.backlog, self.retrying + other.retrying, self.dead + other.dead
        return Counts(*totals, most("oldest"), most("oldest_dead"), most("counted_at"))


@cache
def _names(state: str) -> sa.Select[Any]:
    first = sa.select(m.c.queue).where(_STATES[state]).order_by(m.c.queue).limit(1)
    found = sa.select(first.scalar_subquery().label("name")).cte("found", recursive=True)
    following = first.where(m.c.queue > found.c.name).correlate(found).scalar_subquery()
    found = found.union_all(sa.select(following).where(found.c.name.is_not(None)))
    return sa.select(found.c.name).where(found.c.name.is_not(None))


def queues(connection: sa.Connection) -> list[str]:
    """Every queue with rows. It takes one index lookup for each queue, however many rows they have."""
    return sorted({name for state in ("live", "dead") for name in connection.scalars(_names(state))})


def _count(connection: sa.Connection, queue: str, exact: bool, has_census: bool = True) -> Counts:
    totals: dict[str, int] = {}
    counted_at = None
    for state in _STATES:
        arguments = {"queue_name": queue, "kind": state, "most": EXACT_UP_TO}
        total = connection.scalar(_ALL[state] if exact else _UP_TO[state], arguments) or 0
        if total == EXACT_UP_TO and not exact:
            taken = connection.execute(_CENSUS, arguments).first() if has_census else None
            total, counted_at = taken or (connection.scalar(_ALL[state], arguments) or 0, counted_at)
        totals[state] = total
    *live, dead = connection.execute(_AGES, {"queue_name": queue}).one()
    oldest = max((age / 1000 for age in live if age is not None), default=None)
    backlog = max(0, totals["live"] - totals["retry"])
    return Counts(backlog, totals["retry"], totals["dead"], oldest, dead and dead / 1000, counted_at)


def of_queue(database: Database, queue: str) -> Counts:
    with database.connect() as connection:
        return _count(connection, queue, exact=False, has_census=database.is_store)


def of_all(database: Database, *, exact: bool = False) -> dict[str, Counts]:
    """Leaves out the queues that have no rows."""
    with database.connect() as connection:
        return {queue: _count(connection, queue, exact) for queue in queues(connection)}


def live_up_to(database: Database, queue: str, most: int) -> int:
    with database.connect() as connection:
        return connection.scalar(_UP_TO["live"], {"queue_name": queue, "most": most}) or 0


def take_census(database: Database) -> dict[str, Counts]:
    """Counts every row, and keeps the large totals for others to read."""
    counted = of_all(database, exact=True)
    large = [
        {"queue": queue, "state": state, "total": total}
        for queue, counts in counted.items()
        for state, total in zip(_STATES, (counts.backlog + counts.retrying, counts.retrying, counts.dead), strict=True)
        if total >= EXACT_UP_TO
    ]
    with database.connect() as connection:
        if not large and not connection.scalar(sa.select(sa.func.count()).select_from(census)):
            return counted
    with database.transaction() as connection:
        database.lock(connection, "census")
        forget_census(connection)
        if large:
            connection.execute(sa.insert(census).values(counted_at=now), large)
    return counted


def forget_census(connection: sa.Connection) -> None:
    """Call this after a change to many rows, when the stored totals would mislead."""
    connection.execute(sa.delete(census))
