"""Only store/postgres.py and store/sqlite.py know one database from the other."""

import ast
import re
import subprocess
import sys

import pytest

from tests.production.tools import ROOT

DIALECT_FILES = {"store/postgres.py", "store/sqlite.py"}
# What the other files may say, by file. None of it is SQL that we run, or a use of a driver's connection.
ALLOWED = {
    "store/dialects.py": None,  # chooses between the two files
    "store/schema.py": ["'postgresql'", "'sqlite'"],  # the keys of CLOCK, which released migrations import
    "transports/__init__.py": ["'postgres'", "'postgresql'", "'postgresql+psycopg'", "'sqlite'"],  # the URL schemes
    "cli/setup.py": ["'postgresql'", "'sqlite'"],  # the choices of --dialect
    # The spelling of a URL is checked while the config loads, which must not cost the import of SQLAlchemy.
    "config/urls.py": None,
    "config/loader.py": ["'sqlite'"],
}
_DATABASE = re.compile(r"sqlite|postgres|psycopg|sqlstate", re.I)
_NAME_ALONE = re.compile(r"(sqlite3?|postgres(ql)?|psycopg)[\w+.]*:?/*", re.I)


def knowledge_of_a_database(source):
    """Each place where the code, as opposed to a comment or a message's text, could tell the databases apart."""
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            found += [repr(node.value)] if _NAME_ALONE.fullmatch(node.value) or node.value == "sqlstate" else []
        elif isinstance(node, ast.Compare):
            sides = map(ast.unparse, [node.left, *node.comparators])
            found += [side for side in sides if re.search(r"dialect\w*(\(.*\))?\.\w*name$", side)]
        else:
            names = [getattr(node, field, None) or "" for field in ("id", "attr", "name", "module", "arg")]
            names = [name for name in names if isinstance(name, str)]
            found += [name for name in names if _DATABASE.search(name) or name in ("compiles", "with_variant")]
    return sorted(found)


def test_no_other_file_tests_for_a_dialect():
    wrong = {}
    for path in (ROOT / "bridge").rglob("*.py"):
        name = path.relative_to(ROOT / "bridge").as_posix()
        allowed = ALLOWED.get(name, [])
        if name in DIALECT_FILES or name.startswith("store/migrations/versions/") or allowed is None:
            continue
        found = knowledge_of_a_database(path.read_text())
        if name == "store/dialect.py":  # it registers the templates that the two files give it
            found = [each for each in found if each != "compiles"]
        if found and found != allowed:
            wrong[name] = found
    assert not wrong, "add an operation to store/dialect.py instead"


@pytest.mark.parametrize(
    "source",
    [
        "if database.is_sqlite: pass",
        "x = url.scheme == 'sqlite'",
        "x = url.startswith('postgresql://')",
        "x = connection.dialect.name == other",
        "x = dialect_of(connection).name in others",
        "SQL = {'postgresql': 'a'}",
        "import psycopg",
        "from bridge.store import postgres",
        "from sqlalchemy.dialects.sqlite import insert",
        "@compiles(thing)\ndef render(): pass",
        "x = getattr(error, 'sqlstate', None)",
    ],
)
def test_the_search_finds_each_way_to_test_for_a_dialect(source):
    assert knowledge_of_a_database(source)


def test_a_sqlite_store_imports_no_psycopg_even_beside_a_postgresql_queue(tmp_path):
    program = f"""
import sys
from types import SimpleNamespace
from bridge.common.secrets import Url
from bridge.store import counts, dialects, sweeps
from bridge.store.databases import Databases

databases = Databases(SimpleNamespace(url=Url("sqlite:///{tmp_path}/a.db"), lease=6, dedupe_window=60))
counts.of_all(databases.store)
sweeps.vacuum(databases.store)
elsewhere = Url("postgresql:///shop")
assert not databases.is_store(elsewhere) and dialects.resolved(elsewhere)
assert "psycopg" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
