"""Receipts for the rows that a rule copies from its source to the store: retries, dead letters and staged rows.

They stop a second row if the source delivers a message again, so they matter only until it has the acknowledgement.
"""

from collections.abc import Collection, Sequence

import sqlalchemy as sa

from bridge.store.database import Database
from bridge.store.enqueue import is_in_block
from bridge.store.schema import messages

m = messages
AT_ONCE = 5000  # SQLite limits the bound values of a statement


def end_receipts(database: Database, keys: Sequence[bytes]) -> None:
    # A receipt that is a bit in a block can stay: a log's record is read again only after a reset, under a new key.
    keys = [key for key in keys if not is_in_block(key)]
    for start in range(0, len(keys), AT_ONCE):
        with database.write() as connection:
            database.dialect.delete_receipts(connection, keys[start : start + AT_ONCE])


def with_rows(connection: sa.Connection, queue: str, fingerprints: Collection[bytes]) -> set[bytes]:
    """Those of the fingerprints that a row of the queue has. No index helps, so ask only about known redeliveries."""
    select = sa.select(m.c.fingerprint).where(m.c.queue == queue, m.c.fingerprint.in_(fingerprints))
    return set(connection.scalars(select))
