"""The modes, on one or two instances. tests/chaos puts them under random faults."""

import json
import signal

import pytest

from bridge import Message
from tests.engine.flows import numbered, plain_sql, seen, task_rule, tries, write_task
from tests.support import eventually

LONG = 'retry = { delay = "1h" }'


@pytest.mark.parametrize("group_by", ["", 'group_by = "parameters.account"'])
def test_only_its_own_group_waits_behind_a_retry_even_across_a_restart(each_site, group_by):
    site = each_site
    write_task(site, "if n == 2 and message.attempt == 1: raise ValueError('once')")
    task_rule(site, 'mode = "keyed"\nconsumers = 4', group_by, LONG)
    accounts = [(n, "AB"[n % 2]) for n in range(10)]
    site.post("IN", [Message(b"", {"n": n, "account": a}, group=f"g{n}" if group_by else a) for n, a in accounts])
    first = site.start()
    row = site.until("work", delivered=6, retrying=1, backlog=3, state="idle")
    assert row["reason"].startswith("in order behind a retry")
    first.kill()
    assert "3 waiting in order" in site.drain(status=3).stderr
    site.cli("retries", "now", "--all")
    site.drain()
    assert [n for n in seen(site) if n % 2] == [1, 3, 5, 7, 9]
    assert [n for n in seen(site) if not n % 2] == [0, 2, 2, 4, 6, 8]


@pytest.mark.parametrize("mode", ["failover", "exclusive", "keyed"])
def test_a_retry_holds_the_line_and_a_dead_letter_lets_it_go(each_site, mode):
    write_task(each_site, "if n == 50 or (n == 100 and message.attempt == 1): raise ValueError('no')")
    task_rule(each_site, f'mode = "{mode}"\nconsumers = 3\nretry = {{ attempts = 2, delay = "50ms" }}')
    each_site.post("IN", numbered(150))
    each_site.drain(status=3)
    assert seen(each_site) == sorted([*range(150), 50, 100])


def test_in_shared_mode_a_retry_steps_aside(each_site):
    write_task(each_site, "if n == 1: raise ValueError('no')")
    task_rule(each_site, LONG)
    each_site.post("IN", numbered(2000))
    each_site.drain(status=3)
    assert seen(each_site) == list(range(2000))


def test_a_second_instance_leaves_an_exclusive_rule(each_site):
    site = each_site
    write_task(site)
    task_rule(site, 'mode = "exclusive"')
    first, second = site.start("--instance", "a"), site.start("--instance", "b")
    second.logged("taken by a")
    site.until("work", state="idle", instances={"a": "idle", "b": "stopped"})
    first.stop()
    site.post("IN", numbered(1))
    site.until("work", state="stopped", backlog=1)
    assert seen(site) == []


def test_an_instance_that_was_frozen_past_its_lease_settles_nothing(site, postgres):
    write_task(site, "if not Path('taken').exists(): Path('taken').touch(); wait_for('thaw'); return", "wait_for('go')")
    task_rule(site, f'mode = "failover"\n[store]\nurl = "{postgres.database()}"\nlease = "1500ms"')
    site.post("IN", numbered(3))
    frozen = site.start("--instance", "a")
    eventually(lambda: (site.folder / "taken").exists())
    site.start("--instance", "b")
    frozen.signal(signal.SIGSTOP)
    (site.folder / "thaw").touch()  # its task finishes message 0
    eventually(lambda: seen(site) == [0, 0])
    frozen.signal(signal.SIGCONT)
    site.until("work", backlog=3, instances={"a": "standby", "b": "running"})
    (site.folder / "go").touch()
    site.until("work", backlog=0)
    assert seen(site) == [0, 0, 1, 2]


def test_a_late_commit_never_puts_two_of_a_group_in_work(postgres_site):
    site = postgres_site
    write_task(site, "if n == 1: wait_for('go')")
    task_rule(site, 'mode = "keyed"\nconsumers = 4')
    site.start()
    with plain_sql(site.store_url) as sql:
        sql("""INSERT INTO bridge_messages (queue, parameters, group_key) VALUES ('IN', '{"n": 0}', 'A')""")
        site.post("IN", numbered(1, start=1, group="A"))
        eventually(lambda: seen(site))
    site.post("IN", numbered(1, start=2, group="B"))
    site.until("work", delivered=1)
    assert seen(site) == [1, 2]
    (site.folder / "go").touch()
    site.until("work", delivered=3)


def test_an_intake_takes_no_more_than_max_staged(site, activemq, name):
    write_task(site, "if n == 0 and message.attempt == 1: raise ValueError('once')")
    task_rule(site, 'mode = "failover"\nmax_staged = 20', LONG, queue=f'url = "{activemq.url}"\nname = "{name}"')
    site.post("IN", numbered(100))
    site.drain(status=3)
    assert (site.row("work")["in_store"], len(site.peek("IN"))) == (19, 80)
    site.cli("retries", "now", "--rule", "work")
    site.drain()
    assert seen(site) == [0, *range(100)]


def test_a_group_that_cannot_be_picked_is_a_dead_letter(site):
    write_task(site)
    task_rule(site, 'mode = "keyed"\ngroup_by = "body.account"')
    site.post("IN", [Message("not JSON", {"n": 0}), Message(json.dumps({"account": 7}), {"n": 1})])
    site.drain(status=3)
    assert (tries(site, 0), tries(site, 1)) == ([], [1])
    assert "JSON" in site.json("dead", "list", "--rule", "work")[0]["failure"]["error"]


def test_a_line_behind_a_row_that_is_not_due_says_so(site):
    write_task(site)
    task_rule(site, 'mode = "failover"')
    site.post("IN", numbered(3))
    with plain_sql(f"sqlite:///{site.folder}/bridge.db") as sql:
        sql("UPDATE bridge_messages SET due_at = created_at + 86400000 WHERE id = 2")
    assert "2 waiting in order" in site.drain(status=3).stderr
    site.start()
    assert site.until("work", state="stalled")["reason"].startswith("in order behind a message that is due in 23h")
    assert seen(site) == [0]


def test_an_intake_waits_for_its_predecessors_claims_in_another_database(site):
    write_task(site)
    task_rule(site, 'mode = "failover"', queue='url = "sqlite:///other.db"')
    site.post("IN", numbered(4))
    with plain_sql(f"sqlite:///{site.folder}/other.db") as sql:
        lapses = "(SELECT max(created_at) + 2000 FROM bridge_messages)"
        sql(f"INSERT INTO bridge_instances (id, lease_until) VALUES ('gone', {lapses})")
        sql("UPDATE bridge_messages SET claim = 'gone' WHERE id < 3")
    site.drain()
    assert seen(site) == [0, 1, 2, 3]
