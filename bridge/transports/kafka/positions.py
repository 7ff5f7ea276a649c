"""Reads a group's positions through a consumer that never joins it.

The admin client has a call for this, but librdkafka crashes the process when the answer is "not the coordinator".
"""

import threading
import time

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from bridge.transports.kafka.client import build, code
from bridge.transports.kafka.settings import KafkaQueue

_SETTINGS = {"enable.auto.commit": False, "isolation.level": "read_uncommitted"}
_PASSING = (KafkaError._TIMED_OUT, KafkaError._WAIT_COORD, KafkaError.NOT_COORDINATOR)


class Positions:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # the driver lets one thread at a time into a consumer
        self._consumer: Consumer | None = None
        self._used_at = 0.0

    def read(self, queue: KafkaQueue, partitions: list[int], timeout: float) -> list[TopicPartition]:
        """Raises KafkaException."""
        wanted = [TopicPartition(queue.name, number) for number in partitions]
        with self._lock:
            self._used_at, wait = time.monotonic(), 0.5
            if self._consumer is None:
                self._consumer = build(Consumer, queue, _SETTINGS | {"group.id": queue.group})
            while True:
                left = self._used_at + timeout - time.monotonic()
                try:
                    return self._consumer.committed(wanted, max(0.1, min(wait, left)))
                except KafkaException as error:
                    if code(error) not in _PASSING or left <= wait:
                        raise
                    wait *= 2
                finally:
                    _raise_refusal(self._consumer)

    def close(self, *, if_idle_for: float = 0) -> None:
        if time.monotonic() - self._used_at >= if_idle_for:
            with self._lock:
                consumer, self._consumer = self._consumer, None
            if consumer is not None:
                consumer.close()


def _raise_refusal(consumer: Consumer) -> None:
    """A refused group shows only among the consumer's events, which must be read in any case."""
    while (event := consumer.poll(0)) is not None:
        if (error := event.error()) and error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
            raise KafkaException(error)
