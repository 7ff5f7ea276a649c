"""Connections and transactions on a database with our tables."""

import secrets
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from bridge.common import log
from bridge.common.secrets import Url, redact
from bridge.errors import Down, Reject
from bridge.store import dialects, schema, upgrade
from bridge.store.dialect import Driver, ErrorKind, NoDatabase, Replaced, driver_of
from bridge.store.signals import Signals
from bridge.store.upgrade import NoStore

__all__ = ["Database", "NoStore"]


class Database:
    """A database with our tables. Making one does no I/O; the first use checks the schema.

    With `create`, that sets the schema up or upgrades it; without, a missing one raises NoStore. A database that is
    not the store (`is_store`) gets only the tables that queues need. The check is made again whenever the file or the
    tables turn out to have been replaced.
    """

    def __init__(self, url: Url, *, create: bool = True, is_store: bool = True) -> None:
        self.url = url
        self.create = create
        self.is_store = is_store
        self.dialect = dialects.for_url(url)
        self.session = f"queue-bridge/{uuid.uuid4().hex[:12]}"  # how the server names our connections
        self.signals = Signals()
        self._id: str | None = None
        self.tables: int | None = None  # what `Dialect.identify` gave when the schema was last checked
        self._must_check = True
        self._preparing = threading.Lock()

    @cached_property
    def engine(self) -> sa.Engine:
        return self._engine(pool_size=12, max_overflow=0, pool_use_lifo=True)

    @cached_property
    def _reserved(self) -> sa.Engine:
        return self._engine(pool_size=1, max_overflow=2)

    def _engine(self, **pool: Any) -> sa.Engine:
        pool |= {"creator": self.new_connection, "pool_pre_ping": False, "pool_reset_on_return": None}
        engine = self.dialect.create_engine(isolation_level="AUTOCOMMIT", **pool)
        sa.event.listen(engine, "checkout", self._on_checkout)
        return engine

    def new_connection(self) -> Driver:
        """A connection of the driver's own that belongs to no pool. The caller closes it."""
        try:
            return self.dialect.connect(self.session, create=self.create and self._id is None)
        except NoDatabase as error:
            raise (self._gone() if self.create else NoStore(str(error))) from None

    def _on_checkout(self, driver: Driver, record: Any, proxy: Any) -> None:
        try:
            with self.errors():
                record.info.update(dialect=self.dialect, tables=self.dialect.identify(driver))
        except Exception as error:  # the pool then opens a new connection, which meets any lasting fault itself
            raise sa.exc.DisconnectionError(str(error)) from error

    @property
    def id(self) -> str:
        """Tells this database from every other, wherever it moves."""
        return self.prepare()

    def prepare(self) -> str:
        if self._id is None:
            with self.connect():
                pass
        assert self._id
        return self._id

    def check_again(self) -> None:
        """Makes the next use check the schema and read the id, since the content may have been replaced."""
        self._must_check = True

    def _check_schema(self, connection: sa.Connection) -> None:
        found = upgrade.look(connection, self.url)
        is_ready = found.serve(store=self.is_store)
        if not is_ready and not self.create:
            raise upgrade.error_for(found, self.url)
        is_whole = bool(found.version) and self.dialect.identify(driver_of(connection)) is not None
        if not is_whole and (found.version or self._id):
            raise self._gone()
        if self.create:
            self.dialect.before_setup(driver_of(connection))
        if not is_ready:
            self._upgrade(connection, found.version)
        self._id = str(connection.execute(sa.select(schema.store.c.id)).scalar_one())
        self.dialect.after_setup(driver_of(connection))
        self.tables = self.dialect.identify(driver_of(connection))
        self._must_check = self.tables is None

    def _upgrade(self, connection: sa.Connection, since: str | None) -> None:
        with self._begin(connection):
            self.lock(connection, "schema")
            made = upgrade.apply(connection, self.url, store=self.is_store)
        if since and since != schema.VERSION:
            log.info("schema upgraded", database=self.url.key, before=since, after=schema.VERSION)
        if made and (since or not self.is_store):  # a user expects a new store to get tables, so that is not logged
            log.info("tables created", database=self.url.key, tables=", ".join(made))

    def _gone(self) -> Down:
        """The error for tables that have vanished. Making them again could wreck a restore, and would hide the loss."""
        return Down(
            f"{self.url.key}: {self.dialect.place()}: the queue-bridge tables are gone, or are still being restored; "
            "to start with empty ones, run `queue-bridge schema upgrade`"
        )

    @contextmanager
    def connect(self, *, reserved: bool = False) -> Iterator[sa.Connection]:
        """A connection for reading. A `reserved` one is from a second pool, so it never waits for the rules' work."""
        with self.errors(), (self._reserved if reserved else self.engine).connect() as connection:
            if not self._is_checked(connection):
                with self._preparing:
                    if not self._is_checked(connection):
                        self._check_schema(connection)
            yield connection

    def _is_checked(self, connection: sa.Connection) -> bool:
        return not self._must_check and self.tables == connection.info["tables"]

    @contextmanager
    def write(self, *, reserved: bool = False) -> Iterator[sa.Connection]:
        """A connection for changes on which each statement commits by itself."""
        with self.connect(reserved=reserved) as connection, self.dialect.write_lock:
            yield connection

    @contextmanager
    def transaction(self, *, reserved: bool = False) -> Iterator[sa.Connection]:
        with self.write(reserved=reserved) as connection, self._begin(connection):
            yield connection

    @contextmanager
    def _begin(self, connection: sa.Connection) -> Iterator[None]:
        try:
            self.dialect.begin(connection)
            yield
            connection.exec_driver_sql("COMMIT")
        except BaseException:
            try:
                connection.exec_driver_sql("ROLLBACK")
            except sa.exc.SQLAlchemyError:
                connection.invalidate()
            raise

    def lock(self, connection: sa.Connection, name: str) -> None:
        """Keeps other transactions that ask for this name waiting until this one ends."""
        self.dialect.lock(connection, name)

    def is_same(self, other: "Database") -> bool:
        """For two of one dialect. Raises BridgeError while it cannot be known."""
        return self.dialect.is_same(other.dialect, lambda: self.id == other.id and self._shares_locks(other))

    def _shares_locks(self, other: "Database") -> bool:
        """A copy of a database has the same id. But only the database itself refuses a lock that is held in it."""
        name = secrets.token_hex(8)
        with other.connect() as asking, self.transaction() as holding:
            self.lock(holding, name)
            return not other.dialect.lock(asking, name, wait=False)

    def announce(self, *queues: str) -> None:
        """Wakes the readers of queues whose rows became ready other than by an insert, which does so by itself."""
        self.signals.send(queues)
        with suppress(Down):  # this is only a hint, since readers poll too
            self.dialect.notify(self.connect, queues)

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Turns a driver's error into Reject, if the database refused these values, or else into Down."""
        try:
            yield
        except Replaced:
            self.check_again()
            raise
        except Exception as error:
            cause = getattr(error, "orig", None) or error
            if not type(cause).__module__.startswith((self.dialect.driver_name, "sqlalchemy")):
                raise
            kind = self.dialect.classify(cause)
            text = redact(" ".join(str(cause).partition("\n")[0].split()) or type(cause).__name__)
            if kind is ErrorKind.REFUSED:
                raise Reject(f"{self.url.key}: the database refused it: {text}") from error
            if kind is ErrorKind.UNWRITABLE and (obstacle := self.dialect.obstacle()):
                raise Down(f"{self.url.key}: {obstacle}") from error
            if kind is ErrorKind.MISSING:
                self.check_again()
            if kind is ErrorKind.DENIED and self._id is None:
                command = f"queue-bridge schema print{'' if self.is_store else ' --tables queues'}"
                text += f"; a DBA can run the SQL from `{command}`, and grant its tables to this role"
            raise Down(f"{self.url.key}: {self.dialect.place()}: {text}") from error

    def close(self) -> None:
        for name in ("engine", "_reserved"):
            if engine := self.__dict__.get(name):
                engine.dispose()
        self.dialect.close()
