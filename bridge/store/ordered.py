"""Claims that keep order: only a group's oldest live row, its head, is claimed, and only if no row of the group is."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import bindparam

from bridge.contracts import WINDOW_BYTES
from bridge.store import rows
from bridge.store.claims import IDS, QUEUE, ClaimRequest, claiming, in_order, is_fit, others_at_work, size_of
from bridge.store.database import Database
from bridge.store.schema import (
    among,
    id_list,
    in_queue,
    in_state,
    is_live,
    is_ready,
    messages,
    not_dead,
    order_of,
    sorted_equal,
    word,
)

m = messages
REGROUP_AT_ONCE = 1000
ONE = sa.literal_column("1", sa.Integer)
_CLAIM = claiming(sa.and_(among(m.c.id, IDS), not_dead(), m.c.due_at.is_(None)))
_CLAIM_TO_STAGE = claiming(sa.and_(among(m.c.id, IDS), not_dead()), to_stage=True)
_IN_WORK = sa.select(order_of()).where(m.c.queue == QUEUE, m.c.claim.is_not(None), not_dead())
_LIVE = sa.select(m.c.id).where(m.c.queue == QUEUE, is_live()).order_by(order_of(), m.c.id)
_FIRST_LIVE = _LIVE.limit(ONE)


class RuleQueues(NamedTuple):
    """The two names under which a rule has rows. Every staged row is older than every row in the queue itself."""

    queue: str
    staged: str
    tag: str = ""  # starts the key of each staged row that is grouped as the rule now wants


def _has_staged(connection: sa.Connection, queues: RuleQueues, condition: Any = None) -> bool:
    select = _FIRST_LIVE if condition is None else _FIRST_LIVE.where(condition)
    return connection.scalar(select, {"queue_name": queues.staged}) is not None


def _misgrouped(tag: str) -> tuple[Any, Any]:
    """Two index ranges that hold the rows whose key does not start with the tag: those before it and those after."""
    return order_of() < tag, order_of() >= tag[:-1] + chr(ord(tag[-1]) + 1)


def _fitting(found: Iterable[Any], room: int) -> list[int]:
    """Given rows of (id, claimable, size), the ids up to the first that is not claimable, within `room` bytes."""
    chosen = []
    for row, fit, size in found:
        if not fit or room <= 0:
            break
        chosen.append(row)
        room -= size
    return chosen


def regroup(database: Database, queues: RuleQueues, key_of: Callable[[Any], str]) -> bool:
    """Gives new keys to some staged rows that another config grouped. False if there was none left."""
    for condition in _misgrouped(queues.tag):
        with database.connect() as connection:
            select = _LIVE.add_columns(ONE, size_of(m)).where(condition).limit(REGROUP_AT_ONCE)
            if not (ids := _fitting(connection.execute(select, {"queue_name": queues.staged}).all(), WINDOW_BYTES)):
                continue
            read = sa.select(*rows.content(), m.c.id).where(among(m.c.id, id_list(ids)))
            found = connection.execute(read).all()
        if keys := [{"row": row[-1], "key": key_of(row)} for row in found]:
            with database.transaction() as connection:
                database.lock(connection, f"order {queues.queue}")
                change = sa.update(m).where(m.c.id == bindparam("row")).values(ordering_key=bindparam("key"))
                connection.execute(change, keys)
        return True
    return False


def _head(after: Any, name: str) -> sa.ScalarSelect[int]:
    row = m.alias(name)
    select = sa.select(row.c.id).where(row.c.queue == QUEUE, is_live(row), after(order_of(row)))
    return select.order_by(order_of(row), row.c.id).limit(ONE).scalar_subquery()


@cache
def _heads(as_bytes: bool) -> "sa.Select[*tuple[Any, ...]]":
    """Selects the heads of `groups` groups from `start` on. One lookup finds each, however many rows wait behind it."""
    start: Any = bindparam("start", type_=sa.Text)
    if as_bytes:  # SQLite would not use the index for a CAST alone, so '' is appended
        start = sa.cast(bindparam("start", type_=sa.LargeBinary), sa.Text) + word("")
    first = _head(lambda group: group >= start, "first_row")
    heads = sa.select(first.label("id"), ONE.label("n")).cte("heads", recursive=True)
    last = m.alias("last_row")
    following = _head(lambda group: group > order_of(last), "next_row").correlate(last)
    more = heads.c.n < bindparam("groups", type_=sa.Integer)
    heads = heads.union_all(sa.select(following, heads.c.n + ONE).where(last.c.id == heads.c.id, more))
    free = sa.and_(is_ready(), is_fit(m))
    return sa.select(m.c.id, order_of(), free, size_of(m)).where(m.c.id == heads.c.id).order_by(heads.c.n)


def group_of(database: Database, row: int) -> Any:
    with database.connect() as connection:
        return connection.scalar(sa.select(order_of()).where(m.c.id == row))


class GroupClaim(NamedTuple):
    rows: list[Any]
    following: str | None  # the group to go on from, or None past the last
    must_regroup: bool = False  # a staged row needs `regroup`


def claim_groups(database: Database, request: ClaimRequest, queues: RuleQueues, start: Any, groups: int) -> GroupClaim:
    """Claims heads among the `groups` groups from `start` on."""
    arguments, is_staged = request._asdict(), request.queue_name == queues.staged
    # In SQLite a producer's key can be a BLOB, or text that is not UTF-8 and so can only be bound as bytes.
    as_bytes = isinstance(start, str) and rows.storable(start) != start
    page = {"start": start.encode(errors="surrogateescape") if as_bytes else start, "groups": groups}
    with database.transaction() as connection:
        # Rows can commit out of order, so a group with a claimed row can get a new, free head. `busy` leaves such
        # groups out, and the lock keeps another instance from claiming between that check and our claim.
        database.lock(connection, f"order {queues.queue}")
        heads = connection.execute(_heads(as_bytes), arguments | page).all()
        if not heads:
            return GroupClaim([], None)
        busy = set(connection.scalars(_IN_WORK, arguments))
        if is_staged:
            if not (heads[0][1].startswith(queues.tag) and heads[-1][1].startswith(queues.tag)):
                return GroupClaim([], None, must_regroup=True)
        elif _has_staged(connection, queues):
            if any(_has_staged(connection, queues, condition) for condition in _misgrouped(queues.tag)):
                return GroupClaim([], None, must_regroup=True)
            asked = {"queue_name": queues.staged, "tag": queues.tag, "ids": id_list(head[0] for head in heads)}
            busy.update(connection.scalars(_behind_staged(), asked))
        chosen: list[int] = []
        room, following = request.size, None
        for row, group, free, size in heads:
            if len(chosen) == request.count or room <= 0:
                following = group
                break
            if free and group not in busy:
                chosen.append(row)
                room -= size
        else:
            if len(heads) == groups:
                last = heads[-1][1]
                following = last + ("\x01" if isinstance(last, str) else b"\0")  # the least key after it
        claimed = connection.execute(_CLAIM, {**arguments, "ids": id_list(chosen)}).all() if chosen else []
    return GroupClaim(in_order(claimed), following)


@cache
def _behind_staged() -> sa.Select[Any]:
    """The groups of these rows that still have a staged row."""
    older = m.alias("older")
    same = order_of(older) == bindparam("tag", type_=sa.Text) + order_of()
    first = sa.select(older.c.id).where(older.c.queue == QUEUE, is_live(older), same).limit(ONE)
    return sa.select(order_of()).where(among(m.c.id, IDS), first.scalar_subquery().is_not(None))


@cache
def _front_run() -> "sa.Select[*tuple[Any, ...]]":
    """The ready rows at the front of a queue, up to the first that waits for its time; none if one is in work."""
    other = m.alias("other")
    in_work = sa.exists().where(other.c.queue == QUEUE, other.c.claim.is_not(None), not_dead(other))
    # Given min(id), the planner would walk the primary key. With + 0 it reads the index of the few waiting rows.
    waiting = sa.select(sa.func.min(other.c.id + 0)).where(other.c.queue == QUEUE, other.c.due_at.is_not(None))
    ahead = m.c.id < sa.func.coalesce(waiting.scalar_subquery(), sa.literal_column(str(2**63 - 1)))
    select = sa.select(m.c.id, is_fit(m), size_of(m)).where(in_queue(m.c.queue, QUEUE), is_ready(), ahead, ~in_work)
    return select.order_by(m.c.queue, m.c.id).limit(bindparam("count", type_=sa.Integer))


def claim_run(database: Database, request: ClaimRequest, queues: RuleQueues) -> list[Any]:
    """Claims a run from the front of a queue that is all one group. The claimer must work through it in order."""
    arguments = request._asdict()
    with database.transaction() as connection:
        database.lock(connection, f"order {queues.queue}")
        chosen = _fitting(connection.execute(_front_run(), arguments).all(), request.size)
        if not chosen or (request.queue_name != queues.staged and _has_staged(connection, queues)):
            return []
        return in_order(connection.execute(_CLAIM, {**arguments, "ids": id_list(chosen)}).all())


@cache
def _front() -> "sa.Select[*tuple[Any, ...]]":
    """The oldest free rows that have not expired: ready, scheduled and retrying. Each kind has its own index."""
    free = m.c.claim.is_(None)
    kinds = (
        (in_queue(m.c.queue, QUEUE), is_ready(), is_fit(m)),
        (in_queue(m.c.queue, QUEUE), m.c.state == word("ready"), m.c.due_at.is_not(None), free),
        (sorted_equal(m.c.queue, QUEUE), in_state("retry"), m.c.due_at.is_not(None), free, is_fit(m)),
    )
    count = bindparam("count", type_=sa.Integer)
    select = sa.select(m.c.id, size_of(m).label("size")).order_by(m.c.queue, m.c.id).limit(count)
    found = sa.union_all(*(sa.select(select.where(*kind).subquery()) for kind in kinds)).subquery()
    return sa.select(found.c.id, ONE, found.c.size).order_by(found.c.id).limit(count)


def claim_to_stage(database: Database, request: ClaimRequest) -> list[Any]:
    """Claims the front of a queue to be staged, with the rows that wait for their time, so that none is overtaken."""
    arguments = request._asdict()
    with database.write() as connection:
        # A queue outside the store has leases of its own, so the rule's former holder may still have claims there.
        if others_at_work(connection, request.token, request.queue_name):
            return []
        if not (chosen := _fitting(connection.execute(_front(), arguments).all(), request.size)):
            return []
        return in_order(connection.execute(_CLAIM_TO_STAGE, {**arguments, "ids": id_list(chosen)}).all())
