"""An outage spends no attempts; a message that only looks like one does."""

import itertools
import signal
import socket

import pytest

from bridge import Message
from tests.brokers import Proxy
from tests.engine.flows import numbered, plain_sql, seen, task_rule, tries, write_task
from tests.support import eventually


def http_rule(site, url, *settings):
    site.configure("\n".join([f'[queues.IN]\n[rules.work]\nfrom = "IN"\ntask = {{ http = "{url}" }}', *settings]))


def test_an_outage_spends_no_attempts_and_ends_by_itself(each_site):
    site = each_site
    write_task(site, "if not Path('up').exists(): raise Unavailable('the ERP is away')")
    task_rule(site, 'retry = { attempts = 1 }\n[alerts]\noutage_after = "500ms"')
    site.post("IN", numbered(200))
    daemon = site.start()
    assert site.until("work", state="outage")["reason"] == "the ERP is away"
    daemon.logged("alert raised kind=outage")
    assert len(seen(site)) < 150  # the rule backs off as a whole
    (site.folder / "up").touch()
    site.until("work", delivered=200, dead=0, retrying=0, state="idle")
    daemon.logged("alert cleared kind=outage")
    assert {line.split()[1] for line in site.lines("seen")} == {"1"}


@pytest.mark.parametrize("bad", [{0}, {7}, set(range(12))])
@pytest.mark.parametrize("consumers", [1, 4])
def test_a_message_that_always_draws_503_is_a_failure(site, service, bad, consumers):
    service.answer = lambda request: request.reply(503 if int(request.body.split()[1]) in bad else 204)
    http_rule(site, service.url, f'consumers = {consumers}\nretry = {{ attempts = 3, delay = "10ms" }}')
    site.post("IN", numbered(40))
    site.start()
    more = itertools.count(40)

    def is_dead_while_others_pass():
        site.post("IN", numbered(1, start=next(more)))
        return site.row("work")["dead"] == len(bad)

    eventually(is_dead_while_others_pass)
    site.until("work", delivered=next(more) - len(bad), retrying=0)
    assert {dead["parameters"]["n"] for dead in site.json("dead", "list")} == bad


def test_messages_once_blamed_spend_nothing_in_a_later_outage_and_hold_up_nobody(site):
    write_task(site, "if n < 5 or Path('down').exists(): raise Unavailable('503')")
    task_rule(site, 'retry = { attempts = 2, delay = "1h" }')
    site.post("IN", numbered(2) + numbered(1, start=10))
    site.start()
    for count in (2, 4):  # fewer at a time than a first round tries
        site.until("work", retrying=count, state="idle")
        site.post("IN", numbered(min(2, 5 - count), start=count) + numbered(1, start=10 + count))
    site.until("work", retrying=5, delivered=3, state="idle")
    (site.folder / "down").touch()
    before = len(seen(site))
    site.cli("retries", "now", "--all")
    eventually(lambda: len(set(seen(site)[before:])) == 5)
    site.until("work", timeout=5, state="outage", dead=0)
    (site.folder / "down").unlink()
    site.post("IN", numbered(1, start=20))  # it does not wait for the hour
    site.until("work", delivered=4, dead=5)


def test_a_lone_503_does_not_hold_up_a_message_that_comes_later(site, service):
    service.answer = lambda request: request.reply(503 if request.body == b"body 0" else 204)
    http_rule(site, service.url, 'retry = { delay = "1h" }')
    site.post("IN", numbered(1))
    site.start()
    site.until("work", state="outage")
    site.post("IN", numbered(1, start=1))
    site.until("work", delivered=1, retrying=1, state="idle")


def test_an_http_error_is_kept_and_a_pause_sends_nothing(site, service):
    answers = {b"A": [404], b"B": [503, 503, 204]}
    service.answer = lambda request: request.reply(answers[request.body].pop(0), b"sorry", Retry_After=3)
    http_rule(site, service.url)
    site.post("IN", [Message(b"A"), Message(b"B")])
    site.start()
    eventually(lambda: b"B" in service.bodies)
    site.cli("pause", "work")
    assert service.bodies == [b"A", b"B"]
    [dead] = site.json("dead", "list")
    assert dead["body"] == "A" and "404" in dead["failure"]["error"] and "sorry" in dead["detail"]
    assert site.row("work")["state"] == "paused" and service.bodies == [b"A", b"B"]
    site.cli("resume", "work")
    site.until("work", delivered=1)
    assert len({headers["Idempotency-Key"] for _, _, headers, body, _ in service.seen if body == b"B"}) == 1


def test_a_drain_gives_up_on_a_lasting_outage(site, closed_port):
    write_task(site, "raise Reject('no')")
    other = '[queues.OTHER]\n[rules.other]\nfrom = "OTHER"\ntask = { python = "tasks:handle" }'
    http_rule(site, f"http://127.0.0.1:{closed_port}/", '[daemon]\ndrain_patience = "1s"', other)
    site.post("IN", numbered(3))
    site.post("OTHER", numbered(1))
    said = site.drain(status=1).stderr
    assert "error: work: outage: rules.work.task" in said
    assert "work: in an outage, with a 3-message backlog" in said and "other: 1 dead" in said
    row = site.row("work")
    assert (row["state"], row["backlog"], row["retrying"], row["dead"]) == ("stopped", 3, 0, 0)
    assert "stopped in an outage: rules.work.task" in row["reason"]


def test_a_database_outage_makes_no_dead_letters(site, postgres, activemq, name):
    elsewhere = postgres.database()
    site.configure(f"""
        queues.IN = {{ url = "{activemq.url}", name = "{name}" }}
        queues.OUT = {{ url = "{elsewhere}" }}
        rules.copy = {{ from = "IN", to = "OUT", retry = {{ attempts = 3, delay = "10ms" }} }}
    """)
    site.start()
    site.post("IN", numbered(1))
    site.until("copy", delivered=1)
    postgres.stop()
    try:
        site.post("IN", numbered(100, start=1))
        assert site.until("copy", state="outage")["reason"].startswith("queues.OUT.url")
    finally:
        postgres.start()
    site.until("copy", delivered=101, dead=0, retrying=0)
    assert [message.parameters["n"] for message in site.peek("OUT")] == list(range(101))


def test_a_store_outage_touches_only_the_rules_that_need_it(postgres_site, postgres, activemq, name):
    site = postgres_site
    write_task(site, "wait_for('go')")
    task_rule(
        site,
        f'[rules.between]\nfrom = "A"\nto = "B"\n[queues.A]\nurl = "{activemq.url}"\nname = "{name}a"',
        f'[queues.B]\nurl = "{activemq.url}"\nname = "{name}b"',
    )
    site.post("IN", numbered(1))
    daemon = site.start()
    eventually(lambda: seen(site))
    postgres.kill()
    try:
        daemon.logged("store outage")
        (site.folder / "go").touch()
        site.post("A", numbered(5))
        eventually(lambda: len(site.peek("B")) == 5)
        assert site.cli("status", status=1).stderr.startswith("error: store.url")
    finally:
        postgres.start()
    site.until("between", delivered=5)
    site.until("work", delivered=1, backlog=0)
    assert tries(site, 0) == [1]  # its claim outlasted the outage


def test_a_suspect_of_a_crash_that_draws_an_outage_lets_others_be_tried(site):
    write_task(site, "if n == 0: raise Unavailable('only this one')")
    task_rule(site, "retry = { attempts = 1 }")
    site.post("IN", numbered(4))
    with plain_sql(f"sqlite:///{site.folder}/bridge.db") as sql:
        sql("UPDATE bridge_messages SET crashes = 1 WHERE id = 1")
    site.drain(status=3)
    assert (site.row("work")["delivered"], site.row("work")["dead"]) == (3, 1)


def test_a_drain_waits_for_a_slow_probe(site):
    write_task(site, "if len(Path('seen').read_text().splitlines()) == 1: raise Unavailable('blip')", "time.sleep(2)")
    task_rule(site, '[daemon]\ndrain_patience = "1s"')
    site.post("IN", numbered(1))
    site.drain()
    assert seen(site) == [0, 0]


def test_a_pause_holds_through_a_start_and_a_reload_without_the_store(site, postgres, activemq, name):
    def configure(attempts):
        queues = [f'queues.{key} = {{ url = "{activemq.url}", name = "{name}{key}" }}' for key in "ABCD"]
        rules = ['rules.paused = { from = "A", to = "B" }', 'rules.free = { from = "C", to = "D" }']
        site.configure("\n".join([*queues, *rules, f"defaults.retry.attempts = {attempts}"]))

    with Proxy(postgres.port) as store, socket.socket() as closed:
        closed.bind((store.host, 0))
        site.store_url = postgres.database().replace(str(postgres.port), str(store.port))
        configure(1)
        site.cli("pause", "paused")
        for queue in "AC":
            site.post(queue, numbered(1))
        store.target = closed.getsockname()[1]
        daemon = site.start()
        for rule in "paused", "free":
            daemon.logged(f'rule={rule} reason="not started, since only the store knows whether it is paused')
        store.target = postgres.port
        site.until("free", delivered=1)
        site.until("paused", state="paused")

        store.target = closed.getsockname()[1]
        store.cut()
        eventually(lambda: daemon.log.count("store outage") == 2)
        configure(2)
        daemon.signal(signal.SIGHUP)
        daemon.logged("changed=free,paused")
        site.post("C", numbered(1))
        eventually(lambda: len(site.peek("D")) == 2)
        assert (len(site.peek("A")), site.peek("B")) == (1, [])
