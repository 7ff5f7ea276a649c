"""Writes a topic's messages to its subscriptions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bridge.message import Message
from bridge.store import enqueue, progress, rows
from bridge.store.database import Database
from bridge.store.failures import FailedAttempt
from bridge.transports.database.destination import RowDestination

Route = Callable[[Message], tuple[list[str], dict[str, str]]]


class _Routed(NamedTuple):
    message: Message
    row: tuple[Any, ...]  # without its queue
    matching: list[str]
    failures: dict[str, str]  # the error of each subscription whose filter failed

    def also(self, route: Route) -> "_Routed":
        matching, failures = route(self.message)
        matching = list(dict.fromkeys([*self.matching, *matching]))
        failures = {name: error for name, error in (failures | self.failures).items() if name not in matching}
        return self._replace(matching=matching, failures=failures)


class TopicDestination(RowDestination):
    """A copy for each subscription whose filter matches, all in the same transaction.

    `other_routes` gives the subscriptions that only other instances' versions of the config have.
    """

    copies_once = False

    def __init__(
        self, database: Database, topic: str, keep: float, route: Route, other_routes: Callable[[Any], Sequence[Route]]
    ) -> None:
        super().__init__(database, topic, keep)
        self.route = route
        self.other_routes = other_routes

    def encode(self, message: Message) -> _Routed:
        return _Routed(message, rows.encode(self.queue, message)[:-1], *self.route(message))

    def insert(self, connection: Any, encoded: list[_Routed]) -> set[str]:
        for route in self.other_routes(connection):
            encoded = [routed.also(route) for routed in encoded]
        copies = [(*routed.row, name) for routed in encoded for name in routed.matching]
        enqueue.add(self.database, connection, copies)
        # A filter that fails makes a dead letter of its own subscription's copy, and of no other.
        failed = (
            ((*routed.row, name), FailedAttempt(f"topic:{self.queue}", error).columns())
            for routed in encoded
            for name, error in routed.failures.items()
        )
        enqueue.add_failed(connection, failed)
        if unmatched := sum(not (routed.matching or routed.failures) for routed in encoded):
            progress.count(connection, {(self.queue, "unmatched"): unmatched})
        return {copy[-1] for copy in copies}
