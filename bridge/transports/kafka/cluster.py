"""Asks a cluster for all but records: whether it answers, its topics and offsets, and a group's commits."""

import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, OffsetSpec, ResourceType  # type: ignore[attr-defined]

from bridge.errors import Down
from bridge.transports.context import TransportContext
from bridge.transports.kafka.client import ClientThread, build, code, explain
from bridge.transports.kafka.group import GroupOffsets
from bridge.transports.kafka.settings import KafkaSettings
from bridge.transports.kit.connections import SharedConnections

TIMEOUT = 9.0  # seconds of silence that make an outage
PING = 2.0  # seconds between pings, and the wait for each
NO_TOPIC = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError.LEADER_NOT_AVAILABLE)
_SETTINGS_TIMEOUT = 3.0
_FIRST, _END = OffsetSpec.earliest(), OffsetSpec.latest()  # type: ignore[no-untyped-call]


class OffsetRange(NamedTuple):
    """Consecutive offsets of one partition. `end` is the one after the last."""

    start: int
    end: int


class TopicInfo(NamedTuple):
    id: str  # empty if the service has no topic ids
    partitions: list[int]
    replicas: int
    rights: set[str] | None  # what the user may do with it, if that was asked and the service tells


class Cluster(ClientThread):
    """An admin client that all queues with the same connection settings share.

    librdkafka reconnects for ever without telling, so a thread pings the cluster, and sets `fault` in an outage.
    """

    def __init__(self, queue: KafkaSettings) -> None:
        super().__init__()
        self._ping_topic = queue.name  # any topic will do, since even a refusal shows that the cluster answers
        self._cause: KafkaError | None = None
        self._all_down = self._has_controller = False
        self._groups: dict[str, GroupOffsets] = {}
        settings = {"error_cb": self._on_error, "allow.auto.create.topics": False}
        self._client: AdminClient | None = build(AdminClient, queue, settings)
        try:
            self.id = self._connect()
        except BaseException:
            self._destroy()
            raise
        self._start("kafka-watch")

    @property
    def _admin(self) -> AdminClient:
        """A consumer that is slow to leave its group can outlive the connection, and still ask."""
        if (client := self._client) is None:
            raise Down("the connection to Kafka has been closed")
        return client

    def _finish(self) -> None:
        self._closing.wait()
        self._destroy()

    def _destroy(self) -> None:
        for group in list(self._groups.values()):
            group.close()
        self._client = None  # the client ends with its last reference, and its callback to us makes a cycle

    def _on_error(self, error: KafkaError) -> None:
        if error.code() == KafkaError._ALL_BROKERS_DOWN:
            self._all_down = True
        elif self._cause is None or self._cause.code() not in (KafkaError._AUTHENTICATION, KafkaError._SSL):
            self._cause = error

    def _connect(self) -> str:
        deadline = time.monotonic() + TIMEOUT
        while not self._all_down and time.monotonic() < deadline:
            try:
                return self._admin.cluster_id(0.05)
            except KafkaException:
                self._admin.poll(0)
        raise Down(self._diagnose())

    def _run(self) -> None:
        heard = time.monotonic()
        while not self._closing.wait(PING):
            for group in list(self._groups.values()):
                group.close(if_idle_for=60)
            self._admin.poll(0)
            try:
                self.confirm_id(self._ping_topic, PING)
                heard, self._cause, self._all_down = time.monotonic(), None, False
            except KafkaException:
                self._admin.poll(0)
                if self._all_down or time.monotonic() - heard > TIMEOUT:
                    self._fail(self._diagnose())

    def _diagnose(self) -> str:
        if self._cause is None and self._all_down:
            return "Kafka closed the connection: it is stopping, or this port needs tls or sasl"
        if self._cause is None:
            return f"Kafka gave no answer for {TIMEOUT:g} s"
        headline = {KafkaError._AUTHENTICATION: "Kafka refused the login", KafkaError._SSL: "TLS with Kafka failed"}
        return f"{headline.get(self._cause.code(), 'Kafka is unreachable')}: {explain(self._cause)}"

    def group(self, queue: KafkaSettings) -> GroupOffsets:
        return self._groups.setdefault(queue.group, GroupOffsets(queue))

    # The methods below raise KafkaException.

    def confirm_id(self, topic: str, timeout: float = TIMEOUT) -> None:
        """Sets a fault if another cluster answers at the URL, so that every user reconnects and learns its id."""
        if (found := self._admin.list_topics(topic, timeout).cluster_id) and found != self.id:
            self._fail("another cluster has taken this one's place at the URL")

    def partitions(self, topic: str, timeout: float = TIMEOUT) -> list[int]:
        """Empty if the topic does not exist."""
        return _partitions(self._admin.list_topics(topic, timeout).topics[topic])

    def topic(self, name: str, timeout: float = TIMEOUT, *, rights: bool = False) -> TopicInfo | None:
        """None if the topic does not exist."""
        if not self._has_controller:  # librdkafka asks the controller for a topic's id, and some services name none
            metadata = self._admin.list_topics(name, timeout)
            if metadata.controller_id not in metadata.brokers:
                partitions = _partitions(metadata.topics[name])
                return TopicInfo("", partitions, 0, None) if partitions else None
            self._has_controller = True
        asked = self._admin.describe_topics(
            TopicCollection([name]), request_timeout=timeout, include_authorized_operations=rights
        )
        try:
            found = _result(asked)
        except KafkaException as error:
            if code(error) in NO_TOPIC:
                return None
            raise
        has_id = found.topic_id.get_most_significant_bits() or found.topic_id.get_least_significant_bits()
        return TopicInfo(
            str(found.topic_id) if has_id else "",
            sorted(partition.id for partition in found.partitions),
            max((len(partition.replicas) for partition in found.partitions), default=0),
            {operation.name for operation in found.authorized_operations} if found.authorized_operations else None,
        )

    def brokers(self, topic: str) -> list[int]:
        """Their ids. Any topic will do: it only keeps the answer short."""
        return sorted(self._admin.list_topics(topic, TIMEOUT).brokers)

    def topic_settings(self, topic: str) -> dict[str, str]:
        return self._settings(ConfigResource(ResourceType.TOPIC, topic))

    def broker_settings(self, topic: str) -> dict[str, str]:
        return self._settings(ConfigResource(ResourceType.BROKER, str(self.brokers(topic)[0])))

    def _settings(self, resource: ConfigResource) -> dict[str, str]:
        """Empty if the user may not see them, or the service does not tell. No rule depends on them."""
        try:
            entries = _result(self._admin.describe_configs([resource], request_timeout=_SETTINGS_TIMEOUT))
        except KafkaException:
            return {}
        return {name: entry.value for name, entry in entries.items() if entry.value is not None}

    def ranges(self, topic: str, partitions: list[int], timeout: float = TIMEOUT) -> dict[int, OffsetRange]:
        """What each partition holds. Records of an open transaction count, since they still wait to be read."""
        firsts = self._offsets(topic, partitions, _FIRST, timeout)
        ends = self._offsets(topic, partitions, _END, timeout)
        return {n: OffsetRange(firsts[n], ends[n]) for n in partitions}

    def stable_ends(self, topic: str, partitions: list[int]) -> dict[int, int]:
        """The end of each partition, or the start of its oldest open transaction."""
        return self._offsets(topic, partitions, _END, TIMEOUT, IsolationLevel.READ_COMMITTED)

    def offsets_at(self, topic: str, partitions: list[int], millis: int) -> dict[int, int]:
        """The first record from that time on in each partition, or else its stable end."""
        ends = self.stable_ends(topic, partitions)  # asked first, or a record that arrives in between would be skipped
        found = self._offsets(topic, partitions, OffsetSpec.for_timestamp(max(0, millis)), TIMEOUT)
        return {n: offset if offset >= 0 else ends[n] for n, offset in found.items()}

    def _offsets(
        self,
        topic: str,
        partitions: list[int],
        which: Any,
        timeout: float,
        isolation: IsolationLevel = IsolationLevel.READ_UNCOMMITTED,
    ) -> dict[int, int]:
        futures = self._admin.list_offsets(
            {TopicPartition(topic, n): which for n in partitions}, isolation_level=isolation, request_timeout=timeout
        )
        return {partition.partition: future.result().offset for partition, future in futures.items()}


def _partitions(topic: Any) -> list[int]:
    if topic.error and topic.error.code() not in NO_TOPIC:
        raise KafkaException(topic.error)
    return sorted(topic.partitions)


def _result(futures: "Mapping[Any, Future[Any]]") -> Any:
    (future,) = futures.values()
    return future.result()


def _clusters() -> SharedConnections[Cluster]:
    return SharedConnections(limit=10_000)


@contextmanager
def connected(queue: KafkaSettings, context: TransportContext) -> Iterator[Cluster]:
    """The queue's cluster. A KafkaException from the body of the `with` becomes Down."""
    clusters, key = context.shared.get(_clusters), frozenset(queue.properties().items())
    try:
        cluster = clusters.acquire(key, lambda: Cluster(queue))
    except Down as error:
        raise Down(f"{queue.key}: {error}") from None
    try:
        with as_down(queue):
            yield cluster
    finally:
        clusters.release(key, cluster)


@contextmanager
def as_down(queue: KafkaSettings) -> Iterator[None]:
    try:
        yield
    except KafkaException as error:
        raise Down(f"{queue.key}: topic {queue.name}: {explain(error)}") from None
