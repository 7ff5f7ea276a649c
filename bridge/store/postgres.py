"""What we need of psycopg beyond SQLAlchemy: a deadline on every answer, binary results and COPY."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qsl, unquote

import psycopg
import sqlalchemy as sa

from bridge.secrets import Url

# Queue tables swing between empty and huge, so their statistics mislead; every statement has an index made for it.
_SESSION = """
SELECT set_config('enable_seqscan', 'off', false), set_config('enable_bitmapscan', 'off', false),
       set_config('enable_sort', 'off', false), set_config('enable_incremental_sort', 'off', false),
       set_config('jit', 'off', false), set_config('idle_in_transaction_session_timeout', '10s', false),
       set_config('default_transaction_isolation', 'read committed', false),
       CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'on', false) END,
       (SELECT set_config(name, 'lz4', false) FROM pg_settings  -- pglz holds large bodies to 60 MB/s
        WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals))
"""
_COPY_TYPES = {sa.Text: "text", sa.LargeBinary: "bytea", sa.BigInteger: "int8", sa.Integer: "int4"}


class _Connection(psycopg.Connection[Any]):
    """psycopg waits for ever on a link that went silent but still acknowledges packets."""

    patience: float | None = None

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        if timeout is not None:
            return super().wait(gen, interval, timeout)
        try:
            return super().wait(gen, interval, self.patience)
        except psycopg.errors._WaitTimeout:
            self.close()
            raise psycopg.OperationalError(f"no answer for {self.patience:g} s") from None


class _BinaryCursor(psycopg.Cursor[Any]):
    """Bodies come back as they are, not spelt out in hex."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.format = psycopg.pq.Format.BINARY


def connect(url: Url, patience: float | None, **options: Any) -> psycopg.Connection[Any]:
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
        "target_session_attrs": "read-write" if len(address.hosts) > 1 else None,
        **dict(parse_qsl(address.query)),
        **options,
    }
    for name in settings.keys() & {"sslrootcert", "sslcert", "sslkey", "sslcrl"}:
        if settings[name] != "system":
            settings[name] = str(url.folder / settings[name])
    connection = _Connection.connect(**settings)
    connection.patience = patience
    return connection


def connect_to_store(url: Url, patience: float, session: str) -> psycopg.Connection[Any]:
    connection = connect(url, patience, application_name=session, autocommit=True)
    connection.execute(_SESSION)
    connection.cursor_factory = _BinaryCursor
    return connection


def copy(connection: psycopg.Connection[Any], table: sa.TableClause, names: Sequence[str], rows: Sequence[Any]) -> None:
    statement = f"COPY {table.name} ({','.join(names)}) FROM STDIN (FORMAT BINARY)"
    with connection.cursor() as cursor, cursor.copy(statement.encode()) as stream:
        stream.set_types([_COPY_TYPES[type(table.c[name].type)] for name in names])
        for row in rows:
            stream.write_row(row)
