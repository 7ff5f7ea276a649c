"""Databases that the released 0.1.0 filled, and the tables that each sort of database gets."""

import json
import signal
import sqlite3
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from subprocess import PIPE
from urllib.parse import urlsplit

import psutil
import pytest

from bridge import Message
from bridge.common.secrets import Url
from bridge.store.database import Database
from bridge.store.schema import QUEUE_TABLES
from tests.engine.flows import seen, write_task
from tests.production.tools import tool
from tests.released import released
from tests.store.tools import COPY, insert, invoke, sql, tables, until_seen
from tests.support import eventually

RULES = """
[queues.IN]
[queues.KEYED]
[queues.READY]
[queues.OUTBOX]
url = "{outbox}"
[rules.work]
from = "IN"
task = {{ python = "tasks:handle" }}
retry = {{ delay = "1h" }}
[rules.keyed]
from = "KEYED"
mode = "keyed"
group_by = "parameters.customer"
task = {{ python = "tasks:handle" }}
retry = {{ delay = "1h" }}
[rules.paused]
from = "READY"
task = {{ python = "tasks:handle" }}
[rules.relay]
from = "OUTBOX"
to = "READY"
"""
FILL = """
from bridge import Bridge, Message
with Bridge.from_file("bridge.toml") as bridge:
    bridge.post_many("IN", [Message("é", {"n": n, "name": "é"}) for n in (1, 2)])
    bridge.post_many("KEYED", [Message(b"", {"n": n, "customer": "c"}) for n in (3, 4, 5)])
    bridge.post("READY", Message(b"\\xff", {"n": 6}), idempotency_key="six")
    bridge.pause("paused")
"""
POST_TWICE = """
from bridge import Bridge, BridgeError, Message
with Bridge.from_file("bridge.toml") as bridge:
    bridge.post("A", Message())
    input("posted\\n")
    try:
        bridge.post("A", Message())
    except BridgeError as error:
        print(error)
"""
ROWS = "SELECT id, queue, state, due_at, attempts, body, parameters, error, history FROM bridge_messages ORDER BY id"


def run_script(url, script):
    command = [tool("psql"), "-q", "-v", "ON_ERROR_STOP=1", url]
    if url.startswith("sqlite"):
        command = [tool("sqlite3"), "-bail", url.removeprefix("sqlite:///")]
    subprocess.run(command, input=script, text=True, check=True, stdout=subprocess.DEVNULL)


def database_maker(request, kind):
    if kind == "sqlite":
        return lambda: f"sqlite:///{request.getfixturevalue('tmp_path')}/{uuid.uuid4().hex}.db"
    return lambda: request.getfixturevalue("postgres").database(kind) + "?client_encoding=utf8"


@pytest.mark.parametrize(
    ("kind", "by_dba"),
    [
        ("sqlite", False),
        ("LATIN1", True),
        pytest.param("sqlite", True, marks=pytest.mark.versions),
        pytest.param("UTF8", False, marks=pytest.mark.versions),
        pytest.param("SQL_ASCII", False, marks=pytest.mark.versions),
    ],
)
def test_what_the_first_release_stored_opens_whole(site, request, kind, by_dba):
    new_database = database_maker(request, kind)
    url, outbox = new_database(), new_database()
    site.store_url = url
    site.configure(RULES.format(outbox=outbox))
    write_task(site, "if not Path('mended').exists(): raise (Reject if n == 1 else Retry)('déjà vu')")
    with released(site):
        subprocess.run([sys.executable, "-c", FILL], env=site.env, cwd=site.folder, check=True)
        site.drain(status=None)
        insert(url, 7, queue="READY")
        ready = site.json("peek", "READY")
    insert(outbox, 8, queue="OUTBOX")
    rows = sql(url, ROWS)
    assert [row[1:3] for row in rows if row[1] != "READY"] == [
        *(("IN", "dead"), ("IN", "retry")),
        *(("KEYED/staged", "retry"), ("KEYED/staged", "ready"), ("KEYED/staged", "ready")),
    ]

    for command in "status", "peek IN", "dead list", "reports":
        status, output = invoke(site, *command.split())
        assert status == 1 and output.endswith("then run `queue-bridge schema upgrade`\n") and output.count("\n") == 1
    assert "warning: store.url: the tables have schema 0001" in invoke(site, "check", "--connect")[1]
    if by_dba:
        run_script(url, invoke(site, "schema", "print", "--since", "0001")[1])
        run_script(outbox, invoke(site, "schema", "print", "--since", "0001")[1])
    else:
        assert invoke(site, "schema", "upgrade")[0] == 0

    assert sql(url, ROWS) == rows and tables(url) == tables(outbox)
    assert [json.loads(line) for line in invoke(site, "peek", "READY", "--json")[1].splitlines()] == ready
    assert "déjà vu" in invoke(site, "dead", "list")[1]
    with site.api() as bridge:
        bridge.post("READY", Message(b"\xff", {"n": 6}), idempotency_key="six")
    site.write("mended", "")
    site.write("seen", "")
    site.start()
    site.until("paused", state="paused", backlog=3)
    for command in "dead replay --all", "retries now --all", "resume paused":
        assert invoke(site, *command.split())[0] == 0, command
    until_seen(site, range(1, 9))
    assert [n for n in seen(site) if n in (3, 4, 5)] == [3, 4, 5]


def test_the_first_release_and_this_one_never_work_together(site, store_url):
    site.configure(f'{COPY}[store]\nurl = "{store_url}"\nlease = "2s"')
    with released(site):
        old = site.start("--instance", "veteran")
        command = [sys.executable, "-c", POST_TWICE]
        producer = subprocess.Popen(command, env=site.env, cwd=site.folder, stdin=PIPE, stdout=PIPE, text=True)
    with producer:
        assert producer.stdout.readline() == "posted\n"
        eventually(lambda: sql(store_url, "SELECT queue FROM bridge_messages") == [("B",)])
        # So that a busy machine cannot let the lease lapse, it is frozen with a lease that the test controls.
        freeze(old, store_url)
        sql(store_url, f"UPDATE bridge_instances SET lease_until = {2**62}")
        assert f"stop veteran (pid {old.pid} on " in site.cli("run", status=2).stderr
        assert invoke(site, "post", "A", "--body", "x")[0] == 2
        assert sql(store_url, "SELECT * FROM bridge_version") == [("0001",)]

        sql(store_url, "UPDATE bridge_instances SET lease_until = 0")
        assert invoke(site, "schema", "upgrade")[0] == 0
        assert "order_key" in producer.communicate("\n")[0]
    insert(store_url, 1, queue="A")
    old.signal(signal.SIGCONT)
    old.logged("a newer queue-bridge has upgraded this database")
    assert sql(store_url, "SELECT queue, claim FROM bridge_messages ORDER BY id") == [("B", None), ("A", None)]


def freeze(instance, url):
    """Stops the process at a moment when it holds no lock in the database."""

    def try_once():
        instance.signal(signal.SIGSTOP)
        eventually(lambda: psutil.Process(instance.pid).status() == psutil.STATUS_STOPPED)
        if not url.startswith("sqlite"):
            busy = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND state <> 'idle'"
            if len(sql(url, busy)) == 1:
                return True
        else:
            with closing(sqlite3.connect(url.removeprefix("sqlite:///"), 0)) as probe, suppress(sqlite3.Error):
                return probe.execute("BEGIN IMMEDIATE")
        return instance.signal(signal.SIGCONT)

    eventually(try_once)


@pytest.mark.parametrize("kind", ["sqlite", "UTF8"])
def test_a_database_gets_only_the_tables_of_its_role(site, request, kind):
    store, shop, printed = (database_maker(request, kind)() for _ in range(3))
    site.store_url = store
    site.configure(COPY.replace("[queues.B]", f'[queues.B]\nurl = "{shop}"'))
    site.post("A", [Message(b"order")])
    [line] = [line for line in site.drain().stderr.splitlines() if "tables created" in line]
    assert tables(shop) == set(QUEUE_TABLES) and all(name in line for name in ("queues.B.url", *QUEUE_TABLES))
    run_script(printed, invoke(site, "schema", "print", "--tables", "queues")[1])
    assert tables(printed) == tables(shop)

    run_script(printed, invoke(site, "schema", "print", "--tables", "store")[1])
    site.store_url = shop
    site.configure(COPY)
    assert invoke(site, "schema", "upgrade")[0] == 0
    assert tables(shop) == tables(printed) == tables(store)
    assert [message.body for message in site.peek("B")] == [b"order"]


def test_a_queues_database_that_cannot_be_used_stops_only_its_rules(site):
    shop = f"sqlite:///{site.folder}/shop.db"
    outside = f'[queues.IN]\nurl = "{shop}"\n[queues.OUT]\nurl = "{shop}"\n[queues.C]\n'
    site.configure(COPY + outside + '[rules.read]\nfrom = "IN"\nto = "B"\n[rules.write]\nfrom = "C"\nto = "OUT"')
    invoke(site, "schema", "upgrade")
    sql(shop, "UPDATE bridge_version SET version_num = '9999'")
    for queue in "AC":
        site.post(queue, [Message()])
    site.start()
    site.until("copy", delivered=1)
    for rule in "read", "write":
        assert "upgrade queue-bridge" in site.until(rule, state="outage", dead=0)["reason"]


def test_threads_set_up_different_databases_at_once(tmp_path):
    def set_up(number):
        with closing(Database(Url(f"sqlite:///{tmp_path}/{number}.db"))) as database:
            return database.id

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(set_up, range(4)))) == 4


def test_check_names_each_right_that_is_missing(site, postgres):
    store, shop, role = postgres.database(), postgres.database(), f"app{uuid.uuid4().hex[:8]}"
    sql(store, f"CREATE ROLE {role} LOGIN PASSWORD 'app-secret'; CREATE TABLE customers (id integer)")
    for url in store, shop:
        sql(url, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    login = urlsplit(store).netloc.partition("@")[0], f"{role}:app-secret"
    site.store_url = store.replace(*login)
    lookup = f'{{ lookup = "{site.store_url}", query = "SELECT * FROM customers WHERE id = :n", values.n = "body.n" }}'
    site.configure(COPY.replace("[queues.A]", f'[queues.A]\nurl = "{shop.replace(*login)}"') + f"steps = [{lookup}]")
    status, output = invoke(site, "check", "--connect")
    assert status == 1 and "`queue-bridge schema print`" in output and "schema print --tables queues`" in output
    assert "permission denied for table customers" in output

    grant = f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role};"
    run_script(store, invoke(site, "schema", "print")[1] + grant + f"REVOKE UPDATE ON bridge_counters FROM {role}")
    run_script(shop, invoke(site, "schema", "print", "--tables", "queues")[1] + grant.replace(", DELETE", ""))
    status, output = invoke(site, "check", "--connect")
    assert status == 1 and [line for line in output.splitlines() if line.startswith("error")] == [
        f"error: store.url: the role {role} lacks UPDATE on bridge_counters",
        f"error: queues.A.url: the role {role} lacks DELETE on bridge_messages",
    ]

    sql(store, grant + "INSERT INTO customers VALUES (1)")
    sql(shop, f"GRANT DELETE ON bridge_messages TO {role}; REVOKE ALL ON bridge_receipts FROM {role}")
    assert invoke(site, "check", "--connect")[0] == 0
    sql(shop, """INSERT INTO bridge_messages (queue, body) VALUES ('A', '{"n": 1}')""")
    assert "outage" not in site.drain().stderr and len(site.peek("B")) == 1


def test_a_sqlite_that_is_too_old_is_refused_at_the_start(site):
    site.configure(COPY)
    pretence = "import sqlite3; sqlite3.sqlite_version, sqlite3.sqlite_version_info = '3.34.1', (3, 34, 1)"
    site.write("sitecustomize.py", pretence)
    site.env["PYTHONPATH"] = str(site.folder)
    assert "SQLite 3.35 or later is needed, and this Python has 3.34.1" in site.cli("run", status=2).stderr
    assert not (site.folder / "bridge.db").exists()
