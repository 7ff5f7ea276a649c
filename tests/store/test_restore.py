"""The database changes under a running instance."""

import os
import sqlite3
import subprocess
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pytest

from bridge import BridgeError, Message
from bridge.common.secrets import Url
from bridge.errors import Down, Unavailable
from bridge.store import lease as leases
from bridge.store import watch
from bridge.store.database import Database
from bridge.store.lease import Lease
from bridge.transports.database.options import ReadOptions
from bridge.transports.database.source import RowSource
from tests.engine.flows import task_rule, write_task
from tests.production.tools import tool
from tests.store.tools import COPY, insert, invoke, sql, tables, until_seen
from tests.support import eventually


def copy_database(source, target):
    """What `.backup` and `.restore` do in the sqlite3 shell."""
    with closing(sqlite3.connect(source)) as one, closing(sqlite3.connect(target, timeout=60)) as other:
        one.backup(other)


class Backup:
    def __init__(self, url, folder):
        self.url, self.path, self.live = url, folder / "backup", folder / "bridge.db"
        if url.startswith("sqlite"):
            copy_database(self.live, self.path)
        else:
            subprocess.run([tool("pg_dump"), "--clean", "-f", self.path, url], check=True)

    def restore(self, how="in place"):
        if not self.url.startswith("sqlite"):
            command = [tool("psql"), "-q", "-v", "ON_ERROR_STOP=1", "-f", self.path, self.url]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        elif how == "in place":
            copy_database(self.path, self.live)
        else:
            for suffix in ("-wal", "-shm") if how == "by a new file" else ():
                os.unlink(f"{self.live}{suffix}")
            self.path.replace(self.live)


def test_a_row_that_was_claimed_in_a_backup_runs_after_its_restore(each_site, store_url):
    site = each_site
    write_task(site, "wait_for(f'go{n}')")
    task_rule(site)
    instance, runs = site.start(), []
    ways = ["in place", "by a new file", "beside the old -wal file"] if store_url.startswith("sqlite") else ["reload"]
    for n, how in enumerate(ways):
        insert(store_url, n)
        until_seen(site, [*runs, n])
        backup = Backup(store_url, site.folder)
        site.write(f"go{n}", "")
        eventually(lambda: sql(store_url, "SELECT count(*) FROM bridge_messages") == [(0,)])
        backup.restore(how)
        runs += [n, n]
        until_seen(site, runs)
        eventually(lambda: sql(store_url, "SELECT count(*) FROM bridge_messages") == [(0,)])
    assert instance.stop() == 0
    assert not store_url.startswith("sqlite") or sql(store_url, "PRAGMA integrity_check") == [("ok",)]


def test_a_row_number_that_is_used_again_meets_no_old_receipt(site, store_url, tmp_path):
    """The outbox goes back in time while no instance runs, and the store with the receipts does not."""
    site.store_url = f"sqlite:///{tmp_path}/store.db"
    site.configure(COPY.replace("[queues.A]", f'[queues.A]\nurl = "{store_url}"') + 'dedupe = "id"')
    invoke(site, "schema", "upgrade")
    backup = Backup(store_url, site.folder)
    for _ in range(2):
        backup.restore()
        insert(store_url, 1, queue="A")
        assert sql(store_url, "SELECT id FROM bridge_messages") == [(1,)]
        site.drain()
    assert len({message.id for message in site.peek("B")}) == 2


def test_an_automatic_id_stays_through_a_due_time_and_a_replay(each_site, store_url):
    each_site.configure("[queues.A]")
    invoke(each_site, "schema", "upgrade")
    sql(store_url, "UPDATE bridge_store SET timed_ids_from = 0")
    sql(store_url, "INSERT INTO bridge_messages (queue, created_at, due_at) VALUES ('A', 1000, 2000)")
    [before] = each_site.peek("A")
    with closing(Database(Url(store_url))) as database:
        watch.promote(database, "A")
    sql(store_url, "UPDATE bridge_messages SET state = 'dead'")
    assert invoke(each_site, "dead", "replay", before.id)[0] == 0
    assert [message.id for message in each_site.peek("A")] == [before.id]
    assert sql(store_url, "SELECT count(*) FROM bridge_messages WHERE created_at > 2000") == [(1,)]


def test_an_old_acknowledgement_deletes_no_new_row_of_the_same_number(store_url, tmp_path):
    """The lease is too long to be renewed meanwhile, so the sources must look after themselves."""
    with closing(Database(Url(store_url))) as database, ExitStack() as stack:
        lease = Lease(database, "one", 3600)
        lease.start()
        stack.callback(lease.stop)
        first, second = (RowSource(lease, ReadOptions(name, name, poll_every=0.05)) for name in "AB")
        for source in first, second:
            source.open(lambda: None)
        backup = Backup(store_url, tmp_path)
        insert(store_url, 1, 2, queue="A")
        old = eventually(lambda: first.read(2, 2**20))
        backup.restore()
        insert(store_url, 3, queue="B")
        insert(store_url, 4, queue="A")

        def take(source):
            try:
                return source.read(2, 2**20)
            except Down:
                raise
            except Unavailable:  # a statement met the reload
                return []

        eventually(lambda: take(second))
        first.ack(old[:1])
        with pytest.raises(Down):
            eventually(lambda: take(first))
        assert sql(store_url, "SELECT count(*) FROM bridge_messages") == [(2,)]


def test_an_acknowledgement_after_a_restore_leaves_the_row_whose_copy_was_undone(store_url):
    with ExitStack() as stack:
        database = stack.enter_context(closing(Database(Url(store_url))))
        lease = Lease(database, "one", 3600)
        lease.start()
        stack.callback(lease.stop)
        source = RowSource(lease, ReadOptions("A", "A", poll_every=0.05))
        eventually(lambda: lease.token)
        source.open(lambda: None)
        insert(store_url, 1, 2, queue="A")
        first, second = eventually(lambda: source.read(2, 2**20))
        source.ack([first])
        sql(store_url, "UPDATE bridge_instances SET seen_at = seen_at - 60000")  # as a backup of a minute ago has it
        source.ack([second])
        assert sql(store_url, "SELECT count(*) FROM bridge_messages") == [(1,)]


def test_a_store_that_is_deleted_is_an_outage_until_it_is_made_afresh(each_site, store_url):
    site = each_site
    write_task(site)
    task_rule(site)
    instance = site.start()
    with site.api() as bridge:
        bridge.post("IN", Message(b"", {"n": 1}))
        site.until("work", delivered=1)
        if store_url.startswith("sqlite"):
            for path in site.folder.glob("bridge.db*"):
                path.unlink()
        else:
            sql(store_url, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        instance.logged("tables are gone")
        with pytest.raises(BridgeError, match="tables are gone"):  # never into a file that nobody can open
            bridge.post("IN", Message(b"", {"n": 2}))
        assert not (site.folder / "bridge.db").exists()
        assert invoke(site, "schema", "upgrade")[0] == 0 and tables(store_url)
        bridge.post("IN", Message(b"", {"n": 3}))
    until_seen(site, [1, 3])


def test_a_sqlite_file_that_is_moved_away_keeps_its_rows(site):
    site.configure(COPY)
    with site.api() as bridge:
        bridge.post("A", Message(b"first"))
        Path(site.folder / "bridge.db").rename(site.folder / "away.db")
        with pytest.raises(BridgeError, match="tables are gone"):
            bridge.post("A", Message(b"refused"))
        Path(site.folder / "away.db").rename(site.folder / "bridge.db")
        bridge.post("A", Message(b"second"))
    assert [message.body for message in site.peek("A")] == [b"first", b"second"]


def test_a_stopped_lease_leaves_no_thread_and_no_descriptor(store_url):
    def cycle():
        with closing(Database(Url(store_url))) as database:
            lease = Lease(database, "not UTF-8: \udcff")
            lease.start()
            assert lease.current()
            lease.stop()
            database.signals.on_due(0)
        return psutil.Process().num_fds(), set(threading.enumerate())

    (descriptors, threads), *_, (descriptors_after, threads_after) = (cycle() for _ in range(4))
    assert descriptors_after <= descriptors and threads_after <= threads


@pytest.mark.parametrize("broken", [(leases, "this_machine"), (watch.Watcher, "_look")], ids=["lease", "watcher"])
def test_a_bug_in_a_thread_is_raised_and_hangs_nobody(tmp_path, monkeypatch, broken):
    raised = []
    monkeypatch.setattr(threading, "excepthook", lambda failure: raised.append(failure.exc_type))
    monkeypatch.setattr(*broken, lambda *_: 1 / 0)
    with closing(Database(Url(f"sqlite:///{tmp_path}/a.db"))) as database:
        lease = Lease(database, "one")
        lease.start()
        assert lease.tried.wait(60) and eventually(lambda: raised) == [ZeroDivisionError]
        if broken[0] is leases:
            with pytest.raises(Unavailable, match="ZeroDivisionError"):
                lease.current()
        lease.stop()
