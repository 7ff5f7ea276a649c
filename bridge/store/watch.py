"""One thread for each database that wakes readers: on a notice, at a row's due time, and by polling."""

import os
import select
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from bridge.contracts import BridgeError
from bridge.store.database import PATIENCE, Database, sqlite_path
from bridge.store.schema import CHANNEL, in_state, is_ready, messages, now, one_of, word

m = messages
SQLITE_POLL = 0.1  # seconds between looks at the file's change counter
PROMOTE_AT_ONCE = 5000


class Watcher:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._stopped = threading.Event()
        self._next_look = 0.0
        self._bell, self._ring = os.pipe()
        os.set_blocking(self._ring, False)
        database.signals.on_due = self.look_in
        threading.Thread(target=self._run, name="watcher", daemon=True).start()

    def look_in(self, seconds: float) -> None:
        if time.monotonic() + seconds < self._next_look:
            self._next_look = time.monotonic() + seconds
            os.write(self._ring, b".")

    def stop(self) -> None:
        self._stopped.set()
        self.look_in(0)

    def _run(self) -> None:
        while not self._stopped.is_set():
            try:
                self.database.prepare()
                with self.database.errors(), self._changes() if self.database.is_sqlite else self._notices() as wait:
                    while not self._stopped.is_set():
                        if time.monotonic() >= self._next_look:
                            self._look()
                        wait(max(0, self._next_look - time.monotonic()))
            except BridgeError:
                # The readers meet the same fault and report it.
                for reader in self.database.signals.readers():
                    reader.wake()
                self._stopped.wait(1)

    def _sleep(self, seconds: float, *also: Any) -> None:
        poller = select.poll()
        for descriptor in (self._bell, *also):
            poller.register(descriptor, select.POLLIN)
        if any(descriptor == self._bell for descriptor, _ in poller.poll(seconds * 1000)):
            os.read(self._bell, 4096)

    @contextmanager
    def _notices(self) -> Iterator[Callable[[float], None]]:
        from bridge.store import postgres

        database = self.database
        with closing(postgres.connect_to_store(database.url, PATIENCE, database.session)) as connection:
            connection.execute(f"LISTEN {CHANNEL}")
            self._next_look = 0

            def wait(seconds: float) -> None:
                self._sleep(seconds, connection.fileno())
                queues = {notice.payload for notice in connection.notifies(timeout=0)}
                database.signals.send(queues)
                if "" in queues:  # a row with a due time
                    self.look_in(0.05)

            yield wait

    @contextmanager
    def _changes(self) -> Iterator[Callable[[float], None]]:
        with closing(sqlite3.connect(sqlite_path(self.database.url), timeout=PATIENCE)) as connection:
            seen = None

            def wait(seconds: float) -> None:
                nonlocal seen
                self._sleep(min(seconds, SQLITE_POLL))
                if (version := connection.execute("PRAGMA data_version").fetchone()) != seen:
                    seen, self._next_look = version, 0

            yield wait

    def _look(self) -> None:
        signals = self.database.signals
        readers = signals.readers()
        self._next_look = time.monotonic() + min((reader.poll for reader in readers), default=1)
        if not readers:
            return
        with self.database.connect() as connection:
            found = connection.execute(_survey(tuple(sorted({reader.queue for reader in readers})))).all()
        for queue, ready, dead, due_in in found:
            if due_in is not None and due_in <= 0:
                promote(self.database, queue)
            if due_in is not None:
                self.look_in(max(due_in, 10) / 1000)
            if ready:
                signals.send([queue])
            if dead:
                signals.send([queue], dead=True)


@lru_cache(8)
def _survey(queues: tuple[str, ...]) -> "sa.Select[*tuple[Any, ...]]":
    names = sa.values(sa.column("name", sa.Text), name="watched").data([(queue,) for queue in queues]).cte("watched")
    here = m.c.queue == names.c.name
    next_due = sa.select(sa.func.min(m.c.due_at)).where(here, m.c.due_at.is_not(None)).scalar_subquery()

    def has(condition: Any) -> sa.ColumnElement[bool]:
        # Not EXISTS, which PostgreSQL may answer by reading every row of every queue into a hash table.
        return sa.select(m.c.queue).where(here, condition).limit(sa.literal_column("1")).scalar_subquery().is_not(None)

    return sa.select(names.c.name, has(is_ready()), has(in_state("dead")), next_due - now)


def promote(database: Database, queue: str) -> None:
    """Makes the rows whose time has come ready. One that was posted for later starts its clocks now."""
    due = sa.select(m.c.id).where(m.c.queue == queue, m.c.due_at <= now).order_by(m.c.due_at).limit(PROMOTE_AT_ONCE)
    due_now = due.with_for_update(skip_locked=True).correlate(None)
    entered = sa.case(
        (sa.and_(m.c.state == word("ready"), m.c.due_at > m.c.created_at), m.c.due_at), else_=m.c.created_at
    )
    with database.write() as connection:
        promoted = connection.execute(
            sa.update(m).where(one_of(m.c.id, due_now.scalar_subquery())).values(due_at=None, created_at=entered)
        )
    if promoted.rowcount:
        database.announce(queue)
