"""Faults that the campaign found in the bridge."""

import signal

import psycopg
import pytest

from bridge import Message
from tests.brokers import Proxy
from tests.brokers.base import free_port
from tests.support import eventually

TASK = """
import os, time

def handle(message):
    open("started", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.01)
"""
RULE = '[daemon]\nstop_timeout = "100ms"\n[queues.IN]\n[rules.work]\nfrom = "IN"\ntask = { python = "tasks:handle" }\n'
FULL_DISK = """
CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE disk_full; END $$;
CREATE TRIGGER refuse BEFORE UPDATE ON bridge_messages FOR EACH ROW EXECUTE FUNCTION refuse()
"""


@pytest.mark.parametrize("afterwards", [RULE + "consumers = 2", "[queues.IN]"], ids=["changed", "removed"])
def test_a_reload_during_a_store_outage_leaves_no_claims_behind(postgres_site, afterwards):
    site = postgres_site
    site.write("tasks.py", TASK)
    site.configure(RULE)
    site.post("IN", [Message(b"1")])
    daemon = site.start()
    eventually((site.folder / "started").exists)
    with psycopg.connect(site.store_url, autocommit=True) as connection:
        connection.execute(FULL_DISK)
        site.configure(afterwards)
        daemon.signal(signal.SIGHUP)
        daemon.logged("reloaded")
        (site.folder / "go").touch()
        connection.execute("DROP TRIGGER refuse ON bridge_messages")
        eventually(lambda: not connection.execute("SELECT FROM bridge_messages WHERE claim IS NOT NULL").rowcount, 15)


def test_a_claim_that_commits_after_its_connection_broke_is_found(postgres_site):
    site = postgres_site
    site.configure('[queues.IN]\n[rules.work]\nfrom = "IN"\ntask = "dump"')
    site.start()
    with psycopg.connect(site.store_url, autocommit=True) as connection:
        connection.execute(FULL_DISK)
        site.post("IN", [Message(b"1")])
        site.until("work", state="outage")
        connection.execute("DROP TRIGGER refuse ON bridge_messages")
        site.until("work", delivered=1)
        connection.execute("INSERT INTO bridge_messages (queue, claim) SELECT 'IN', id FROM bridge_instances")
    site.until("work", delivered=2)


def test_a_destination_that_is_slow_to_connect_is_not_shown_as_full(site):
    with Proxy(free_port()) as proxy:
        proxy.stall()
        url = f"stomp://{proxy.host}:{proxy.port}"
        site.configure(
            f'[queues.IN]\n[rules.copy]\nfrom = "IN"\nto = {{ url = "{url}", name = "OUT", heartbeat = "1s" }}'
        )
        site.start()
        reasons = set()
        eventually(lambda: reasons.add((row := site.row("copy"))["reason"]) or row["state"] == "outage")
    assert not any("max_staged" in (reason or "") for reason in reasons)
