"""Writes rows, each batch with its receipts in one transaction."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

import sqlalchemy as sa

from bridge.contracts import WINDOW, BatchRefused, Delivery, Done, Report
from bridge.errors import BridgeError, DeliveryError, Down, Reject
from bridge.store import enqueue, rows
from bridge.store.database import Database
from bridge.transports.kit.blocking import BlockingDestination


class Conflict(Reject):
    """Two different messages came with one idempotency key."""

    def __init__(self) -> None:
        super().__init__("this idempotency key was used before, for other content")


class RowDestination(BlockingDestination):
    """One queue. `keep` is how long receipts last. A subclass changes `encode` and `insert`."""

    inserts_once = True  # `insert` makes one call of `enqueue.add`, and writes nothing else
    unstorable: tuple[type[Exception], ...] = (ValueError, RecursionError)  # these errors are a message's own fault
    refusal = "cannot be stored: {1}"  # given such an error's type and text

    def __init__(self, database: Database, queue: str, keep: float) -> None:
        super().__init__(consumers=1, batch=2000)
        self.database, self.queue, self.keep = database, queue, keep
        self._encoded: dict[Delivery, Any] = {}

    def open(self, report: Report) -> None:
        with self.database.connect():
            super().open(report)

    def _window(self) -> int:
        return WINDOW

    def write(self, deliveries: Sequence[Delivery]) -> None:
        """Encodes on the caller's thread, while the database works on the batch before."""
        with suppress(Reject, *self.unstorable):  # `deliver` meets the error again, and reports it
            self._encoded.update({delivery: self.encode(delivery) for delivery in deliveries})
        super().write(deliveries)

    def recall(self) -> None:
        self._encoded.clear()
        super().recall()

    def close(self) -> None:
        self._encoded.clear()
        super().close()

    def deliver(self, batch: list[Delivery], consumer: int) -> None:
        try:
            new = self.commit(batch)
        except Reject as error:
            self.report(batch, BatchRefused(error))
        except BridgeError as error:
            self.report(batch, error if isinstance(error, DeliveryError) else Down(str(error)))
        except self.unstorable as error:
            self.report(batch, BatchRefused(Reject(self.refusal.format(type(error).__name__, error))))
        else:
            self.report(list(compress(batch, new)), Done.DELIVERED)
            if not all(new):
                self.report(list(compress(batch, (not is_new for is_new in new))), Done.DUPLICATE)

    def commit(self, batch: list[Delivery]) -> list[bool]:
        """Tells for each delivery whether it was new here."""
        encoded, keys = zip(*[self._encoded.pop(each, None) or self.encode(each) for each in batch], strict=True)
        # Only posted messages have a content. If two of them share a key, the receipt gets that of the first.
        contents = [(key, each.content) for each, key in zip(batch, keys, strict=True) if key and each.content]
        # A lone statement needs no BEGIN and COMMIT, which saves two round trips.
        is_lone = self.inserts_once and self.database.dialect.bulk_insert_is_atomic and not any(keys)
        with self.database.write() if is_lone else self.database.transaction() as connection:
            new = enqueue.first_times(connection, keys, self.keep, dict(reversed(contents)))
            if contents and not all(new):
                first = enqueue.contents_of(connection, [key for key, _ in contents])
                if any((first.get(key) or content) != content for key, content in contents):
                    raise Conflict
            new = enqueue.without_former(connection, self.queue, batch, new, self.keep)
            queues = self.insert(connection, list(compress(encoded, new)))
        self.database.signals.send(queues)
        return new

    def encode(self, delivery: Delivery) -> tuple[Any, bytes | None]:
        """What `insert` needs of the delivery, and the key of its receipt."""
        return rows.encode(self.queue, delivery.message), enqueue.receipt_of(self.queue, delivery)

    def insert(self, connection: sa.Connection, encoded: list[Any]) -> set[str]:
        """Returns the queues that got rows."""
        enqueue.add(connection, encoded)
        return {self.queue}
