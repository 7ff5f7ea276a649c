"""Looks at a topic from its group's position, without joining the group or committing."""

import heapq
from collections.abc import Iterator

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition
from confluent_kafka import Message as Record

from bridge.message import Message
from bridge.transports.context import TransportContext
from bridge.transports.kafka.client import build, code
from bridge.transports.kafka.cluster import TIMEOUT, Cluster, OffsetRange, connected
from bridge.transports.kafka.locator import Locator
from bridge.transports.kafka.mapping import RecordDecoder
from bridge.transports.kafka.member import READING
from bridge.transports.kafka.settings import KafkaSettings

_CHUNK, _CHUNK_BYTES = 2000, 2**20  # held for each partition


def _unread(locator: Locator, cluster: Cluster) -> dict[int, OffsetRange]:
    topic = cluster.topic(locator.queue.name)
    return {n: state.unread for n, state in locator.locate(cluster, topic).items()} if topic else {}


def probe(queue: KafkaSettings, context: TransportContext) -> int | None:
    with connected(queue, context) as cluster:
        try:
            return sum(unread.end - unread.start for unread in _unread(Locator(queue, context), cluster).values())
        except KafkaException as error:
            if code(error) != KafkaError.GROUP_AUTHORIZATION_FAILED:
                raise
            return None  # a user who only writes has no group


def peek(queue: KafkaSettings, context: TransportContext) -> Iterator[Message]:
    with connected(queue, context) as cluster:
        ranges = _unread(Locator(queue, context), cluster)
        decoder = RecordDecoder(queue.label, cluster.id, queue.name)
        brief = {"group.id": queue.group, "fetch.wait.max.ms": 10, "queued.min.messages": _CHUNK}
        with build(Consumer, queue, READING | brief) as consumer:
            partitions = (_read(consumer, queue.name, n, unread) for n, unread in ranges.items())
            for record in heapq.merge(*partitions, key=lambda record: record.timestamp()[1]):
                yield decoder.deliveries([record])[0].message


def _read(consumer: Consumer, topic: str, partition: int, unread: OffsetRange) -> Iterator[Record]:
    """Reads a chunk at a time, so that the partitions can take turns with one consumer."""
    start, end = unread
    while start < end:
        consumer.assign([TopicPartition(topic, partition, start)])
        chunk: list[Record] = []
        size = 0
        while start < end and len(chunk) < _CHUNK and size < _CHUNK_BYTES:
            if (record := consumer.poll(TIMEOUT)) is None:
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT, f"partition {partition} gave no answer"))
            if (error := record.error()) is None:
                chunk.append(record)
                start, size = (record.offset() or 0) + 1, size + len(record)
            elif error.code() == KafkaError._PARTITION_EOF:
                start = end
            else:
                raise KafkaException(error)
        consumer.unassign()
        yield from chunk
