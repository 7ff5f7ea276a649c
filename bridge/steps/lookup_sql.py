"""A lookup by the user's own SQL query, read-only and with bound values."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from bridge.common.secrets import Url
from bridge.contracts import Report
from bridge.errors import ConfigError, DeliveryError, Down, Reject, Retry, Unavailable
from bridge.expressions import Scope, as_text, read_json, write_json
from bridge.message import Message
from bridge.steps.lookup_pool import LookupPool
from bridge.store.database import create_engine, sqlite_path
from bridge.tasks.base import one_line
from bridge.transports import SQL_SCHEMES

MAX_CONNECTIONS = 16
# These settings end with the transaction, so a pooler such as PgBouncer can pass the connection on unchanged.
_FOR_THIS_QUERY = (
    "SELECT set_config('statement_timeout', '{}', true), set_config('extra_float_digits', '3', true),"
    " set_config('intervalstyle', 'iso_8601', true)"
)


def _set_up_postgres(connection: Any, record: Any) -> None:
    from psycopg.types.json import set_json_loads
    from psycopg.types.string import TextLoader

    def load_json(data: Any) -> Any:
        return read_json(bytes(data))

    connection.prepare_threshold = None  # behind a pooler, the next transaction may run in another session
    set_json_loads(load_json, connection)  # the default rounds fractions to floats
    connection.adapters.register_loader("interval", TextLoader)  # the default makes 30 days of a month


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so a numeric one becomes null, as a float does."""
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, Decimal) and not value.is_finite() else value


class SqlLookup(LookupPool):
    _engine: sa.Engine | None = None

    def open(self, report: Report) -> None:
        url = self.step.lookup
        assert isinstance(url, Url) and self.step.query
        try:
            if url.scheme not in SQL_SCHEMES:
                raise Down(f"{url.key}: a lookup with a query needs a postgresql:// or sqlite:/// URL")
            self._is_sqlite = url.scheme == "sqlite"
            if self._is_sqlite and not sqlite_path(url).is_file():  # connecting would make an empty one
                raise Down(f"{url.key}: {sqlite_path(url)} does not exist")
            self._engine = create_engine(url, pool_size=min(self.consumers, MAX_CONNECTIONS), max_overflow=0)
            if not self._is_sqlite:
                sa.event.listen(self._engine, "connect", _set_up_postgres, insert=True)
            with self._connect():
                pass
        except ConfigError as error:
            raise Down(str(error)) from None
        self._query = sa.text(self.step.query)
        super().open(report)

    def close(self) -> None:
        super().close()
        if self._engine:
            self._engine.dispose()

    @contextmanager
    def _connect(self) -> Iterator[sa.Connection]:
        assert self._engine
        timeout = self.step.timeout
        connected = False
        try:
            with self._engine.connect() as connection:
                driver: Any = connection.connection.driver_connection
                if self._is_sqlite:
                    deadline = time.monotonic() + timeout
                    driver.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
                    connection.exec_driver_sql("PRAGMA query_only = ON")
                else:
                    driver.read_only, driver.patience = True, timeout + 5
                    millis = min(int(timeout * 1000) + 1, 2**31 - 1)
                    connection.exec_driver_sql(_FOR_THIS_QUERY.format(millis))
                connected = True
                yield connection
        except sa.exc.SQLAlchemyError as error:
            raise self._error_for(error, connected) from None

    def _error_for(self, error: sa.exc.SQLAlchemyError, connected: bool) -> DeliveryError:
        url = self.step.lookup
        cause = one_line(str(getattr(error, "orig", None) or error).partition("\n")[0])
        if isinstance(error, sa.exc.DataError):
            return Reject(f"{url} refused a value: {cause}")
        if not connected or getattr(error, "connection_invalidated", False):
            return Down(f"{url.key}: {url}: {cause}")
        # A missing table or a slow plan is no message's fault; if others pass, the engine blames this one.
        return Unavailable(f"{self.step.key}.query: {'timed out' if cause == 'interrupted' else cause}")

    def _bound(self, value: Any) -> Any:
        if isinstance(value, dict | list):
            return as_text(value)
        if self._is_sqlite and (isinstance(value, Decimal) or (isinstance(value, int) and abs(value) >= 2**63)):
            return str(value)  # SQLite has no such numbers; a numeric column converts the text
        return Decimal(value) if isinstance(value, Decimal) else value

    def fetch(self, message: Message, scope: Scope) -> Any:
        step = self.step
        bound = {name: self._bound(pick.required(message, scope)) for name, pick in step.values.items()}
        try:
            # Streamed, so that a query that matches a whole table does not bring it into memory.
            with (
                self._connect() as connection,
                connection.execute(self._query, bound, execution_options={"yield_per": 2}) as result,
            ):
                names, rows = list(result.keys()), result.fetchmany(2)
        except UnicodeError:
            raise Reject("a value for the query is not valid text") from None
        if not rows:
            raise Retry(f"not there yet: no row in {step.lookup}")
        if len(rows) > 1:
            raise Reject(f"more than one row in {step.lookup}; add ORDER BY and LIMIT 1 to choose")
        if not step.into:
            return True
        row = dict(zip(names, map(_finite, rows[0]), strict=True))
        if len(row) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise Unavailable(f"{step.key}.query: two columns are named {twice}; rename one with AS")
        if len(record := write_json(row)) > step.max_size:
            raise self.too_large()
        return read_json(record)
