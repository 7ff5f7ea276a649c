"""The store on SQLite: a file that one writer at a time changes, and that another file can replace."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from operator import methodcaller
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.sqlite import insert

from bridge.common import log
from bridge.common.secrets import Url
from bridge.errors import ConfigError, Down
from bridge.store import schema
from bridge.store.dialect import (
    ENGINE_OPTIONS,
    TIMEOUT,
    Dialect,
    ErrorKind,
    NoDatabase,
    Replaced,
    define_sql,
    driver_of,
)

OLDEST = (3, 35, 0)  # the first with RETURNING, which is the newest feature that our SQL uses
# With pages of this size, several 1 KiB rows fit in one, with no overflow chains. WAL lets readers run beside a writer.
_PRAGMAS = ("PRAGMA page_size = 16384", "PRAGMA journal_mode = WAL")
_ROWS_A_STATEMENT = 256
_DELETE_RECEIPTS = sa.delete(schema.receipts).where(schema.receipts.c.key.in_(sa.bindparam("keys", expanding=True)))

define_sql(
    "sqlite",
    {
        schema.Now: schema.CLOCK["sqlite"],
        schema.among: "{0} IN (SELECT value FROM json_each('[' || {1} || ']'))",
        schema.one_of: "{0} IN {1}",
        schema.in_queue: "{0} = {1}",
        schema.sorted_equal: "{0} = {1}",
        # A producer may have stored text, whose length SQLite gives in characters.
        schema.byte_length: "CASE WHEN (typeof({0}) = 'text') THEN length(CAST({0} AS BLOB)) ELSE length({0}) END",
    },
)


def path_of(url: Url) -> Path:
    path = url.reveal().partition(":///")[2]
    if not path or path == ":memory:":
        raise ConfigError(f"{url.key}: write sqlite:///relative.db or sqlite:////absolute.db")
    return url.folder / path


def _check_library(url: Url) -> None:
    """Raises ConfigError if the SQLite that Python is linked with cannot run our statements."""
    advice = "use a Python with a newer SQLite, or a PostgreSQL database"
    if sqlite3.sqlite_version_info < OLDEST:
        needed = ".".join(map(str, OLDEST[:2]))
        found = sqlite3.sqlite_version
        raise ConfigError(f"{url.key}: SQLite {needed} or later is needed, and this Python has {found}: {advice}")
    connection = sqlite3.connect(":memory:")
    try:
        connection.execute("SELECT value FROM json_each('[]')")
    except sqlite3.OperationalError:  # before 3.38, they were an option of the build
        raise ConfigError(f"{url.key}: this Python's SQLite was built without the JSON functions: {advice}") from None
    finally:
        connection.close()


class _FileConnection(sqlite3.Connection):
    inode: int | None = None  # of the file that it has open
    generation = 0  # `_DatabaseFile.generation` when it was opened


class _DatabaseFile:
    """Opens connections to the file at a path, and notices when another file takes its place.

    SQLite does not notice: an open connection goes on writing to a deleted file, where nobody will find the rows.
    """

    def __init__(self, url: Url) -> None:
        self.path = path_of(url).resolve()  # SQLite keeps its other files beside the target of a link
        self._lock = threading.Lock()
        self.generation = 0  # how often a -wal file has been set aside
        self._wal: tuple[int | None, int] | None = None  # the database's inode, and a descriptor of its -wal file

    def inode(self) -> int | None:
        try:
            return os.stat(self.path).st_ino
        except OSError:
            return None

    def is_current(self, connection: _FileConnection) -> bool:
        """False once the connection's file has been deleted, moved or replaced."""
        if connection.generation != self.generation:
            return False
        if connection.inode == self.inode():
            return True
        with suppress(sqlite3.Error):  # a file that was moved away gets the rows that are still in its -wal file
            connection.execute("PRAGMA wal_checkpoint").fetchall()
        self._set_old_wal_aside()
        return False

    def connect(self, *, create: bool) -> _FileConnection:
        self._set_old_wal_aside()
        before, generation = self.inode(), self.generation
        location = f"{self.path.as_uri()}?mode={'rwc' if create else 'rw'}"
        connection = sqlite3.connect(location, TIMEOUT, factory=_FileConnection, check_same_thread=False, uri=True)
        try:
            connection.inode, connection.generation = before or self.inode(), generation
            connection.execute("PRAGMA synchronous = FULL")
        except BaseException:
            connection.close()
            raise
        # A producer can store any bytes as text, and one such row must not fail every claim.
        connection.text_factory = methodcaller("decode", "utf-8", "surrogateescape")
        return connection

    def remember_wal(self, connection: _FileConnection) -> None:
        """Notes which -wal file belongs to this database. We keep it open, so no other file can get its inode."""
        self.close()
        with self._lock, suppress(OSError):
            self._wal = connection.inode, os.open(f"{self.path}-wal", os.O_RDONLY)

    def _set_old_wal_aside(self) -> None:
        """SQLite would apply the -wal file of a replaced database to the new one, and so corrupt it."""
        with self._lock, suppress(OSError):
            if self._wal and self._wal[0] != self.inode():
                wal = f"{self.path}-wal"
                if os.path.samestat(os.fstat(self._wal[1]), os.stat(wal)):
                    self.generation += 1
                    os.replace(wal, f"{wal}.replaced")
                    log.warning("the database file was replaced", path=str(self.path), old_wal=f"{wal}.replaced")
                    os.unlink(f"{self.path}-shm")

    def close(self) -> None:
        with self._lock:
            if self._wal:
                os.close(self._wal[1])
                self._wal = None


class SqliteDialect(Dialect):
    name = "sqlite"
    driver_name = "sqlite3"
    is_local = True
    bulk_insert_is_atomic = False
    script_preamble = _PRAGMAS

    def __init__(self, url: Url) -> None:
        super().__init__(url)
        # SQLite makes a waiting writer sleep and poll. The threads of one process queue on this lock instead.
        self.write_lock = threading.Lock()

    @cached_property
    def _file(self) -> _DatabaseFile:
        _check_library(self.url)
        return _DatabaseFile(self.url)

    def place(self) -> str:
        return str(path_of(self.url))

    def create_engine(self, **options: Any) -> sa.Engine:
        location = sa.URL.create("sqlite", database=self.place())
        return sa.create_engine(location, connect_args={"timeout": TIMEOUT}, **(ENGINE_OPTIONS | options))

    def connect(self, session: str, *, create: bool) -> _FileConnection:
        if self._file.inode() is None and not create:
            raise NoDatabase(f"{self.url.key}: {self._file.path} does not exist yet")
        return self._file.connect(create=create)

    def identify(self, driver: _FileConnection) -> int | None:
        if not self._file.is_current(driver):
            raise Replaced(f"{self.url.key}: {self._file.path} was replaced")
        return driver.inode

    def classify(self, error: BaseException) -> ErrorKind:
        # The two classes stand for SQLITE_CONSTRAINT (also a trigger's RAISE), SQLITE_MISMATCH and SQLITE_TOOBIG. Bad
        # JSON in a user's index or trigger has the same code as a missing table, so only the text tells them apart.
        if isinstance(error, sqlite3.IntegrityError | sqlite3.DataError) or str(error) == "malformed JSON":
            return ErrorKind.REFUSED
        if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CANTOPEN", "SQLITE_READONLY")):
            return ErrorKind.UNWRITABLE
        return ErrorKind.MISSING if "no such " in str(error) else ErrorKind.OTHER

    def is_same(self, other: Dialect, ask: Callable[[], bool]) -> bool:
        ours, theirs = os.path.realpath(self.place()), os.path.realpath(other.place())
        with suppress(OSError):  # a file that does not exist yet has only its path
            return os.path.samefile(ours, theirs)
        return ours == theirs

    def obstacle(self) -> str | None:
        """SQLite itself says only "unable to open" or "readonly"."""
        path = path_of(self.url)
        if os.path.isdir(path):
            return f"{path} is a folder; name a file in it"
        if not os.path.isdir(path.parent):
            return f"the folder {path.parent} does not exist, or this user may not enter it"
        for kind, place in (("folder", path.parent), ("file", path), ("file", f"{path}-wal"), ("file", f"{path}-shm")):
            if os.path.exists(place) and not os.access(place, os.W_OK):
                return f"the {kind} {place} is read-only for this user"
        return None

    def close(self) -> None:
        if file := self.__dict__.get("_file"):
            file.close()

    def before_setup(self, driver: _FileConnection) -> None:
        """Switches to WAL. SQLite does not wait for the lock that the switch needs, so this tries again and again."""
        deadline = time.monotonic() + TIMEOUT
        while True:
            try:
                for pragma in _PRAGMAS:
                    driver.execute(pragma).fetchall()
                return
            except sqlite3.OperationalError as error:
                if "locked" not in str(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def after_setup(self, driver: _FileConnection) -> None:
        self._file.remember_wal(driver)

    def begin(self, connection: sa.Connection) -> None:
        # Without IMMEDIATE, a transaction that reads first and writes later fails if another writer came between.
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def lock(self, connection: sa.Connection, name: str, *, wait: bool = True) -> bool:
        return True  # the transaction already keeps every other writer out

    def upsert(self, table: sa.TableClause) -> Any:
        return insert(table)

    def bulk_insert(
        self, driver: _FileConnection, table: sa.TableClause, names: Sequence[str], rows: Sequence[Any]
    ) -> None:
        # Many rows share a statement, since each statement gives up the GIL and then waits its turn to get it back.
        row = f"({','.join('?' * len(names))})"
        for start in range(0, len(rows), _ROWS_A_STATEMENT):
            part = rows[start : start + _ROWS_A_STATEMENT]
            statement = f"INSERT INTO {table.name} ({','.join(names)}) VALUES {','.join([row] * len(part))}"
            driver.execute(statement, [value for values in part for value in values])

    def numbers(self, step: int) -> str:
        return f"WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + {step} FROM s WHERE n + {step} < :size)"

    def joining_keys(self, table_expression: str, insert: str) -> str:
        return f"{table_expression} {insert}"

    def delete_receipts(self, connection: sa.Connection, keys: Sequence[bytes]) -> None:
        connection.execute(_DELETE_RECEIPTS, {"keys": keys})

    def commit_marker(self, driver: _FileConnection) -> object:
        self.identify(driver)  # a file that was replaced would never change again
        return driver.execute("PRAGMA data_version").fetchall()

    def lookup_engine(self, read_json: Callable[[bytes], Any], **options: Any) -> sa.Engine:
        if not path_of(self.url).is_file():
            raise Down(f"{self.url.key}: {self.place()} does not exist")
        return self.create_engine(**options)

    def begin_lookup(self, connection: sa.Connection, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        driver_of(connection).set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
        connection.exec_driver_sql("PRAGMA query_only = ON")

    def bindable(self, value: Any) -> Any:
        if isinstance(value, Decimal) or (isinstance(value, int) and abs(value) >= 2**63):
            return str(value)  # SQLite has no such numbers; a numeric column converts the text
        return value
