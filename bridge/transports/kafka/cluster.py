"""What is asked of a cluster besides records: whether it answers, its topics, and a group's positions."""

import threading
import time
from collections.abc import Hashable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, OffsetSpec, ResourceType  # type: ignore[attr-defined]

from bridge.contracts import Down
from bridge.transports.kafka.client import build, code, explain
from bridge.transports.kafka.positions import Positions
from bridge.transports.kafka.settings import KafkaQueue
from bridge.transports.shared import Shared

PATIENCE = 9.0  # seconds of silence that make an outage
PING = 2.0  # seconds between signs of life, and the wait for each
_NO_TOPIC = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError.LEADER_NOT_AVAILABLE)
_FIRST, _END = OffsetSpec.earliest(), OffsetSpec.latest()  # type: ignore[no-untyped-call]


class Span(NamedTuple):
    """The offsets of a partition that a group has yet to read."""

    start: int
    end: int


class Cluster:
    """One for all queues with the same connection settings. librdkafka retries for ever in silence, so this asks."""

    def __init__(self, queue: KafkaQueue) -> None:
        self.fault: str | None = None
        self._cause: KafkaError | None = None
        self._all_down = False
        self._closing = threading.Event()
        self._positions: dict[str, Positions] = {}  # by group
        self._admin = build(AdminClient, queue, {"error_cb": self._on_error, "allow.auto.create.topics": False})
        try:
            self.id = self._connect()
        except BaseException:
            self._destroy()
            raise
        threading.Thread(target=self._watch, args=(queue.name,), name="kafka-watch", daemon=True).start()

    def is_broken(self) -> bool:
        return self.fault is not None

    def close(self) -> None:
        self._closing.set()

    def _destroy(self) -> None:
        for positions in list(self._positions.values()):
            positions.close()
        del self._admin  # the client ends with its last reference, and its callback to us makes a cycle

    def _on_error(self, error: KafkaError) -> None:
        if error.code() == KafkaError._ALL_BROKERS_DOWN:
            self._all_down = True
        elif self._cause is None or self._cause.code() not in (KafkaError._AUTHENTICATION, KafkaError._SSL):
            self._cause = error

    def _connect(self) -> str:
        deadline = time.monotonic() + PATIENCE
        while not self._all_down and time.monotonic() < deadline:
            try:
                return self._admin.cluster_id(0.05)
            except KafkaException:
                self._admin.poll(0)
        raise Down(self._diagnose())

    def _watch(self, topic: str) -> None:
        """Any topic will do for a sign of life, and a refusal is one too."""
        heard = time.monotonic()
        while not self._closing.wait(PING):
            for positions in list(self._positions.values()):
                positions.close(if_idle_for=60)
            self._admin.poll(0)
            try:
                self._admin.list_topics(topic, PING)
                heard, self._cause, self._all_down = time.monotonic(), None, False
            except KafkaException:
                self._admin.poll(0)
                if self._all_down or time.monotonic() - heard > PATIENCE:
                    self.fault = self.fault or self._diagnose()
        self._destroy()

    def _diagnose(self) -> str:
        if self._cause is None and self._all_down:
            return "Kafka closed the connection: it is stopping, or this port needs tls or sasl"
        if self._cause is None:
            return f"Kafka gave no answer for {PATIENCE:g} s"
        headline = {KafkaError._AUTHENTICATION: "Kafka refused the login", KafkaError._SSL: "TLS with Kafka failed"}
        return f"{headline.get(self._cause.code(), 'Kafka is unreachable')}: {explain(self._cause)}"

    # The methods below raise KafkaException.

    def partitions(self, topic: str, timeout: float = PATIENCE) -> list[int]:
        """Empty if the topic does not exist."""
        found = self._admin.list_topics(topic, timeout).topics[topic]
        if found.error and found.error.code() not in _NO_TOPIC:
            raise KafkaException(found.error)
        return sorted(found.partitions)

    def topic_settings(self, topic: str) -> dict[str, str]:
        """Empty if the user may not see them."""
        resource = ConfigResource(ResourceType.TOPIC, topic)
        try:
            entries = _result(self._admin.describe_configs([resource], request_timeout=PATIENCE))
        except KafkaException as error:
            if code(error) != KafkaError.TOPIC_AUTHORIZATION_FAILED:
                raise
            return {}
        return {name: entry.value for name, entry in entries.items()}

    def committed(self, queue: KafkaQueue, partitions: list[int], timeout: float = PATIENCE) -> dict[int, int]:
        answer = self._positions.setdefault(queue.group, Positions()).read(queue, partitions, timeout)
        return {found.partition: found.offset for found in _checked(answer) if found.offset >= 0}

    def unread(
        self, queue: KafkaQueue, settled: Mapping[int, int] | None = None, timeout: float = PATIENCE
    ) -> dict[int, Span]:
        """For each partition. A running source gives `settled`: its own positions, which may not be committed yet."""
        if not (partitions := self.partitions(queue.name, timeout)):
            return {}
        positions = self.committed(queue, partitions, timeout) | dict(settled or {})
        firsts = self._offsets(queue.name, partitions, _FIRST, timeout)
        ends = self._offsets(queue.name, partitions, _END, timeout)
        if queue.start == "latest" and settled is None and not positions:
            positions = ends
        # A position outside the log sends the consumer back to the log's start.
        return {
            n: Span(positions[n] if firsts[n] <= positions.get(n, -1) <= ends[n] else firsts[n], ends[n])
            for n in partitions
        }

    def skip_to_end(self, queue: KafkaQueue, partitions: list[int]) -> None:
        ends = self._offsets(queue.name, partitions, _END, PATIENCE)
        _checked(self._positions.setdefault(queue.group, Positions()).write(queue, ends))

    def _offsets(self, topic: str, partitions: list[int], which: Any, timeout: float) -> dict[int, int]:
        futures = self._admin.list_offsets(
            {TopicPartition(topic, n): which for n in partitions},
            isolation_level=IsolationLevel.READ_UNCOMMITTED,  # what waits behind an open transaction still waits
            request_timeout=timeout,
        )
        return {partition.partition: future.result().offset for partition, future in futures.items()}


def _result(futures: "Mapping[Any, Future[Any]]") -> Any:
    (future,) = futures.values()
    return future.result()


def _checked(partitions: list[TopicPartition]) -> list[TopicPartition]:
    for partition in partitions:
        if partition.error:
            raise KafkaException(partition.error)
    return partitions


_clusters: Shared[Cluster] = Shared(limit=10_000)


def identity(queue: KafkaQueue) -> Hashable:
    """Equal for queues that can share a client."""
    return frozenset(queue.properties().items())


@contextmanager
def connected(queue: KafkaQueue) -> Iterator[Cluster]:
    key = identity(queue)
    try:
        cluster = _clusters.acquire(key, lambda: Cluster(queue))
    except Down as error:
        raise Down(f"{queue.key}: {error}") from None
    try:
        yield cluster
    finally:
        _clusters.release(key, cluster)


@contextmanager
def as_down(queue: KafkaQueue) -> Iterator[None]:
    try:
        yield
    except KafkaException as error:
        raise Down(f"{queue.key}: topic {queue.name}: {explain(error)}") from None
