"""ActiveMQ to a database queue to a task."""

import hashlib
import random
import time
from collections import Counter

import pytest

from bridge import Message
from tests.engine.flows import numbered, plain_sql, seen, write_task
from tests.support import eventually

JPEG = b"\xff\xd8\xff\xe0\x00\x10JFIF\x00" + random.Random(1).randbytes(40_000) + b"\xff\xd9"


@pytest.fixture
def job(site, example, activemq, name):
    def configure(store_url, changes=None):
        site.env |= {"STORE_URL": store_url, "AMQ_URL": activemq.url}
        changes = {"QUEUE1": name, "${STORE_URL}": store_url, "${AMQ_URL}": activemq.url, **(changes or {})}
        site.configure(example("activemq-to-database.toml", changes))
        return site

    return configure


def test_a_jms_message_reaches_the_task_whole(job, store_url, activemq, name):
    site = job(store_url)
    daemon = site.start()
    sent = {"kind": "bytes", "body": JPEG, "properties": {"uneChaine": "some text", "unEntier": 1999}}
    [message_id] = activemq.jms_send(
        name, [sent | {"correlation_id": "c-1", "reply_to": "BACK", "type": "photo", "priority": 7}]
    )
    site.until("process", delivered=1, state="idle")
    assert daemon.stop() == 0
    lines = {line.strip() for line in daemon.output.splitlines()}
    assert lines >= {
        'uneChaine="some text"',
        'unEntier="1999"',  # STOMP shows JMS properties as text
        f'OriginalUniqueID="{message_id}"',
        'OriginalQueueName="AMQ"',
        f'destination="/queue/{name}"',
        'correlation_id="c-1"',
        'reply_to="/queue/BACK"',
        'type="photo"',
        "priority=7",
    }
    assert f"sha256 {hashlib.sha256(JPEG).hexdigest()}" in daemon.output
    reports = {(report["rule"], report["counts"]["delivered"], report["status"]) for report in site.json("reports")}
    assert reports == {("copy", 1, "ok"), ("process", 1, "ok")}


def test_a_posted_message_keeps_its_types_and_its_group(job, store_url):
    site = job(store_url)
    (site.folder / "photo.jpg").write_bytes(JPEG)
    site.cli("post", "AMQ", "--file", "photo.jpg", "-p", "uneChaine=some text", "-p", "unEntier:=1999", "--group", "g")
    assert len(site.json("peek", "AMQ")) == 1
    site.drain("--rule", "copy")
    [copy] = site.peek("DBQUEUE")
    assert (copy.body, copy.parameters, copy.group) == (JPEG, {"uneChaine": "some text", "unEntier": 1999}, "g")
    assert (copy.origin.queue, copy.origin.id[:3]) == ("AMQ", "ID:")
    assert "unEntier=1999" in site.drain().stdout
    assert site.json("peek", "AMQ") == site.json("peek", "DBQUEUE") == []


def test_two_instances_share_both_queues(job, store_url):
    site = job(store_url, {'task = "dump"': 'task = { python = "tasks:handle" }'})
    write_task(site, "time.sleep(0.005)")
    instances = [site.start("--instance", name) for name in "ab"]
    site.until("copy", instances={"a": "idle", "b": "idle"})
    site.post("AMQ", numbered(400))
    site.until("process", delivered=400)
    assert [instance.stop() for instance in instances] == [0, 0]
    assert sorted(seen(site)) == list(range(400))
    workers = {(report["rule"], report["instance"]) for report in site.json("reports")}
    assert workers == {(rule, instance) for rule in ("copy", "process") for instance in "ab"}


def test_kill_9_during_a_copy_leaves_exactly_one_of_each(job, store_url):
    total, chance = 50_000, random.Random(2)
    site = job(store_url, {'task = "dump"': 'task = { python = "tasks:handle" }'})
    site.write("tasks.py", "def handle(message): pass")
    site.cli("schema", "upgrade")
    with plain_sql(store_url) as sql:  # a witness to every copy, also those that the consumer has removed
        sql("CREATE TABLE witness (parameters TEXT)")
        note = "INSERT INTO witness VALUES (NEW.parameters);"
        if store_url.startswith("sqlite"):
            sql(f"CREATE TRIGGER witness AFTER INSERT ON bridge_messages BEGIN {note} END")
        else:
            sql(f"CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {note} RETURN NULL; END $$")
            sql("CREATE TRIGGER witness AFTER INSERT ON bridge_messages FOR EACH ROW EXECUTE FUNCTION note()")

    def copied():
        with plain_sql(store_url) as sql:
            return sql("SELECT count(*) FROM witness").scalar()

    site.post("AMQ", (Message(b"x" * 1024, {"n": n}) for n in range(total)))
    consumer = site.start("--rule", "process")
    kills = 0
    while (before := copied()) < total * 0.9:
        daemon = site.start("--rule", "copy", wait=False)
        eventually(lambda before=before: copied() > before)
        time.sleep(chance.uniform(0, 0.1))  # the random moment
        daemon.kill()
        kills += 1
    site.drain("--rule", "copy")
    site.until("process", delivered=total, backlog=0, timeout=60)
    assert consumer.stop() == 0
    with plain_sql(store_url) as sql:
        copies = Counter(sql("SELECT parameters FROM witness").scalars())
    assert kills >= 3
    assert copies == Counter(f'{{"n":{n}}}' for n in range(total))


@pytest.mark.parametrize("fault", ["unreachable", "password", "module"])
def test_one_broken_rule_says_why_and_leaves_the_others_running(site, activemq, name, closed_port, fault):
    url = {
        "unreachable": f"stomp://127.0.0.1:{closed_port}",
        "password": activemq.url.replace(activemq.password, "not-the-password"),
    }.get(fault, activemq.url)
    site.configure(f"""
        [connections.merlin]
        url = "{url}"
        [queues]
        AMQ = {{ connection = "merlin", name = "{name}" }}
        SAME = {{ url = "{activemq.url}", name = "{name}" }}
        A = {{}}
        B = {{}}
        [rules]
        broken = {{ from = "AMQ", task = {'{ python = "nowhere:handle" }' if fault == "module" else '"dump"'} }}
        fine = {{ from = "A", to = "B" }}
    """)
    site.post("SAME", numbered(3))
    daemon = site.start()
    reason = site.until("broken", state="outage")["reason"]
    key, cause = {
        "unreachable": ("connections.merlin", "refused"),
        "password": ("connections.merlin", "password"),
        "module": ("rules.broken.task", "nowhere"),
    }[fault]
    assert reason.startswith(key) and cause in reason
    site.post("A", numbered(3))
    site.until("fine", delivered=3)
    assert site.cli("status", "--check", status=1).stderr.startswith("broken: outage")
    assert daemon.stop() == 0
    assert daemon.log.count(reason) == 1 and "not-the-password" not in daemon.log
    assert len(site.peek("SAME")) == 3


def test_a_drain_lists_what_stomp_cannot_show_and_copies_the_rest(job, tmp_path, activemq, name):
    site = job(f"sqlite:///{tmp_path}/bridge.db")
    kinds = [("object", "x"), ("text", "after"), ("map", {"a": 1})]
    [held, *_] = activemq.jms_send(name, [{"kind": kind, "body": body} for kind, body in kinds])
    assert held in site.drain("--rule", "copy", status=3).stderr
    text, table = site.peek("DBQUEUE")
    assert (text.text(), table.json()) == ("after", {"a": 1})
    assert [message["kind"] for message in activemq.jms_receive(name, 1)] == ["object"]


def test_a_failure_from_a_broker_is_retried_from_the_store(job, store_url):
    retry = 'task = { python = "tasks:handle" }\nretry = { attempts = 3, delay = "10ms" }'
    site = job(store_url, {'to = "DBQUEUE"': retry})
    write_task(site, "if n == 1 or (n == 2 and message.attempt == 1): raise ValueError('no')")
    site.post("AMQ", numbered(4))
    assert "copy: 1 dead" in site.drain(status=3).stderr
    assert Counter(seen(site)) == {0: 1, 1: 3, 2: 2, 3: 1}
    [dead] = site.json("dead", "list")
    assert (dead["body"], dead["queue"], dead["failure"]["attempts"], dead["hops"]) == ("body 1", "AMQ", 3, 0)
    assert site.peek("AMQ") == []
