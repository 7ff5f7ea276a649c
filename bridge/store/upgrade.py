"""Compares a database's tables with those that this program needs, and makes or upgrades them."""

from typing import NamedTuple

import sqlalchemy as sa

from bridge.common.secrets import Url
from bridge.errors import BridgeError, ConfigError
from bridge.store import schema
from bridge.store.dialect import dialect_of
from bridge.store.processes import has_died
from bridge.store.schema import VERSION, instances, now


class NoStore(BridgeError):
    """Nothing has been stored here yet."""


class OldSchema(BridgeError):
    """The tables are an earlier release's, and this command does not upgrade them."""


class Tables(NamedTuple):
    """What a database has."""

    version: str | None
    has_store: bool  # it has the tables that only a store needs

    def serve(self, *, store: bool) -> bool:
        """Are they enough for this program, as a store or else as the database of a queue?"""
        return self.version == VERSION and (self.has_store or not store)


def has_store(connection: sa.Connection) -> bool:
    return sa.inspect(connection).has_table(schema.rules.name)


def look(connection: sa.Connection, url: Url) -> Tables:
    """Raises ConfigError for the tables of a later release."""
    found = Tables(schema.version_of(connection), has_store(connection))
    if found.version and found.version > VERSION:
        raise ConfigError(
            f"{url.key}: the store has schema {found.version}, newer than this program's {VERSION}: "
            "upgrade queue-bridge"
        )
    return found


def error_for(found: Tables, url: Url) -> BridgeError:
    """The error for a command that only looks, and finds tables that do not serve it."""
    if found.version in (None, VERSION):
        return NoStore(f"{url.key}: {url} has no queue-bridge tables yet")
    return OldSchema(
        f"{url.key}: the database has schema {found.version}, and this program needs {VERSION}: "
        "stop the older instances, then run `queue-bridge schema upgrade`"
    )


def apply(connection: sa.Connection, url: Url, *, store: bool) -> list[str]:
    """Call it in a transaction that keeps other upgrades waiting. Returns the names of the tables that it made."""
    from bridge.store import migrations

    found, dialect = look(connection, url), dialect_of(connection)
    if found.version and found.version != VERSION:
        _refuse_while_in_use(connection, url)
        dialect.before_upgrade(connection)
    # A queue's database may be another config's store, so whatever it has is upgraded.
    statements = migrations.statements(dialect.name, found.version, store=found.has_store)
    if store and not found.has_store:
        statements += migrations.statements(dialect.name, None, queues=False)
    for statement in statements:
        connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
    return migrations.tables_made(statements)


def _refuse_while_in_use(connection: sa.Connection, url: Url) -> None:
    i = instances.c
    leases = connection.execute(
        sa.select(i.name, i.host, i.machine, i.pid).where(i.ended.is_(None), i.lease_until >= now)
    )
    if alive := [f"{name} (pid {pid} on {host})" for name, host, machine, pid in leases if not has_died(machine, pid)]:
        raise ConfigError(
            f"{url.key}: the database must be upgraded to schema {VERSION}, but an older queue-bridge is using it: "
            f"stop {', '.join(alive)} first"
        )
