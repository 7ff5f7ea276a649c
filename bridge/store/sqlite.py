"""The file of a SQLite database: where it is, whether it can be used, and whether it is still the same file."""

import os
import sqlite3
import threading
import time
from contextlib import suppress
from operator import methodcaller
from pathlib import Path
from typing import Any

from bridge.common import log
from bridge.common.secrets import Url
from bridge.errors import ConfigError

OLDEST = (3, 35, 0)  # the first with RETURNING, which is the newest feature that our SQL uses
# With pages of this size, several 1 KiB rows fit in one, with no overflow chains.
PRAGMAS = ("PRAGMA page_size = 16384", "PRAGMA journal_mode = WAL")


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
    for kind, place in (("folder", path.parent), ("file", path), ("file", f"{path}-wal"), ("file", f"{path}-shm")):
        if os.path.exists(place) and not os.access(place, os.W_OK):
            return f"the {kind} {place} is read-only for this user"
    return None


def check_library(url: Url) -> None:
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


def use_wal(connection: Any, timeout: float) -> None:
    """Lets readers run beside the writer. SQLite does not wait for the lock that the switch needs."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            for pragma in PRAGMAS:
                connection.execute(pragma).fetchall()
            return
        except sqlite3.OperationalError as error:
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.02)


class Connection(sqlite3.Connection):
    inode: int | None = None  # of the file that it has open
    generation = 0  # `File.generation` when it was opened


class File:
    """Opens connections to the file at a path, and notices when another file takes its place.

    SQLite does not notice: an open connection goes on writing to a deleted file, where nobody will find the rows.
    """

    def __init__(self, url: Url, timeout: float) -> None:
        self.path = sqlite_path(url).resolve()  # SQLite keeps its other files beside the target of a link
        self._timeout = timeout
        self._lock = threading.Lock()
        self.generation = 0  # how often a -wal file has been set aside
        self._wal: tuple[int | None, int] | None = None  # the database's inode, and a descriptor of its -wal file

    def inode(self) -> int | None:
        try:
            return os.stat(self.path).st_ino
        except OSError:
            return None

    def is_current(self, connection: Connection) -> bool:
        """False once the connection's file has been deleted, moved or replaced."""
        if connection.generation != self.generation:
            return False
        if connection.inode == self.inode():
            return True
        with suppress(sqlite3.Error):  # a file that was moved away gets the rows that are still in its -wal file
            connection.execute("PRAGMA wal_checkpoint").fetchall()
        self._set_old_wal_aside()
        return False

    def connect(self, *, create: bool) -> Connection:
        self._set_old_wal_aside()
        before, generation = self.inode(), self.generation
        location = f"{self.path.as_uri()}?mode={'rwc' if create else 'rw'}"
        connection = sqlite3.connect(location, self._timeout, factory=Connection, check_same_thread=False, uri=True)
        try:
            connection.inode, connection.generation = before or self.inode(), generation
            connection.execute("PRAGMA synchronous = FULL")
        except BaseException:
            connection.close()
            raise
        # A producer can store any bytes as text, and one such row must not fail every claim.
        connection.text_factory = methodcaller("decode", "utf-8", "surrogateescape")
        return connection

    def remember_wal(self, connection: Connection) -> None:
        """Notes which -wal file belongs to this database. While it is open, no other file can get its inode."""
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
