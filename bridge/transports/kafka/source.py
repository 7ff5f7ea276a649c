"""Reads a topic through its consumer group."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from confluent_kafka import KafkaException

from bridge.contracts import Delivery, Down, Source
from bridge.transports.kafka.cluster import PING, as_down, connected
from bridge.transports.kafka.member import Member
from bridge.transports.kafka.settings import KafkaQueue

BLIND = 30.0  # seconds with neither records nor offsets that make an outage, even if some broker answers


class KafkaSource(Source):
    def __init__(self, queue: KafkaQueue, exclusive: bool) -> None:
        self._queue = queue
        self._exclusive = exclusive
        self._held = ExitStack()

    def open(self, wake: Callable[[], None]) -> None:
        queue = self._queue
        with ExitStack() as held, as_down(queue):
            self._cluster = cluster = held.enter_context(connected(queue))
            partitions = cluster.partitions(queue.name)
            if partitions and queue.start == "latest" and not cluster.committed(queue, partitions):
                # Committed at once, or each restart before the first record would skip to a newer end.
                cluster.skip_to_end(queue, partitions)
            self._member = Member(queue, cluster, self._exclusive, wake)
            held.callback(self._member.leave)
            self._seen = time.monotonic()
            self._held = held.pop_all()

    def take(self, count: int, size: int) -> list[Delivery]:
        if fault := self._member.fault:
            raise Down(f"{self._queue.key}: {fault}")
        if deliveries := self._member.take(count, size):
            self._seen = time.monotonic()
        return deliveries

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        self._member.ack(deliveries)

    def close(self) -> None:
        self._held.close()

    def drained(self) -> bool:
        with as_down(self._queue):
            return self._lag(5.0) == 0

    def backlog(self) -> int | None:
        with as_down(self._queue):
            try:
                return self._lag(PING)
            except KafkaException:
                if time.monotonic() - self._seen > BLIND:
                    raise
                return None

    def _lag(self, timeout: float) -> int:
        spans = self._cluster.unread(self._queue, self._member.positions(), timeout)
        self._seen = time.monotonic()
        return sum(span.end - span.start for span in spans.values())
