"""All that the store does differently on PostgreSQL and on SQLite. postgres.py and sqlite.py implement it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

from bridge.common.secrets import Url
from bridge.errors import BridgeError, Down

TIMEOUT = 20  # seconds that a statement may wait for a lock, or for the next bytes of an answer
# Hidden parameters keep the values of a statement out of its errors.
ENGINE_OPTIONS = {"hide_parameters": True, "pool_timeout": TIMEOUT}

Connect = Callable[[], AbstractContextManager[sa.Connection]]  # for an operation that may need no connection
Driver = Any  # a connection of psycopg or sqlite3


class NoDatabase(BridgeError):
    """The database's file does not exist, and may not be created."""


class Replaced(Down):
    """The file that a connection has open is no longer the one at the database's path."""


class ErrorKind(Enum):
    """What a driver's error means.

    A refusal that is taken for an outage holds a rule up and raises an alert. An outage that is taken for a refusal
    turns every message into a dead letter. So an error is REFUSED only where another message could have passed.
    """

    REFUSED = auto()  # the values that we sent are at fault
    MISSING = auto()  # a table or a column does not exist
    DENIED = auto()  # the role lacks a right
    UNWRITABLE = auto()  # the file cannot be opened for writing
    OTHER = auto()


class Findings(NamedTuple):
    """What `check --connect` learns of a role's rights and a server's settings."""

    faults: Sequence[str] = ()
    warnings: Sequence[str] = ()
    role: str = ""
    may_create: bool = True  # the role may create tables
    may_alter: bool = True  # it may alter the queue tables that exist


class Dialect(ABC):
    """For the database at one URL. Making one does no I/O. Any thread may call it.

    A method with a body here is one that a database may have no need of.
    """

    name: ClassVar[str]  # as SQLAlchemy and the migrations know it
    driver_name: ClassVar[str]  # the module whose errors `classify` understands
    is_local: ClassVar[bool]  # `is_same` asks no server, and works before the database exists
    bulk_insert_is_atomic: ClassVar[bool]  # `bulk_insert` needs no transaction around it
    script_preamble: ClassVar[Sequence[str]] = ()  # what a DBA runs on a new database, before the migrations
    write_lock: AbstractContextManager[Any]  # a thread holds it while it writes

    def __init__(self, url: Url) -> None:
        self.url = url

    # Connections

    @abstractmethod
    def place(self) -> str:
        """The path or the address, for an error's text."""

    @abstractmethod
    def create_engine(self, **options: Any) -> sa.Engine:
        """An engine that never waits without end. Unless `options` have a creator, its connections are plain ones."""

    @abstractmethod
    def connect(self, session: str, *, create: bool) -> Driver:
        """A connection that takes writes, with the settings that our statements need. `session` is its name there."""

    @abstractmethod
    def identify(self, driver: Driver) -> int | None:
        """A number that changes when the file or the tables are replaced, or None while the tables are incomplete.

        Raises if the connection must not be used any more.
        """

    @abstractmethod
    def classify(self, error: BaseException) -> ErrorKind:
        """`error` is the driver's own, or SQLAlchemy's."""

    @abstractmethod
    def is_same(self, other: "Dialect", ask: Callable[[], bool]) -> bool:
        """Do both lead to one database? `ask` finds that out through the databases, for where the URLs cannot tell."""

    def obstacle(self) -> str | None:
        """Why the database cannot be written, if that shows without connecting."""
        return None

    def close(self) -> None:
        return

    # The schema

    def before_setup(self, driver: Driver) -> None:
        """Called before a process that may create the tables first uses them."""
        return

    def before_upgrade(self, connection: sa.Connection) -> None:
        """Called in the transaction that is about to alter tables which producers may be using."""
        return

    def after_setup(self, driver: Driver) -> None:
        """Called each time that the tables have been checked and found fit."""
        return

    def inspect(self, connection: sa.Connection, needed: Callable[[str], Sequence[str]]) -> Findings:
        """Changes nothing. `needed` gives the rights that we need on a table, such as "INSERT"."""
        return Findings()

    # Writing

    @abstractmethod
    def begin(self, connection: sa.Connection) -> None:
        """Starts a transaction that will write."""

    @abstractmethod
    def lock(self, connection: sa.Connection, name: str, *, wait: bool = True) -> bool:
        """Takes a lock of this name until the transaction ends. False if another has it and `wait` is off."""

    @abstractmethod
    def upsert(self, table: sa.TableClause) -> Any:
        """An INSERT that has `on_conflict_do_update`."""

    @abstractmethod
    def bulk_insert(self, driver: Driver, table: sa.TableClause, names: Sequence[str], rows: Sequence[Any]) -> None:
        """Inserts many tuples, without the work that SQLAlchemy does for each value."""

    @abstractmethod
    def numbers(self, step: int) -> str:
        """The SQL of a common table expression `s(n)` that counts from 1 up to the bound value `size`."""

    @abstractmethod
    def joining_keys(self, table_expression: str, insert: str) -> str:
        """The SQL that runs an INSERT ... RETURNING key. Its rows, joined, are the keys. The fewer rows, the faster."""

    @abstractmethod
    def delete_receipts(self, connection: sa.Connection, keys: Sequence[bytes]) -> None:
        """Takes at most 5,000 keys."""

    def end_sessions(self, connect: Connect, sessions: Sequence[str]) -> None:
        """Rolls back the open transactions of other processes, so that one which is frozen gives up its locks."""
        return

    def vacuum(self, connect: Connect) -> None:
        """Frees the room of deleted messages."""
        return

    # Learning of other processes' commits

    @abstractmethod
    def commit_marker(self, driver: Driver) -> object:
        """A value that is cheap to get, and changes when another connection commits."""

    def listen(self, driver: Driver) -> Callable[[], set[str]] | None:
        """Subscribes to notices of new rows, or returns None if this connection would not get them all.

        The function returns, without waiting, the queues that have got rows since its last call. An empty name stands
        for a row with a due time. The connection's socket is readable when there is more.
        """
        return None

    def notify(self, connect: Connect, queues: Sequence[str]) -> None:
        """Sends the notices that an insert into these queues would."""
        return

    # The user's own database, in a lookup

    @abstractmethod
    def lookup_engine(self, read_json: Callable[[bytes], Any], **options: Any) -> sa.Engine:
        """An engine that reads values without loss. Raises Down where connecting would create an empty database."""

    @abstractmethod
    def begin_lookup(self, connection: sa.Connection, timeout: float) -> None:
        """Makes the next query read-only, and fails it after `timeout` seconds."""

    def bindable(self, value: Any) -> Any:
        """A JSON scalar, with a Decimal for a fraction, as a value that the driver can bind."""
        return value


def driver_of(connection: sa.Connection) -> Driver:
    return connection.connection.driver_connection


def dialect_of(connection: sa.Connection) -> Dialect:
    """For a connection that a `Database` gave."""
    dialect: Dialect = connection.info["dialect"]
    return dialect


def define_sql(name: str, templates: Mapping[type[sa.FunctionElement[Any]], str]) -> None:
    """Tells SQLAlchemy how one database writes the constructs of schema.py. {0} and {1} are their arguments."""

    def render(element: sa.FunctionElement[Any], compiler: Any, **options: Any) -> str:
        return templates[type(element)].format(*(compiler.process(each, **options) for each in element.clauses))

    for construct in templates:
        compiles(construct, name)(render)
