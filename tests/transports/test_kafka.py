"""The Kafka transport against a real broker, checked with the plain client."""

import ctypes
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
from confluent_kafka import Consumer, Producer, TopicPartition, cimpl
from confluent_kafka.admin import AdminClient, NewPartitions
from hypothesis import given, settings
from hypothesis import strategies as st

from bridge.contracts import NOT_STARTED, WINDOW_BYTES, Delivery, Done
from bridge.errors import ConfigError, Down, Reject, Unconfirmed
from bridge.message import Message, Origin, from_json, to_json
from bridge.transports.context import TransportContext
from bridge.transports.kafka import cluster, member
from bridge.transports.kit.writer import Writer
from tests.brokers import certificates
from tests.brokers.base import free_port
from tests.support import eventually, hand_over, make_queue, reading
from tests.transports.test_kafka_mapping import exact, messages, users

QUICK = {"heartbeat.interval.ms": 100}  # how soon a member hears of a rebalance
CONTEXT = TransportContext()  # one for all queues, as in a daemon, so that they share their clients
EXCLUSIVE = replace(CONTEXT, exclusive=True)


@pytest.fixture
def topic(kafka, name):
    def create(partitions=1, config=None, suffix="", **keys):
        kafka.create_topic(name + suffix, partitions, config)
        return make_queue(kafka.url, name + suffix, **keys)

    return create


def plain(q, **more):
    return {"bootstrap.servers": str(q.url).removeprefix("kafka://"), "log_level": 0, **more}


def put(q, records):
    """Each record is a value, or the arguments of `produce`."""
    producer, errors = Producer(plain(q, **{"enable.idempotence": True})), []
    producer.list_topics(q.name, 10)
    for record in records:
        record = record if isinstance(record, dict) else {"value": record}
        producer.produce(q.name, **record, on_delivery=lambda error, _: errors.append(error))
    assert producer.flush(30) == 0
    assert not any(errors)


def get(q, count, partitions=1):
    with Consumer(plain(q, **{"group.id": "plain", "enable.auto.commit": False, "fetch.wait.max.ms": 10})) as consumer:
        consumer.assign([TopicPartition(q.name, n, 0) for n in range(partitions)])
        records = consumer.consume(count, 30)
    assert len(records) == count
    return records


def committed(q, partitions=1):
    with Consumer(plain(q, **{"group.id": q.group})) as consumer:
        found = consumer.committed([TopicPartition(q.name, n) for n in range(partitions)], 10)
    return [partition.offset if partition.offset >= 0 else None for partition in found]


def numbers(count, start=0):
    return [b"%d" % n for n in range(start, start + count)]


def bodies(deliveries):
    return [delivery.message.body for delivery in deliveries]


def raised(call):
    try:
        call()
    except Down as error:
        return str(error)


@contextmanager
def writing(q):
    """Yields the open destination's writer, which a thread advances, and its list of (delivery, outcome) reports."""
    writer, reports = Writer(q.destination(CONTEXT), q.key), []
    lock, ended = threading.Lock(), threading.Event()

    def call(name, *arguments):
        with lock:
            getattr(writer, name)(*arguments)

    def advance():
        while not ended.wait(0.005):
            call("advance")

    with closing(writer), ThreadPoolExecutor(1) as pool:
        writer.open(lambda batch, outcome: reports.extend((delivery, outcome) for delivery in batch), lambda: None)
        advancing = pool.submit(advance)
        try:
            yield SimpleNamespace(**{n: partial(call, n) for n in ("write", "recall", "check", "close")}), reports
        finally:
            ended.set()
            advancing.result()


@contextmanager
def frozen(kafka):
    if kafka.pid is None:
        pytest.skip("needs the broker as a local process")
    broker = psutil.Process(kafka.pid)
    broker.suspend()
    try:
        yield
    finally:
        broker.resume()


# Content


def test_any_message_survives_the_broker(topic):
    q = topic()
    with reading(q.source(CONTEXT)) as take, writing(q) as (destination, _):

        @settings(max_examples=25)
        @given(st.lists(messages, min_size=1, max_size=4))
        def trip(sent):
            destination.write([Delivery(message) for message in sent])
            assert [exact(delivery.message) for delivery in take(len(sent))] == list(map(exact, sent))

        trip()


def test_empty_null_and_repeated_values_are_copied_as_they_are(topic):
    source, target = topic(), topic(suffix="-copy")
    records = [
        {"value": b"no headers"},
        {"value": b"x", "headers": [("empty", b"")], "key": b""},
        {"value": b"x", "headers": [("null", None)], "key": b"\xff\0"},
        {"value": None, "key": b"gone"},
        {"value": b""},
        {"value": b"x", "headers": [("a", b"1"), ("b", b"\xff\0"), ("a", None), ("a", b"\0")]},
    ]
    put(source, records)
    with reading(source.source(CONTEXT)) as take:
        stored = [from_json(to_json(delivery.message)) for delivery in take(len(records))]
    assert stored[3].origin == Origin("Q", f"{source.name}:0:3", source.name)
    assert set(hand_over(target.destination(CONTEXT), stored)) == {Done.DELIVERED}
    assert [(copy.value(), copy.key(), users(copy.headers())) for copy in get(target, len(records))] == [
        (record["value"], record.get("key"), record.get("headers", [])) for record in records
    ]


def test_an_old_message_gets_a_new_record_time(topic):
    q, old = topic(), datetime(2001, 1, 1, tzinfo=UTC)
    began = int(time.time() * 1000)
    hand_over(q.destination(CONTEXT), [Message(timestamp=old)])
    assert get(q, 1)[0].timestamp()[1] >= began
    assert next(q.peek(CONTEXT)).timestamp == old


def test_a_header_name_that_is_not_utf8_is_a_dead_letter_and_no_crash(topic):
    q = topic()
    put(q, [{"value": b"warm", "headers": [("a", b"1")]}] * 200)  # until the interpreter has inlined what it can
    # Python's producer cannot write such a name, so this calls the librdkafka under it.
    c, pointer = ctypes.CDLL(cimpl.__file__), ctypes.c_void_p
    c.rd_kafka_conf_new.restype = c.rd_kafka_new.restype = pointer
    conf = pointer(c.rd_kafka_conf_new())
    c.rd_kafka_conf_set(conf, b"bootstrap.servers", plain(q)["bootstrap.servers"].encode(), None, 0)
    producer = pointer(c.rd_kafka_new(0, conf, None, 0))
    topic_tag, value_tag, header_tag, size = 1, 4, 9, ctypes.c_size_t
    c.rd_kafka_producev(
        producer, topic_tag, q.name.encode(), value_tag, b"odd", size(3), header_tag, b"\xff", b"v", size(1), 0
    )
    assert c.rd_kafka_flush(producer, 30_000) == 0
    c.rd_kafka_destroy(producer)
    put(q, [b"next"])
    with reading(q.source(CONTEXT)) as take:
        odd, following = take(202)[-2:]
    assert (odd.message.body, type(odd.error)) == (b"odd", Reject)
    assert (following.message.body, following.error) == (b"next", None)


def test_keys_land_where_java_puts_them(kafka, topic):
    ours, javas = topic(12), topic(12, suffix="-java")
    keys = [f"customer-{n}" for n in range(20)]
    hand_over(ours.destination(CONTEXT), [Message(group=key) for key in keys])
    arguments = ["--bootstrap-server", kafka.bootstrap, "--topic", javas.name, "--reader-property", "parse.key=true"]
    kafka.java("org.apache.kafka.tools.ConsoleProducer", *arguments, stdin="".join(f"{key}\tx\n" for key in keys))
    placed = [{record.key(): record.partition() for record in get(q, 20, 12)} for q in (ours, javas)]
    assert placed[0] == placed[1]


# Destination


@pytest.mark.parametrize("may_see_settings", [True, False])
def test_refused_records_are_rejected_and_their_neighbours_are_not(topic, monkeypatch, may_see_settings):
    if not may_see_settings:
        monkeypatch.setattr(cluster.Cluster, "topic_settings", lambda self, topic: {})
    q = topic(config={"max.message.bytes": 5000, "cleanup.policy": "compact"}, max_message_size="20kB")
    good = [Message(body.ljust(900), group="k") for body in numbers(30)]
    bad = [Message(b"x" * 9000, group="k"), Message(b"no key"), Message(b"x" * 30_000, group="k")]
    outcomes = hand_over(q.destination(CONTEXT), good[:10] + bad + good[10:])
    assert set(outcomes[:10] + outcomes[13:]) == {Done.DELIVERED}
    for outcome, reason in zip(outcomes[10:13], ["max.message.bytes", "no key", "max_message_size"], strict=True):
        assert type(outcome) is Reject
        assert re.fullmatch(f"queues.Q: .*{reason}.*", str(outcome))
    arrived, sent = [record.value() for record in get(q, 30)], [message.body for message in good]
    assert q.probe(CONTEXT) == 30
    assert arrived == sent if may_see_settings else sorted(arrived) == sorted(sent)


def test_a_delivery_that_is_alone_keeps_its_place(topic):
    q = topic()
    deliveries = [Delivery(Message(body), alone=n % 7 in (0, 1)) for n, body in enumerate(numbers(50))]
    with writing(q) as (destination, reports):
        destination.write(deliveries)
        eventually(lambda: len(reports) == 50)
    assert reports == [(delivery, Done.DELIVERED) for delivery in deliveries]
    assert [record.value() for record in get(q, 50)] == numbers(50)


def test_a_missing_topic_is_created_by_writing_but_not_by_looking(kafka, name):
    q = make_queue(kafka.url, name)
    source = q.source(CONTEXT)
    with reading(source) as take:
        assert (q.probe(CONTEXT), list(q.peek(CONTEXT)), source.drained(), source.backlog()) == (0, [], True, 0)
        assert name not in AdminClient(plain(q)).list_topics(timeout=10).topics
        assert hand_over(q.destination(CONTEXT), [Message(b"first")]) == [Done.DELIVERED]
        assert not source.drained()
        assert bodies(take(1)) == [b"first"]


def test_a_full_producer_queue_only_slows_intake(kafka, topic):
    q = topic(options={"queue.buffering.max.messages": 10})
    deliveries = [Delivery(Message(body)) for body in numbers(60)]
    with writing(q) as (destination, reports):
        with frozen(kafka):
            destination.write(deliveries)
            destination.recall()
            assert reports == [(delivery, NOT_STARTED) for delivery in deliveries[10:]]
            reports.clear()
            destination.write(deliveries[10:])
            assert reports == []
        eventually(lambda: len(reports) == 60)
    assert reports == [(delivery, Done.DELIVERED) for delivery in deliveries]
    assert [record.value() for record in get(q, 60)] == numbers(60)


def test_a_rule_that_fills_a_small_producer_queue_is_no_outage_for_another(kafka, topic):
    q = topic(options={"queue.buffering.max.messages": 10})
    with writing(q) as (first, _), writing(q) as (second, reports):
        with frozen(kafka):
            first.write([Delivery(Message()) for _ in range(10)])
            second.write([Delivery(Message())])
        assert eventually(lambda: reports)[0][1] is Done.DELIVERED


def test_no_confirmation_is_unknown_and_spares_others_on_the_producer(kafka, topic):
    hasty, patient = topic(confirm_timeout="300ms"), topic(suffix="-other")
    with writing(hasty) as (first, unknown), writing(patient) as (second, delivered):
        with frozen(kafka):
            first.write([Delivery(Message())])
            second.write([Delivery(Message())])
            eventually(lambda: unknown)
            assert raised(first.check) == f"queues.Q: topic {hasty.name}: no confirmation in 0.3 s"
            first.close()
        eventually(lambda: delivered)
        second.check()
    assert (len(unknown), type(unknown[0][1]), delivered[0][1]) == (1, Unconfirmed, Done.DELIVERED)


def test_destinations_share_connections(kafka, topic):
    q = topic()

    def connections():
        return {c.laddr for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == kafka.port}

    before = connections()
    with ExitStack() as stack:
        for _ in range(11):
            stack.enter_context(writing(q))
        # One producer and one admin client. Each connects to the bootstrap address, and in its own time to the broker.
        assert 2 <= len(connections() - before) <= 4


# Source


def test_close_commits_exactly_the_settled_prefix(topic):
    q = topic(2)
    put(q, [{"value": body, "partition": n % 2} for n, body in enumerate(numbers(10))])
    source = q.source(CONTEXT)
    with reading(source) as take:
        first = {delivery.message.body: delivery for delivery in take(10)}
        source.ack([first[body] for body in (b"8", b"2", b"0", b"6", b"3")])
        assert source.backlog() == 8
    assert committed(q, 2) == [2, 0]
    with reading(source) as take:
        again = take(8)
        assert {delivery.key for delivery in again} == {d.key for body, d in first.items() if body not in (b"0", b"2")}
        source.ack([first[b"4"], *again])
        assert source.drained()
    assert committed(q, 2) == [5, 5]


def test_a_rule_that_stands_still_keeps_its_place_in_the_group(topic, monkeypatch):
    monkeypatch.setattr(member, "WINDOW", 8)
    q = topic(options={"session.timeout.ms": 6000, "max.poll.interval.ms": 6000})
    put(q, numbers(20))
    source = q.source(CONTEXT)
    with reading(source) as take:
        held = take(2)
        time.sleep(7.5)  # the time passing is what is tested
        assert committed(q) == [0]
        held += take(18)
        assert bodies(held) == numbers(20)  # after a rebalance they would start again
        source.ack(held)
        eventually(lambda: committed(q) == [20])


def test_a_backlog_stays_at_the_broker(topic, monkeypatch):
    monkeypatch.setattr(member, "_PAUSE_AFTER", 0.5)
    q = topic()
    put(q, [b"x" * 200_000] * 600)
    memory = psutil.Process().memory_info
    before = memory().rss
    source = q.source(CONTEXT)
    with reading(source) as take:
        take(1)
        eventually(lambda: source._member._paused)
        assert memory().rss - before < 4 * WINDOW_BYTES
        assert len(source.read(100, 500_000)) == 3
        for _ in range(596 // 4):
            last = take(4)[-1]
    assert last.message.origin.id == f"{q.name}:0:599"


def test_rebalances_under_load_lose_nothing_and_keep_order(topic):
    q = topic(6, options=QUICK)
    seen, sent, stop = [], [], threading.Event()

    def produce():
        producer = Producer(plain(q, **{"enable.idempotence": True}))
        while not stop.wait(0.01):
            for n in range(len(sent), len(sent) + 60):
                producer.produce(q.name, b"%d" % n, partition=n % 6)
                sent.append(n)
        assert producer.flush(30) == 0

    def consume(mine, leave):
        source, late = q.source(CONTEXT), []
        with reading(source):
            while not leave.wait(0.005):
                source.ack(late[::-1])
                late = source.read(500, WINDOW_BYTES)
                mine += map(int, bodies(late))
            source.ack(late)

    with ThreadPoolExecutor(5) as pool, ExitStack() as ending:

        def join():
            mine, leave = [], threading.Event()
            ending.callback(leave.set)
            seen.append(mine)
            running = pool.submit(consume, mine, leave)
            eventually(lambda: len(mine) > 500 or (running.done() and running.result()))
            return lambda: (leave.set(), running.result())

        ending.callback(stop.set)
        producing = pool.submit(produce)
        leavers = [join(), join()]
        for _ in range(3):
            leavers.append(join())
            leavers.pop(0)()
        stop.set()
        producing.result()
        eventually(lambda: q.probe(CONTEXT) == 0)
        for leave in leavers:
            leave()
    assert {n for mine in seen for n in mine} == set(sent)
    for mine in seen:
        for partition in range(6):
            firsts = [n for n in dict.fromkeys(mine) if n % 6 == partition]
            assert firsts == sorted(firsts)


def test_acks_for_a_revoked_partition_commit_nothing(topic, monkeypatch):
    monkeypatch.setattr(member, "_REVOKE_TIMEOUT", 0.1)
    q = topic(2, options=QUICK)
    put(q, [{"value": b"x", "partition": n} for n in (0, 1)])
    first, second = q.source(CONTEXT), q.source(CONTEXT)
    with reading(first) as take_first:
        held = take_first(2)
        with reading(second) as take_second:
            moved = take_second(1)
            first.ack(held)
            eventually(lambda: q.probe(CONTEXT) == 1)
            assert first.read(1, 1) == []  # the partition that it kept is not read twice
            assert not first.drained()  # the other instance has work left
            second.ack(moved)
            eventually(first.drained)


def test_a_rebalance_while_paused_skips_and_repeats_nothing(topic, monkeypatch):
    for constant, value in {"WINDOW": 8, "_PAUSE_AFTER": 0.1, "_REVOKE_TIMEOUT": 0.1}.items():
        monkeypatch.setattr(member, constant, value)
    q = topic(2, options=QUICK)
    put(q, [{"value": body, "partition": n} for n in (0, 1) for body in numbers(50)])
    first, second = q.source(CONTEXT), q.source(CONTEXT)
    with reading(first) as take_first:
        held = take_first(3)
        eventually(lambda: first._member._paused)
        with reading(second) as take_second:
            moved = take_second(50)
            gone = {delivery.identity for delivery in moved}
            kept = [delivery for delivery in held if delivery.identity not in gone]
            eventually(lambda: first._member._paused)
            kept += take_first(50 - len(kept))
    assert bodies(kept) == bodies(moved) == numbers(50)


def test_drained_sees_through_transactions(topic):
    q = topic()
    producer = Producer(plain(q, **{"transactional.id": q.name}))
    producer.init_transactions(30)
    for body, end in ((b"kept", producer.commit_transaction), (b"aborted", producer.abort_transaction)):
        producer.begin_transaction()
        producer.produce(q.name, body)
        producer.flush(30)
        end(30)
    producer.begin_transaction()
    producer.produce(q.name, b"late")
    producer.flush(30)
    source = q.source(CONTEXT)
    with reading(source) as take:
        kept = take(1)
        assert [message.body for message in q.peek(CONTEXT)] == bodies(kept) == [b"kept"]
        source.ack(kept)
        eventually(lambda: source.backlog() == 1)
        assert not source.drained()
        producer.commit_transaction(30)
        late = take(1)
        source.ack(late)
        assert bodies(late) == [b"late"]
        eventually(source.drained)
    assert q.probe(CONTEXT) == 0


def test_records_deleted_unread_are_logged_and_not_waited_for(topic, caplog):
    q = topic()
    put(q, numbers(5))
    source, admin = q.source(CONTEXT), AdminClient(plain(q))
    with reading(source) as take:
        source.ack(take(1))
    (deleting,) = admin.delete_records([TopicPartition(q.name, 0, 4)]).values()
    deleting.result(30)
    with reading(source) as take:
        assert source.backlog() == 1
        source.ack(take(1))
        eventually(source.drained)
    assert "deleted records before they were read" in caplog.text


def test_start_latest_skips_only_what_was_there_at_first(topic):
    q = topic(start="latest")
    put(q, [b"old"])
    assert (q.probe(CONTEXT), list(q.peek(CONTEXT)), committed(q)) == (0, [], [None])
    with reading(q.source(CONTEXT)):
        pass
    admin = AdminClient(plain(q))
    admin.create_partitions([NewPartitions(q.name, 2)])[q.name].result(30)
    eventually(lambda: len(admin.list_topics(q.name, 10).topics[q.name].partitions) == 2)
    put(q, [{"value": b"new", "partition": n} for n in (0, 1)])
    with reading(q.source(CONTEXT)) as take:
        assert bodies(take(2)) == [b"new", b"new"]


def test_peek_starts_at_the_group_position_oldest_first_and_changes_nothing(topic):
    q = topic(2)
    now = int(time.time() * 1000)
    put(q, [{"value": body, "partition": n % 2, "timestamp": now + n} for n, body in enumerate(numbers(4500))])
    source = q.source(CONTEXT)
    with reading(source) as take:
        source.ack([delivery for delivery in take(4500) if int(delivery.message.body) < 4])
        eventually(lambda: committed(q, 2) == [2, 2])
        assert [message.body for message in q.peek(CONTEXT)] == numbers(4496, 4)
        assert (q.probe(CONTEXT), committed(q, 2), source.read(1, 1)) == (4496, [2, 2], [])


HOLDER = """
import sys
from bridge.transports.context import TransportContext
from tests.support import make_queue, reading
EXCLUSIVE = TransportContext(exclusive=True)
with reading(make_queue(*sys.argv[1:], options={"session.timeout.ms": 60_000}).source(EXCLUSIVE)) as take:
    print(len(take(3)), flush=True)
    input()
"""


def test_an_exclusive_standby_need_not_wait_for_the_session_of_a_killed_one(kafka, topic):
    q = topic(options={"session.timeout.ms": 60_000})
    put(q, numbers(3))
    command = [sys.executable, "-c", HOLDER, kafka.url, q.name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"3\n"
        holder.send_signal(signal.SIGKILL)
    standby = q.source(EXCLUSIVE)
    with reading(standby) as take:
        stale = take(3, timeout=10)
        assert bodies(stale) == numbers(3)
        with reading(q.source(EXCLUSIVE)) as take_over:
            take_over(3)
            standby.ack(stale)
            assert "another exclusive consumer" in eventually(lambda: raised(standby.check))
    assert committed(q) == [0]


# Connections


def test_a_broker_that_goes_silent_is_down_on_both_sides(kafka, topic, monkeypatch, capfd):
    monkeypatch.setattr(cluster, "PING", 0.2)
    monkeypatch.setattr(cluster, "TIMEOUT", 1.5)
    q, woken = topic(), queue.SimpleQueue()
    with closing(q.source(CONTEXT)) as source, writing(q) as (destination, reports):
        source.open(lambda: woken.put(True))
        with frozen(kafka):
            destination.write([Delivery(Message())])
            assert woken.get(timeout=30)
            assert raised(source.check) == raised(destination.check) == "queues.Q: Kafka gave no answer for 1.5 s"
            assert type(eventually(lambda: reports)[0][1]) is Unconfirmed
    assert hand_over(q.destination(CONTEXT), [Message()]) == [Done.DELIVERED]
    assert capfd.readouterr().err == ""


def secure(kafka, name, port, login="", **keys):
    keys = {"tls": {"ca_file": certificates().ca}, **keys}
    return make_queue(f"kafka://{login}{kafka.host}:{port}", name, **keys)


@pytest.mark.parametrize("mechanism", [None, "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_tls_and_sasl(kafka, topic, mechanism):
    files, name = certificates(), topic().name
    if mechanism is None:
        tls = {"ca_file": files.ca, "cert_file": files.client_cert, "key_file": files.client_key}
        q = secure(kafka, name, kafka.tls_port, tls=tls)
    elif mechanism == "PLAIN":
        q = secure(kafka, name, kafka.sasl_port, f"{kafka.user}:{kafka.password}@", sasl={"mechanism": mechanism})
    else:
        sasl = {"mechanism": mechanism, "username": kafka.user, "password": kafka.password}
        q = secure(kafka, name, kafka.sasl_port, sasl=sasl)
    with reading(q.source(CONTEXT)) as take:
        assert hand_over(q.destination(CONTEXT), [Message(b"x")]) == [Done.DELIVERED]
        assert bodies(take(1)) == [b"x"]


def test_failures_to_connect_name_their_cause(kafka, name, capfd):
    wrong = f"{kafka.user}:not-the-password@"
    cases = [
        (make_queue(f"kafka://{kafka.host}:{free_port()}", name), "is unreachable: .*Connection refused"),
        (make_queue(f"kafka://{kafka.host}:{kafka.tls_port}", name), "needs tls or sasl"),
        (secure(kafka, name, kafka.tls_port, tls={"ca_file": certificates().other_ca}), "certificate verify failed"),
        (secure(kafka, name, kafka.sasl_port, wrong, sasl={"mechanism": "PLAIN"}), "refused the login"),
        (secure(kafka, name, kafka.sasl_port, wrong, sasl={"mechanism": "SCRAM-SHA-512"}), "refused the login"),
    ]
    for q, cause in cases:
        for side in (q.source(CONTEXT), q.destination(CONTEXT)):
            with closing(side), pytest.raises(Down, match=rf"\Aqueues\.Q: .*{cause}.*\Z") as error:
                side.open(lambda *_: None)
            assert "not-the-password" not in str(error.value)
    with pytest.raises(ConfigError, match=r"queues\.Q\.tls\.ca_file"):
        secure(kafka, name, kafka.tls_port, tls={"ca_file": "missing.pem"}).probe(CONTEXT)
    assert capfd.readouterr() == ("", "")
