"""An instance's lease on a database. Its claims stand until the lease is ended, by itself or by another instance."""

import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from bridge.contracts import BridgeError, Unavailable
from bridge.store import claims
from bridge.store.database import Database
from bridge.store.schema import instances, messages, now, rules
from bridge.store.watch import Watcher

i, m = instances, messages
LEASE = 6.0
_LIVE = sa.select(i.c.id).where(i.c.ended.is_(None))
_RENEW = (
    sa.update(i)
    .where(i.c.id == sa.bindparam("token"), i.c.ended.is_(None))
    .values(seen_at=now, lease_until=now + sa.bindparam("millis", type_=sa.BigInteger))
)
_OTHERS = sa.select(i.c.id, i.c.machine, i.c.pid, i.c.session, (i.c.lease_until < now).label("late")).where(
    i.c.ended.is_(None), i.c.id != sa.bindparam("token")
)
_CUT_OFF = sa.text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
    "WHERE application_name = :session AND usename = current_user AND xact_start IS NOT NULL"
)


@cache
def this_machine() -> str | None:
    """Names the space in which our process id means something."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return None


def has_died(machine: str | None, pid: int) -> bool:
    """True if the process ran here and is gone, so that nobody need wait for its lease to run out."""
    if machine is None or machine != this_machine():
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


class Lease:
    """Renews itself, ends the leases that others let lapse, and runs the database's watcher."""

    def __init__(self, database: Database, name: str, seconds: float = LEASE) -> None:
        self.database = database
        self.name = name
        self.seconds = seconds
        self.token: str | None = None  # a new one after each loss
        self.fault: str | None = None  # why the last renewal failed
        self.alone = threading.Lock()  # held while a row runs that may have killed an instance
        self.tried = threading.Event()
        self._stopped = threading.Event()
        self._steady_since = 0.0
        self._renewed_at: float | None = None
        self._next_rescue = 0.0
        self._abandoned: set[tuple[str, bool]] = set()  # queues, and whether it is their dead letters
        self._tidying = threading.Lock()

    def start(self) -> None:
        self._watcher = Watcher(self.database)
        self._thread = threading.Thread(target=self._run, name="lease", daemon=True)
        self._thread.start()

    def current(self) -> str:
        self.tried.wait()
        if token := self.token:
            return token
        raise Unavailable(self.fault or "the lease was lost")

    def abandon(self, queue: str, dead: bool) -> None:
        """For a source that closes and cannot hand back its claims. No other instance could, while this one lives."""
        self._abandoned.add((queue, dead))

    def inherit(self, queue: str, dead: bool) -> bool:
        """For a source that opens. True if abandoned claims are now its job."""
        with self._tidying:
            found = (queue, dead) in self._abandoned
            self._abandoned.discard((queue, dead))
        return found

    def _release_abandoned(self) -> None:
        with self._tidying, suppress(BridgeError):  # a full disk may refuse this and still allow a renewal
            for queue, dead in list(self._abandoned):
                with self.database.write(reserved=True) as connection:
                    claims.release_others(connection, self.token or "", queue, (), dead=dead)
                self._abandoned.remove((queue, dead))

    def stop(self) -> None:
        """Ends the lease in good order: what is still claimed goes back, and is not blamed."""
        self._stopped.set()
        self._watcher.stop()
        self._thread.join()
        if self.token:
            with suppress(BridgeError):
                self._end([self.token], "stopped")

    def _run(self) -> None:
        while True:
            try:
                self._renew()
                self.fault = None
                self._release_abandoned()
            except BridgeError as error:
                self.fault = str(error)
            self.tried.set()
            if self._stopped.wait(self.seconds / 6):
                return

    def _renew(self) -> None:
        lost, token = False, self.token
        with self.database.write(reserved=True) as connection:
            arguments = {"token": token, "millis": int(self.seconds * 1000)}
            if token is None or not connection.execute(_RENEW, arguments).rowcount:
                lost, self.token, token = token is not None, None, uuid.uuid4().hex[:12]
                connection.execute(self._registration(token))
            others = connection.execute(_OTHERS, {"token": token}).all()
        clock = time.monotonic()
        if self._renewed_at and clock - self._renewed_at > self.seconds / 2:
            self._steady_since = clock  # the database may have been away for everyone: give them time to return
        self._renewed_at = clock
        steady = not self._steady_since or clock - self._steady_since > self.seconds
        gone = [other for other in others if (other.late and steady) or has_died(other.machine, other.pid)]
        try:
            if gone or clock > self._next_rescue:
                self._cut_off(gone)
                self._end([other.id for other in gone], "lost")
                self._next_rescue = clock + 60
        finally:
            self.token = token
            if lost:
                for reader in self.database.signals.readers():
                    reader.wake()

    def _registration(self, token: str) -> sa.Insert:
        return sa.insert(i).values(
            id=token,
            name=self.name,
            host=socket.gethostname(),
            machine=this_machine(),
            pid=os.getpid(),
            session=self.database.session,
            started_at=now,
            seen_at=now,
            lease_until=now + int(self.seconds * 1000),
        )

    def _cut_off(self, gone: list[Any]) -> None:
        """An instance that froze inside a transaction would keep its locks for ever."""
        if gone and not self.database.is_sqlite:
            with self.database.write(reserved=True) as connection:
                for other in gone:
                    connection.execute(_CUT_OFF, {"session": other.session})

    def _end(self, tokens: list[str], how: str) -> None:
        """Ends leases and frees all that no live instance holds, in one step, so that a successor finds it in order."""
        with self.database.transaction(reserved=True) as connection:
            self.database.lock(connection, "leases")
            connection.execute(sa.update(i).where(i.c.id.in_(tokens), i.c.ended.is_(None)).values(ended=how))
            connection.execute(sa.update(rules).where(rules.c.holder.not_in(_LIVE)).values(holder=None))
            stopped = m.c.claim.in_(sa.select(i.c.id).where(i.c.ended == "stopped"))
            crashes = m.c.crashes + sa.case((stopped | (m.c.state == "dead"), 0), else_=1)
            orphans = sa.update(m).where(m.c.claim.is_not(None), m.c.claim.not_in(_LIVE))
            queues = set(connection.scalars(orphans.values(claim=None, crashes=crashes).returning(m.c.queue)))
        if queues:
            self.database.announce(*queues)
