"""The store's tests again, on the oldest and newest versions that the manual names.

As root, set XDG_CACHE_HOME to a folder that the user nobody can enter, since PostgreSQL runs as that user.
"""

import os
import subprocess
import sys

import pytest

from tests.brokers.fetch import conda
from tests.brokers.postgres import Postgres
from tests.production.tools import ROOT, tool
from tests.store.tools import COPY, running

pytestmark = [pytest.mark.versions, pytest.mark.timeout(1800)]
NEWEST_SQLITE = "3.54.1"
SUITE = ["tests/store", "tests/production/test_store.py", "tests/engine/test_database_queue.py", "tests/test_api.py"]
SUITE += ["tests/engine/test_order.py"]


def with_sqlite(version, folder):
    """The newest is loaded second, only so that Python finds `sqlite3_deserialize`, which we never call."""
    homes = [conda("libsqlite" if each == NEWEST_SQLITE else "sqlite", each) for each in (version, NEWEST_SQLITE)]
    shell = folder / "sqlite3"  # the real one refuses a library of another version
    shell.write_text(f'#!/bin/sh\nunset LD_PRELOAD\nexec {tool("sqlite3")} "$@"\n')
    shell.chmod(0o755)
    preload = " ".join(str(home / "lib/libsqlite3.so.0") for home in homes)
    return {"LD_PRELOAD": preload, "PATH": f"{folder}:{os.environ['PATH']}"}


def run_suite(env, selection):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *SUITE, "-k", selection]
    done = subprocess.run(command, env=os.environ | env, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and " skipped" not in done.stdout, done.stdout[-8000:]


@pytest.mark.parametrize("version", ["13", "18.6"])
def test_postgres(version):
    path = f"{conda('postgresql', version) / 'bin'}:{os.environ['PATH']}"  # pg_dump refuses a newer server
    env = {"TEST_POSTGRES_VERSION": version, "PATH": path}
    run_suite(env, "postgresql or test_servers or LATIN1 or UTF8 or right")


@pytest.mark.parametrize("version", ["3.35.5", NEWEST_SQLITE])
def test_sqlite(version, tmp_path):
    env = with_sqlite(version, tmp_path)
    command = [sys.executable, "-c", "import sqlite3; print(sqlite3.sqlite_version)"]
    assert subprocess.check_output(command, env=os.environ | env, text=True).strip() == version
    run_suite(env, "sqlite")


def test_sqlite_3_34_is_refused(site):
    site.configure(COPY)
    site.env |= with_sqlite("3.34.0", site.folder)
    assert "SQLite 3.35 or later is needed, and this Python has 3.34.0" in site.cli("run", status=2).stderr


def test_postgres_12_is_refused(site):
    with running(Postgres("12")) as server:
        site.store_url = server.url
        site.configure(COPY)
        assert "PostgreSQL 13 or later is needed, and this server is 12." in site.cli("run", status=2).stderr
