"""The databases that a process has open."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Protocol

from bridge.common.secrets import Url
from bridge.common.supervisor import in_background
from bridge.errors import ConfigError, Unavailable
from bridge.store import dialects
from bridge.store.database import Database
from bridge.store.lease import Lease

COMPARE_WITHIN = 3.0  # seconds that a start or a command waits to learn whether a URL names the store
Key = tuple[Url, str | None]


def _key(url: Url) -> Key:
    """The URL with the server that it names now, since a reload can give its variable another value."""
    with suppress(ConfigError):  # the first use of the database reports that
        return url, repr(url.address())
    return url, None


class StoreSettings(Protocol):
    """The config's [store] table."""

    @property
    def url(self) -> Url: ...

    @property
    def lease(self) -> float: ...

    @property
    def dedupe_window(self) -> float: ...


class _OutsideLease(Lease):
    """A lease on a queue's database. It gives no token until that URL is known not to be another name of the store."""

    def __init__(self, databases: "Databases", url: Url, instance: str, seconds: float) -> None:
        super().__init__(databases.at(url), instance, seconds)
        self._databases = databases

    def current(self) -> str:
        token = super().current()
        if self._databases.is_store(self.database.url):  # the daemon is about to plan this rule anew
            raise Unavailable(f"{self.database.url.key}: this is the store's own database")
        return token


class Databases:
    """The store and any other databases with queues, each opened once for the whole process."""

    def __init__(self, settings: StoreSettings, instance: str = "", *, create: bool = True) -> None:
        """`instance` is the name under which the process takes its leases."""
        self.instance = instance
        self.dedupe_window = settings.dedupe_window
        self._create = create
        self._settings = settings
        self._lock = threading.Lock()
        self._store: Database | None = None
        self._others: dict[Key, Database] = {}
        self.leases: dict[Database, Lease] = {}
        self._is_store: dict[Key, bool] = {}
        self._comparisons: dict[Key, Future[bool]] = {}

    @property
    def store(self) -> Database:
        """Made on first use, so that a command which does not touch the store needs none of its variables."""
        with self._lock:
            self._store = self._store or Database(self._settings.url, create=self._create)
            return self._store

    def at(self, url: Url) -> Database:
        if url == self._settings.url:
            return self.store
        key = _key(url)
        with self._lock:
            if key not in self._others:
                self._others[key] = Database(url, create=self._create, is_store=False)
            return self._others[key]

    def in_use(self) -> list[Database]:
        with self._lock:
            return [database for database in (self._store, *self._others.values()) if database]

    def lease(self, url: Url) -> Lease:
        database, instance, seconds = self.at(url), self.instance, self._settings.lease
        if database not in self.leases:
            is_store = database is self.store
            lease = Lease(database, instance, seconds) if is_store else _OutsideLease(self, url, instance, seconds)
            lease.start()
            self.leases[database] = lease
        return self.leases[database]

    def is_store(self, url: Url) -> bool:
        """Does this URL name the store's database in other words? Raises BridgeError while that cannot be known."""
        key = _key(url)
        if key not in self._is_store:
            is_alike = dialects.name_for(url) == dialects.name_for(self._settings.url)
            self._is_store[key] = is_alike and self.store.is_same(self.at(url))
        return self._is_store[key]

    def store_aliases(self, urls: Iterable[Url], timeout: float) -> set[Url]:
        """Those URLs that are known to name the store. Waits only for the first comparison of each."""
        keys, first = [_key(url) for url in urls], []
        with self._lock:
            for key in keys:
                before = self._comparisons.get(key)
                if key not in self._is_store and (before is None or before.done()):
                    self._comparisons[key] = in_background(partial(self.is_store, key[0]))
                    first += [] if before else [self._comparisons[key]]
        wait(first, timeout)
        return {key[0] for key in keys if self._is_store.get(key)}

    def release_unused(self, read: Iterable[Url], written: Iterable[Url]) -> None:
        """After a reload: ends the lease on each database that no rule reads, and closes those that nothing uses."""
        leased = {self.store, *map(self.at, read)}
        used = leased | set(map(self.at, written))
        for database in self.leases.keys() - leased:
            self.leases.pop(database).stop()
        with self._lock:
            unused = [self._others.pop(key) for key, database in list(self._others.items()) if database not in used]
        for database in unused:
            database.close()

    def close(self) -> None:
        for lease in list(self.leases.values()):
            lease.stop()
        for database in self.in_use():
            database.close()
