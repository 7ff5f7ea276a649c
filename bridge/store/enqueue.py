"""Adds rows, each at most once."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from bridge.contracts import Delivery, digest
from bridge.store import rows
from bridge.store.dialect import Dialect, dialect_of, driver_of
from bridge.store.schema import CLOCK, messages, now, receipts

# Records of a log share their receipts: one row has a bit for each of 4,096 offsets in a row. The key of such a record
# is this mark, ten bytes that name its block of offsets, and two that give its place in the block. A bit is as exact as
# a row, so records may arrive in any order, and a retry is recognised by the key that it keeps.
BLOCK = 4096
_IN_BLOCK = b"\xb1\x0c\x4b\x17"
_BLOCK_NAME = (2**80 - 1) << 16
_NOT_FORMER = b"not from 0.1.0.."  # the content of a receipt under 0.1.0's key that 0.1.0 did not write

_SET_BITS = sa.update(receipts).where(receipts.c.key == sa.bindparam("block")).values(content=sa.bindparam("bits"))


# In these statements all keys travel as one bound value, which the database cuts up. That costs the driver far less
# than an array does, or a row for each key.
def _insert(dialect: Dialect, key_width: int, content: str) -> str:
    return (
        f"INSERT INTO bridge_receipts (key, content, expires_at) SELECT substr(:keys, n, {key_width}), {content}, "
        f"{CLOCK[dialect.name]} + :keep FROM s WHERE true"
    )


@lru_cache(64)
def _issue(dialect: Dialect, paired: bool) -> sa.TextClause:
    """Inserts the receipts that are new, and returns their keys. If `paired`, each key has its content behind it."""
    insert = _insert(dialect, 16, "substr(:keys, n + 16, 16)" if paired else "NULL")
    numbers = dialect.numbers(32 if paired else 16)
    return sa.text(dialect.joining_keys(numbers, f"{insert} ON CONFLICT DO NOTHING RETURNING key"))


@lru_cache(64)
def _lock_blocks(dialect: Dialect) -> sa.TextClause:
    """Creates or renews the row of each block, which locks it, and returns its bits."""
    return sa.text(
        f"{dialect.numbers(14)} {_insert(dialect, 14, 'NULL')} "
        "ON CONFLICT (key) DO UPDATE SET expires_at = excluded.expires_at RETURNING key, content"
    )


def block_key(name: str) -> bytes:
    """The first 14 bytes of the keys of one block's records. The other two are `(offset % BLOCK).to_bytes(2)`."""
    return _IN_BLOCK + hashlib.sha256(ascii(name).encode()).digest()[:10]


def is_in_block(key: bytes) -> bool:
    """Is this key's receipt a bit in a block's row?"""
    return key.startswith(_IN_BLOCK)


@lru_cache(4096)
def _scope(destination: str) -> int:
    return int.from_bytes(hashlib.sha256(destination.encode()).digest()[:16])


def receipt_key(destination: str, key: bytes) -> bytes:
    """`Delivery.key`, made particular to one destination."""
    scope = _scope(destination)
    return (int.from_bytes(key) ^ (scope & _BLOCK_NAME if key.startswith(_IN_BLOCK) else scope)).to_bytes(16)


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
    blocks = slice(bisect_left(ordered, _IN_BLOCK), bisect_right(ordered, _IN_BLOCK.ljust(16, b"\xff")))
    issued = _set_bits(connection, ordered[blocks], keep)
    singles = ordered[: blocks.start] + ordered[blocks.stop :]
    joined = _add_receipts(connection, singles, keep, contents) if singles else b""
    if len(issued) + len(joined) // 16 == len(ordered):
        return [True] * len(keys)
    unclaimed = dict.fromkeys([*issued, *(joined[at : at + 16] for at in range(0, len(joined), 16))], True)
    return [key is None or unclaimed.pop(key, False) for key in keys]


def _add_receipts(
    connection: sa.Connection, keys: list[bytes], keep: float, contents: Mapping[bytes, bytes] | None
) -> bytes:
    """Returns the keys that had no receipt, joined."""
    wanted = b"".join([key + contents[key] for key in keys] if contents else keys)
    arguments = {"keys": wanted, "size": len(wanted), "keep": int(keep * 1000)}
    return b"".join(connection.scalars(_issue(dialect_of(connection), bool(contents)), arguments).all())


def _set_bits(connection: sa.Connection, keys: list[bytes], keep: float) -> list[bytes]:
    """Returns the keys whose bit was not set. `keys` are sorted."""
    if not keys:
        return []
    by_block = {block: list(members) for block, members in groupby(keys, itemgetter(slice(14)))}
    arguments = {"keys": b"".join(by_block), "size": 14 * len(by_block), "keep": int(keep * 1000)}
    issued, changes = [], []
    for block, content in connection.execute(_lock_blocks(dialect_of(connection)), arguments).all():
        members = by_block[block]
        bits = bytearray((content or b"").ljust(int.from_bytes(members[-1][14:]) // 8 + 1, b"\0"))
        for key in members:
            byte, bit = key[14] << 5 | key[15] >> 3, 1 << (key[15] & 7)
            if not bits[byte] & bit:
                bits[byte] |= bit
                issued.append(key)
        changes.append({"block": block, "bits": bytes(bits)})
    connection.execute(_SET_BITS, changes)
    return issued


def without_former(
    connection: sa.Connection, destination: str, deliveries: Sequence[Delivery], new: list[bool], keep: float
) -> list[bool]:
    """Returns `new` from `first_times`, but False where 0.1.0 has a receipt under the delivery's former identity.

    The others get such a receipt too, since a retry that 0.1.0 left in the store still has the former key. Its content
    tells it from 0.1.0's own, because two readers of one topic share a former identity.
    """
    former = {
        at: receipt_key(destination, digest(delivery.former_identity, delivery.taken))
        for at, delivery in enumerate(deliveries)
        if delivery.former_identity is not None
    }
    if not former:
        return new
    keys = list(former.values())
    first_times(connection, keys, keep, dict.fromkeys(keys, _NOT_FORMER))
    known = {key for key, content in contents_of(connection, keys).items() if content != _NOT_FORMER}
    return [is_new and former.get(at) not in known for at, is_new in enumerate(new)]


def contents_of(connection: sa.Connection, keys: Sequence[bytes]) -> dict[bytes, bytes]:
    """The content of the receipt of each key that has one."""
    found = connection.execute(sa.select(receipts.c.key, receipts.c.content).where(receipts.c.key.in_(keys)))
    return {key: content for key, content in found}  # noqa: C416


def add(connection: sa.Connection, encoded: Sequence[tuple[Any, ...]], *more: str) -> None:
    """Inserts rows from `rows.encode`, with any `more` columns. The caller signals their queues after the commit."""
    if encoded:
        dialect_of(connection).bulk_insert(driver_of(connection), messages, rows.COLUMNS + more, encoded)


def add_failed(connection: sa.Connection, failed: Iterable[tuple[tuple[Any, ...], dict[str, Any]]]) -> None:
    """Inserts retries and dead letters: rows from `rows.encode`, each with the values from `FailedAttempt.columns`."""
    if table := [dict(zip(rows.COLUMNS, row, strict=True)) | columns for row, columns in failed]:
        connection.execute(sa.insert(messages).values(**FAILED), table)


# The columns of a failed row that come from the database's clock. A null wait gives a null due time.
FAILED = {"due_at": now + sa.bindparam("wait", type_=sa.BigInteger), "failed_at": now}
