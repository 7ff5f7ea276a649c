"""Gives rows to another queue."""

import sqlalchemy as sa

from bridge.store import counts
from bridge.store.database import Database
from bridge.store.schema import claimed_by, in_state, is_live, messages, one_of, unclaimed

m = messages
PIECE = 2000


def move_piece(database: Database, old: str, new: str, token: str = "") -> int:
    """Moves some rows that are not in work, and returns how many. They keep their ids, and so their order.

    `token` is the lease of an instance that no longer reads `old`. Its claims there are leftovers, and are ended.
    """
    free = unclaimed() | claimed_by(sa.literal(token))
    moved = 0
    with database.transaction() as connection:
        for state in (is_live(), in_state("dead")):
            piece = sa.select(m.c.id).where(m.c.queue == old, state, free).limit(PIECE)
            chosen = one_of(m.c.id, piece.with_for_update(skip_locked=True).correlate(None).scalar_subquery())
            moved += connection.execute(sa.update(m).where(chosen).values(queue=new, claim=None)).rowcount
        if moved:
            counts.forget_census(connection)
    if moved:
        database.announce(new)
    return moved
