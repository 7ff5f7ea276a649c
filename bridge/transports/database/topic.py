"""Writes a topic's messages to its subscriptions."""

from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa

from bridge.contracts import Delivery
from bridge.message import Message
from bridge.store import enqueue, progress
from bridge.store.database import Database
from bridge.store.failures import FailedAttempt
from bridge.transports.database.destination import RowDestination

Route = Callable[
    [Message], tuple[list[str], dict[str, str]]
]  # the filters that match, and the error of each that fails
OtherRoutes = Callable[[sa.Connection], Sequence[Route]]  # those that only other versions of the config have


class TopicDestination(RowDestination):
    """Writes a copy for each subscription whose filter matches, all in the same transaction."""

    inserts_once = False

    def __init__(self, database: Database, topic: str, keep: float, route: Route, other_routes: OtherRoutes) -> None:
        super().__init__(database, topic, keep)
        self.route, self.other_routes = route, other_routes

    def encode(self, delivery: Delivery) -> tuple[Any, bytes | None]:
        row, receipt = super().encode(delivery)
        return (delivery.message, row[:-1], *self.route(delivery.message)), receipt  # the last column is the queue

    def insert(self, connection: sa.Connection, encoded: list[Any]) -> set[str]:
        other_routes = self.other_routes(connection)
        copies, failed, unmatched = [], [], 0
        for message, row, matching, errors in encoded:
            for route in other_routes:
                more, more_errors = route(message)
                matching, errors = list(dict.fromkeys(matching + more)), more_errors | errors
            copies += [(*row, name) for name in matching]
            # A filter that fails makes a dead letter of its own subscription's copy, and of no other.
            failed += [((*row, name), error) for name, error in errors.items() if name not in matching]
            unmatched += not (matching or errors)
        enqueue.add(connection, copies)
        rule = f"topic:{self.queue}"
        enqueue.add_failed(connection, ((row, FailedAttempt(rule, error).columns()) for row, error in failed))
        progress.count(connection, {(self.queue, "unmatched"): unmatched} if unmatched else {})
        return {copy[-1] for copy in copies}
