"""Adds rows, each at most once."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from bridge.store import rows
from bridge.store.database import Database
from bridge.store.schema import CLOCK, messages, now, receipts

# The keys travel as one value, which costs the driver far less than an array of them.
_KEYS = {
    "postgresql": "SELECT substr(CAST(:keys AS BYTEA), n, 16), {now} + :keep "
    "FROM generate_series(1, CAST(:size AS INTEGER), 16) AS n",
    "sqlite": "WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 16 FROM s WHERE n + 16 < :size) "
    "SELECT substr(:keys, n, 16), {now} + :keep FROM s WHERE true",
}
_ISSUE = {
    dialect: sa.text(
        f"INSERT INTO bridge_receipts (key, expires_at) {keys.format(now=CLOCK[dialect])} "
        "ON CONFLICT DO NOTHING RETURNING key"
    )
    for dialect, keys in _KEYS.items()
}


@lru_cache(4096)
def _scope(destination: str) -> int:
    return int.from_bytes(hashlib.sha256(destination.encode()).digest()[:16])


def receipt_key(destination: str, key: bytes) -> bytes:
    """`Delivery.key`, made particular to one destination."""
    return (int.from_bytes(key) ^ _scope(destination)).to_bytes(16)


def first_times(connection: sa.Connection, keys: Sequence[bytes | None], keep: float) -> list[bool]:
    """Writes receipts in the caller's transaction, and tells for each key whether it is new. None always is."""
    wanted = b"".join(
        sorted(filter(None, keys))
    )  # sorted, so that two instances with the same messages cannot deadlock
    if not wanted:
        return [True] * len(keys)
    arguments = {"keys": wanted, "size": len(wanted), "keep": int(keep * 1000)}
    issued = dict.fromkeys(connection.scalars(_ISSUE[connection.dialect.name], arguments).all(), True)
    return [key is None or issued.pop(key, False) for key in keys]


def note_content(connection: sa.Connection, key: bytes, content: bytes) -> bool:
    """Ties a receipt to the content that first came with it; False if this content is another."""
    mine = sa.update(receipts).where(receipts.c.key == key)
    first = connection.scalar(
        mine.values(content=sa.func.coalesce(receipts.c.content, content)).returning(receipts.c.content)
    )
    return bool(first == content)


def add(database: Database, connection: sa.Connection, encoded: Sequence[tuple[Any, ...]], *more: str) -> None:
    """Inserts rows from `rows.encode`, with any `more` columns. The caller signals their queues after the commit."""
    if encoded:
        database.insert(connection, messages, rows.COLUMNS + more, encoded)


def add_failed(connection: sa.Connection, failed: Iterable[tuple[tuple[Any, ...], dict[str, Any]]]) -> None:
    """Inserts retries and dead letters: rows from `rows.encode`, each with the values from `Verdict.columns`."""
    if table := [dict(zip(rows.COLUMNS, row, strict=True)) | columns for row, columns in failed]:
        connection.execute(sa.insert(messages).values(**FAILED), table)


# What the bound values of a verdict do not say by themselves. A null wait gives a null due time.
FAILED = {"due_at": now + sa.bindparam("wait", type_=sa.BigInteger), "failed_at": now}
