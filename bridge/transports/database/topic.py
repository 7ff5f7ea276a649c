"""Writes a topic's messages to its subscriptions."""

from collections.abc import Callable
from typing import Any

from bridge.message import Message
from bridge.store import enqueue, progress, rows
from bridge.store.database import Database
from bridge.store.verdict import Verdict
from bridge.transports.database.destination import RowDestination

Route = Callable[[Message], tuple[list[str], dict[str, str]]]


class TopicDestination(RowDestination):
    """A copy for each subscription whose filter matches, all in the same transaction."""

    copies_once = False

    def __init__(self, database: Database, topic: str, keep: float, route: Route) -> None:
        super().__init__(database, topic, keep)
        self.route = route

    def encode(self, message: Message) -> Any:
        row = rows.encode(self.queue, message)[:-1]
        matching, failures = self.route(message)
        # A filter that fails makes a dead letter of its own subscription's copy, and of no other.
        failed = [((*row, name), Verdict(f"topic:{self.queue}", error).columns()) for name, error in failures.items()]
        return [(*row, name) for name in matching], failed

    def insert(self, connection: Any, encoded: list[Any]) -> set[str]:
        copies = [copy for made, _ in encoded for copy in made]
        enqueue.add(self.database, connection, copies)
        enqueue.add_failed(connection, (row for _, failed in encoded for row in failed))
        if unmatched := sum(not (made or failed) for made, failed in encoded):
            progress.count(connection, {(self.queue, "unmatched"): unmatched})
        return {copy[-1] for copy in copies}
