"""Order lives here: a group can be claimed only through its oldest live row, and only while none of it is claimed."""

from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy import bindparam

from bridge.store.claims import IDS, QUEUE, Wanted, claiming, in_order, is_fit, size_of
from bridge.store.database import Database
from bridge.store.schema import among, id_list, in_queue, is_live, is_ready, messages, not_dead, order_of

m = messages
_CLAIM = claiming(sa.and_(among(m.c.id, IDS), not_dead(), m.c.due_at.is_(None)))
_IN_WORK = sa.select(order_of()).where(m.c.queue == QUEUE, m.c.claim.is_not(None), not_dead())


def _head(after: Any, name: str) -> sa.ScalarSelect[int]:
    row = m.alias(name)
    select = sa.select(row.c.id).where(row.c.queue == QUEUE, is_live(row), after(order_of(row)))
    return select.order_by(order_of(row), row.c.id).limit(sa.literal_column("1")).scalar_subquery()


@cache
def _heads() -> "sa.Select[*tuple[Any, ...]]":
    """Hops from group to group in the index, so a long line behind a stuck row costs nothing."""
    one = sa.literal_column("1", sa.Integer)
    first = _head(lambda group: group >= bindparam("start", type_=sa.Text), "first_row")
    heads = sa.select(first.label("id"), one.label("n")).cte("heads", recursive=True)
    last = m.alias("last_row")
    following = _head(lambda group: group > order_of(last), "next_row").correlate(last)
    more = heads.c.n < bindparam("groups", type_=sa.Integer)
    heads = heads.union_all(sa.select(following, heads.c.n + one).where(last.c.id == heads.c.id, more))
    free = sa.and_(is_ready(), is_fit(m))
    return sa.select(m.c.id, order_of(), free, size_of(m)).where(m.c.id == heads.c.id).order_by(heads.c.n)


def claim_groups(database: Database, wanted: Wanted, start: str, groups: int) -> tuple[list[Any], str | None]:
    """Claims heads among the `groups` groups from `start` on. Also gives where to go on, or None past the last."""
    arguments = wanted._asdict()
    with database.transaction() as connection:
        # Ids can commit out of order, so a group in work may have a new head; the lock makes that check hold.
        database.lock(connection, f"order {wanted.lane}")
        heads = connection.execute(_heads(), {**arguments, "start": start, "groups": groups}).all()
        busy = set(connection.scalars(_IN_WORK, arguments)) if heads else set()
        chosen: list[int] = []
        room, following = wanted.size, None
        for row, group, free, size in heads:
            if len(chosen) == wanted.count or room <= 0:
                following = group
                break
            if free and group not in busy:
                chosen.append(row)
                room -= size
        else:
            if len(heads) == groups:
                following = heads[-1][1] + "\x01"  # the least text after it
        claimed = connection.execute(_CLAIM, {**arguments, "ids": id_list(chosen)}).all() if chosen else []
    return in_order(claimed), following


@cache
def _line() -> "sa.Select[*tuple[Any, ...]]":
    """The ready rows at the front of a queue, up to the first that waits for its time; none if one is in work."""
    other = m.alias("other")
    in_work = sa.exists().where(other.c.queue == QUEUE, other.c.claim.is_not(None), not_dead(other))
    # Adding 0 keeps the search on the few waiting rows, off the primary key.
    waiting = sa.select(sa.func.min(other.c.id + 0)).where(other.c.queue == QUEUE, other.c.due_at.is_not(None))
    ahead = m.c.id < sa.func.coalesce(waiting.scalar_subquery(), sa.literal_column(str(2**63 - 1)))
    select = sa.select(m.c.id, is_fit(m), size_of(m)).where(in_queue(m.c.queue, QUEUE), is_ready(), ahead, ~in_work)
    return select.order_by(m.c.queue, m.c.id).limit(bindparam("count", type_=sa.Integer))


def claim_line(database: Database, wanted: Wanted) -> list[Any]:
    """Claims a run from the front of a queue that is all one group. The claimer must work through it in order."""
    arguments = wanted._asdict()
    with database.transaction() as connection:
        database.lock(connection, f"order {wanted.lane}")
        chosen, room = [], wanted.size
        for row, fit, size in connection.execute(_line(), arguments).all():
            if not fit or room <= 0:
                break
            chosen.append(row)
            room -= size
        return in_order(connection.execute(_CLAIM, {**arguments, "ids": id_list(chosen)}).all() if chosen else [])
