import subprocess
import uuid
from urllib.parse import urlsplit

import pytest
from click.testing import CliRunner

from bridge import BridgeError, Message
from bridge.cli import main
from bridge.store.schema import VERSION
from tests.clients import RowClient
from tests.production.tools import tool
from tests.support import eventually

COPY = '[queues.A]\n[queues.B]\n[rules.copy]\nfrom = "A"\nto = "B"\n'


def sql(url, statement):
    with RowClient(url).connect() as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def invoke(site, *arguments):
    """In this process, which is quicker."""
    result = CliRunner().invoke(main, ["-c", str(site.path), *arguments], catch_exceptions=False)
    return result.exit_code, result.output


def test_a_newer_store_is_refused(each_site):
    each_site.configure(COPY)
    each_site.post("A", [Message()])
    sql(each_site.store_url, "UPDATE bridge_version SET version_num = '9999'")
    expected = f"error: store.url: the store has schema 9999, newer than this program's {VERSION}: upgrade queue-bridge"
    assert expected in each_site.cli("run", status=2).stderr
    for command in ("status",), ("post", "A", "--body", "x"), ("schema", "upgrade"), ("peek", "A"):
        assert invoke(each_site, *command) == (2, expected + "\n")
    assert sql(each_site.store_url, "SELECT queue FROM bridge_messages") == [("A",)]


def test_instances_that_start_together_migrate_once(each_site):
    each_site.configure(COPY)
    instances = [each_site.start("--drain", wait=False) for _ in range(3)]
    assert [instance.process.wait(60) for instance in instances] == [0] * 3
    assert not any("outage" in instance.log for instance in instances)
    assert sql(each_site.store_url, "SELECT count(*) FROM bridge_store") == [(1,)]


def test_the_printed_schema_serves_a_role_without_ddl_rights(site, postgres):
    url, role = postgres.database(), f"app{uuid.uuid4().hex[:8]}"
    sql(url, f"CREATE ROLE {role} LOGIN PASSWORD 'app-secret'; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    site.store_url = url.replace(urlsplit(url).netloc.partition("@")[0], f"{role}:app-secret")
    site.configure(COPY)
    status, output = invoke(site, "post", "A", "--body", "x")
    assert status == 1 and "permission denied" in output and "schema print" in output
    grant = f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role};"
    script = invoke(site, "schema", "print")[1] + grant
    subprocess.run([tool("psql"), "-q", "-v", "ON_ERROR_STOP=1", url], input=script, text=True, check=True)
    site.post("A", [Message("hello")])
    assert "outage" not in site.drain().stderr
    assert [message.text() for message in site.peek("B")] == ["hello"]


def test_the_printed_schema_works_in_sqlite(site):
    site.configure(COPY)
    script = invoke(site, "schema", "print")[1]
    command = [tool("sqlite3"), "-bail", site.folder / "bridge.db"]
    subprocess.run(command, input=script, text=True, check=True, capture_output=True)
    site.post("A", [Message("hello")])
    site.drain()
    assert [message.text() for message in site.peek("B")] == ["hello"]
    assert sql(f"sqlite:///{site.folder}/bridge.db", "PRAGMA journal_mode") == [("wal",)]


def test_printing_from_an_unknown_version_is_refused(site):
    status, output = invoke(site, "schema", "print", "--dialect", "sqlite", "--since", "77")
    assert status == 2 and "--since" in output


def test_commands_that_only_look_create_no_store(each_site):
    each_site.configure(COPY)
    commands = "check --connect|status|reports|peek A|dead summary|dead list|retries list|schema print|schema config"
    for command in [*commands.split("|"), "dead replay --all --dry-run"]:
        assert invoke(each_site, *command.split())[0] == 0, command
    assert [path.name for path in each_site.folder.iterdir()] == ["bridge.toml"]
    if each_site.store_url.startswith("postgresql"):
        assert not sql(each_site.store_url, "SELECT tablename FROM pg_tables WHERE tablename LIKE 'bridge%'")


def test_the_room_of_finished_rows_is_freed_without_autovacuum(postgres_site):
    site, url = postgres_site, postgres_site.store_url
    site.configure('[queues.A]\n[rules.work]\nfrom = "A"\ntask = { python = "builtins:id" }')
    site.post("A", [Message(bytes(1000))] * 2000)
    sql(url, "ALTER TABLE bridge_messages SET (autovacuum_enabled = false); CREATE EXTENSION pg_freespacemap")
    site.start()
    site.until("work", delivered=2000)
    free = "SELECT sum(avail) > 0.9 * pg_relation_size('bridge_messages') FROM pg_freespace('bridge_messages')"
    eventually(lambda: sql(url, free) == [(True,)], 30)


def test_pruning_leaves_only_what_is_in_use(site, store_url):
    store = f'[store]\nurl = "{store_url}"\ndedupe_window = "500ms"\nkeep_reports = "500ms"\n'
    store += '[alerts]\noutage_after = "1s"\n'  # makes the chores come round sooner
    site.configure(store + COPY.replace("rules.copy", "rules.gone"))
    with site.api() as bridge:
        for key in range(5):
            bridge.post("A", Message(), idempotency_key=str(key))
    crashed = site.start()
    site.until("gone", delivered=5)
    crashed.kill()
    tables = ("receipts", "reports", "instances", "workers", "counters", "messages")

    def rows():
        return {table: sql(store_url, f"SELECT count(*) FROM bridge_{table}")[0][0] for table in tables}

    assert all(rows()[table] for table in tables if table not in ("reports", "receipts"))
    site.configure(store + COPY)
    site.start()
    wanted = {"receipts": 0, "reports": 0, "instances": 1, "workers": 1, "counters": 0, "messages": 5}
    eventually(lambda: rows() == wanted, what=rows)


@pytest.mark.parametrize(("path", "cause"), [("gone/a.db", "the folder .*/gone does not exist"), (".", "is a folder")])
def test_an_sqlite_store_in_the_wrong_place_says_why(site, path, cause):
    site.configure(f'{COPY}[store]\nurl = "sqlite:///{path}"')
    with pytest.raises(BridgeError, match=f"^store.url: .*{cause}"):
        site.post("A", [Message()])
