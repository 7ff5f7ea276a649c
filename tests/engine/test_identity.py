"""Databases, rules and topics are known by what they are, however a config spells them."""

import sqlite3
from contextlib import closing

import psutil
import psycopg
import pytest

from bridge import Message
from bridge.config import load
from bridge.registry.profiles import is_same_rule, profile_of
from bridge.store import alerts
from tests.engine.flows import numbered, plain_sql, seen, task_rule, write_task
from tests.support import eventually

FOUR_TRIES = 'retry = { attempts = 4, delay = "300ms", backoff = 1 }'
WAITS = 'retry = { attempts = "unlimited", delay = "1h" }'
UNTIL_GO = "if not Path('go').exists(): raise Retry('not yet')"


def respelt(url):
    return url.replace("127.0.0.1", "localhost").replace("/bridge.db", "/./bridge.db")


def outbox_rule(site, url, name="work", *settings):
    """A rule whose source is written in place, in a database of its own."""
    source = f'{{ url = "{url}", name = "ORDERS" }}'
    site.configure(f'[rules.{name}]\nfrom = {source}\ntask = {{ python = "tasks:handle" }}\n' + "\n".join(settings))
    return f"ORDERS@{url}"


def test_a_url_that_names_the_store_in_other_words(each_site):
    site = each_site
    write_task(site, "raise RuntimeError('no')")
    task_rule(site, FOUR_TRIES, queue=f'url = "{respelt(site.store_url)}"')
    site.post("IN", numbered(100))
    assert site.row("work")["backlog"] == 100
    site.drain(status=3)
    assert sorted(row["parameters"]["n"] for row in site.json("dead", "list", "--limit", 1000)) == list(range(100))
    assert len(seen(site)) == 400 and site.row("IN", "queue")["server"] == "store"


def test_a_url_turns_out_to_name_the_store_only_after_the_start(postgres_site, postgres, name):
    site = postgres_site
    write_task(site, "raise Reject('no')")
    task_rule(site, queue='name = "orders"')
    site.post("IN", numbered(20))
    other_login = site.store_url.replace(f"//{postgres.user}:", f"//{name}:")
    task_rule(site, queue=f'name = "orders"\nurl = "{other_login}"')
    site.start().logged("outage")
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        connection.execute(f"CREATE ROLE {name} LOGIN SUPERUSER PASSWORD '{postgres.password}'")
    site.until("work", dead=20, backlog=0, state="idle")
    assert {row["queue"] for row in site.json("dead", "list")} == {"orders"}
    assert sorted(seen(site)) == list(range(20))


def test_a_copy_of_the_store_is_another_database(postgres_site, postgres):
    site = postgres_site
    write_task(site)
    task_rule(site)
    site.post("IN", numbered(3))
    name = site.store_url.rpartition("/")[2]
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}_copy TEMPLATE {name}")
    site.cli("delete", "IN", *(message.id for message in site.peek("IN")))
    task_rule(site, queue=f'url = "{site.store_url}_copy"')
    site.drain()
    assert sorted(seen(site)) == [0, 1, 2]


def test_two_configs_never_share_retries(site, service):
    service.answer = lambda request: request.reply(500 if request.path == "/payroll" else 204)
    for flow in ("payroll", "newsletter"):
        queue = f'[queues.IN]\nurl = "sqlite:///broker.db"\nname = "{flow}"\n'
        site.write(f"{flow}.toml", f'{queue}[rules.send]\nfrom = "IN"\ntask.http = "{service.url}/{flow}"\n{WAITS}')
    site.cli("-c", "payroll.toml", "post", "IN", "--body", "salary")

    payroll = site.start("-c", "payroll.toml")
    eventually(lambda: service.paths)
    refusals = [site.drain("-c", "newsletter.toml", status=2).stderr]
    assert payroll.stop() == 0
    site.cli("-c", "payroll.toml", "retries", "now", "--all")
    refusals.append(site.drain("-c", "newsletter.toml", status=2).stderr)
    assert all("payroll.toml" in text and "newsletter.toml" in text for text in refusals)
    assert service.paths == ["/payroll"]

    site.write("newsletter.toml", (site.folder / "newsletter.toml").read_text().replace("IN", "NEWS"))
    site.drain("-c", "newsletter.toml")  # the other config's retry is neither its work nor an orphan
    assert service.paths == ["/payroll"]


def test_no_config_writes_into_the_rows_of_another_configs_rule(site):
    write_task(site)
    task_rule(site, queue='url = "sqlite:///payroll.db"')
    site.drain()
    copy = '[queues.NEWS]\n[rules.copy]\nfrom = "NEWS"\nto = "T"'
    site.write("newsletter.toml", f"topics.T.subscriptions.IN = {{}}\n{copy}")
    for command in (["post", "IN", "--body", "news"], ["run", "--drain"]):
        refusal = site.cli("-c", "newsletter.toml", *command, status=2).stderr
        assert "newsletter.toml writes to the database queue 'IN'" in refusal and "bridge.toml" in refusal
    with plain_sql(f"sqlite:///{site.folder}/bridge.db") as sql:
        assert not list(sql("SELECT id FROM bridge_messages"))

    site.path.unlink()
    site.cli("-c", "newsletter.toml", "post", "T", "--body", "news")


def test_no_rule_takes_another_configs_database_queue_for_its_own_rows(site):
    site.write("newsletter.toml", 'queues.NEWS = {}\nqueues.IN = {}\nrules.copy = { from = "NEWS", to = "IN" }')
    site.cli("-c", "newsletter.toml", "post", "NEWS", "--body", "news")
    site.drain("-c", "newsletter.toml")
    write_task(site)
    task_rule(site, queue='url = "sqlite:///payroll.db"')
    refusal = site.drain(status=2).stderr
    assert "newsletter.toml" in refusal and "bridge.toml" in refusal and not seen(site)


def test_a_rule_is_not_running_because_another_config_runs_one_of_its_name(site):
    site.configure('queues.PAYROLL = {}\nrules.send = { from = "PAYROLL", task = "dump" }')
    site.write("newsletter.toml", 'queues.NEWS = {}\nrules.send = { from = "NEWS", task = { command = ["true"] } }')
    site.start("-c", "newsletter.toml")
    eventually(lambda: "idle" in site.cli("-c", "newsletter.toml", "status", "send").stdout)
    assert "send: stopped: no instance runs it" in site.cli("status", "--check", status=1).stderr


def test_a_reload_that_would_take_another_rules_rows_is_refused_until_they_are_adopted(site):
    write_task(site, UNTIL_GO)
    task_rule(site, WAITS, queue='url = "sqlite:///shop.db"')
    site.post("IN", numbered(2))
    site.drain(status=3)
    site.write("other.toml", "[queues.IN]")
    instance = site.start("-c", "other.toml")
    site.write("other.toml", '[queues.IN]\nurl = "sqlite:///crm.db"\n[rules.show]\nfrom = "IN"\ntask = "dump"')
    assert "adopt show" in instance.reload()
    assert site.cli("-c", "other.toml", "adopt", "show").stdout == "show has adopted 2 messages\n"
    instance.reload()
    site.cli("retries", "now", "--all")
    eventually(lambda: "body 0" in instance.output and "body 1" in instance.output)


@pytest.mark.parametrize("new_name", ["work", "renamed"])
def test_staged_rows_follow_a_respelt_source_in_order(each_site, new_name):
    site = each_site
    write_task(site, UNTIL_GO)
    old = outbox_rule(site, "sqlite:///shop.db", "work", 'mode = "failover"', WAITS)
    site.post(old, numbered(5))
    instance = site.start()
    site.until("work", retrying=1, in_store=4)
    with plain_sql(site.store_url) as sql:  # a claim that the instance knows nothing of, as a restored backup can hold
        sql("UPDATE bridge_messages SET claim = (SELECT id FROM bridge_instances) WHERE state = 'ready'")
    new = outbox_rule(site, "sqlite:///./shop.db", new_name, 'mode = "failover"', WAITS)
    instance.reload()
    site.post(new, numbered(2, start=5))
    site.until(new_name, retrying=1, in_store=6)
    site.write("go", "")
    site.cli("retries", "now", "--all")
    eventually(lambda: len(seen(site)) == 8)
    assert seen(site) == [0, *range(7)] and "alert" not in instance.log


def test_a_pause_follows_a_rename(site):
    write_task(site)
    queue = outbox_rule(site, "sqlite:///shop.db")
    site.drain()
    site.cli("pause", "work")
    site.post(queue, numbered(1))
    outbox_rule(site, "sqlite:///shop.db", "renamed")
    assert "paused by" in site.drain(status=3).stderr and not seen(site)
    site.cli("resume", "renamed")
    outbox_rule(site, "sqlite:///shop.db")
    site.drain()
    assert seen(site) == [0]


def test_an_alert_about_skipped_messages_follows_a_rename(site):
    write_task(site)
    outbox_rule(site, "sqlite:///shop.db")
    site.drain()
    with site.api() as bridge, bridge.context.store.transaction() as connection:
        alerts.note_skipped(bridge.context.store, connection, "work", 90, "retention deleted them")
    outbox_rule(site, "sqlite:///shop.db", "renamed")
    assert "`queue-bridge dismiss renamed`" in site.drain(status=1).stderr
    assert "skipped 90 messages" in site.cli("status", "renamed", "--check", status=1).stderr
    site.cli("dismiss", "renamed")
    site.drain()


def test_an_ordered_rule_waits_while_another_instance_runs_it_under_another_name(site):
    write_task(site, "if n == 1: wait_for('go')")
    queue = outbox_rule(site, "sqlite:///shop.db", "work", 'mode = "failover"')
    site.post(queue, numbered(5))
    site.write("old.toml", site.path.read_text())
    old = site.start("--instance", "old")
    eventually(lambda: seen(site) == [0, 1])
    queue = outbox_rule(site, "sqlite:///./shop.db", "renamed", 'mode = "keyed"', "consumers = 3")
    site.start("--instance", "new")
    assert "while old runs it as work" in site.until("renamed", state="standby")["reason"]
    assert "its config differs" in site.row("old", "instance")["reason"] and not site.row("new", "instance")["reason"]
    site.cli("pause", "renamed")
    assert "paused by" in site.cli("-c", "old.toml", "status", "work").stdout
    site.cli("resume", "renamed")
    old.kill()
    site.post(queue, numbered(2, start=5))
    site.write("go", "")
    eventually(lambda: 6 in seen(site))
    assert list(dict.fromkeys(seen(site))) == list(range(7))


def test_rows_that_no_rule_reads_fail_status_and_drain_and_raise_an_alert(site):
    write_task(site, UNTIL_GO)
    queue = outbox_rule(site, "sqlite:///shop.db", "work", 'mode = "failover"', WAITS)
    site.post(queue, numbered(5))
    instance = site.start()
    site.until("work", retrying=1, in_store=4)
    site.configure(
        '[queues.B]\n[queues.OPS]\n[rules.other]\nfrom = "B"\ntask.python = "tasks:handle"\n[alerts]\nto = "OPS"'
    )
    instance.reload()
    (alert,) = eventually(lambda: site.peek("OPS"))
    assert (alert.json()["alert"], alert.json()["count"]) == ("orphaned", 5)
    assert "5 messages in the store that no rule reads" in site.cli("status", "--check", status=1).stderr
    assert instance.stop() == 0
    assert "5 messages in the store that no rule reads" in site.drain(status=3).stderr

    site.write("go", "")
    site.cli("adopt", "other", "--from", queue)
    site.cli("retries", "now", "--all")
    site.drain()
    assert sorted(set(seen(site))) == list(range(5))


def test_an_old_instance_serves_the_subscription_that_a_new_one_adds(each_site):
    site = each_site
    old = '[queues.IN]\n[rules.publish]\nfrom = "IN"\nto = "T"\n[topics.T.subscriptions]\nSMALL.filter = "n < 26"\n'
    site.configure(old)
    with site.api() as application:
        instance = site.start("--instance", "old")
        site.configure(old + 'LARGE.filter = "n >= 26"')
        site.cli("post", "T", "-p", "n:=0")
        site.drain()  # the new version has run, and only the old instance is left
        site.post("IN", numbered(30))
        site.until("publish", delivered=30)
        application.post("T", Message(b"", {"n": 30}))
    assert [message.parameters["n"] for message in site.peek("LARGE")] == [26, 27, 28, 29, 30]
    assert len(site.peek("SMALL")) == 27 and site.row("T", "topic")["unmatched"] == 0
    assert "its config differs" in site.cli("status").stdout
    instance.reload()
    assert "its config differs" not in site.cli("status").stdout


def test_an_unrelated_config_with_a_topic_of_the_same_name_gets_nothing(site):
    site.write("other.toml", "topics.T.subscriptions.THEIRS = {}")
    site.configure("topics.T.subscriptions.OURS = {}")
    site.start("-c", "other.toml")
    site.cli("post", "T", "--body", "x")
    assert len(site.peek("OURS")) == 1 and not site.cli("-c", "other.toml", "peek", "THEIRS", "--json").stdout


def test_a_reload_releases_a_database_and_follows_its_variable_to_another(site):
    def leases(name):
        with closing(sqlite3.connect(site.folder / name)) as connection:
            return connection.execute("SELECT count(*) FROM bridge_instances WHERE ended IS NULL").fetchone()[0]

    def holds(name):
        return any(name in file.path for file in psutil.Process(instance.pid).open_files())

    write_task(site)
    task_rule(site, queue='url = "sqlite:///${file:where}"')
    site.write("where", "first.db")
    site.post("IN", numbered(1))
    instance = site.start()
    eventually(lambda: seen(site) == [0])
    site.write("where", "second.db")
    site.post("IN", numbered(1, start=1))
    instance.reload()
    eventually(lambda: seen(site) == [0, 1])
    eventually(lambda: not holds("first.db"))
    assert (leases("first.db"), leases("second.db")) == (0, 1)
    task_rule(site)
    instance.reload()
    eventually(lambda: not holds("second.db"))
    assert leases("second.db") == 0


def test_status_recovers_from_a_store_that_has_lost_its_last_writes(site):
    write_task(site, "raise Unavailable('down')")
    task_rule(site)
    site.post("IN", numbered(1))
    site.start()
    site.until("work", state="outage")
    with plain_sql(f"sqlite:///{site.folder}/bridge.db") as sql:
        sql("UPDATE bridge_workers SET state = 'idle', reason = NULL")
    site.until("work", state="outage")


def test_a_rule_is_taken_from_a_holder_that_the_store_does_not_know(each_site):
    site = each_site
    write_task(site)
    task_rule(site, 'mode = "failover"')
    site.start()
    with plain_sql(site.store_url) as sql:
        sql("UPDATE bridge_rules SET holder = 'restored away'")

    def holder():
        with plain_sql(site.store_url) as sql:
            return sql("SELECT holder FROM bridge_rules").scalar()

    eventually(lambda: holder() not in (None, "restored away"))
    site.post("IN", numbered(1))
    eventually(lambda: seen(site) == [0])


RULE = (
    '[queues.{key}]\nurl = "stomp://{host}"\nname = "{name}"\n[rules.{rule}]\nfrom = "{key}"\ntask.http = "http://{to}"'
)
USUAL = {"key": "IN", "host": "a", "name": "orders", "rule": "send", "to": "erp", "file": "bridge.toml"}


@pytest.mark.parametrize(
    ("changes", "same"),
    [
        ("key rule to", True),
        ("host to", True),
        ("host key rule", True),
        ("name rule to", False),
        ("host rule to", False),
        ("file key rule to", True),
        ("file host", True),
        ("file name", False),
        ("file host to", False),
        ("file host rule", False),
    ],
)
def test_which_edits_leave_a_rule_the_same(tmp_path, changes, same):
    def profile(words):
        (tmp_path / words["file"]).write_text(RULE.format(**words))
        config = load(tmp_path / words["file"])
        return profile_of(config, config.rules[words["rule"]])

    assert is_same_rule(profile(USUAL | {word: f"x{USUAL[word]}" for word in changes.split()}), profile(USUAL)) is same


def test_one_file_with_other_variables_is_another_rule(tmp_path, monkeypatch):
    def profile(flow):
        monkeypatch.setenv("FLOW", flow)
        config = load(tmp_path / "bridge.toml")
        return profile_of(config, config.rules["send"])

    (tmp_path / "bridge.toml").write_text(RULE.format(**USUAL | {"host": "app:secret@${FLOW}", "to": "${FLOW}"}))
    assert not is_same_rule(profile("payroll"), profile("newsletter"))
    assert "secret" not in repr(profile("payroll"))


@pytest.mark.parametrize(("destination", "same"), [("OUT", True), ("ELSEWHERE", False)])
def test_a_rule_may_change_its_name_and_steps_while_instances_have_two_addresses_for_its_source(
    tmp_path, destination, same
):
    def profile(host, name, to, steps):
        rule = f'[rules.{name}]\nfrom = "IN"\nto = "{to}"\nsteps = [{steps}]'
        (tmp_path / "bridge.toml").write_text(f'queues.IN.url = "stomp://{host}"\nqueues.{to} = {{}}\n{rule}')
        config = load(tmp_path / "bridge.toml")
        return profile_of(config, config.rules[name])

    old = profile("proxy-a", "copy", "OUT", "")
    assert is_same_rule(profile("proxy-b", "renamed", destination, '{ remove = ["a"] }'), old) is same


def test_two_addresses_for_each_broker_are_one_rule_only_from_two_viewpoints(tmp_path):
    def profile(name, store):
        copy = f'from = "IN"\nto = {{ url = "kafka://{name}", name = "out" }}'
        text = f'store.url = "postgresql://{store}/db"\nqueues.IN.url = "stomp://{name}"\n[rules.copy]\n{copy}'
        (tmp_path / f"{name}.toml").write_text(text)
        config = load(tmp_path / f"{name}.toml")
        return profile_of(config, config.rules["copy"])

    assert not is_same_rule(profile("europe", "db"), profile("america", "db"))
    assert is_same_rule(profile("proxy-a", "proxy-a"), profile("proxy-b", "proxy-b"))
