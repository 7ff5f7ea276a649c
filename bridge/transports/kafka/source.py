"""Reads a topic through its consumer group."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from confluent_kafka import KafkaException

from bridge.contracts import Delivery, Source
from bridge.errors import Down
from bridge.transports.context import TransportContext
from bridge.transports.kafka.cluster import PING, as_down, connected
from bridge.transports.kafka.locator import Locator, PartitionState
from bridge.transports.kafka.member import TOPIC_TIMEOUT, Member
from bridge.transports.kafka.settings import KafkaSettings


class _OpenReaders:
    """Keeps two rules out of one group, where each would get half the records.

    The config cannot find every such pair, since it cannot tell that two URLs name one cluster.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rules: dict[tuple[str, str, str], list[str]] = {}  # by cluster id, group and topic

    @contextmanager
    def register(self, cluster: str, queue: KafkaSettings, rule: str) -> Iterator[None]:
        with self._lock:
            rules = self._rules.setdefault((cluster, queue.group, queue.name), [])
            if others := set(rules) - {rule}:
                raise Down(
                    f"{queue.key}: rules {min(others)} and {rule} would compete for topic {queue.name}, since their "
                    "URLs name one cluster; give each a consumer_group of its own"
                )
            rules.append(rule)
        try:
            yield
        finally:
            with self._lock:
                rules.remove(rule)


class KafkaSource(Source):
    def __init__(self, queue: KafkaSettings, context: TransportContext) -> None:
        self._queue, self._context = queue, context
        self._locator = Locator(queue, context)
        self._resources = ExitStack()

    def open(self, wake: Callable[[], None]) -> None:
        queue, context = self._queue, self._context
        with ExitStack() as resources:
            self._cluster = cluster = resources.enter_context(connected(queue, context))
            if context.rule:
                resources.enter_context(context.shared.get(_OpenReaders).register(cluster.id, queue, context.rule))
            topic = cluster.topic(queue.name)
            self._locator.begin(cluster, topic)
            self._member = Member(self._locator, cluster, topic, wake)
            resources.callback(self._member.close)
            resources.callback(self._count_unread)
            self._heard_at = time.monotonic()  # when the topic last gave records or offsets
            self._ends: dict[int, int] = {}
            self._resources = resources.pop_all()

    def check(self) -> None:
        if fault := self._member.fault:
            raise Down(f"{self._queue.key}: {fault}")

    def read(self, count: int, size: int) -> list[Delivery]:
        self.check()
        if deliveries := self._member.read(count, size):
            self._heard_at = time.monotonic()
        return deliveries

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        self._member.ack(deliveries)

    def close(self) -> None:
        self._resources.close()

    def _count_unread(self) -> None:
        """If the topic has been deleted, nothing else can tell afterwards how much of it was lost."""
        member, locator, cluster = self._member, self._locator, self._cluster
        if not (member.topic and member.has_joined):
            return
        locator.left_unread = member.topic.id, (count := member.count_unread(self._ends))
        if count and member.fault and not cluster.fault:  # a paused rule may not open its source again
            with suppress(KafkaException):
                reader = locator.reader(cluster, cluster.topic(self._queue.name, PING))
                if reader.topic_id != member.topic.id:
                    locator.alert_if_deleted(reader)

    def drained(self) -> bool:
        """Deleted records count as work left until their alert is in the store."""
        with as_down(self._queue):
            states = self._locate(5.0, exactly=True)
        if states is None or any(state.position.offset != state.log.end for state in states):
            return False
        if not self._member.has_joined and any(state.is_foreign for state in states):
            return False  # the store has yet to learn that position, and the group may expire before the next run
        return all(partition.has_saved_skips for partition in self._member.partitions().values())

    def backlog(self) -> int | None:
        with as_down(self._queue):
            try:
                states = self._locate(PING)
            except KafkaException:
                if time.monotonic() - self._heard_at > TOPIC_TIMEOUT:
                    raise
                return None
        return None if states is None else sum(state.unread.end - state.unread.start for state in states)

    def _locate(self, timeout: float, *, exactly: bool = False) -> list[PartitionState] | None:
        """Uses the member's own positions, which may not be committed yet. None if it has yet to find the topic."""
        own = {number: partition.position() for number, partition in self._member.partitions().items()}
        topic, known = self._cluster.topic(self._queue.name, timeout), self._member.topic
        if (topic and topic.id) != (known and known.id):
            return None
        states = {}
        if topic:  # a partition that is not assigned yet may be due to go back to the store's position
            ask_store = exactly and len(own) < len(topic.partitions)
            states = self._locator.locate(self._cluster, topic, timeout, ask_store=ask_store)
        self._heard_at, self._ends = time.monotonic(), {number: state.log.end for number, state in states.items()}
        return [state._replace(position=own.get(number, state.position)) for number, state in states.items()]
