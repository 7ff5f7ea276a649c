"""The receipts of parked and staged rows, which matter only until their source has the acknowledgement."""

from collections.abc import Collection, Sequence

import sqlalchemy as sa

from bridge.store.database import Database
from bridge.store.enqueue import is_in_block
from bridge.store.schema import messages

m = messages
AT_ONCE = 5000  # SQLite limits the bound values of a statement


def end_receipts(database: Database, keys: Sequence[bytes]) -> None:
    keys = [key for key in keys if not is_in_block(key)]  # a reset gives those records new keys, so their bits may stay
    for start in range(0, len(keys), AT_ONCE):
        with database.write() as connection:
            database.dialect.delete_receipts(connection, keys[start : start + AT_ONCE])


def with_rows(connection: sa.Connection, queue: str, fingerprints: Collection[bytes]) -> set[bytes]:
    """Those of the fingerprints that a row of the queue has. No index helps, so ask only about known redeliveries."""
    select = sa.select(m.c.fingerprint).where(m.c.queue == queue, m.c.fingerprint.in_(fingerprints))
    return set(connection.scalars(select))
