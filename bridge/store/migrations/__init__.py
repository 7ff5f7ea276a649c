"""Turns the Alembic revisions in versions/ into statements, to run or to print.

A new revision takes the next number, which also goes into schema.VERSION. It is rendered with no database at hand, so
it cannot read one. Nor need it ask whether that is a store: a statement that names any table outside
schema.QUEUE_TABLES is left out for a database that only holds queues.
"""

import io
import re
import threading
from pathlib import Path

from alembic.config import Config
from alembic.runtime.environment import EnvironmentContext
from alembic.script import ScriptDirectory

from bridge.store import dialects, schema

# The names of indexes and constraints start with that of their table, and bridge_notify is the trigger on messages.
_FOR_STORES = re.compile(rf"\b(?!{'|'.join(schema.QUEUE_TABLES)}|bridge_notify)bridge_")
_rendering = threading.Lock()  # Alembic's `op` is one global


class _Statements(io.StringIO):
    """Alembic writes each statement, and each comment, with one call."""

    def __init__(self) -> None:
        super().__init__()
        self.written: list[str] = []

    def write(self, text: str) -> int:
        if not text.startswith("--"):
            self.written.append(text.strip().removesuffix(";"))
        return len(text)


def statements(dialect: str, since: str | None, *, queues: bool = True, store: bool = True) -> list[str]:
    """What brings the tables of queues, those that only a store has, or both, from a version to the present one."""
    scripts, output = ScriptDirectory(Path(__file__).parent), _Statements()
    environment = EnvironmentContext(
        Config(),
        scripts,
        fn=lambda current, _: scripts._upgrade_revs(schema.VERSION, current),
        as_sql=True,
        starting_rev=since,
    )
    with _rendering, environment as context:
        context.configure(
            version_table=schema.VERSION_TABLE,
            dialect_name=dialect,
            dialect_opts={"paramstyle": "named"},  # or each percent sign would be doubled
            output_buffer=output,
            literal_binds=True,
        )
        context.run_migrations()
    return [statement for statement in output.written if (store if _FOR_STORES.search(statement) else queues)]


def tables_made(statements: list[str]) -> list[str]:
    return [made[1] for statement in statements if (made := re.match(r"CREATE TABLE (\w+)", statement))]


def script(dialect: str, since: str | None, *, queues: bool = True, store: bool = True) -> str:
    """The same as SQL text, for a DBA."""
    preamble = dialects.named(dialect).script_preamble if queues and not since else ()
    parts = [*preamble, "BEGIN", *statements(dialect, since, queues=queues, store=store), "COMMIT"]
    return "\n".join(f"{part};\n" for part in parts)
