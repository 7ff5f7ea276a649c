"""Connections and transactions, with the differences between SQLite and PostgreSQL kept out of the callers."""

import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from bridge.common import log
from bridge.common.secrets import Url, redact
from bridge.errors import Down, Reject
from bridge.store import blame, schema, sqlite, upgrade
from bridge.store.signals import Signals
from bridge.store.sqlite import sqlite_obstacle, sqlite_path
from bridge.store.upgrade import NoStore

__all__ = ["PATIENCE", "Database", "NoStore", "create_engine", "driver_of", "sqlite_path"]

PATIENCE = 20  # seconds that a statement may wait for a lock, or for the next bytes of an answer


def create_engine(url: Url, **options: Any) -> sa.Engine:
    """An engine that never waits without end, and whose errors never quote the values of a statement."""
    options = {"hide_parameters": True, "pool_timeout": PATIENCE, **options}
    if url.scheme == "sqlite":
        location = sa.URL.create("sqlite", database=str(sqlite_path(url)))
        return sa.create_engine(location, connect_args={"timeout": PATIENCE}, **options)
    from bridge.store import postgres

    options = {"creator": lambda: postgres.connect(url, PATIENCE), "pool_pre_ping": True, **options}
    return sa.create_engine("postgresql+psycopg://", use_native_hstore=False, **options)


def driver_of(connection: sa.Connection) -> Any:
    return connection.connection.driver_connection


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
        self.is_sqlite = url.scheme == "sqlite"
        self.session = f"queue-bridge/{uuid.uuid4().hex[:12]}"  # how the server names our connections
        self.signals = Signals()
        self._id: str | None = None
        self.tables: int | None = None  # what `identify` gave when the schema was last checked
        self._must_check = True
        self._preparing = threading.Lock()
        # SQLite makes waiting writers sleep and poll; in one process they can queue instead.
        self._writing: AbstractContextManager[Any] = threading.Lock() if self.is_sqlite else nullcontext()

    @cached_property
    def engine(self) -> sa.Engine:
        return self._engine(pool_size=12, max_overflow=0, pool_use_lifo=True)

    @cached_property
    def _reserved(self) -> sa.Engine:
        return self._engine(pool_size=1, max_overflow=2)

    @cached_property
    def file(self) -> sqlite.File:
        """For SQLite only."""
        sqlite.check_library(self.url)
        return sqlite.File(self.url, PATIENCE)

    def _engine(self, **pool: Any) -> sa.Engine:
        pool |= {"creator": self.new_connection, "pool_pre_ping": False, "pool_reset_on_return": None}
        engine = create_engine(self.url, isolation_level="AUTOCOMMIT", **pool)
        sa.event.listen(engine, "checkout", self._on_checkout)
        return engine

    def new_connection(self) -> Any:
        """One of the driver's own, outside the pools."""
        if not self.is_sqlite:
            from bridge.store import postgres

            return postgres.connect_to_store(self.url, PATIENCE, self.session)
        may_create = self.create and self._id is None
        if self.file.inode() is None and not may_create:
            raise self._gone() if self.create else NoStore(f"{self.url.key}: {self.file.path} does not exist yet")
        return self.file.connect(create=may_create)

    def _on_checkout(self, driver: Any, record: Any, proxy: Any) -> None:
        try:
            record.info["tables"] = self.identify(driver)
        except Exception as error:  # the pool then opens a new connection, which meets any lasting fault itself
            raise sa.exc.DisconnectionError(str(error)) from error

    def identify(self, driver: Any) -> int | None:
        """A number for the file or the tables that a connection reaches. Raises if it must not be used any more."""
        if not self.is_sqlite:
            from bridge.store import postgres

            return postgres.tables_of(driver)
        if not self.file.is_current(driver):
            self.check_again()
            raise Down(f"{self.url.key}: {self.file.path} was replaced")
        return int(driver.inode)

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
        """For when the content may have been replaced: the next use checks the schema and reads the id."""
        self._must_check = True

    def _check_schema(self, connection: sa.Connection) -> None:
        found = upgrade.look(connection, self.url)
        is_ready = found.serve(store=self.is_store)
        if not is_ready and not self.create:
            raise upgrade.lack(found, self.url)
        is_whole = bool(found.version) and self.identify(driver_of(connection)) is not None
        if not is_whole and (found.version or self._id):
            raise self._gone()
        if self.is_sqlite and self.create:
            sqlite.use_wal(driver_of(connection), PATIENCE)
        if not is_ready:
            self._upgrade(connection, found.version)
        self._id = str(connection.execute(sa.select(schema.store.c.id)).scalar_one())
        if self.is_sqlite:
            self.file.remember_wal(driver_of(connection))
        self.tables = self.identify(driver_of(connection))
        self._must_check = self.tables is None

    def _upgrade(self, connection: sa.Connection, since: str | None) -> None:
        with self._begin(connection):
            self.lock(connection, "schema")
            made = upgrade.apply(connection, self.url, store=self.is_store)
        if since and since != schema.VERSION:
            log.info("schema upgraded", database=self.url.key, before=since, after=schema.VERSION)
        if made and (since or not self.is_store):  # the tables of a new store surprise nobody
            log.info("tables created", database=self.url.key, tables=", ".join(made))

    def _gone(self) -> Down:
        """Making the tables again could wreck a restore that is under way, and would hide the loss."""
        return Down(
            f"{self.url.key}: {self._place()}: the queue-bridge tables are gone, or are still being restored; "
            "to start with empty ones, run `queue-bridge schema upgrade`"
        )

    def _place(self) -> object:
        return sqlite_path(self.url) if self.is_sqlite else self.url.address()

    @contextmanager
    def connect(self, *, reserved: bool = False) -> Iterator[sa.Connection]:
        """For reading. A `reserved` connection never queues behind the rules' work."""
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
        """For statements that each commit by themselves."""
        with self.connect(reserved=reserved) as connection, self._writing:
            yield connection

    @contextmanager
    def transaction(self, *, reserved: bool = False) -> Iterator[sa.Connection]:
        with self.write(reserved=reserved) as connection, self._begin(connection):
            yield connection

    @contextmanager
    def _begin(self, connection: sa.Connection) -> Iterator[None]:
        try:
            if self.is_sqlite:
                # A transaction that reads first and writes later fails at once if another writer came between.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                driver = driver_of(connection)
                driver.run(driver.begin)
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
        driver = driver_of(connection)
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
            if blame.is_refusal(cause):
                raise Reject(f"{self.url.key}: the database refused it: {text}") from error
            cannot_open = getattr(cause, "sqlite_errorname", "").startswith(("SQLITE_CANTOPEN", "SQLITE_READONLY"))
            if cannot_open and (obstacle := sqlite_obstacle(self.url)):
                raise Down(f"{self.url.key}: {obstacle}") from error
            if state in ("42P01", "42703") or text.startswith("no such "):  # a table or a column
                self.check_again()
            if state == "42501" and self._id is None:
                command = f"queue-bridge schema print{'' if self.is_store else ' --tables queues'}"
                text += f"; a DBA can run the SQL from `{command}`, and grant its tables to this role"
            raise Down(f"{self.url.key}: {self._place()}: {text}") from error

    def close(self) -> None:
        for name in ("engine", "_reserved"):
            if engine := self.__dict__.get(name):
                engine.dispose()
        if file := self.__dict__.get("file"):
            file.close()


_LOCK = sa.select(sa.func.pg_advisory_xact_lock(sa.func.hashtextextended(sa.bindparam("name", type_=sa.Text), 0)))
_NOTIFY = sa.select(sa.func.pg_notify(schema.CHANNEL, sa.bindparam("queue", type_=sa.Text)))
