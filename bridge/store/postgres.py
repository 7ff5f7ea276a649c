"""What we need of psycopg beyond SQLAlchemy: deadlines, our settings with or without a pooler, binary results, COPY."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, unquote

import psycopg
import sqlalchemy as sa

from bridge.common.secrets import Url
from bridge.errors import ConfigError
from bridge.store import charset

OLDEST = 13
_SETTINGS = {
    # Queue tables swing between empty and huge, so their statistics mislead; every statement has an index made for it.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_sort": "off",
    "enable_incremental_sort": "off",
    "jit": "off",
    # A limit that suits an application's queries would fail the claim of a large row every time, and with it the
    # claims of all rows behind it. `Connection.patience` takes the place of these.
    "statement_timeout": "0",
    "transaction_timeout": "0",
    "idle_session_timeout": "0",
    "lock_timeout": "20s",
    "idle_in_transaction_session_timeout": "10s",
    "default_transaction_isolation": "read committed",
    "default_toast_compression": "lz4",  # pglz holds large bodies to 60 MB/s
}
_SERVER = f"""
SET LOCAL statement_timeout = 0;
SELECT pg_backend_pid(), current_setting('transaction_read_only') = 'on', current_setting('synchronous_commit'),
       current_setting('max_prepared_transactions') <> '0',
       ARRAY(SELECT name FROM pg_settings
             WHERE name IN {tuple(_SETTINGS)} AND (name <> 'default_toast_compression' OR 'lz4' = ANY (enumvals)))
"""
# pg_dump restores keys after all rows and sequences, and that of bridge_version is among the last.
_TABLES = """
SELECT current_setting('transaction_read_only') = 'on',
       (SELECT CAST(to_regclass('bridge_messages') AS oid) FROM pg_class
        WHERE oid = to_regclass('bridge_version') AND relhasindex)
"""
_COPY_TYPES = {sa.Text: "text", sa.LargeBinary: "bytea", sa.BigInteger: "int8", sa.Integer: "int4"}


class Connection(psycopg.Connection[Any]):
    patience: float | None = None  # seconds that the server may stay silent; a transfer that moves may take any time
    begin = "BEGIN"  # behind a pooler, this also makes our settings, for that one transaction
    is_pooled = False
    gets_notices = False  # LISTEN tells of every insert

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        """psycopg waits for ever on a link that went silent but still acknowledges packets."""
        if timeout is None and self.patience:
            gen = self._until_silent(gen, self.patience)
        return super().wait(gen, interval, timeout)

    def _until_silent(self, steps: Any, patience: float) -> Any:
        """Passes on psycopg's steps, each of which waits for the socket and is told whether it became ready."""
        try:
            wanted, moved_at = next(steps), time.monotonic()
            while (ready := (yield wanted)) or time.monotonic() < moved_at + patience:
                wanted = steps.send(ready)
                if ready:
                    moved_at = time.monotonic()
        except StopIteration as end:
            return end.value
        self.close()
        raise psycopg.OperationalError(f"no answer for {patience:g} s")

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
    """Bodies come back as they are, not spelt out in hex."""

    connection: Connection

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.format = psycopg.pq.Format.BINARY


class _PooledCursor(_BinaryCursor):
    def execute(self, *arguments: Any, **options: Any) -> Any:
        with self.connection.with_settings():
            return super().execute(*arguments, **options)

    def executemany(self, *arguments: Any, **options: Any) -> None:
        with self.connection.with_settings():
            super().executemany(*arguments, **options)


def connect(url: Url, patience: float | None, **options: Any) -> Connection:
    """To any server that answers, also a standby."""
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
    connection = Connection.connect(**settings)
    connection.patience = patience
    return connection


def connect_to_store(url: Url, patience: float, session: str) -> Connection:
    """To a server that takes writes, with the settings that our statements need."""
    connection = _connect_writable(url, patience, "utf8")
    try:
        if connection.info.server_version < OLDEST * 10_000:
            found = connection.info.parameter_status("server_version")
            raise ConfigError(f"{url.key}: PostgreSQL {OLDEST} or later is needed, and this server is {found}")
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            connection.close()
            connection = _connect_writable(url, patience, encoding)
            try:
                charset.adapt(connection)
            except psycopg.NotSupportedError:
                raise ConfigError(f"{url.key}: the encoding {encoding} is not supported; use UTF8") from None
        _set_up(connection, session, is_utf8=encoding == "UTF8")
    except BaseException:
        connection.close()
        raise
    return connection


def _connect_writable(url: Url, patience: float, encoding: str | None) -> Connection:
    attempt = partial(connect, url, patience, autocommit=True, client_encoding=encoding)
    try:
        return attempt(target_session_attrs="read-write")
    except psycopg.OperationalError as error:
        if "session is read-only" not in str(error):
            raise
    # PgBouncer repeats what the first server that it met said of itself, also after a failover. `_set_up` asks anew.
    return attempt(target_session_attrs="any")


def _set_up(connection: Connection, session: str, *, is_utf8: bool) -> None:
    [(pid, is_read_only, commit, is_two_phase, known)] = connection.run(_SERVER).set_result(-1).fetchall()
    if is_read_only:
        raise psycopg.OperationalError("the session is read-only")
    settings = {name: _SETTINGS[name] for name in known} | {"synchronous_commit": "on" if commit == "off" else commit}
    # Given at the login, PgBouncer would leave this name to other clients, and `Lease` ends sessions by their name.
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
    # The trigger of migration 0002 sends nothing where two-phase commit is on, and notices do not pass `charset`.
    connection.gets_notices = is_utf8 and not connection.is_pooled and not is_two_phase


def tables_of(connection: Connection) -> int | None:
    """A number that changes when our tables are dropped and made again, or None while they are not all there.

    Raises psycopg.Error if the connection is broken, or its server no longer takes writes.
    """
    [(is_read_only, number)] = connection.run(_TABLES).fetchall()
    if is_read_only:
        raise psycopg.OperationalError("the session has become read-only")
    return int(number) if number else None


def copy(connection: Connection, table: sa.TableClause, names: Sequence[str], rows: Sequence[Any]) -> None:
    statement = f"COPY {table.name} ({','.join(names)}) FROM STDIN (FORMAT BINARY)"
    with connection.with_settings(), connection.cursor() as cursor, cursor.copy(statement.encode()) as stream:
        stream.set_types([_COPY_TYPES[type(table.c[name].type)] for name in names])
        for row in rows:
            stream.write_row(row)
