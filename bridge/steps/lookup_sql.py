"""A lookup by the user's own SQL query, read-only and with bound values."""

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
from bridge.store import dialects
from bridge.tasks.base import one_line
from bridge.transports import SQL_SCHEMES

MAX_CONNECTIONS = 16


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
            self._dialect = dialects.for_url(url)
            size = min(self.consumers, MAX_CONNECTIONS)
            self._engine = self._dialect.lookup_engine(read_json, pool_size=size, max_overflow=0)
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
        connected = False
        try:
            with self._engine.connect() as connection:
                self._dialect.begin_lookup(connection, self.step.timeout)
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
        return as_text(value) if isinstance(value, dict | list) else self._dialect.bindable(value)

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
