"""Runs the Alembic revisions in versions/. A new one takes the next number, which also goes into schema.VERSION."""

import io
import time
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic.config import Config
from alembic.runtime.environment import EnvironmentContext
from alembic.script import ScriptDirectory

from bridge.store import schema

# Several 1 KiB rows fit in a page, with no overflow chains.
_PRAGMAS = ("PRAGMA page_size = 16384", "PRAGMA journal_mode = WAL")


def upgrade(connection: sa.Connection) -> None:
    _run({}, connection=connection)


def script(dialect: str, since: str | None) -> str:
    """The same upgrade as SQL text, for a DBA."""
    output = io.StringIO()
    _run({"as_sql": True, "starting_rev": since}, dialect_name=dialect, output_buffer=output, literal_binds=True)
    pragmas = "".join(f"{pragma};\n" for pragma in _PRAGMAS if dialect == "sqlite" and not since)
    return f"{pragmas}BEGIN;\n\n{output.getvalue()}COMMIT;\n"


def _run(mode: dict[str, Any], **target: Any) -> None:
    scripts = ScriptDirectory(Path(__file__).parent)
    with EnvironmentContext(
        Config(), scripts, fn=lambda current, _: scripts._upgrade_revs(schema.VERSION, current), **mode
    ) as context:
        context.configure(version_table=schema.VERSION_TABLE, **target)
        context.run_migrations()


def use_wal(connection: sa.Connection, patience: float) -> None:
    """Lets readers run beside the writer. SQLite does not wait for the lock that the switch needs."""
    deadline = time.monotonic() + patience
    while True:
        try:
            for pragma in _PRAGMAS:
                connection.exec_driver_sql(pragma)
            return
        except sa.exc.OperationalError as error:
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
