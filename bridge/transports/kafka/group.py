"""Reads and sets a group's commits through a consumer that never joins it.

The admin client has calls for this, but librdkafka crashes the process when the answer is "not the coordinator".
"""

import threading
import time
from functools import partial

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from bridge.transports.kafka.client import build, checked, code
from bridge.transports.kafka.settings import KafkaSettings

# A commit waits for the group's coordinator for as long as a session lasts.
_SETTINGS = {"enable.auto.commit": False, "isolation.level": "read_uncommitted", "session.timeout.ms": 9000}
_TRANSIENT = (KafkaError._TIMED_OUT, KafkaError._WAIT_COORD, KafkaError.NOT_COORDINATOR)
_HAS_MEMBERS = (KafkaError.UNKNOWN_MEMBER_ID, KafkaError.ILLEGAL_GENERATION, KafkaError.REBALANCE_IN_PROGRESS)


class GroupOffsets:
    """The methods raise KafkaException."""

    def __init__(self, queue: KafkaSettings) -> None:
        self._build = partial(build, Consumer, queue, _SETTINGS | {"group.id": queue.group})
        self._lock = threading.Lock()  # the driver lets one thread at a time into a consumer
        self._consumer: Consumer | None = None
        self._used_at = 0.0

    def committed(self, topic: str, partitions: list[int], timeout: float) -> dict[int, TopicPartition]:
        """The commits of those partitions that have one."""
        wanted = [TopicPartition(topic, number) for number in partitions]
        with self._lock:
            self._used_at, wait = time.monotonic(), 0.5
            consumer = self._consumer = self._consumer or self._build()
            while True:
                left = self._used_at + timeout - time.monotonic()
                try:
                    answer = consumer.committed(wanted, max(0.1, min(wait, left)))
                    break
                except KafkaException as error:
                    if code(error) not in _TRANSIENT or left <= wait:
                        raise
                    wait *= 2
                finally:
                    _raise_refusal(consumer)
        return {found.partition: found for found in checked(answer) if found.offset >= 0}

    def commit(self, offsets: list[TopicPartition]) -> bool:
        """False if the group has members, since Kafka then takes commits only from them."""
        try:
            with self._lock:
                self._consumer = self._consumer or self._build()
                checked(self._consumer.commit(offsets=offsets, asynchronous=False))
        except KafkaException as error:
            if code(error) not in _HAS_MEMBERS:
                raise
            return False
        return True

    def close(self, *, if_idle_for: float = 0) -> None:
        if time.monotonic() - self._used_at >= if_idle_for:
            with self._lock:
                consumer, self._consumer = self._consumer, None
            if consumer is not None:
                consumer.close()


def _raise_refusal(consumer: Consumer) -> None:
    """A missing right to the group shows only among the consumer's events, which pile up unless they are read."""
    while (event := consumer.poll(0)) is not None:
        if (error := event.error()) and error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
            raise KafkaException(error)
