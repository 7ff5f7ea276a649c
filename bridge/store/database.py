"""Connections and transactions, with the differences between SQLite and PostgreSQL kept out of the callers."""

import os
import sqlite3
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from operator import methodcaller
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from bridge.contracts import BridgeError, ConfigError, Down, Reject
from bridge.secrets import Url, redact
from bridge.store import schema
from bridge.store.signals import Signals

PATIENCE = 20  # seconds that a statement may wait for a lock or an answer


class NoStore(BridgeError):
    """Nothing has been stored here yet."""


def sqlite_path(url: Url) -> Path:
    path = url.reveal().partition(":///")[2]
    if not path or path == ":memory:":
        raise ConfigError(f"{url.key}: write sqlite:///relative.db or sqlite:////absolute.db")
    return url.folder / path


def sqlite_obstacle(url: Url) -> str | None:
    """Why the file cannot be written, if its place shows that. SQLite says only "unable to open" or "readonly"."""
    path = sqlite_path(url)
    if os.path.isdir(path):
        return f"{path} is a folder; name a file in it"
    if not os.path.isdir(path.parent):
        return f"the folder {path.parent} does not exist, or this user may not enter it"
    for kind, place in (("folder", path.parent), ("file", path)):  # the journal goes beside the file
        if os.path.exists(place) and not os.access(place, os.W_OK):
            return f"the {kind} {place} is read-only for this user"
    return None


def create_engine(url: Url, **options: Any) -> sa.Engine:
    """An engine that never waits without end, and whose errors never quote the values of a statement."""
    options = {"hide_parameters": True, "pool_timeout": PATIENCE, **options}
    if url.scheme == "sqlite":
        location = sa.URL.create("sqlite", database=str(sqlite_path(url)))
        return sa.create_engine(location, connect_args={"timeout": PATIENCE}, **options)
    from bridge.store import postgres

    options.setdefault("creator", lambda: postgres.connect(url, PATIENCE))
    return sa.create_engine("postgresql+psycopg://", pool_pre_ping=True, use_native_hstore=False, **options)


def _set_up_sqlite(connection: sqlite3.Connection, record: Any) -> None:
    connection.execute("PRAGMA synchronous = FULL")
    # A producer can store any bytes as text, and one such row must not fail every claim.
    connection.text_factory = methodcaller("decode", "utf-8", "surrogateescape")


class Database:
    """A database with our tables. Making one does no I/O; the first use checks the schema.

    With `create`, that sets the schema up or upgrades it; without, a missing one raises NoStore.
    """

    def __init__(self, url: Url, *, create: bool = True) -> None:
        self.url = url
        self.create = create
        self.is_sqlite = url.scheme == "sqlite"
        self.session = f"queue-bridge {uuid.uuid4().hex[:12]}"  # how the server names our connections
        self.signals = Signals()
        self._id: str | None = None
        self._preparing = threading.Lock()
        # SQLite makes waiting writers sleep and poll; in one process they can queue instead.
        self._writing: AbstractContextManager[Any] = threading.Lock() if self.is_sqlite else nullcontext()

    @cached_property
    def engine(self) -> sa.Engine:
        return self._engine(pool_size=12, max_overflow=0, pool_use_lifo=True)

    @cached_property
    def _reserved(self) -> sa.Engine:
        return self._engine(pool_size=1, max_overflow=2)

    def _engine(self, **pool: Any) -> sa.Engine:
        if not self.is_sqlite:
            from bridge.store import postgres

            pool["creator"] = lambda: postgres.connect_to_store(self.url, PATIENCE, self.session)
        engine = create_engine(self.url, isolation_level="AUTOCOMMIT", pool_reset_on_return=None, **pool)
        if self.is_sqlite:
            sa.event.listen(engine, "connect", _set_up_sqlite)
        return engine

    @property
    def id(self) -> str:
        """Tells this database from every other, wherever it moves."""
        return self._id or self.prepare()

    def prepare(self) -> str:
        with self._preparing, self.errors():
            if self._id is None:
                if self.is_sqlite and not self.create and not sqlite_path(self.url).exists():
                    raise NoStore(f"{self.url.key}: {sqlite_path(self.url)} does not exist yet")
                with self.engine.connect() as connection:
                    self._check_schema(connection)
                    self._id = str(connection.scalar(sa.select(schema.store.c.id)))
            return self._id

    def _check_schema(self, connection: sa.Connection) -> None:
        found = schema.version_of(connection)
        if found == schema.VERSION:
            return
        if found and found > schema.VERSION:
            raise ConfigError(
                f"{self.url.key}: the store has schema {found}, newer than this program's {schema.VERSION}: "
                "upgrade queue-bridge"
            )
        if not self.create:
            if found:
                raise BridgeError(f"{self.url.key}: the store has schema {found}: run `queue-bridge schema upgrade`")
            raise NoStore(f"{self.url.key}: {self.url} has no queue-bridge tables yet")
        from bridge.store import migrations

        if self.is_sqlite:
            migrations.use_wal(connection, PATIENCE)
        with self._begin(connection):
            self.lock(connection, "schema")
            migrations.upgrade(connection)

    @contextmanager
    def connect(self, *, reserved: bool = False) -> Iterator[sa.Connection]:
        """For reading. A `reserved` connection never queues behind the rules' work."""
        if self._id is None:
            self.prepare()
        with self.errors(), (self._reserved if reserved else self.engine).connect() as connection:
            yield connection

    @contextmanager
    def write(self, *, reserved: bool = False) -> Iterator[sa.Connection]:
        """For statements that each commit by themselves."""
        with self.connect(reserved=reserved) as connection, self._writing:
            yield connection

    @contextmanager
    def transaction(self, *, reserved: bool = False) -> Iterator[sa.Connection]:
        with self.write(reserved=reserved) as connection, self._begin(connection):
            yield connection

    @contextmanager
    def _begin(self, connection: sa.Connection) -> Iterator[None]:
        # A SQLite transaction that reads first and writes later fails at once if another writer came between.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if self.is_sqlite else "BEGIN")
        try:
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
        if not self.is_sqlite:  # there, writers already take turns
            connection.execute(_LOCK, {"name": f"bridge {name}"})

    def insert(
        self, connection: sa.Connection, table: sa.TableClause, names: Sequence[str], rows: Sequence[Any]
    ) -> None:
        """Many tuples at once, past SQLAlchemy's work for each value."""
        driver: Any = connection.connection.driver_connection
        if not self.is_sqlite:
            from bridge.store import postgres

            return postgres.copy(driver, table, names, rows)
        # One statement for many rows: each statement gives up the GIL, and then waits its turn to get it back.
        row = f"({','.join('?' * len(names))})"
        for start in range(0, len(rows), 256):
            part = rows[start : start + 256]
            statement = f"INSERT INTO {table.name} ({','.join(names)}) VALUES {','.join([row] * len(part))}"
            driver.execute(statement, [value for values in part for value in values])

    def announce(self, *queues: str) -> None:
        """Wakes the readers of queues whose rows became ready other than by an insert, which does so by itself."""
        self.signals.send(queues)
        if not self.is_sqlite:
            with suppress(Down), self.connect() as connection:  # only a hint: they poll too
                connection.execute(_NOTIFY, [{"queue": queue} for queue in queues])

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Turns a driver's error into Reject, if the database refused these values, or else into Down."""
        try:
            yield
        except Exception as error:
            cause = getattr(error, "orig", None) or error
            if not type(cause).__module__.startswith(("sqlite3", "psycopg", "sqlalchemy")):
                raise
            state = getattr(cause, "sqlstate", None) or ""
            text = redact(" ".join(str(cause).partition("\n")[0].split()) or type(cause).__name__)
            sqlite_refused = isinstance(cause, sqlite3.IntegrityError | sqlite3.DataError)
            if sqlite_refused or state.startswith(("22", "23", "54", "P0")):
                raise Reject(f"{self.url.key}: the database refused it: {text}") from error
            cannot_open = getattr(cause, "sqlite_errorname", "").startswith(("SQLITE_CANTOPEN", "SQLITE_READONLY"))
            if cannot_open and (obstacle := sqlite_obstacle(self.url)):
                raise Down(f"{self.url.key}: {obstacle}") from error
            where = sqlite_path(self.url) if self.is_sqlite else self.url.address()
            if state == "42501" and self._id is None:
                text += "; a DBA can run the SQL from `queue-bridge schema print`, and grant its tables to this role"
            raise Down(f"{self.url.key}: {where}: {text}") from error

    def close(self) -> None:
        for name in ("engine", "_reserved"):
            if engine := self.__dict__.get(name):
                engine.dispose()


_LOCK = sa.select(sa.func.pg_advisory_xact_lock(sa.func.hashtextextended(sa.bindparam("name", type_=sa.Text), 0)))
_NOTIFY = sa.select(sa.func.pg_notify(schema.CHANNEL, sa.bindparam("queue", type_=sa.Text)))
