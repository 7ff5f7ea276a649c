"""An instance's lease on a database. Its claims stand until the lease is ended, by itself or by another instance."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial

import sqlalchemy as sa

from bridge.common import log
from bridge.common.supervisor import in_background, start_thread
from bridge.errors import BridgeError, Unavailable
from bridge.store import upgrade
from bridge.store.claims import Claims
from bridge.store.database import Database
from bridge.store.processes import has_died, this_machine
from bridge.store.rows import storable
from bridge.store.schema import instances, messages, now, rules
from bridge.store.watch import Watcher

i, m = instances, messages
LEASE = 6.0
CLOSE_WITHIN = 4.0  # seconds; a source's `close` may take five
_LIVE = sa.select(i.c.id).where(i.c.ended.is_(None))
_THIS = i.c.id == sa.bindparam("token")
# A lease whose last renewal is missing has been restored from a backup, and so have the claims under it.
_RENEW = (
    sa.update(i)
    .where(_THIS, i.c.ended.is_(None), i.c.seen_at >= sa.bindparam("last", type_=sa.BigInteger))
    .values(seen_at=now, lease_until=now + sa.bindparam("millis", type_=sa.BigInteger))
    .returning(i.c.seen_at)
)
_OTHERS = sa.select(i.c.id, i.c.machine, i.c.pid, i.c.session, (i.c.lease_until < now).label("late")).where(
    i.c.ended.is_(None), i.c.id != sa.bindparam("token")
)


class Lease:
    """Its thread renews it, and ends the leases that other instances have let lapse. It also runs the watcher."""

    def __init__(self, database: Database, name: str, seconds: float = LEASE) -> None:
        self.database = database
        self.name = name
        self.seconds = seconds
        self.token: str | None = None  # names the lease in the database; each loss is followed by a new one
        self.fault: str | None = None  # why the last renewal failed
        self.suspect_lock = threading.Lock()  # held while a row runs that may have killed an instance
        self.tried = threading.Event()  # set once the first attempt to take the lease has ended
        self._stopped = threading.Event()
        self._disturbed_at = 0.0  # when renewals last had a gap; for one lease after it, no other counts as lapsed
        self._renewed_at: float | None = None
        self.renewed_at = 0  # the database's time of the last renewal
        self._tables: int | None = None  # `Database.tables` when the token was registered
        self._taken: set[str] = set()  # every token that this object has tried to register
        self._next_cleanup = 0.0
        self._abandoned: set[tuple[str, bool]] = set()  # queues, and whether it is their dead letters
        self._abandoned_lock = threading.Lock()
        self._closing: dict[tuple[str, bool], Future[None]] = {}  # by queue, as `_abandoned`

    def start(self) -> None:
        self._watcher = Watcher(self.database)
        self._thread = start_thread("lease", self._run)

    def current(self) -> str:
        self.tried.wait()
        if token := self.token:
            return token
        raise Unavailable(self.fault or "the lease was lost")

    def close_source(self, queue: str, dead: bool, release: Callable[[], None]) -> None:
        """Runs a closing source's `release`, and waits for it only so long. If the database is slow, it goes on."""
        if self._is_closing(queue, dead):  # this source could not open, so it has no claims
            return
        try:
            closing = self._closing[queue, dead] = in_background(release)
        except RuntimeError:  # a limit on threads
            return release()
        if wait([closing], CLOSE_WITHIN).done:
            closing.result()

    def _is_closing(self, queue: str, dead: bool) -> bool:
        return (closing := self._closing.get((queue, dead))) is not None and not closing.done()

    def abandon(self, queue: str, dead: bool) -> None:
        """A source has closed without releasing its claims. The lease keeps trying, since no other instance may."""
        self._abandoned.add((queue, dead))

    def inherit(self, queue: str, dead: bool) -> bool:
        """A source is opening. Returns True if there are abandoned claims, which that source must now release."""
        if self._is_closing(queue, dead):  # that release would also take the new source's claims
            raise Unavailable(f"{self.database.url.key}: the claims on {queue} are still being released")
        with self._abandoned_lock:
            found = (queue, dead) in self._abandoned
            self._abandoned.discard((queue, dead))
        return found

    def _release_abandoned(self) -> None:
        with self._abandoned_lock, suppress(BridgeError):  # a full disk may refuse this and still allow a renewal
            for queue, dead in list(self._abandoned):
                Claims(self.database, queue, self.token or "", dead).release_others((), reserved=True)
                self._abandoned.remove((queue, dead))

    def stop(self) -> None:
        """Ends the lease in good order: rows that are still claimed are released, and no crash is counted for them."""
        wait(list(self._closing.values()))  # they may still have finished rows to delete
        self._stopped.set()
        self._watcher.stop()
        self._thread.join()
        if self.token:
            with suppress(BridgeError):
                self._end([self.token], "stopped")
        self._watcher.join()

    def _run(self) -> None:
        while True:
            try:
                self._renew()
                self.fault = None
                self._release_abandoned()
            except BridgeError as error:
                self.fault = str(error)
            except BaseException as error:  # it ends the thread, so nobody may wait for a lease or rely on one
                self.token, self.fault = None, f"{self.database.url.key}: the lease is no longer renewed: {error!r}"
                raise
            finally:
                self.tried.set()
            if self._stopped.wait(self.seconds / 6):
                return

    def _renew(self) -> None:
        token = self.token
        is_new = token is None or not self._extend(token)
        if token is None or is_new:
            token = self._register()
        with self.database.connect(reserved=True) as connection:
            others = connection.execute(_OTHERS, {"token": token}).all()
        clock = time.monotonic()
        if self._renewed_at and clock - self._renewed_at > self.seconds / 2:
            self._disturbed_at = clock  # the database may have been away for everyone: give them time to return
        self._renewed_at = clock
        steady = not self._disturbed_at or clock - self._disturbed_at > self.seconds
        former = [other.id for other in others if other.id in self._taken]
        others = [other for other in others if other.id not in self._taken]
        gone = [other for other in others if (other.late and steady) or has_died(other.machine, other.pid)]
        try:
            if former:
                self._end(former, "stopped")
            if gone or is_new or clock > self._next_cleanup:
                if gone:  # an instance that froze inside a transaction would keep its locks for ever
                    connect = partial(self.database.write, reserved=True)
                    self.database.dialect.end_sessions(connect, [other.session for other in gone])
                self._end([other.id for other in gone], "lost")
                self._next_cleanup = clock + 60
        finally:
            self.token = token
            if is_new:
                for waiter in self.database.signals.waiters():
                    waiter.wake()

    def _extend(self, token: str) -> bool:
        """False if the lease is lost: another instance has ended it, or the database has gone back in time."""
        with self.database.write(reserved=True) as connection:
            arguments = {"token": token, "millis": int(self.seconds * 1000), "last": self.renewed_at}
            if self.database.tables == self._tables and (renewed := connection.scalars(_RENEW, arguments).all()):
                self.renewed_at = renewed[0]
                return True
            self.token = None
            self.database.check_again()
            if not connection.scalar(sa.select(i.c.ended).where(_THIS), {"token": token}):
                log.warning("the database was restored or replaced", database=self.database.url.key)
                self._disturbed_at = time.monotonic()  # the other leases in a backup are late, but may be alive
        return False

    def _register(self) -> str:
        token = uuid.uuid4().hex[:12]
        with self.database.write(reserved=True) as connection:
            self._taken.add(token)
            [self.renewed_at] = connection.scalars(self._registration(token).returning(i.c.seen_at)).all()
            self._tables = self.database.tables
        return token

    def _registration(self, token: str) -> sa.Insert:
        return sa.insert(i).values(
            id=token,
            name=storable(self.name),
            host=storable(socket.gethostname()),
            machine=this_machine(),
            pid=os.getpid(),
            session=self.database.session,
            started_at=now,
            seen_at=now,
            lease_until=now + int(self.seconds * 1000),
        )

    def _end(self, tokens: list[str], how: str) -> None:
        """Ends these leases, and frees the rules and rows of every lease that has ended.

        It is one transaction, so that whoever takes over a rule finds its oldest rows free, and keeps their order.
        """
        with self.database.transaction(reserved=True) as connection:
            self.database.lock(connection, "leases")
            connection.execute(sa.update(i).where(i.c.id.in_(tokens), i.c.ended.is_(None)).values(ended=how))
            if self.database.is_store or upgrade.has_store(connection):  # it may be another config's store
                connection.execute(sa.update(rules).where(rules.c.holder.not_in(_LIVE)).values(holder=None))
            stopped = m.c.claim.in_(sa.select(i.c.id).where(i.c.ended == "stopped"))
            crashes = m.c.crashes + sa.case((stopped | (m.c.state == "dead"), 0), else_=1)
            orphans = sa.update(m).where(m.c.claim.is_not(None), m.c.claim.not_in(_LIVE))
            queues = set(connection.scalars(orphans.values(claim=None, crashes=crashes).returning(m.c.queue)))
        if queues:
            self.database.announce(*queues)
