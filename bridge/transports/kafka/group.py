"""Reads and sets a group's commits through a consumer that never joins it.

The admin client has calls for this, but librdkafka crashes the process when the answer is "not the coordinator".
"""

import threading
import time

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from bridge.transports.kafka.client import build, code
from bridge.transports.kafka.settings import KafkaSettings

# A commit waits for the group's coordinator for as long as a session lasts.
_SETTINGS = {"enable.auto.commit": False, "isolation.level": "read_uncommitted", "session.timeout.ms": 9000}
_TRANSIENT = (KafkaError._TIMED_OUT, KafkaError._WAIT_COORD, KafkaError.NOT_COORDINATOR)


class GroupOffsets:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # the driver lets one thread at a time into a consumer
        self._consumer: Consumer | None = None
        self._used_at = 0.0

    def read(self, queue: KafkaSettings, partitions: list[int], timeout: float) -> list[TopicPartition]:
        """Raises KafkaException."""
        wanted = [TopicPartition(queue.name, number) for number in partitions]
        with self._lock:
            self._used_at, wait = time.monotonic(), 0.5
            consumer = self._get_consumer(queue)
            while True:
                left = self._used_at + timeout - time.monotonic()
                try:
                    return consumer.committed(wanted, max(0.1, min(wait, left)))
                except KafkaException as error:
                    if code(error) not in _TRANSIENT or left <= wait:
                        raise
                    wait *= 2
                finally:
                    _raise_refusal(consumer)

    def write(self, queue: KafkaSettings, offsets: list[TopicPartition]) -> list[TopicPartition]:
        """For a group that has no members. Raises KafkaException."""
        with self._lock:
            return self._get_consumer(queue).commit(offsets=offsets, asynchronous=False)

    def _get_consumer(self, queue: KafkaSettings) -> Consumer:
        if self._consumer is None:
            self._consumer = build(Consumer, queue, _SETTINGS | {"group.id": queue.group})
        return self._consumer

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
