"""One thread for each database that wakes sources: on a notice, at a row's due time, and by polling."""

import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from bridge.common.supervisor import start_thread
from bridge.errors import BridgeError
from bridge.store.database import Database
from bridge.store.schema import in_state, inserted_at, is_ready, messages, now, one_of, word

m = messages
POLL = 0.1  # seconds between looks at whether anything has been committed, where no notices come
CHECK_CONNECTION = 2.0  # seconds between checks that the connection still leads to the server that takes the writes
PROMOTE_AT_ONCE = 5000
Wait = Callable[[float], None]  # returns after that many seconds, or sooner if there may be news


class Watcher:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._stopped = threading.Event()
        self._next_look = 0.0
        self._wake_receiver, self._wake_sender = socket.socketpair()
        self._wake_sender.setblocking(False)
        self._waking = threading.Lock()
        database.signals.on_due = self.look_in
        self._thread = start_thread("watcher", self._run)

    def look_in(self, seconds: float) -> None:
        if time.monotonic() + seconds < self._next_look:
            self._next_look = time.monotonic() + seconds
            self._wake()

    def _wake(self) -> None:
        with self._waking, suppress(OSError):  # a wake-up is pending already, or the thread has ended
            self._wake_sender.send(b".")

    def stop(self) -> None:
        self._stopped.set()
        self._wake()

    def join(self) -> None:
        """Returns when the thread has ended, and has closed its connection and its sockets."""
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._stopped.is_set():
                try:
                    self._watch()
                except BridgeError:
                    # The sources meet the same fault and report it.
                    for waiter in self.database.signals.waiters():
                        waiter.wake()
                    self._stopped.wait(1)
        finally:
            with self._waking:
                self._wake_receiver.close()
                self._wake_sender.close()

    def _watch(self) -> None:
        database = self.database
        database.prepare()
        with database.errors(), closing(database.new_connection()) as connection:
            if notices := database.dialect.listen(connection):
                wait = self._listening(notices, connection.fileno())
            else:
                wait = self._polling(lambda: database.dialect.commit_marker(connection))
            self._next_look, checked_at = 0, time.monotonic()
            while not self._stopped.is_set():
                if time.monotonic() >= self._next_look:
                    self._look()
                wait(min(CHECK_CONNECTION, max(0, self._next_look - time.monotonic())))
                if time.monotonic() > checked_at + CHECK_CONNECTION:
                    database.dialect.identify(connection)
                    checked_at = time.monotonic()

    def _sleep(self, seconds: float, *also: Any) -> None:
        poller = select.poll()
        for descriptor in (self._wake_receiver, *also):
            poller.register(descriptor, select.POLLIN)
        if any(descriptor == self._wake_receiver.fileno() for descriptor, _ in poller.poll(seconds * 1000)):
            self._wake_receiver.recv(4096)

    def _listening(self, notices: Callable[[], set[str]], descriptor: int) -> Wait:
        def wait(seconds: float) -> None:
            # Read before sleeping: the driver may hold notices that came with an answer, and the socket has lost those.
            queues = notices()
            self.database.signals.send(queues)
            if "" in queues:  # a row with a due time
                self.look_in(0.05)
            if not queues:
                self._sleep(seconds, descriptor)

        return wait

    def _polling(self, version: Callable[[], object]) -> Wait:
        seen = None

        def wait(seconds: float) -> None:
            nonlocal seen
            self._sleep(min(seconds, POLL))
            if (found := version()) != seen:
                seen, self._next_look = found, 0

        return wait

    def _look(self) -> None:
        signals = self.database.signals
        waiters = signals.waiters()
        self._next_look = time.monotonic() + min((waiter.poll for waiter in waiters), default=1)
        if not waiters:
            return
        with self.database.connect() as connection:
            found = connection.execute(_queue_states(tuple(sorted({waiter.queue for waiter in waiters})))).all()
        for queue, ready, dead, due_at, clock in found:
            due_in = None if due_at is None else due_at - clock  # not in SQL, where an extreme due_at overflows
            if due_in is not None and due_in <= 0:
                promote(self.database, queue)
            if due_in is not None:
                self.look_in(max(due_in, 10) / 1000)
            if ready:
                signals.send([queue])
            if dead:
                signals.send([queue], dead=True)


@lru_cache(8)
def _queue_states(queues: tuple[str, ...]) -> "sa.Select[*tuple[Any, ...]]":
    """Selects for each queue: its name, whether it has ready rows and dead letters, its next due time, the time."""
    names = sa.values(sa.column("name", sa.Text), name="watched").data([(queue,) for queue in queues]).cte("watched")
    here = m.c.queue == names.c.name
    next_due = sa.select(sa.func.min(m.c.due_at)).where(here, m.c.due_at.is_not(None)).scalar_subquery()

    def has(condition: Any) -> sa.ColumnElement[bool]:
        # LIMIT 1 stands in for EXISTS, which PostgreSQL may answer by hashing every row of every queue.
        return sa.select(m.c.queue).where(here, condition).limit(sa.literal_column("1")).scalar_subquery().is_not(None)

    return sa.select(names.c.name, has(is_ready()), has(in_state("dead")), next_due, now)


def promote(database: Database, queue: str) -> None:
    """Makes the rows whose time has come ready. The age of one that was posted for later counts from then."""
    due = sa.select(m.c.id).where(m.c.queue == queue, m.c.due_at <= now).order_by(m.c.due_at).limit(PROMOTE_AT_ONCE)
    due_now = due.with_for_update(skip_locked=True).correlate(None)
    entered = sa.case(
        (sa.and_(m.c.state == word("ready"), m.c.due_at > m.c.created_at), m.c.due_at), else_=m.c.created_at
    )
    with database.write() as connection:
        promoted = connection.execute(
            sa.update(m)
            .where(one_of(m.c.id, due_now.scalar_subquery()))
            .values(due_at=None, created_at=entered, inserted_at=inserted_at())
        )
    if promoted.rowcount:
        database.announce(queue)
