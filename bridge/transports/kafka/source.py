"""Reads a topic through its consumer group."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from confluent_kafka import KafkaException

from bridge.contracts import Delivery, Source
from bridge.errors import Down
from bridge.transports.kafka.cluster import PING, as_down, connected
from bridge.transports.kafka.locator import Locator, PartitionState
from bridge.transports.kafka.member import TOPIC_TIMEOUT, Member
from bridge.transports.kafka.settings import KafkaQueue

_readers: dict[tuple[str, str, str], list[str]] = {}  # the open sources' rules, by cluster id, group and topic
_readers_lock = threading.Lock()


@contextmanager
def _only_reader(cluster: str, queue: KafkaQueue, rule: str) -> Iterator[None]:
    """The config cannot tell that two URLs name one cluster. Two rules in one group would each get half the records."""
    with _readers_lock:
        rules = _readers.setdefault((cluster, queue.group, queue.name), [])
        if others := set(rules) - {rule}:
            raise Down(
                f"{queue.key}: rules {min(others)} and {rule} would compete for topic {queue.name}, since their URLs "
                "name one cluster; give each a consumer_group of its own"
            )
        rules.append(rule)
    try:
        yield
    finally:
        with _readers_lock:
            rules.remove(rule)


class KafkaSource(Source):
    def __init__(self, locator: Locator, exclusive: bool) -> None:
        self._queue = locator.queue
        self._locator = locator
        self._exclusive = exclusive
        self._held = ExitStack()

    def open(self, wake: Callable[[], None]) -> None:
        queue = self._queue
        with ExitStack() as held, as_down(queue):
            self._cluster = cluster = held.enter_context(connected(queue))
            if context := self._locator.context:
                held.enter_context(_only_reader(cluster.id, queue, context.rule))
            topic = cluster.topic(queue.name)
            self._locator.begin(cluster, topic)
            self._member = Member(self._locator, cluster, topic, self._exclusive, wake)
            held.callback(self._member.leave)
            held.callback(self._count_unread)
            self._seen = time.monotonic()
            self._ends: dict[int, int] = {}
            self._held = held.pop_all()

    def check(self) -> None:
        self.read(0, 0)

    def read(self, count: int, size: int) -> list[Delivery]:
        if fault := self._member.fault:
            raise Down(f"{self._queue.key}: {fault}")
        if deliveries := self._member.take(count, size):
            self._seen = time.monotonic()
        return deliveries

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        self._member.ack(deliveries)

    def close(self) -> None:
        self._held.close()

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
            located = self._locate(5.0, exactly=True)
        if located is None or any(at.position.offset != at.log.end for at in located):
            return False
        if not self._member.has_joined and any(at.is_foreign for at in located):
            return False  # the store has yet to learn that position, and the group may expire before the next run
        return all(held.has_saved_skips for held in self._member.partitions().values())

    def backlog(self) -> int | None:
        with as_down(self._queue):
            try:
                located = self._locate(PING)
            except KafkaException:
                if time.monotonic() - self._seen > TOPIC_TIMEOUT:
                    raise
                return None
        return None if located is None else sum(at.unread.end - at.unread.start for at in located)

    def _locate(self, timeout: float, *, exactly: bool = False) -> list[PartitionState] | None:
        """With the member's own positions, which may not be committed yet. None if it has yet to find the topic."""
        own = {number: held.position() for number, held in self._member.partitions().items()}
        topic, known = self._cluster.topic(self._queue.name, timeout), self._member.topic
        if (topic and topic.id) != (known and known.id):
            return None
        located = {}
        if topic:  # a partition that is not assigned yet may be due to go back to the store's position
            ask_store = exactly and len(own) < len(topic.partitions)
            located = self._locator.locate(self._cluster, topic, timeout, ask_store=ask_store)
        self._seen, self._ends = time.monotonic(), {number: at.log.end for number, at in located.items()}
        return [at._replace(position=own.get(number, at.position)) for number, at in located.items()]
