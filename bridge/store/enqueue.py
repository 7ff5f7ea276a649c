"""Adds rows, each at most once."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import sqlalchemy as sa

from bridge.contracts import Delivery
from bridge.store import rows
from bridge.store.database import Database
from bridge.store.schema import CLOCK, messages, now, receipts

# The receipts travel as one value, there and back, which costs the driver far less than an array or a row for each.
_AROUND = {
    "postgresql": "WITH s(n) AS (SELECT generate_series(1, CAST(:size AS INTEGER), {width})), issued AS ({insert}) "
    "SELECT coalesce(string_agg(key, ''), '') FROM issued",
    "sqlite": "WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + {width} FROM s WHERE n + {width} < :size) "
    "{insert}",
}


@cache
def _issue(dialect: str, paired: bool) -> sa.TextClause:
    """`paired` if each key has its content behind it."""
    content = "substr(:keys, n + 16, 16)" if paired else "NULL"
    insert = (
        f"INSERT INTO bridge_receipts (key, content, expires_at) SELECT substr(:keys, n, 16), {content}, "
        f"{CLOCK[dialect]} + :keep FROM s WHERE true ON CONFLICT DO NOTHING RETURNING key"
    )
    return sa.text(_AROUND[dialect].format(width=32 if paired else 16, insert=insert))


@lru_cache(4096)
def _scope(destination: str) -> int:
    return int.from_bytes(hashlib.sha256(destination.encode()).digest()[:16])


def receipt_key(destination: str, key: bytes) -> bytes:
    """`Delivery.key`, made particular to one destination."""
    return (int.from_bytes(key) ^ _scope(destination)).to_bytes(16)


def receipt_of(destination: str, delivery: Delivery) -> bytes | None:
    """None for a delivery with no identity: its redelivery could not be recognised."""
    return None if delivery.identity is None else receipt_key(destination, delivery.key)


def first_times(
    connection: sa.Connection, keys: Sequence[bytes | None], keep: float, contents: Mapping[bytes, bytes] | None = None
) -> list[bool]:
    """Writes receipts in the caller's transaction, and tells for each key whether it is new. None always is.

    With `contents`, each new receipt is tied to the 16 bytes that are there for its key.
    """
    # Sorted, so that two instances with the same messages cannot deadlock.
    ordered = sorted(filter(None, keys))
    if not ordered:
        return [True] * len(keys)
    wanted = b"".join([key + contents[key] for key in ordered] if contents else ordered)
    arguments = {"keys": wanted, "size": len(wanted), "keep": int(keep * 1000)}
    joined = b"".join(connection.scalars(_issue(connection.dialect.name, bool(contents)), arguments).all())
    if len(joined) == 16 * len(ordered):
        return [True] * len(keys)
    issued = {joined[at : at + 16]: True for at in range(0, len(joined), 16)}
    return [key is None or issued.pop(key, False) for key in keys]


def contents_of(connection: sa.Connection, keys: Sequence[bytes]) -> dict[bytes, bytes]:
    """Of those keys that have a receipt."""
    found = connection.execute(sa.select(receipts.c.key, receipts.c.content).where(receipts.c.key.in_(keys)))
    return {key: content for key, content in found}  # noqa: C416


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
