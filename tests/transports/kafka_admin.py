"""What an operator does to a topic and its group, with the plain client."""

from confluent_kafka import Consumer, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient

from tests.support import eventually
from tests.transports.test_kafka import plain


def _passes(call):
    try:
        call()
    except KafkaException:
        return False
    return True


def commit_of(q, partition=0):
    with Consumer(plain(q, **{"group.id": q.group})) as consumer:
        return consumer.committed([TopicPartition(q.name, partition)], 30)[0]


def set_offset(q, offset, metadata="", partition=0):
    """As kafka-consumer-groups --reset-offsets does. Kafka allows it only once the group is empty."""
    with Consumer(plain(q, **{"group.id": q.group})) as consumer:
        offsets = [TopicPartition(q.name, partition, offset, metadata)]
        eventually(lambda: _passes(lambda: consumer.commit(offsets=offsets, asynchronous=False)), 60)


def delete_group(q):
    """Kafka does the same to a group that stays empty for longer than offsets.retention.minutes."""
    admin = AdminClient(plain(q))
    eventually(lambda: _passes(lambda: admin.delete_consumer_groups([q.group])[q.group].result(30)), 60)


def delete_records(q, before, partition=0):
    """Moves the start of the log, as retention does."""
    admin = AdminClient(plain(q))
    (deleting,) = admin.delete_records([TopicPartition(q.name, partition, before)]).values()
    deleting.result(30)


def recreate(kafka, q, partitions=1):
    admin = AdminClient(plain(q))
    admin.delete_topics([q.name])[q.name].result(30)
    eventually(lambda: _passes(lambda: kafka.create_topic(q.name, partitions)))
