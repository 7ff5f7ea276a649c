"""Retries, dead letters and poison."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from bridge import Message
from bridge.contracts import Delivery
from bridge.store.lease import Lease
from bridge.transports.database.options import ReadOptions
from bridge.transports.database.retries import RetryRows
from bridge.transports.database.source import RowSource
from tests.engine.flows import numbered, seen, task_rule, tries, write_task
from tests.support import eventually

QUICK = 'retry = { attempts = 3, delay = "10ms" }'


def test_a_dead_letter_keeps_the_message_the_traceback_and_each_try(each_site):
    site = each_site
    write_task(site, "if n == 1 and not Path('mended').exists(): raise KeyError(f'try {message.attempt}')")
    task_rule(site, QUICK)
    site.post("IN", numbered(3, correlation_id="c"))
    assert "work: 1 dead" in site.drain(status=3).stderr
    [dead] = site.json("dead", "list")
    assert (dead["body"], dead["correlation_id"], dead["failure"]["rule"]) == ("body 1", "c", "work")
    assert [entry["error"] for entry in dead["history"]] == [f"KeyError: 'try {n}'" for n in (1, 2, 3)]
    assert 'tasks.py", line' in site.cli("dead", "show", dead["id"]).stdout
    (site.folder / "mended").touch()
    site.cli("dead", "replay", dead["id"])
    site.drain()
    assert tries(site, 1) == [1, 2, 3, 1]


def test_a_task_chooses_between_retry_and_reject(site):
    write_task(site, "if n == 0: raise Reject('never')", "if n == 1: raise Retry('later', after=7200)", "1 / (n - 2)")
    task_rule(site, 'retry = { delay = "1h", jitter = 0 }')
    site.post("IN", numbered(4))
    assert "2 retrying" in site.drain(status=3).stderr
    assert [dead["failure"]["error"] for dead in site.json("dead", "list")] == ["never"]
    waits = [datetime.fromisoformat(row["due_at"]) - datetime.now(UTC) for row in site.json("retries", "list")]
    assert [round(wait / timedelta(hours=1), 1) for wait in waits] == [2, 1]

    site.cli("retries", "now", "--error", "LATER")
    site.drain(status=3)
    assert (tries(site, 1), tries(site, 2)) == ([1, 2], [1])
    site.cli("retries", "reject", "--all")
    assert site.json("retries", "list") == []
    assert len(site.json("dead", "list", "--error", "rejected by")) == 2


def test_dead_letters_are_chosen_by_rule_queue_error_time_and_number(each_site):
    site = each_site
    write_task(site, "raise Reject(f'order {n + 1000} is odd' if n % 2 else '100% even')")
    site.configure("""
        queues = { A = {}, B = {} }
        [rules.work]
        for_each = ["A", "B"]
        from = "{item}"
        task = { python = "tasks:handle" }
    """)
    site.post("A", numbered(6))
    site.post("B", numbered(2, start=6))
    site.drain(status=3)
    with site.api() as bridge:

        def chosen(**selection):
            return sorted(item.message.parameters["n"] for item in bridge.dead(**selection))

        assert chosen(rules=["*.B"]) == chosen(queues=["B"]) == [6, 7]
        assert chosen(rules=["work"], error="0%") == [0, 2, 4, 6]
        assert chosen(queues=["A"], since="1h", limit=2) == [0, 1]
        assert chosen(since=datetime.now(UTC)) == []
        assert chosen(rules="work.B") == [6, 7]
        assert bridge.replay(ids=[]) == 0
        row = bridge.dead()[0].row
    assert "has the id 'typo'" in site.cli("dead", "show", row, "typo", status=1).stderr
    site.cli("dead", "delete", "--queue", "A", "--error", "", status=2)
    summary = {(row["queue"], row["error"]): row["count"] for row in site.json("dead", "summary")}
    assert summary == {
        ("A", "order # is odd"): 3,
        ("A", "100% even"): 3,
        ("B", "order # is odd"): 1,
        ("B", "100% even"): 1,
    }
    site.cli("dead", "delete", status=2)
    assert "4 dead letters" in site.cli("dead", "delete", "--error", "odd", "--dry-run").stdout
    assert site.cli("dead", "delete", "--error", "order # is odd", "--queue", "A").stdout == "deleted 3 dead letters\n"
    site.cli("dead", "replay", "--all", "--rate", "1/h")
    due = sorted(datetime.fromisoformat(row["due_at"]) for queue in "AB" for row in site.json("peek", queue))
    assert [round((time - due[0]) / timedelta(hours=1)) for time in due] == [0, 1, 2, 3, 4]


def test_two_edits_of_one_dead_letter_make_one_delivery(each_site):
    site = each_site
    write_task(site, "if message.json()['qty'] < 0: raise Reject('negative')", "Path('got').write_bytes(message.body)")
    task_rule(site)
    site.post("IN", [Message('{"qty":-1}', {"n": 0}, id="order")])
    site.drain(status=3)
    with ThreadPoolExecutor() as threads:
        results = list(
            threads.map(lambda _: site.cli("dead", "replay", "order", "--body", '{"qty":1}', status=None), "ab")
        )
    winner, loser = sorted(results, key=lambda result: result.returncode)
    assert (winner.returncode, loser.returncode) == (0, 1) and "someone else" in loser.stderr
    site.drain()
    assert (seen(site), (site.folder / "got").read_text()) == ([0, 0], '{"qty":1}')


@pytest.mark.parametrize(
    ("harm", "said"),
    [("os.kill(os.getpid(), signal.SIGSEGV)", "SIGSEGV"), ("time.sleep(600)", "time"), ("bytearray(2**50)", "memory")],
)
def test_poison_gets_two_more_tries_and_its_neighbours_pay_nothing(site, harm, said):
    write_task(site, f"if n == 150: {harm}")
    task_rule(site, task=', timeout = "1s"')
    site.post("IN", numbered(300))
    site.drain(status=3)
    assert tries(site, 150) == [1, 2, 3]
    assert all(tries(site, n) == [1] for n in range(300) if n != 150)
    [dead] = site.json("dead", "list")
    assert dead["failure"]["error"].startswith("poison") and said in dead["failure"]["error"]


@pytest.mark.parametrize("source", ["database", "activemq"])
def test_poison_that_kills_the_daemon_ends_as_a_dead_letter(site, request, name, source):
    write_task(site, "if n == 150: os.kill(os.getppid(), signal.SIGKILL); time.sleep(600)")
    on_broker = source == "activemq"
    task_rule(site, queue=f'url = "{request.getfixturevalue(source).url}"\nname = "{name}"' if on_broker else "")
    site.post("IN", numbered(300))
    exits = [site.drain(status=None).returncode for _ in range(4 + on_broker)]
    assert exits == [-9] * (3 + on_broker) + [3]
    [dead] = site.json("dead", "list")
    assert dead["parameters"]["n"] == 150 and "the daemon died 3 times" in dead["failure"]["error"]
    assert set(seen(site)) == set(range(300))
    assert {line.split()[1] for line in site.lines("seen")} == {"1"}


def test_a_message_past_its_own_expiry_is_a_dead_letter_that_can_be_replayed(site):
    write_task(site)
    task_rule(site)
    site.post("IN", numbered(1, expires_at=datetime.now(UTC)))
    site.drain(status=3)
    assert seen(site) == [] and site.json("dead", "list")[0]["failure"]["error"].startswith("expired")
    site.cli("dead", "replay", "--all")
    site.drain()
    assert seen(site) == [0]


def test_a_cycle_ends_at_the_hop_limit(site):
    site.configure("""
        queues = { A = {}, B = {} }
        rules.there = { from = "A", to = "B", steps = [{ drop_unless = "n >= 0" }] }
        rules.back = { from = "B", to = "A" }
    """)
    site.post("A", numbered(1))
    site.drain(status=3)
    assert "cycle" in site.json("dead", "list")[0]["failure"]["error"]


def test_a_queue_can_discard_what_expires(each_site):
    each_site.configure('[queues.IN]\nexpire_after = "300ms"\non_expiry = "delete"')
    each_site.post("IN", numbered(3))
    each_site.start().logged("expired queue=IN count=3")
    assert each_site.peek("IN") == each_site.json("dead", "list") == []


def test_the_clocks_of_a_broker_queue_run_through_an_outage(site, activemq, name, closed_port):
    site.configure(f"""
        queues.IN = {{ url = "{activemq.url}", name = "{name}", expire_after = "1s" }}
        rules.work = {{ from = "IN", task = {{ http = "http://127.0.0.1:{closed_port}/" }} }}
    """)
    site.post("IN", numbered(3))
    site.start()
    site.until("work", dead=3)
    assert [dead["failure"]["attempts"] for dead in site.json("dead", "list", "--queue", "IN")] == [0, 0, 0]


def test_thousands_of_dead_letters_are_one_alert_and_it_clears(each_site):
    site = each_site
    site.write("tasks.py", "from bridge import Reject\ndef handle(message): raise Reject('no')")
    task_rule(site, '[alerts]\nto = "OPS"\noutage_after = "1s"\n[queues.OPS]')
    site.post("IN", numbered(3000))
    daemon = site.start()
    site.until("work", dead=3000)
    eventually(lambda: site.peek("OPS"))
    assert site.row("IN", "alert")["alert"] == "dead"
    site.cli("dead", "delete", "--all")
    eventually(lambda: len(site.peek("OPS")) > 1)
    assert [(json.loads(alert.body)["status"], alert.parameters["subject"]) for alert in site.peek("OPS")] == [
        ("raised", "IN"),
        ("cleared", "IN"),
    ]
    assert len(daemon.log.splitlines()) < 60


def test_a_pause_holds_on_every_instance_and_across_restarts(each_site):
    site = each_site
    write_task(site)
    task_rule(site)
    instances = [site.start("--instance", name) for name in "ab"]
    site.cli("pause", "w*")
    assert site.row("work")["instances"] == {"a": "paused", "b": "paused"}
    site.post("IN", numbered(5))
    assert [instance.stop() for instance in instances] == [0, 0]
    assert "paused by" in site.drain(status=3).stderr
    assert (seen(site), site.row("work")["state"]) == ([], "paused")
    site.start()
    site.cli("resume", "work")
    site.until("work", delivered=5)


def test_a_rate_limit_is_never_exceeded(site):
    write_task(site)
    task_rule(site, 'rate_limit = "100/s"\nconsumers = 4')
    site.post("IN", numbered(120))
    started = time.monotonic()
    site.drain()
    assert time.monotonic() - started > 1.1 and site.json("reports")[0]["duration"] > 1.1
    assert sorted(seen(site)) == list(range(120))


def test_a_message_that_is_adopted_twice_is_one_row(site):
    """As when a crash loses its acknowledgement; a second row would start its count of crashes afresh."""
    task_rule(site)
    with site.api() as bridge:
        rows = RowSource(Lease(bridge.context.writing.store, "test"), ReadOptions("IN", "IN"))
        for _ in range(2):
            RetryRows(rows, keep=60).add_untried([Delivery(Message(b"poison", hops=1), identity="ID:1")])
    assert len(site.peek("IN")) == 1
