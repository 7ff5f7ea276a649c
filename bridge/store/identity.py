"""Tells whether two URLs lead to one database."""

import os
import secrets
from contextlib import suppress

import sqlalchemy as sa

from bridge.store.database import Database, sqlite_path


def is_same(first: Database, second: Database) -> bool:
    """Raises BridgeError while that cannot be known. A copy of a database has its id, and is still another one."""
    if first.is_sqlite != second.is_sqlite:
        return False
    if first.is_sqlite:
        one, other = (os.path.realpath(sqlite_path(database.url)) for database in (first, second))
        with suppress(OSError):  # a file that does not exist yet has only its path
            return os.path.samefile(one, other)
        return one == other
    if first.id != second.id:
        return False
    # A lock that is held through one URL can be refused through the other only if both reach the same database.
    key = sa.literal(secrets.randbits(63), sa.BigInteger)
    with second.connect() as asking, first.transaction() as holding:
        holding.execute(sa.select(sa.func.pg_advisory_xact_lock(key)))
        return not asking.scalar(sa.select(sa.func.pg_try_advisory_xact_lock(key)))
