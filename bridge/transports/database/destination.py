"""Writes rows, each batch with its receipts in one transaction."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

from bridge.contracts import WINDOW, BatchRefused, Delivery, Done, Report
from bridge.errors import BridgeError, DeliveryError, Down, Reject
from bridge.message import Message
from bridge.store import enqueue, rows
from bridge.store.database import Database
from bridge.transports.kit.blocking import BlockingDestination


class RowDestination(BlockingDestination):
    """One queue. `keep` is how long receipts last."""

    copies_once = True  # `insert` is one statement

    def __init__(self, database: Database, queue: str, keep: float) -> None:
        super().__init__(consumers=1, batch=2000)
        self.database = database
        self.queue = queue
        self.keep = keep
        self._encoded: dict[Delivery, Any] = {}

    def open(self, report: Report) -> None:
        with self.database.connect():
            super().open(report)

    def _window(self) -> int:
        return WINDOW

    def write(self, deliveries: Sequence[Delivery]) -> None:
        """Encodes on the caller's thread, while the database works on the batch before."""
        with suppress(Reject, ValueError, RecursionError):  # `deliver` meets it again, and finds whose it is
            self._encoded.update({delivery: self._prepare(delivery) for delivery in deliveries})
        super().write(deliveries)

    def _prepare(self, delivery: Delivery) -> tuple[Any, bytes | None]:
        return self.encode(delivery.message), enqueue.receipt_of(self.queue, delivery)

    def recall(self) -> None:
        self._encoded.clear()
        super().recall()

    def close(self) -> None:
        self._encoded.clear()
        super().close()

    def deliver(self, batch: list[Delivery], consumer: int) -> None:
        try:
            new = self.commit(batch)
        except (Reject, ValueError, RecursionError) as error:
            self.report(
                batch, BatchRefused(error if isinstance(error, Reject) else Reject(f"cannot be stored: {error}"))
            )
        except BridgeError as error:
            self.report(batch, error if isinstance(error, DeliveryError) else Down(str(error)))
        else:
            if all(new):
                return self.report(batch, Done.DELIVERED)
            self.report(list(compress(batch, new)), Done.DELIVERED)
            self.report(list(compress(batch, (not is_new for is_new in new))), Done.DUPLICATE)

    def commit(self, batch: list[Delivery]) -> list[bool]:
        """Tells for each delivery whether it was new here."""
        encoded, keys = zip(*[self._encoded.pop(each, None) or self._prepare(each) for each in batch], strict=True)
        # One COPY is a transaction by itself, which saves two round trips.
        is_one_copy = self.copies_once and self.database.dialect.bulk_insert_is_atomic and not any(keys)
        with self.database.write() if is_one_copy else self.database.transaction() as connection:
            new = self._first_times(connection, batch, keys)
            queues = self.insert(connection, list(compress(encoded, new)))
        self.database.signals.send(queues)
        return new

    def _first_times(self, connection: Any, batch: list[Delivery], keys: Sequence[bytes | None]) -> list[bool]:
        """Raises Conflict. Only what is posted has a content, and then always beside a key."""
        keyed = [(key, d.content) for d, key in zip(batch, keys, strict=True) if key and d.content]
        new = enqueue.first_times(connection, keys, self.keep, dict(reversed(keyed)))
        if keyed and not all(new):
            first = enqueue.contents_of(connection, [key for key, _ in keyed])
            if any((first.get(key) or content) != content for key, content in keyed):
                raise Conflict
        return enqueue.without_former(connection, self.queue, batch, new, self.keep)

    def encode(self, message: Message) -> Any:
        return rows.encode(self.queue, message)

    def insert(self, connection: Any, encoded: list[Any]) -> set[str]:
        """Returns the queues that got rows."""
        enqueue.add(self.database, connection, encoded)
        return {self.queue}


class Conflict(Reject):
    """Two different messages came with one idempotency key."""

    def __init__(self) -> None:
        super().__init__("this idempotency key was used before, for other content")
