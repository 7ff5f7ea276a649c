"""The oldest Kafka that we claim, and the last one that we refuse to read. The other tests run on the newest."""

import pytest

from bridge.contracts import Done
from bridge.message import Message
from tests.brokers.kafka import OldKafka
from tests.support import hand_over, make_queue
from tests.transports import test_kafka_reader as reader
from tests.transports import test_kafka_resets as resets
from tests.transports.test_kafka import CONTEXT, bodies

pytestmark = pytest.mark.versions


@pytest.fixture(scope="module")
def kafka():
    with OldKafka("2.8.2") as broker:
        yield broker


topic = resets.topic
test_resets = resets.test_a_reset_delivers_again_and_each_group_has_its_own_copy
test_what_kafka_forgets = resets.test_reading_goes_on_where_it_stopped_whatever_kafka_forgets
test_a_running_rule = resets.test_a_running_rule_follows_a_seek_and_a_recreated_topic
test_a_copy_without_the_store = resets.test_a_copy_between_topics_needs_no_store_once_it_runs
test_transactions = reader.test_deleted_records_are_counted_once_and_transaction_gaps_are_not
test_compaction = reader.test_what_compaction_removes_is_not_skipped
test_truncation = reader.test_a_log_that_is_shorter_than_the_position_is_read_again_from_its_end


def test_check_finds_nothing_wrong(site, topic):
    site.configure(resets.table("IN", topic()) + resets.table("OUT", topic("-copy")) + '[rules.r]\nfrom="IN"\nto="OUT"')
    assert "topic" not in site.cli("check", "--connect").stderr


def test_a_release_without_topic_ids_is_refused_as_a_source(site, name):
    with OldKafka("2.7.2") as broker:
        broker.create_topic(name)
        q = make_queue(broker.url, name)
        assert hand_over(q.destination(CONTEXT), [Message(b"x")]) == [Done.DELIVERED]
        site.configure(resets.copy("Q", q))
        assert "from 2.8 on" in site.cli("check", "--connect", status=1).stderr
        assert bodies(reader.read(make_queue(broker.url, name, require_topic_id=False), site.folder)) == [b"x"]
