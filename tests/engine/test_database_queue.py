"""The database queue as an interface, and the commands that look into it."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from bridge import BridgeError, Message
from tests.engine.flows import numbered, plain_sql, seen, task_rule, write_task
from tests.support import eventually

COPY = '[queues.IN]\n[queues.OUT]\n[rules.copy]\nfrom = "IN"\nto = "OUT"\n'
INSERT = "INSERT INTO bridge_messages (queue, body, parameters) VALUES (:queue, :body, :parameters)"


def test_a_plain_insert_wakes_the_rule(each_site, store_url):
    each_site.configure(COPY + 'loop_delay = "1h"')
    each_site.start()
    each_site.until("copy", state="idle")
    with plain_sql(store_url) as sql:
        sql(INSERT, queue="IN", body=b"\0\xff", parameters='{"unEntier": 1999}')
        sql(
            "INSERT INTO bridge_messages (queue, body, group_key, message_id, correlation_id, content_type) "
            "VALUES ('IN', 'é', 'g', 'm', 'c', 'text/plain')"
        )
    each_site.until("copy", delivered=2)
    first, second = each_site.peek("OUT")
    assert (first.body, first.parameters, first.origin.queue) == (b"\0\xff", {"unEntier": 1999}, "IN")
    assert (second.text(), second.group, second.id, second.correlation_id) == ("é", "g", "m", "c")
    assert (second.content_type, second.origin.id) == ("text/plain", "m")


def test_a_row_waits_for_its_due_time(each_site, store_url):
    write_task(each_site, "assert time.time() * 1000 >= message.parameters['due']")
    task_rule(each_site, 'loop_delay = "1h"')
    each_site.start()
    due = int(time.time() * 1000) + 1000
    with plain_sql(store_url) as sql:
        statement = "INSERT INTO bridge_messages (queue, parameters, due_at) VALUES ('IN', :parameters, :due)"
        sql(statement, parameters=json.dumps({"n": 0, "due": due}), due=due)
    each_site.until("work", delivered=1)
    assert seen(each_site) == [0]


@pytest.mark.parametrize("parameters", ["{not json", "[1]", '{"a": {"$decimal": "x"}}'])
def test_a_row_that_cannot_be_decoded_is_a_dead_letter(each_site, store_url, parameters):
    each_site.configure(COPY)
    each_site.post("IN", numbered(1))
    with plain_sql(store_url) as sql:
        sql(INSERT, queue="IN", body=b"kept", parameters=parameters)
    each_site.drain(status=3)
    [dead] = each_site.json("dead", "list")
    assert (dead["body"], dead["parameters"]) == ("kept", {"unreadable_parameters": parameters})
    assert "parameters cannot be read" in dead["failure"]["error"]
    assert len(each_site.peek("OUT")) == 1


def test_a_row_that_breaks_a_constraint_costs_its_neighbours_nothing(postgres_site):
    site = postgres_site
    site.configure(COPY)
    site.post("IN", numbered(10))
    with plain_sql(site.store_url) as sql:
        sql("ALTER TABLE bridge_messages ADD CONSTRAINT no_five CHECK (queue <> 'OUT' OR body <> 'body 5')")
    for _ in range(2):
        site.drain(status=3)
        assert [message.parameters["n"] for message in site.peek("OUT")] == [0, 1, 2, 3, 4, 6, 7, 8, 9]
        [dead] = site.json("dead", "list")
        assert "no_five" in dead["failure"]["error"]


def test_an_outbox_in_another_database_is_relayed(site, postgres):
    outbox = postgres.database()
    site.configure(COPY.replace("[queues.IN]", f'[queues.IN]\nurl = "{outbox}"\nname = "outbox"'))
    site.cli("schema", "upgrade")
    with plain_sql(outbox) as sql:
        sql(INSERT, queue="outbox", body=b"order", parameters="{}")
        sql(INSERT, queue="outbox", body=b"order", parameters="broken")
    assert site.row("copy")["backlog"] == 2
    site.drain(status=3)
    assert [message.body for message in site.peek("OUT")] == [b"order"]
    assert site.peek("IN") == []
    assert [dead["queue"] for dead in site.json("dead", "list")] == ["IN"]


@pytest.mark.parametrize(("dedupe", "copies"), [("", 3), ('dedupe = "id"', 2)])
def test_messages_with_one_id_are_merged_only_on_request(site, dedupe, copies):
    site.configure(COPY + dedupe)
    site.post("IN", [Message(b"same", id="1"), Message(b"same", id="1"), Message(b"same", id="2")])
    site.drain()
    assert len(site.peek("OUT")) == copies
    assert site.row("copy")["duplicates"] == 3 - copies


def test_what_peek_prints_can_be_posted_again(each_site):
    each_site.configure(COPY)
    parameters = {"d": Decimal("1.10"), "b": b"\0", "t": datetime(2030, 1, 2, tzinfo=UTC), "l": [None, {"$bytes": 1}]}
    sent = [Message(b"\xff", parameters, id="a\0b", group="k" * 5000), Message(None, id="2"), Message("", id="3")]
    each_site.post("IN", sent)
    each_site.cli("post", "OUT", "--jsonl", "-", stdin=each_site.cli("peek", "IN", "--json").stdout)
    assert each_site.peek("OUT") == each_site.peek("IN") == sent


def test_delete_takes_the_ids_that_peek_shows_and_never_guesses(each_site):
    site = each_site
    site.configure(COPY)
    site.post("IN", [*numbered(2), *numbered(2, start=2, id="twin")])
    first, second, third, _ = site.json("peek", "IN")
    assert site.json("peek", "IN", "--id", second["id"]) == [second]
    assert third["row"] in site.cli("delete", "IN", "twin", status=1).stderr
    site.cli("delete", "IN", first["id"], "absent", status=1)
    site.cli("delete", "OUT", first["row"], status=1)
    assert site.cli("delete", "IN", first["id"], third["row"]).stdout == "deleted 2 messages from IN\n"
    assert [message.parameters["n"] for message in site.peek("IN")] == [1, 3]


def test_status_shows_rows_that_the_config_no_longer_owns(site):
    site.configure(COPY)
    site.post("IN", numbered(2))
    site.configure("[queues.OUT]")
    row = site.row("IN", "queue")
    assert (row["backlog"], row["reason"]) == (2, "no queue or rule in the config owns these")
    assert len(site.json("peek", "IN")) == 2


def test_status_tells_a_stopped_rule_from_a_dead_instance(site):
    site.configure(COPY)
    assert site.row("copy")["state"] == "stopped"
    daemon = site.start("--instance", "one")
    site.until("copy", state="idle")
    site.cli("status", "--check")
    daemon.kill()
    row = site.row("copy")
    assert (row["state"], row["reason"]) == ("stopped", "no instance runs it; one: its process died")
    assert site.row("one", "instance")["state"] == "stopped"


def test_a_scheduled_rule_drains_only_at_its_times(site):
    site.configure(
        COPY + 'schedule = "0 0 1 1 *"\n[queues.X]\n[rules.often]\nfrom = "OUT"\nto = "X"\nschedule = "* * * * * *"'
    )
    site.post("IN", numbered(1))
    site.start()
    for count in (1, 2):
        site.post("OUT", numbered(1))
        site.until("often", delivered=count)
    row = site.row("copy")
    assert (row["state"], row["backlog"], row["reason"][:11]) == ("idle", 1, "next run at")


def test_threads_can_share_the_api_and_a_key_makes_a_repeat_harmless(each_site):
    each_site.configure(COPY)
    with each_site.api() as bridge, ThreadPoolExecutor(8) as threads:
        list(
            threads.map(lambda n: bridge.post("IN", Message(b"x", {"n": n}), idempotency_key=str(n)), [*range(50)] * 3)
        )
        with pytest.raises(BridgeError, match="other content"):
            bridge.post("IN", Message(b"y"), idempotency_key="1")
        with pytest.raises(BridgeError, match="parameter 'p': a set cannot"):
            bridge.post("IN", Message(parameters={"p": set()}))
        with pytest.raises(BridgeError, match="did you mean 'IN'"):
            bridge.post("in", Message())
        assert sorted(message.parameters["n"] for message in bridge.peek("IN", limit=None)) == list(range(50))


def test_logs_come_as_json_on_request(site):
    site.configure(COPY)
    site.post("IN", numbered(2))
    events = [json.loads(line) for line in site.drain("--log-format", "json").stderr.splitlines()]
    assert [(event["rule"], event["delivered"]) for event in events if event["event"] == "drained"] == [("copy", 2)]


def test_the_starter_config_and_the_demo_run(site):
    site.cli("init")
    assert "exists already" in site.cli("init", status=1).stderr
    site.cli("check")
    site.cli("post", "INBOX", "--body", "hello", "-p", "n:=1")
    assert '"hello"' in site.drain().stdout
    assert "unEntier=1999" in site.cli("demo").stdout


def test_a_long_drain_reports_as_it_goes(site):
    write_task(site, "if n == 1: wait_for('go')")
    task_rule(site)
    site.post("IN", numbered(2))
    daemon = site.start()
    [report] = eventually(lambda: site.json("reports"))
    assert (report["status"], report["counts"]["delivered"]) == ("running", 1)
    daemon.kill()
    assert [report["status"] for report in site.json("reports")] == ["interrupted"]


def test_text_that_is_not_utf8_holds_up_nothing(site):
    site.configure(COPY)
    site.cli("schema", "upgrade")
    with plain_sql(f"sqlite:///{site.folder}/bridge.db") as sql:
        latin = "CAST(x'636166e9' AS TEXT)"
        sql(f"INSERT INTO bridge_messages (queue, body, parameters) VALUES ('IN', {latin}, NULL), ('IN', '', {latin})")
    site.drain(status=3)
    assert [message.body for message in site.peek("OUT")] == [b"caf\xe9"]
    assert len(site.json("dead", "list")) == 1


def test_a_finished_drain_prunes_receipts_in_every_database(site):
    store = '[store]\nurl = "sqlite:///bridge.db"\ndedupe_window = "1ms"'
    site.configure(COPY.replace("[queues.OUT]", '[queues.OUT]\nurl = "sqlite:///other.db"') + store)
    site.post("IN", numbered(3))
    site.drain()
    with plain_sql(f"sqlite:///{site.folder}/other.db") as sql:
        assert [sql(f"SELECT count(*) FROM bridge_{table}").scalar() for table in ("messages", "receipts")] == [3, 0]
