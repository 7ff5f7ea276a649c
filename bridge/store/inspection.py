"""For `check --connect`: what a database would refuse us, and by which of its settings it may lose rows."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from bridge.common.secrets import Url, redact
from bridge.errors import BridgeError
from bridge.store import schema, upgrade
from bridge.store.database import Database, NoStore, create_engine
from bridge.store.sqlite import sqlite_obstacle, sqlite_path

Rights = Mapping[str, tuple[str, ...]]  # by table
_ALL = ("SELECT", "INSERT", "UPDATE", "DELETE")
_LOOKING: Rights = dict.fromkeys((schema.VERSION_TABLE, "bridge_store", "bridge_messages"), ("SELECT",))
_READING: Rights = {"bridge_messages": ("UPDATE", "DELETE"), "bridge_instances": ("SELECT", "INSERT", "UPDATE")}
_WRITING: Rights = {"bridge_messages": ("INSERT",), "bridge_receipts": _ALL}

_TABLES = sa.text(
    "SELECT CAST(relname AS text) AS name, relpersistence = 'u' AS is_unlogged, "
    "pg_has_role(relowner, 'USAGE') AS is_ours, row_security_active(oid) AS is_filtered FROM pg_class "
    "WHERE starts_with(relname, 'bridge_') AND relkind IN ('r', 'p') AND pg_table_is_visible(oid) ORDER BY 1"
)
_MAY = sa.text(
    "SELECT CASE WHEN :right = 'DELETE' THEN has_table_privilege(CAST(:table AS text), 'DELETE') "
    "ELSE has_any_column_privilege(CAST(:table AS text), CAST(:right AS text)) END"
)
_SERVER = sa.text(
    "SELECT CAST(current_user AS text) AS role, has_schema_privilege(current_schema(), 'CREATE') AS may_create, "
    "current_setting('fsync') AS fsync, current_setting('full_page_writes') AS full_page_writes, "
    "current_setting('synchronous_commit') AS commit, current_setting('synchronous_standby_names') AS standbys, "
    # A logical subscriber is connected to a database, and a standby to none.
    "(SELECT count(*) FROM pg_stat_replication r JOIN pg_stat_activity a USING (pid) WHERE a.datid IS NULL) AS replicas"
)


def inspect(database: Database, *, reads: bool, writes: bool) -> tuple[list[str], list[str]]:
    """Returns faults and warnings, and changes nothing. For a queue's database, say what the rules do with it."""
    if database.is_sqlite:
        if obstacle := sqlite_obstacle(database.url):
            return [obstacle], []
        with suppress(NoStore), database.errors(), database.engine.connect() as connection:
            return [], _pending_upgrade(upgrade.look(connection, database.url))
        return [], []
    with database.errors(), database.engine.connect() as connection:
        server, tables = connection.execute(_SERVER).one(), connection.execute(_TABLES).all()
        needs = [_LOOKING, _READING if reads else {}, _WRITING if writes else {}]
        if database.is_store:
            needs.append(dict.fromkeys(_store_tables(), _ALL))
        faults = _missing_rights(connection, server.role, [table.name for table in tables], needs)
        warnings = _risks(server, tables)
        if not faults:
            found = upgrade.look(connection, database.url)
            warnings += _pending_upgrade(found)
            is_ours = all(table.is_ours for table in tables if table.name in schema.QUEUE_TABLES)
            may_upgrade = server.may_create and (is_ours or found.version == schema.VERSION)
            if not found.serve(store=database.is_store) and not may_upgrade:
                command = _print_command(found, is_store=database.is_store)
                faults.append(f"the role {server.role} may not set up the tables; a DBA can run the SQL of {command}")
    return faults, warnings


def _store_tables() -> list[str]:
    from bridge.store import migrations

    made = migrations.tables_made(migrations.statements("postgresql", None))
    return [name for name in made if name not in (schema.VERSION_TABLE, schema.store.name)]


def _missing_rights(connection: sa.Connection, role: str, tables: list[str], needs: list[Rights]) -> list[str]:
    grants = []
    for table in tables:
        needed = [right for right in _ALL if any(right in need.get(table, ()) for need in needs)]
        if lacking := [right for right in needed if not connection.scalar(_MAY, {"table": table, "right": right})]:
            grants.append(f"{', '.join(lacking)} on {table}")
    return [f"the role {role} lacks {'; '.join(grants)}"] if grants else []


def _pending_upgrade(found: upgrade.Tables) -> list[str]:
    if found.version in (None, schema.VERSION):
        return []
    return [f"the tables have schema {found.version}; `run` upgrades them once every older instance has stopped"]


def _print_command(found: upgrade.Tables, *, is_store: bool) -> str:
    if found.version == schema.VERSION:
        return "`queue-bridge schema print --tables store`"
    since = f" --since {found.version}" if found.version else ""
    return f"`queue-bridge schema print{'' if is_store or found.has_store else ' --tables queues'}{since}`"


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


def try_query(url: Url, query: str) -> None:
    """Raises BridgeError if a lookup's database cannot be reached, or its query names what it may not read."""
    if url.scheme == "sqlite" and not sqlite_path(url).is_file():  # connecting would make an empty one
        raise BridgeError(f"{url.key}: {sqlite_path(url)} does not exist")
    engine, plan, connected = create_engine(url), sa.text(f"EXPLAIN {query}"), False
    try:
        with engine.connect() as connection:
            connected = True
            connection.execute(plan, dict.fromkeys(plan.compile().params))
    except sa.exc.DBAPIError as error:
        text = redact(str(error.orig).partition("\n")[0])
        # Other errors may be due to the nulls that stand in for a message's values.
        is_sure = getattr(error.orig, "sqlstate", None) in ("42501", "42P01", "42703") or "no such " in text
        if is_sure or not connected:
            raise BridgeError(f"{url.key}: {url}: {text}") from error
    finally:
        engine.dispose()
