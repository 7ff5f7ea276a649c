"""What becomes of leases and of their claims when they end."""

from contextlib import ExitStack, closing, suppress

import pytest

from bridge.common.secrets import Url
from bridge.errors import Unavailable
from bridge.store import lease as leases
from bridge.store.database import Database
from bridge.store.lease import Lease
from bridge.transports.database.options import ReadOptions
from bridge.transports.database.source import RowSource
from tests.store.tools import COPY, insert, invoke, sql
from tests.support import eventually


def test_old_ended_leases_are_pruned_from_a_queues_database(site, store_url, tmp_path):
    site.store_url = f"sqlite:///{tmp_path}/store.db"
    site.configure(COPY.replace("[queues.A]", f'[queues.A]\nurl = "{store_url}"'))
    invoke(site, "schema", "upgrade")
    leases = f"('old', 1, 'stopped'), ('recent', {2**60}, 'lost')"
    sql(store_url, f"INSERT INTO bridge_instances (id, seen_at, ended) VALUES {leases}")
    site.drain()
    assert sql(store_url, "SELECT id FROM bridge_instances WHERE name IS NULL") == [("recent",)]


def test_a_queue_is_not_read_again_until_a_slow_close_has_released_its_claims(store_url, monkeypatch):
    monkeypatch.setattr(leases, "CLOSE_WITHIN", 0.01)
    with closing(Database(Url(store_url))) as database, ExitStack() as stack:
        lease = Lease(database, "one", 3600)
        lease.start()
        stack.callback(lease.stop)
        old, new = (RowSource(lease, ReadOptions("IN", "IN")) for _ in range(2))
        old.open(lambda: None)
        insert(store_url, 1)
        assert len(old.read(9, 2**20)) == 1
        with database.transaction() as connection:
            connection.exec_driver_sql("UPDATE bridge_messages SET attempts = 0")  # the release must wait for this
            old.close()
            with pytest.raises(Unavailable, match="still being released"):
                new.open(lambda: None)
            new.close()

        def reopen():
            with suppress(Unavailable):
                new.open(lambda: None)
                return True

        eventually(reopen)
        assert len(new.read(9, 2**20)) == 1
