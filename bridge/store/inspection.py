"""For `check --connect`: what a database would refuse us, and by which of its settings it may lose rows."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache

import sqlalchemy as sa

from bridge.common.secrets import Url, redact
from bridge.errors import BridgeError
from bridge.store import dialects, schema, upgrade
from bridge.store.database import Database, NoStore
from bridge.store.dialect import ErrorKind

Rights = Mapping[str, tuple[str, ...]]  # by table
_ALL = ("SELECT", "INSERT", "UPDATE", "DELETE")
_LOOKING: Rights = dict.fromkeys((schema.VERSION_TABLE, "bridge_store", "bridge_messages"), ("SELECT",))
_READING: Rights = {"bridge_messages": ("UPDATE", "DELETE"), "bridge_instances": ("SELECT", "INSERT", "UPDATE")}
_WRITING: Rights = {"bridge_messages": ("INSERT",), "bridge_receipts": _ALL}


def inspect(database: Database, *, reads: bool, writes: bool) -> tuple[list[str], list[str]]:
    """Returns faults and warnings, and changes nothing. For a queue's database, say what the rules do with it."""

    def needed(table: str) -> Sequence[str]:
        if database.is_store and table in _store_tables(database.dialect.name):
            return _ALL
        needs = _LOOKING, _READING if reads else {}, _WRITING if writes else {}
        return [right for right in _ALL if any(right in need.get(table, ()) for need in needs)]

    if obstacle := database.dialect.obstacle():
        return [obstacle], []
    with suppress(NoStore), database.errors(), database.engine.connect() as connection:
        findings = database.dialect.inspect(connection, needed)
        faults, warnings = list(findings.faults), list(findings.warnings)
        if not faults:
            found = upgrade.look(connection, database.url)
            warnings += _pending_upgrade(found)
            may_upgrade = findings.may_create and (findings.may_alter or found.version == schema.VERSION)
            if not found.serve(store=database.is_store) and not may_upgrade:
                advice = f"a DBA can run the SQL of {_print_command(found, is_store=database.is_store)}"
                faults.append(f"the role {findings.role} may not set up the tables; {advice}")
        return faults, warnings
    return [], []


@cache
def _store_tables(dialect: str) -> list[str]:
    """The tables that a store's role both reads and changes."""
    from bridge.store import migrations

    made = migrations.tables_made(migrations.statements(dialect, None))
    return [name for name in made if name not in (schema.VERSION_TABLE, schema.store.name)]


def _pending_upgrade(found: upgrade.Tables) -> list[str]:
    if found.version in (None, schema.VERSION):
        return []
    return [f"the tables have schema {found.version}; `run` upgrades them once every older instance has stopped"]


def _print_command(found: upgrade.Tables, *, is_store: bool) -> str:
    if found.version == schema.VERSION:
        return "`queue-bridge schema print --tables store`"
    since = f" --since {found.version}" if found.version else ""
    return f"`queue-bridge schema print{'' if is_store or found.has_store else ' --tables queues'}{since}`"


def try_query(url: Url, query: str) -> None:
    """Raises BridgeError if a lookup's database cannot be reached, or its query names what it may not read."""
    dialect = dialects.for_url(url)
    engine, plan, connected = dialect.lookup_engine(json.loads), sa.text(f"EXPLAIN {query}"), False
    try:
        with engine.connect() as connection:
            connected = True
            connection.execute(plan, dict.fromkeys(plan.compile().params))
    except sa.exc.DBAPIError as error:
        text = redact(str(error.orig).partition("\n")[0])
        # Other errors may be due to the nulls that stand in for a message's values.
        is_sure = dialect.classify(error.orig or error) in (ErrorKind.MISSING, ErrorKind.DENIED)
        if is_sure or not connected:
            raise BridgeError(f"{url.key}: {url}: {text}") from error
    finally:
        engine.dispose()
