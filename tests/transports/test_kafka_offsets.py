"""Receipts for offsets and the position of one partition, without a broker."""

import uuid
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bridge.common.secrets import Url
from bridge.contracts import Delivery, digest
from bridge.message import Message
from bridge.store import enqueue
from bridge.store.database import Database
from bridge.store.positions import Position, Reader
from bridge.transports.kafka.cluster import OffsetRange
from bridge.transports.kafka.partition import Partition
from bridge.transports.kafka.resume import commit_for, metadata_of

READER = Reader("cluster", "group", "topic", "id")
CUT = "Partition log truncation detected at offset 9 (leader epoch 0): broker end offset is {} (offset leader epoch 0)"
offsets = st.sampled_from([0, 1, 7, 8, 255, 256, 4095, 4096, 4097, 2**40])


@pytest.fixture
def store(store_url, tmp_path):
    with closing(Database(Url(store_url, tmp_path, "store.url"))) as database:
        yield database


def key_of(offset, leader_epoch=0, reader=READER):
    return Partition(reader, 0, Position(0), None).take([offset], leader_epoch)[1][0]


def test_each_offset_is_new_once_for_each_destination_in_any_order(store):
    @settings(max_examples=25)
    @given(st.lists(st.tuples(st.sampled_from("ab"), st.lists(offsets | st.sampled_from(["x", "y", None])))))
    def run(batches):
        seen, scope = set(), uuid.uuid4().hex
        for queue, batch in batches:
            keys = [key_of(n) if isinstance(n, int) else n and n.encode() * 16 for n in batch]
            expected = []
            for n in batch:
                expected.append(n is None or (queue, n) not in seen)
                seen.add((queue, n))
            with store.transaction() as connection:
                receipts = [key and enqueue.receipt_key(scope + queue, key) for key in keys]
                assert enqueue.first_times(connection, receipts, 60) == expected

    run()


def test_only_a_receipt_of_the_first_release_hides_a_record_from_every_reader(store):
    old, new = (Delivery(Message(), former_identity=name) for name in ("old", "new"))
    former = [enqueue.receipt_key("Q", digest(delivery.former_identity, delivery.message)) for delivery in (old, new)]
    with store.transaction() as connection:
        enqueue.first_times(connection, former[:1], 60)
        for _reader in range(2):
            assert enqueue.without_former(connection, "Q", [old, new], [True, True], 60) == [False, True]
        assert enqueue.first_times(connection, former[1:], 60) == [False]  # a retry that the release left behind


def test_a_record_that_replaces_one_that_was_cut_off_has_another_key():
    other = READER._replace(consumer_group="other")
    assert len({key_of(5), key_of(5, leader_epoch=1), key_of(5, reader=other)}) == 3


@given(st.permutations(range(6)), st.sampled_from([1, 2, 3, 6]))
def test_the_position_never_passes_an_unsettled_record(order, length):
    partition = Partition(READER, 0, Position(0), None)
    runs = [partition.take([n * 2 for n in range(at, at + length)], 0)[0] for at in range(0, 6, length)]
    for count, at in enumerate(order, 1):
        partition.settle(runs[at // length], [at * 2])
        position = partition.position()
        first_open = min(order[count:], default=6)
        assert position.offset == max(0, first_open * 2 - 1)
        assert metadata_of(commit_for(READER, 0, position)).position == position


@pytest.mark.parametrize(("cut", "is_lost"), [(7, False), (5, True)])
def test_a_new_leader_within_transaction_markers_has_lost_no_record(cut, is_lost):
    partition = Partition(READER, 0, Position(0), None)
    partition.settle(partition.take([6], 0)[0], [6])
    partition.reach_end(9)
    partition.out_of_range = CUT.format(cut)
    partition.fit_into(OffsetRange(0, 20))
    position = partition.position()
    assert (position.offset, position.reset_at > 0, position.skipped) == (cut, is_lost, 0)
