"""The store on PostgreSQL, through psycopg, with or without a pooler such as PgBouncer in between."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from decimal import Decimal
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, unquote

import psycopg
import sqlalchemy as sa
from psycopg.abc import Buffer
from psycopg.adapt import Dumper, Loader
from psycopg.pq import Format
from psycopg.types.json import set_json_loads
from psycopg.types.string import TextLoader
from sqlalchemy.dialects.postgresql import insert

from bridge.common.secrets import Url
from bridge.errors import ConfigError
from bridge.store import charset, schema
from bridge.store.dialect import ENGINE_OPTIONS, TIMEOUT, Connect, Dialect, ErrorKind, Findings, define_sql, driver_of

OLDEST = 13
_SETTINGS = {
    # Queue tables swing between empty and huge, so their statistics mislead; every statement has an index made for it.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_sort": "off",
    "enable_incremental_sort": "off",
    "jit": "off",
    # A limit that suits an application's queries would fail the claim of a large row every time, and with it the
    # claims of all rows behind it. `ServerConnection.silence_timeout` takes the place of these.
    "statement_timeout": "0",
    "transaction_timeout": "0",
    "idle_session_timeout": "0",
    "lock_timeout": "20s",
    "idle_in_transaction_session_timeout": "10s",
    "default_transaction_isolation": "read committed",
    "default_toast_compression": "lz4",  # the default, pglz, compresses large bodies at only 60 MB/s
}
_SERVER = f"""
SET LOCAL statement_timeout = 0;
SELECT pg_backend_pid(), current_setting('transaction_read_only') = 'on', current_setting('synchronous_commit'),
       current_setting('max_prepared_transactions') <> '0',
       ARRAY(SELECT name FROM pg_settings
             WHERE name IN {tuple(_SETTINGS)} AND (name <> 'default_toast_compression' OR 'lz4' = ANY (enumvals)))
"""
# Our tables count as whole once bridge_version has its primary key, which is among the last things that a restore by
# pg_dump adds, after all rows and sequences.
_TABLES = """
SELECT current_setting('transaction_read_only') = 'on',
       (SELECT CAST(to_regclass('bridge_messages') AS oid) FROM pg_class
        WHERE oid = to_regclass('bridge_version') AND relhasindex)
"""
_COPY_TYPES = {sa.Text: "text", sa.LargeBinary: "bytea", sa.BigInteger: "int8", sa.Integer: "int4"}
_LOCK_KEY = sa.func.hashtextextended(sa.bindparam("name", type_=sa.Text), 0)
_LOCK = sa.select(sa.func.pg_advisory_xact_lock(_LOCK_KEY))
_TRY_LOCK = sa.select(sa.func.pg_try_advisory_xact_lock(_LOCK_KEY))
_CHANNEL = "bridge_messages"  # the trigger on that table sends its notices here
_NOTIFY = sa.select(sa.func.pg_notify(_CHANNEL, sa.bindparam("queue", type_=sa.Text)))
_DELETE_RECEIPTS = sa.delete(schema.receipts).where(
    schema.receipts.c.key == sa.any_(sa.bindparam("keys", type_=sa.ARRAY(sa.LargeBinary)))
)
_END_SESSION = sa.text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
    "WHERE application_name = :session AND usename = current_user AND xact_start IS NOT NULL"
)
_OWNED = sa.text("SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = CAST('bridge_messages' AS regclass)")
# These settings end with the transaction, so a pooler can hand the connection to another client as it was.
_FOR_THIS_LOOKUP = (
    "SELECT set_config('statement_timeout', '{}', true), set_config('extra_float_digits', '3', true),"
    " set_config('intervalstyle', 'iso_8601', true)"
)

_INSPECT_TABLES = sa.text(
    "SELECT CAST(relname AS text) AS name, relpersistence = 'u' AS is_unlogged, "
    "pg_has_role(relowner, 'USAGE') AS is_ours, row_security_active(oid) AS is_filtered FROM pg_class "
    "WHERE starts_with(relname, 'bridge_') AND relkind IN ('r', 'p') AND pg_table_is_visible(oid) ORDER BY 1"
)
_HAS_RIGHT = sa.text(
    "SELECT CASE WHEN :right = 'DELETE' THEN has_table_privilege(CAST(:table AS text), 'DELETE') "
    "ELSE has_any_column_privilege(CAST(:table AS text), CAST(:right AS text)) END"
)
_INSPECT_SERVER = sa.text(
    "SELECT CAST(current_user AS text) AS role, has_schema_privilege(current_schema(), 'CREATE') AS may_create, "
    "current_setting('fsync') AS fsync, current_setting('full_page_writes') AS full_page_writes, "
    "current_setting('synchronous_commit') AS commit, current_setting('synchronous_standby_names') AS standbys, "
    # A logical subscriber is connected to a database, and a standby to none.
    "(SELECT count(*) FROM pg_stat_replication r JOIN pg_stat_activity a USING (pid) WHERE a.datid IS NULL) AS replicas"
)

# The classes of SQLSTATE that PostgreSQL defines and that no value can cause.
_OUTAGES = {
    *("03", "08", "28", "3D", "3F", "57", "F0", "HV"),  # the connection, the login, a shutdown
    *("0B", "0Z", "20", "24", "25", "26", "2D", "34", "3B", "40", "55", "72"),  # transactions, locks, a standby
    *("0A", "0F", "0L", "0P", "2B", "42"),  # rights, and tables that are not as we made them
    *("53", "58", "XX"),  # disk, memory, corruption
}
_SEQUENCE_USED_UP = "2200H"
_TOO_DEEP = "54001"
_TOO_LARGE_TO_INDEX = ("index_form_tuple", "_bt_check_third_page", "_bt_findinsertloc", "GinFormTuple")
_ERROR_KINDS = {"42P01": ErrorKind.MISSING, "42703": ErrorKind.MISSING, "42501": ErrorKind.DENIED}

define_sql(
    "postgresql",
    {
        schema.Now: schema.CLOCK["postgresql"],
        schema.among: "{0} = ANY (CAST(string_to_array({1}, ',') AS BIGINT[]))",
        # With IN, the planner may run a subquery that locks rows more than once, and so take more than its LIMIT.
        schema.one_of: "{0} = ANY (ARRAY{1})",
        # With a plain =, the planner drops the column from ORDER BY. What is left, the id, is also the order of the
        # primary key, which it may then walk past the rows of every other queue.
        schema.in_queue: "{0} = ANY (ARRAY[{1}])",
        # On any column of an index but the first, PostgreSQL 16 only filters by ANY, whereas it seeks to a range.
        schema.sorted_equal: "{0} BETWEEN {1} AND {1}",
        schema.byte_length: "length({0})",
    },
)


class ServerConnection(psycopg.Connection[Any]):
    silence_timeout: float | None = (
        None  # seconds that the server may stay silent; a transfer that moves may take any time
    )
    begin = "BEGIN"  # behind a pooler, this also makes our settings, for that one transaction
    is_pooled = False
    gets_notices = False  # LISTEN tells of every insert

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        """Adds `silence_timeout`. Alone, psycopg waits for ever on a silent peer that still acknowledges packets."""
        if timeout is None and self.silence_timeout:
            gen = self._until_silent(gen, self.silence_timeout)
        return super().wait(gen, interval, timeout)

    def _until_silent(self, steps: Any, silence_timeout: float) -> Any:
        """Passes on psycopg's steps, each of which waits for the socket and is told whether it became ready."""
        try:
            wanted, moved_at = next(steps), time.monotonic()
            while (ready := (yield wanted)) or time.monotonic() < moved_at + silence_timeout:
                wanted = steps.send(ready)
                if ready:
                    moved_at = time.monotonic()
        except StopIteration as end:
            return end.value
        self.close()
        raise psycopg.OperationalError(f"no answer for {silence_timeout:g} s")

    def run(self, statement: str) -> psycopg.Cursor[Any]:
        """Sends the text as it is, even behind a pooler, where it does not get our settings."""
        return psycopg.Cursor(self).execute(statement.encode())

    def with_settings(self) -> AbstractContextManager[None]:
        """A pooler lends its server connection for one transaction, so there a lone statement needs one of its own."""
        is_lone = self.is_pooled and self.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
        return self._own_transaction() if is_lone else nullcontext()

    @contextmanager
    def _own_transaction(self) -> Iterator[None]:
        try:
            self.run(self.begin)
            yield
            self.run("COMMIT")
        except BaseException:
            with suppress(psycopg.Error):
                self.run("ROLLBACK")
            raise


class _BinaryCursor(psycopg.Cursor[Any]):
    """Asks for results in binary, so that bodies do not travel as hex digits."""

    connection: ServerConnection

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.format = Format.BINARY


class _PooledCursor(_BinaryCursor):
    def execute(self, *arguments: Any, **options: Any) -> Any:
        with self.connection.with_settings():
            return super().execute(*arguments, **options)

    def executemany(self, *arguments: Any, **options: Any) -> None:
        with self.connection.with_settings():
            super().executemany(*arguments, **options)


def connect(url: Url, silence_timeout: float | None, **options: Any) -> ServerConnection:
    """Connects to any server that answers, also a standby."""
    address = url.address()
    settings: dict[str, Any] = {
        "host": ",".join(host for host, _ in address.hosts) or None,
        "port": ",".join(str(port or "") for _, port in address.hosts) or None,
        "user": address.user,
        "password": address.password,
        "dbname": unquote(address.path[1:]) or None,
        "connect_timeout": 5,
        "keepalives_idle": 30,
        "client_encoding": "utf8",
        **dict(parse_qsl(address.query)),
        **options,
    }
    for name in settings.keys() & {"sslrootcert", "sslcert", "sslkey", "sslcrl"}:
        if settings[name] != "system":
            settings[name] = str(url.folder / settings[name])
    connection = ServerConnection.connect(**settings)
    connection.silence_timeout = silence_timeout
    return connection


def _connect_to_store(url: Url, session: str) -> ServerConnection:
    """Connects to a server that takes writes, with the settings that our statements need."""
    connection = _connect_writable(url, "utf8")
    try:
        if connection.info.server_version < OLDEST * 10_000:
            found = connection.info.parameter_status("server_version")
            raise ConfigError(f"{url.key}: PostgreSQL {OLDEST} or later is needed, and this server is {found}")
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            connection.close()
            connection = _connect_writable(url, encoding)
            try:
                _escape_text(connection)
            except psycopg.NotSupportedError:
                raise ConfigError(f"{url.key}: the encoding {encoding} is not supported; use UTF8") from None
        _set_up(connection, session, is_utf8=encoding == "UTF8")
    except BaseException:
        connection.close()
        raise
    return connection


def _connect_writable(url: Url, encoding: str | None) -> ServerConnection:
    attempt = partial(connect, url, TIMEOUT, autocommit=True, client_encoding=encoding)
    try:
        return attempt(target_session_attrs="read-write")
    except psycopg.OperationalError as error:
        if "session is read-only" not in str(error):
            raise
    # PgBouncer repeats what the first server that it met said of itself, also after a failover. `_set_up` asks anew.
    return attempt(target_session_attrs="any")


def _set_up(connection: ServerConnection, session: str, *, is_utf8: bool) -> None:
    [(pid, is_read_only, commit, is_two_phase, known)] = connection.run(_SERVER).set_result(-1).fetchall()
    if is_read_only:
        raise psycopg.OperationalError("the session is read-only")
    settings = {name: _SETTINGS[name] for name in known} | {"synchronous_commit": "on" if commit == "off" else commit}
    # The name is not given at the login, where PgBouncer would pass it on to other clients: `end_sessions` goes by it.
    settings["application_name"] = session
    # A pooler greets its client with a made-up process id, since no one server process will serve it.
    connection.is_pooled = pid != connection.info.backend_pid
    scope = "LOCAL" if connection.is_pooled else "SESSION"
    setting = "; ".join(f"SET {scope} {name} = '{value}'" for name, value in settings.items())
    if connection.is_pooled:
        connection.begin = f"BEGIN ISOLATION LEVEL READ COMMITTED; {setting}"
        connection.prepare_threshold = None
    else:
        connection.run(setting)
    connection.cursor_factory = _PooledCursor if connection.is_pooled else _BinaryCursor
    # Our trigger sends no notices where two-phase commit is on, and charset.py does not decode the names in them.
    connection.gets_notices = is_utf8 and not connection.is_pooled and not is_two_phase


def _escape_text(connection: ServerConnection) -> None:
    """Makes every text that the connection sends or receives go through charset.py."""
    # SQL_ASCII takes any bytes, and what 0.1.0 put there is UTF-8.
    codec = "utf-8" if connection.info.encoding == "ascii" else connection.info.encoding

    class UntypedDumper(Dumper):
        def dump(self, text: str) -> bytes:
            return charset.encode(text, codec)

    class CopyDumper(UntypedDumper):
        format = Format.BINARY
        oid = psycopg.postgres.types["text"].oid

    class EscapedLoader(Loader):
        def load(self, data: Buffer) -> str:
            return charset.decode(bytes(data), codec)

    class BinaryLoader(EscapedLoader):
        format = Format.BINARY

    for dumper in (CopyDumper, UntypedDumper):  # the last one serves bound values
        connection.adapters.register_dumper(str, dumper)
    for name in ("text", "varchar", "name"):
        for loader in (EscapedLoader, BinaryLoader):
            connection.adapters.register_loader(name, loader)


def _is_refusal(state: str, details: Any) -> bool:
    if state.startswith("54"):
        # A limit. The server gives 54000 also when it stops all writes before transaction ids wrap around, and when a
        # table is full. Only the function that raised it tells them apart in every language of its messages.
        return state == _TOO_DEEP or (details.source_function or "").startswith(_TOO_LARGE_TO_INDEX)
    if details.constraint_name == "bridge_messages_pkey":  # the sequence is behind the rows, as after a partial restore
        return False
    if state == "23514" and details.source_function == "ExecFindPartition":  # nobody has made the next partition
        return False
    # What is left are bad data (22), constraints (23, 44), and whatever a user's trigger raises (P0, 38, its own).
    return state != _SEQUENCE_USED_UP and state[:2] not in _OUTAGES


def _risks(server: Any, tables: Sequence[Any]) -> list[str]:
    risks = [
        f"{setting} is off, so a power cut can lose or corrupt committed messages"
        for setting in ("fsync", "full_page_writes")
        if getattr(server, setting) == "off"
    ]
    if server.replicas and not server.standbys:
        risks.append("the server has an asynchronous standby, so a failover can lose the latest messages")
    elif server.standbys and server.commit == "local":
        risks.append("synchronous_commit is local, so a failover can lose the latest messages")
    risks += [f"{table.name} is unlogged, so a crash empties it" for table in tables if table.is_unlogged]
    risks += [f"row security may hide rows of {table.name} from this role" for table in tables if table.is_filtered]
    return risks


class PostgresDialect(Dialect):
    name = "postgresql"
    driver_name = "psycopg"
    is_local = False
    bulk_insert_is_atomic = True  # it is one COPY
    write_lock = nullcontext()

    def place(self) -> str:
        return str(self.url.address())

    def create_engine(self, **options: Any) -> sa.Engine:
        options = {**ENGINE_OPTIONS, "creator": lambda: connect(self.url, TIMEOUT), "pool_pre_ping": True, **options}
        return sa.create_engine("postgresql+psycopg://", use_native_hstore=False, **options)

    def connect(self, session: str, *, create: bool) -> ServerConnection:
        return _connect_to_store(self.url, session)

    def identify(self, driver: ServerConnection) -> int | None:
        [(is_read_only, number)] = driver.run(_TABLES).fetchall()
        if is_read_only:
            raise psycopg.OperationalError("the session has become read-only")
        return int(number) if number else None

    def classify(self, error: BaseException) -> ErrorKind:
        if isinstance(error, psycopg.Error) and (state := error.sqlstate):
            return ErrorKind.REFUSED if _is_refusal(state, error.diag) else _ERROR_KINDS.get(state, ErrorKind.OTHER)
        # A DataError without a state is psycopg's own: it would not send the value.
        return ErrorKind.REFUSED if isinstance(error, psycopg.DataError) else ErrorKind.OTHER

    def is_same(self, other: Dialect, ask: Callable[[], bool]) -> bool:
        return ask()  # a server has many names, and may stand behind a pooler

    def before_upgrade(self, connection: sa.Connection) -> None:
        # While ALTER TABLE waits for a long transaction to end, every producer waits behind it.
        connection.exec_driver_sql("SET LOCAL lock_timeout = '3s'")

    def inspect(self, connection: sa.Connection, needed: Callable[[str], Sequence[str]]) -> Findings:
        server, tables = connection.execute(_INSPECT_SERVER).one(), connection.execute(_INSPECT_TABLES).all()
        grants = []
        for name in (table.name for table in tables):
            if lacking := [r for r in needed(name) if not connection.scalar(_HAS_RIGHT, {"table": name, "right": r})]:
                grants.append(f"{', '.join(lacking)} on {name}")
        faults = [f"the role {server.role} lacks {'; '.join(grants)}"] if grants else []
        may_alter = all(table.is_ours for table in tables if table.name in schema.QUEUE_TABLES)
        return Findings(faults, _risks(server, tables), server.role, server.may_create, may_alter)

    def begin(self, connection: sa.Connection) -> None:
        driver = driver_of(connection)
        driver.run(driver.begin)

    def lock(self, connection: sa.Connection, name: str, *, wait: bool = True) -> bool:
        result = connection.execute(_LOCK if wait else _TRY_LOCK, {"name": f"bridge {name}"})
        return wait or bool(result.scalar())

    def upsert(self, table: sa.TableClause) -> Any:
        return insert(table)

    def bulk_insert(
        self, driver: ServerConnection, table: sa.TableClause, names: Sequence[str], rows: Sequence[Any]
    ) -> None:
        statement = f"COPY {table.name} ({','.join(names)}) FROM STDIN (FORMAT BINARY)"
        with driver.with_settings(), driver.cursor() as cursor, cursor.copy(statement.encode()) as stream:
            stream.set_types([_COPY_TYPES[type(table.c[name].type)] for name in names])
            for row in rows:
                stream.write_row(row)

    def numbers(self, step: int) -> str:
        return f"WITH s(n) AS (SELECT generate_series(1, CAST(:size AS INTEGER), {step}))"

    def joining_keys(self, table_expression: str, insert: str) -> str:
        return f"{table_expression}, issued AS ({insert}) SELECT coalesce(string_agg(key, ''), '') FROM issued"

    def delete_receipts(self, connection: sa.Connection, keys: Sequence[bytes]) -> None:
        connection.execute(_DELETE_RECEIPTS, {"keys": keys})

    def end_sessions(self, connect: Connect, sessions: Sequence[str]) -> None:
        with connect() as connection:
            for session in sessions:
                connection.execute(_END_SESSION, {"session": session})

    def vacuum(self, connect: Connect) -> None:
        """Autovacuum is not enough: it looks only once a minute, and forgets its counts in a crash."""
        with connect() as connection:
            if connection.scalar(_OWNED):  # any other role would only leave warnings in the server's log
                driver_of(connection).run("VACUUM (SKIP_LOCKED) bridge_messages")

    def commit_marker(self, driver: ServerConnection) -> object:
        return driver.run("SELECT CAST(pg_current_snapshot() AS text)").fetchone()

    def listen(self, driver: ServerConnection) -> Callable[[], set[str]] | None:
        if not driver.gets_notices:
            return None
        driver.execute(f"LISTEN {_CHANNEL}".encode())
        return lambda: {notice.payload for notice in driver.notifies(timeout=0)}

    def notify(self, connect: Connect, queues: Sequence[str]) -> None:
        with connect() as connection:
            connection.execute(_NOTIFY, [{"queue": queue} for queue in queues])

    def lookup_engine(self, read_json: Callable[[bytes], Any], **options: Any) -> sa.Engine:
        def load_json(data: Any) -> Any:
            return read_json(bytes(data))

        def set_up(driver: ServerConnection, record: Any) -> None:
            driver.prepare_threshold = None  # behind a pooler, the next transaction may run in another session
            set_json_loads(load_json, driver)  # the default rounds fractions to floats
            driver.adapters.register_loader("interval", TextLoader)  # the default makes 30 days of a month

        engine = self.create_engine(**options)
        sa.event.listen(engine, "connect", set_up, insert=True)
        return engine

    def begin_lookup(self, connection: sa.Connection, timeout: float) -> None:
        driver = driver_of(connection)
        driver.read_only, driver.silence_timeout = True, timeout + 5
        connection.exec_driver_sql(_FOR_THIS_LOOKUP.format(min(int(timeout * 1000) + 1, 2**31 - 1)))

    def bindable(self, value: Any) -> Any:
        return Decimal(value) if isinstance(value, Decimal) else value  # the plain class, and not our subclass
