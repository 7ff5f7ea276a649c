"""The leases that instances leave in a database that only holds queues."""

from tests.store.tools import COPY, invoke, sql


def test_old_ended_leases_are_pruned_from_a_queues_database(site, store_url, tmp_path):
    site.store_url = f"sqlite:///{tmp_path}/store.db"
    site.configure(COPY.replace("[queues.A]", f'[queues.A]\nurl = "{store_url}"'))
    invoke(site, "schema", "upgrade")
    leases = f"('old', 1, 'stopped'), ('recent', {2**60}, 'lost')"
    sql(store_url, f"INSERT INTO bridge_instances (id, seen_at, ended) VALUES {leases}")
    site.drain()
    assert sql(store_url, "SELECT id FROM bridge_instances WHERE name IS NULL") == [("recent",)]
