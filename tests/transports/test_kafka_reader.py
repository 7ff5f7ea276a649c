"""A Kafka source with a store, driven without the engine."""

import shutil
import time
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from confluent_kafka import Consumer, Producer
from confluent_kafka.admin import AdminClient, NewPartitions

from bridge.common.secrets import Url
from bridge.errors import BridgeError, ConfigError
from bridge.store import schema
from bridge.store.database import Database
from bridge.store.positions import Position, Reader
from bridge.transports.kafka.cluster import OffsetRange, connected
from bridge.transports.kafka.partition import Partition
from bridge.transports.kafka.seek import seek
from tests.support import eventually, make_queue, reading
from tests.transports.kafka_admin import commit_of, delete_group, delete_records, recreate, set_offset
from tests.transports.test_kafka import CONTEXT, bodies, committed, numbers, plain, put, raised

QUICK = {"fetch.wait.max.ms": 20, "heartbeat.interval.ms": 100}


@pytest.fixture
def topic(kafka, name):
    def create(partitions=1, **keys):
        kafka.create_topic(name, partitions)
        return make_queue(kafka.url, name, options=QUICK, **keys)

    return create


def open_store(folder):
    return closing(Database(Url("sqlite:///bridge.db", folder, "store.url")))


def context_of(store, rule="rule"):
    return replace(CONTEXT, databases=SimpleNamespace(store=store), rule=rule)


def read(q, folder):
    """Runs a source on the store in this folder until it is drained, and returns what it gave."""
    with open_store(folder) as store:
        source, taken = q.source(context_of(store)), []

        def is_drained():
            deliveries = source.read(1000, 2**20)
            taken.extend(deliveries)
            source.ack(deliveries)
            return not deliveries and source.drained()

        with reading(source):
            eventually(is_drained)
    return taken


def skipped(folder):
    with open_store(folder) as store, store.connect() as connection:
        return connection.scalars(sa.select(schema.alerts.c.total)).all()


def keys(deliveries):
    return {delivery.key for delivery in deliveries}


def test_each_reset_gives_new_keys_and_a_forward_one_raises_no_alert(topic, tmp_path):
    q = topic()
    put(q, numbers(4))
    seen = keys(read(q, tmp_path))
    for _ in range(2):
        set_offset(q, 1)
        again = read(q, tmp_path)
        assert bodies(again) == numbers(3, 1)
        assert seen.isdisjoint(keys(again))
        seen |= keys(again)
    set_offset(q, 3, commit_of(q).metadata)  # a tool that keeps the metadata
    assert bodies(read(q, tmp_path)) == [b"3"]

    put(q, numbers(4, 4))
    delete_records(q, 6)
    set_offset(q, 7)
    assert bodies(read(q, tmp_path)) == [b"7"]
    set_offset(q, 0)
    assert bodies(read(q, tmp_path)) == [b"6", b"7"]
    assert skipped(tmp_path) == []

    put(q, [b"passed over"])
    set_offset(q, 9)
    assert read(q, tmp_path) == []
    delete_group(q)
    assert read(q, tmp_path) == []


def test_a_restored_store_gets_its_records_again_and_a_new_store_does_not(topic, tmp_path):
    q, live = topic(), tmp_path / "live"
    live.mkdir()
    with open_store(live) as store:
        store.prepare()
    shutil.copytree(live, tmp_path / "before-the-rule")
    put(q, numbers(3))
    read(q, live)
    shutil.copytree(live, tmp_path / "backup")
    put(q, numbers(3, 3))
    lost = read(q, live)

    again = read(q, tmp_path / "backup")
    assert (bodies(again), keys(again)) == (numbers(3, 3), keys(lost))
    assert bodies(read(q, tmp_path / "before-the-rule")) == numbers(6)
    put(q, [b"new"])
    assert bodies(read(q, tmp_path)) == [b"new"]


def test_a_store_that_is_restored_under_a_running_source_is_noticed(topic, tmp_path):
    q = topic()
    put(q, numbers(3))
    with open_store(tmp_path) as store:
        source = q.source(context_of(store))
        with reading(source) as take:
            source.ack(take(3))
            eventually(lambda: '"revision":2' in commit_of(q).metadata)
            with store.write() as connection:
                connection.exec_driver_sql("UPDATE bridge_positions SET next_offset = 0, revision = 1")
            assert "restored" in eventually(lambda: raised(source.check))
    assert bodies(read(q, tmp_path)) == numbers(3)


def test_latest_skips_nothing_in_partitions_that_were_never_read(kafka, topic, tmp_path, name):
    awaited = make_queue(kafka.url, name, options=QUICK, start="latest")
    assert read(awaited, tmp_path) == []
    q = topic(2, start="latest")
    put(q, [{"value": b"first", "partition": 0}])
    assert bodies(read(q, tmp_path)) == [b"first"]

    delete_group(q)
    admin = AdminClient(plain(q))
    admin.create_partitions([NewPartitions(q.name, 3)])[q.name].result(30)
    eventually(lambda: len(admin.list_topics(q.name, 10).topics[q.name].partitions) == 3)
    put(q, [{"value": b"%d" % n, "partition": n} for n in range(3)])
    assert sorted(bodies(read(q, tmp_path))) == numbers(3)


def test_deleted_records_are_counted_once_and_transaction_gaps_are_not(topic, tmp_path):
    q = topic()
    producer = Producer(plain(q, **{"transactional.id": q.name}))
    producer.init_transactions(30)
    for body, end in ((b"aborted", producer.abort_transaction), (b"kept", producer.commit_transaction)):
        producer.begin_transaction()
        producer.produce(q.name, body)
        producer.flush(30)
        end(30)
    eventually(lambda: q.probe(CONTEXT) == 4)
    assert bodies(read(q, tmp_path)) == [b"kept"]
    delete_records(q, 4)
    assert (read(q, tmp_path), skipped(tmp_path)) == ([], [])

    put(q, numbers(5))
    delete_records(q, 9)
    assert (read(q, tmp_path), skipped(tmp_path)) == ([], [5])
    delete_group(q)
    assert (read(q, tmp_path), skipped(tmp_path)) == ([], [5])


def test_neither_a_reset_nor_a_seek_hides_records_that_were_deleted_unread(topic, tmp_path):
    q = topic()
    put(q, numbers(2))
    read(q, tmp_path)
    put(q, numbers(5, 2))
    set_offset(q, 3)
    delete_records(q, 6)
    assert (bodies(read(q, tmp_path)), skipped(tmp_path)) == ([b"6"], [3])

    put(q, numbers(3, 7))
    delete_records(q, 9)
    with open_store(tmp_path) as store:
        seek(q, context_of(store), "earliest", 30)
    assert (bodies(read(q, tmp_path)), skipped(tmp_path)) == ([b"9"], [5])


def test_a_log_that_is_shorter_than_the_position_is_read_again_from_its_end(topic, tmp_path):
    q = topic()
    put(q, numbers(3))
    first = read(q, tmp_path)
    # As if three more records had been read, and a new leader had then cut them off.
    set_offset(q, 6, commit_of(q).metadata.replace('"offset":3', '"offset":6'))
    assert (read(q, tmp_path), committed(q)) == ([], [3])
    put(q, [b"new"])
    (new,) = read(q, tmp_path)
    assert new.message.body == b"new"
    assert new.key[:14] != first[0].key[:14]  # so no receipt for the lost record at its offset can hide it


def test_seek_moves_a_stopped_rule_and_peek_agrees(site, topic):
    q = topic()
    now = int(time.time())
    put(q, [{"value": body, "timestamp": (now - 3600 * (3 - n)) * 1000} for n, body in enumerate(numbers(3))])
    site.configure(
        f"""
        [queues.IN]
        url = "{q.url}"
        name = "{q.name}"
        [queues.OUT]
        [rules.copy]
        from = "IN"
        to = "OUT"
        [rules.other]
        from = "OUT"
        task = "dump"
        """
    )
    with site.api() as bridge:
        for to, first in (("latest", 3), ("150m", 1), (datetime.fromtimestamp(now - 3600, UTC), 2), ("1s", 3)):
            assert bridge.seek("copy", to).partitions[0]["after"] == first
            assert [message.body for message in bridge.peek("IN")] == numbers(3 - first, first)
        with pytest.raises(ConfigError, match="give earliest, latest, a time"):
            bridge.seek("copy", "soon")
        with pytest.raises(ConfigError, match="does not read Kafka"):
            bridge.seek("other", "latest")
        set_offset(q, 2)
        bridge.seek("copy", "earliest")
    delete_group(q)
    assert bodies(read(q, site.folder)) == numbers(3)


def test_seek_refuses_while_another_program_reads_in_the_group(site, topic):
    q = topic()
    put(q, numbers(2))
    site.configure(f'[rules.copy]\nfrom = {{ url = "{q.url}", name = "{q.name}" }}\ntask = "dump"\n')
    with Consumer(plain(q, **{"group.id": q.group, "auto.offset.reset": "earliest"})) as other, site.api() as bridge:
        other.subscribe([q.name])
        other.commit(other.poll(30), asynchronous=False)
        with pytest.raises(BridgeError, match="another program"):
            bridge.seek("copy", "latest")


def test_without_the_store_a_group_with_no_commit_waits(topic, tmp_path):
    q = topic(start="latest")
    with open_store(tmp_path / "missing") as store, closing(q.source(context_of(store))) as source:
        assert "only the store can tell" in raised(lambda: source.open(lambda: None))


def test_records_that_were_unread_when_their_topic_was_deleted_raise_the_alert(kafka, topic, tmp_path):
    q = topic()
    put(q, numbers(5))
    with open_store(tmp_path) as store:
        source = q.source(context_of(store))
        with reading(source) as take:
            source.ack(take(2))
            assert source.backlog() == 3
            recreate(kafka, q)
            put(q, numbers(6))
            assert "deleted" in eventually(lambda: raised(source.check))
        with reading(source) as take:
            assert bodies(take(6)) == numbers(6)
    assert skipped(tmp_path) == [3]


def test_a_deleted_topic_raises_the_alert_before_it_is_made_again(topic, tmp_path):
    q = topic()
    put(q, numbers(5))
    with open_store(tmp_path) as store:
        source = q.source(context_of(store))
        with reading(source) as take:
            source.ack(take(2))
            admin = AdminClient(plain(q))
            admin.delete_topics([q.name])[q.name].result(30)
            assert "deleted" in eventually(lambda: raised(source.check))
        assert skipped(tmp_path) == [3]
        with reading(source):
            assert skipped(tmp_path) == [3]


@pytest.mark.parametrize(("offset", "assigned_at", "lost"), [(2, 5, 3), (5, 5, 0), (9, 9, 0), (12, 9, 0)])
def test_a_partition_is_never_assigned_outside_its_log(offset, assigned_at, lost):
    partition = Partition(Reader("cluster", "group", "topic", "id"), 0, Position(offset, leader_epoch=0), None)
    partition.fit_into(OffsetRange(5, 9))
    assert (partition.assign_at, partition.position().skipped) == (assigned_at, lost)
    assert partition.next_offset == offset + lost


def test_two_rules_cannot_share_a_group_by_spelling_the_cluster_differently(topic, tmp_path):
    q = topic()
    respelt = make_queue(str(q.url).replace("127.0.0.1", "localhost"), q.name)
    with open_store(tmp_path) as store, reading(q.source(context_of(store, "one"))):
        second = respelt.source(context_of(store, "two"))
        assert "rules one and two would compete" in raised(lambda: second.open(lambda: None))


def test_another_cluster_behind_the_url_is_read_from_its_beginning(topic, tmp_path):
    q = topic(start="latest")
    put(q, numbers(2))
    assert read(q, tmp_path) == []
    delete_group(q)
    with open_store(tmp_path) as store, store.write() as connection:
        connection.exec_driver_sql("UPDATE bridge_positions SET cluster = 'the one before', topic_id = 'its topic'")
    assert bodies(read(q, tmp_path)) == numbers(2)


@pytest.mark.versions  # the broker compacts only every 15 seconds
def test_what_compaction_removes_is_not_skipped(kafka, name, tmp_path):
    kafka.create_topic(name, config={"cleanup.policy": "compact", "segment.ms": 50, "min.cleanable.dirty.ratio": 0})
    q = make_queue(kafka.url, name, options=QUICK)
    put(q, [{"key": b"k", "value": b"first"}])
    assert bodies(read(q, tmp_path)) == [b"first"]
    put(q, [{"key": b"k", "value": body} for body in numbers(50)])

    def is_compacted():
        put(q, [{"key": b"k", "value": b"last"}])
        return next(q.peek(CONTEXT)).body == b"last"

    eventually(is_compacted, 90)
    assert (set(bodies(read(q, tmp_path))), skipped(tmp_path)) == ({b"last"}, [])


def test_a_running_source_reconnects_when_another_cluster_answers(topic):
    q = topic()
    source = q.source(CONTEXT)
    with reading(source), connected(q, CONTEXT) as cluster:
        cluster.id = "the one before"
        assert "another cluster" in eventually(lambda: raised(source.check))
