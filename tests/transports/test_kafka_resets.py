"""Kafka rules through the installed command, while an operator resets, deletes and restores things around them."""

import signal
from collections import Counter

import pytest

from tests.brokers.proxy import Proxy
from tests.released import released
from tests.support import eventually, make_queue
from tests.transports.kafka_admin import commit_of, delete_group, delete_records, recreate, set_offset
from tests.transports.test_kafka import committed, get, numbers, put

TASKS = """
import os, random, time

def note(message):
    with open(f"{message.origin.queue}.seen", "a") as seen:
        print(message.body.decode(), file=seen)

def fails_at_first(message):
    if message.body == b"1" and message.attempt == 1:
        raise RuntimeError("not yet")
    note(message)

def waits_for_file(message):
    if message.body == b"1" and not os.path.exists("mended"):
        raise RuntimeError("not yet")
    return message

def fickle(message):
    time.sleep(random.random() / 200)
    if random.random() < 0.1:
        raise RuntimeError("not this time")
    return message
"""


@pytest.fixture
def topic(kafka, name):
    def create(suffix="", partitions=1, **keys):
        kafka.create_topic(name + suffix, partitions)
        return make_queue(kafka.url, name + suffix, **keys)

    return create


def table(label, q):
    return (
        f'[queues.{label}]\nurl = "{q.url}"\nname = "{q.name}"\nconsumer_group = "{q.group}"\nstart = "{q.start}"\n'
        'options = { "session.timeout.ms" = 6000, "fetch.wait.max.ms" = 50 }\n'
    )


def copy(label, q):
    """A rule that copies the topic to a database queue of its own."""
    return table(label, q) + f'[queues.{label}_ROWS]\n[rules.{label}]\nfrom = "{label}"\nto = "{label}_ROWS"\n'


def rows(site, queue):
    return [message.body for message in site.peek(queue)]


def test_a_reset_delivers_again_and_each_group_has_its_own_copy(site, topic, postgres):
    q = topic()
    groups = {label: make_queue(str(q.url), q.name, consumer_group=f"{q.name}.{label}") for label in "ABCDEF"}
    site.write("tasks.py", TASKS)
    site.configure(
        "".join(table(label, queue) for label, queue in groups.items())
        + f"""
        [queues.BOTH]
        [queues.FAR]
        url = "{postgres.database()}"
        [topics.NEWS.subscriptions.READER]
        [rules.task]
        from = "A"
        task = {{ python = "tasks:fails_at_first" }}
        retry = {{ delay = "10ms" }}
        [rules.ordered]
        from = "B"
        mode = "failover"
        task = {{ python = "tasks:note" }}
        [rules.first]
        from = "C"
        to = "BOTH"
        steps = [{{ map = "{{first: body}}" }}]
        [rules.second]
        from = "D"
        to = "BOTH"
        steps = [{{ map = "{{second: body}}" }}]
        [rules.far]
        from = "E"
        to = "FAR"
        [rules.news]
        from = "F"
        to = "NEWS"
        """
    )
    put(q, numbers(3))
    for times in (1, 2):
        site.drain()
        assert Counter(site.lines("A.seen")) == dict.fromkeys("012", times)
        assert site.lines("B.seen") == list("012") * times
        assert len(rows(site, "BOTH")) == 6 * times
        assert rows(site, "FAR") == rows(site, "READER") == numbers(3) * times
        for queue in groups.values() if times == 1 else ():
            set_offset(queue, 0)


def test_reading_goes_on_where_it_stopped_whatever_kafka_forgets(postgres_site, kafka, topic):
    site = postgres_site
    expired, earliest, remade = topic("-expired", start="latest"), topic("-earliest"), topic("-remade")
    lagging, trimmed = topic("-lagging"), topic("-trimmed")
    queues = {"EXPIRED": expired, "EARLIEST": earliest, "REMADE": remade, "LAGGING": lagging, "TRIMMED": trimmed}
    config = "".join(copy(label, q) for label, q in queues.items())
    site.configure(config)
    put(expired, [b"before the rule"])
    for q in (earliest, remade, lagging, trimmed):
        put(q, numbers(50))
    site.drain()

    for q in (expired, earliest):
        delete_group(q)
    recreate(kafka, remade)
    set_offset(lagging, 20, commit_of(lagging).metadata.replace('"offset":50', '"offset":20'))
    put(expired, numbers(100))
    put(remade, numbers(80))
    for q in (earliest, lagging, trimmed):
        put(q, numbers(100, 50))
    delete_records(trimmed, 140)
    # Neither a rule's name nor the spelling of the URL is part of a reader.
    site.configure(config.replace("rules.EXPIRED", "rules.renamed").replace("kafka://127.0.0.1", "kafka://localhost"))
    assert (site.row("renamed")["backlog"], rows(site, "EXPIRED")) == (100, numbers(100))

    done = site.drain(status=None)
    assert rows(site, "EXPIRED_ROWS") == numbers(100)
    assert rows(site, "EARLIEST_ROWS") == rows(site, "LAGGING_ROWS") == numbers(150)
    assert rows(site, "REMADE_ROWS") == numbers(50) + numbers(80)
    assert rows(site, "TRIMMED_ROWS") == numbers(50) + numbers(10, 140)
    assert done.returncode != 0
    assert "TRIMMED skipped 90 messages" in done.stderr
    check = site.cli("status", "--check", status=1)
    assert "TRIMMED skipped 90 messages" in check.stdout + check.stderr


def test_a_running_rule_follows_a_seek_and_a_recreated_topic(site, kafka, topic):
    q = topic()
    site.configure(copy("Q", q))
    put(q, numbers(50))
    instance = site.start()
    eventually(lambda: rows(site, "Q_ROWS") == numbers(50))

    assert site.json("seek", "Q", "--to", "earliest") == [{"partition": 0, "before": 50, "after": 0, "backlog": 50}]
    eventually(lambda: rows(site, "Q_ROWS") == numbers(50) * 2)

    eventually(lambda: committed(q) == [50])
    instance.signal(signal.SIGSTOP)  # so that it wakes to a topic that is already longer than the old one
    recreate(kafka, q)
    put(q, numbers(80, 100))
    instance.signal(signal.SIGCONT)
    eventually(lambda: committed(q) == [80], 60)
    assert rows(site, "Q_ROWS") == numbers(50) * 2 + numbers(80, 100)

    with site.api() as bridge:
        bridge.pause("Q")
        put(q, [b"poison"])
        assert bridge.seek("Q", "latest") == ([{"partition": 0, "before": 80, "after": 81, "backlog": 0}], True)
        put(q, [b"next"])
        bridge.resume("Q")
    eventually(lambda: committed(q) == [82])
    assert rows(site, "Q_ROWS")[179:] == [b"179", b"next"]
    assert instance.stop() == 0


def test_a_copy_between_topics_needs_no_store_once_it_runs(site, kafka, topic, postgres):
    source, target = topic(), topic("-copy")
    with Proxy(postgres.port) as proxy:
        site.store_url = postgres.database().replace(f":{postgres.port}", f":{proxy.port}")
        site.configure(table("IN", source) + table("OUT", target) + '[rules.copy]\nfrom = "IN"\nto = "OUT"\n')
        put(source, numbers(5))
        instance = site.start()
        eventually(lambda: committed(source) == [5])
    instance.logged("store outage")
    put(source, numbers(5, 5))
    eventually(lambda: committed(source) == [10])
    recreate(kafka, source)  # which makes the rule reconnect and find its position again
    put(source, numbers(12, 10))
    assert [record.value() for record in get(target, 22)] == numbers(22)


@pytest.mark.parametrize("store_url", ["sqlite", pytest.param("postgresql", marks=pytest.mark.versions)], indirect=True)
def test_an_upgrade_goes_on_where_the_release_was_killed(each_site, topic):
    site, q = each_site, topic()
    ordered, added = (make_queue(str(q.url), q.name, consumer_group=f"{q.name}.{n}") for n in range(2))
    site.write("tasks.py", TASKS)
    config = copy("Q", q) + 'steps = [{ python = "tasks:waits_for_file" }]\nretry = { delay = "1h" }\n'
    config += copy("ORDERED", ordered) + 'mode = "failover"\n'
    site.configure(config)
    put(q, numbers(6))
    with released(site):
        site.drain(status=3)
    # As if it had been killed before its last commits: the store has rows and a retry that Kafka knows nothing of.
    set_offset(q, 1)
    set_offset(ordered, 2)
    put(q, numbers(4, 6))

    site.write("mended", "")  # so the record that waits for its retry passes when it is read again
    site.configure(config + table("ADDED", added) + '[rules.added]\nfrom = "ADDED"\nto = "ORDERED_ROWS"\n')
    site.drain(status=3)
    site.cli("retries", "now", "--all")
    site.drain()
    assert sorted(rows(site, "Q_ROWS")) == numbers(10)
    assert sorted(rows(site, "ORDERED_ROWS")) == sorted(numbers(10) * 2)  # once from each rule


@pytest.mark.versions  # it waits for the sessions of killed instances
def test_one_copy_through_kills_and_rebalances_with_steps_that_reorder_and_fail(postgres_site, topic):
    site, q = postgres_site, topic(partitions=4)
    site.write("tasks.py", TASKS)
    steps = 'steps = [{ python = "tasks:fickle" }]\nconsumers = 3\nrate_limit = "300/s"\n'
    site.configure(copy("Q", q) + steps + 'retry = { delay = "200ms", backoff = 1, attempts = "unlimited" }\n')
    put(q, [{"value": body, "partition": n % 4} for n, body in enumerate(numbers(3000))])
    running = [site.start(), site.start()]
    for count, end in ((300, "kill"), (1200, "stop"), (2000, "kill")):
        eventually(lambda count=count: site.row("Q_ROWS", "queue")["backlog"] >= count, 120)
        getattr(running.pop(0), end)()
        running.append(site.start())
    site.until("Q", 120, backlog=0, retrying=0)
    assert sorted(rows(site, "Q_ROWS")) == sorted(numbers(3000))
