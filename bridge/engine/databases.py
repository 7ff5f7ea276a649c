"""The databases that a process has open, and the destinations that write to queues."""

import threading

from bridge.config import Config, Rule, Topic
from bridge.contracts import Destination
from bridge.secrets import Url
from bridge.store.database import Database
from bridge.store.lease import Lease
from bridge.transports.database import SqlQueue
from bridge.transports.database.destination import RowDestination
from bridge.transports.database.topic import TopicDestination
from bridge.transports.queue import Queue, SourceContext


class Databases:
    """The store and any other databases with queues, each opened once for the whole process."""

    def __init__(self, config: Config, *, create: bool = True) -> None:
        self._create = create
        self._settings = config.store
        self._lock = threading.Lock()
        self._open: dict[Url, Database] = {}
        self.leases: dict[Url, Lease] = {}

    @property
    def store(self) -> Database:
        return self.at(self._settings.url)

    def at(self, url: Url) -> Database:
        with self._lock:
            if url not in self._open:
                self._open[url] = Database(url, create=self._create)
            return self._open[url]

    def in_use(self) -> list[Database]:
        with self._lock:
            return list(self._open.values())

    def lease(self, url: Url, instance: str) -> Lease:
        if url not in self.leases:
            self.leases[url] = Lease(self.at(url), instance, self._settings.lease)
            self.leases[url].start()
        return self.leases[url]

    def close(self) -> None:
        for lease in self.leases.values():
            lease.stop()
        for database in self._open.values():
            database.close()


def source_context(rule: Rule, store: Database) -> SourceContext:
    settings = rule.settings
    return SourceContext(
        rule.name, store, settings.mode != "shared", settings.group_by.text if settings.group_by else None
    )


def queue_destination(config: Config, databases: Databases, target: Queue | Topic) -> Destination:
    keep = config.store.dedupe_window
    if isinstance(target, Topic):
        return TopicDestination(databases.store, target.name, keep, target.route)
    if isinstance(target, SqlQueue):
        return RowDestination(databases.at(target.url), target.name, keep)
    return target.destination()
