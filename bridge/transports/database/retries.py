"""The engine's RetryStore: keeps a source's failed messages as rows, and those that the source may discard."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import sqlalchemy as sa

from bridge.contracts import Delivery, digest
from bridge.errors import Unavailable
from bridge.store import copies, enqueue, rows
from bridge.store.failures import FailedAttempt
from bridge.transports.database.deliveries import failure_columns, fingerprint_of
from bridge.transports.database.source import RowSource


class RetryRows:
    """Writes to the queue that `source` reads, one row for a message however often its own source delivers it.

    `keep` is the longest that a receipt lasts. `hop` is what the worker adds to the hops of a message that it takes.
    """

    def __init__(self, source: RowSource, keep: float, hop: int = 1) -> None:
        self.source, self.database, self.queue = source, source.database, source.queue
        self.keep, self.hop = keep, hop

    def record_failures(self, failed: Sequence[tuple[Delivery, FailedAttempt]], *, plain: bool = False) -> list[bool]:
        """Tells for each whether it got a row now. With `plain`, a field that has no stored form is kept as text."""
        encoded = [(self._encode(each, plain), failure_columns(each, attempt)) for each, attempt in failed]
        with self.database.transaction() as connection:
            new = self._need_rows(connection, [delivery for delivery, _ in failed])
            enqueue.add_failed(connection, compress(encoded, new))
        self.source.expect([attempt.wait for _, attempt in failed])
        return new

    def add_untried(self, deliveries: Sequence[Delivery]) -> list[bool]:
        if fault := self.source.lease.fault:  # fail at once: the messages can run without the store
            raise Unavailable(fault)
        encoded = [(*self._encode(delivery, plain=False), fingerprint_of(delivery)) for delivery in deliveries]
        with self.database.transaction() as connection:
            new = self._need_rows(connection, deliveries)
            enqueue.add(connection, list(compress(encoded, new)), "fingerprint")
        self.source.expect([0])
        return new

    def end_receipts(self, receipts: Sequence[bytes]) -> None:
        if fault := self.source.lease.fault:
            raise Unavailable(fault)
        copies.end_receipts(self.database, receipts)

    def _encode(self, delivery: Delivery, plain: bool) -> tuple[Any, ...]:
        message = delivery.taken.replace(hops=delivery.taken.hops - self.hop)  # the rule has not passed it on yet
        return (rows.encode_failed if plain else rows.encode)(self.queue, message)

    def _need_rows(self, connection: sa.Connection, deliveries: Sequence[Delivery]) -> list[bool]:
        """Writes receipts, and tells which deliveries need a row: the new ones, and those whose earlier row is gone."""
        scope = f"parked {self.queue}"
        for delivery in deliveries:
            delivery.receipt = enqueue.receipt_of(scope, delivery)
        new = enqueue.first_times(connection, [delivery.receipt for delivery in deliveries], self.keep)
        new = enqueue.without_former(connection, scope, deliveries, new, self.keep)
        if all(new):
            return new
        known = [_fingerprints(delivery) for delivery, is_new in zip(deliveries, new, strict=True) if not is_new]
        stored = copies.with_rows(connection, self.queue, set().union(*known))
        stored.update(delivery.key for delivery in compress(deliveries, new))
        for at, delivery in enumerate(deliveries):
            if not new[at] and stored.isdisjoint(_fingerprints(delivery)):
                new[at] = True
                stored.add(delivery.key)
        return new


def _fingerprints(delivery: Delivery) -> set[bytes]:
    former = delivery.former_identity
    return {delivery.key} | (set() if former is None else {fingerprint_of(delivery), digest(former, delivery.taken)})
