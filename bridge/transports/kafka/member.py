"""A consumer that keeps its place in the group on a thread of its own, however long the rule is busy."""

import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from bridge.contracts import WINDOW, WINDOW_BYTES, Delivery
from bridge.errors import BridgeError, Down
from bridge.transports.kafka.client import DENIED, ClientThread, build, code, explain
from bridge.transports.kafka.cluster import PING, Cluster, TopicInfo
from bridge.transports.kafka.committer import COMMIT_EVERY, Committer
from bridge.transports.kafka.locator import Locator
from bridge.transports.kafka.mapping import RecordDecoder
from bridge.transports.kafka.partition import Partition
from bridge.transports.kit.inbox import Inbox

T = TypeVar("T")

READING: dict[str, Any] = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "earliest",
    "check.crcs": True,
    "queued.max.messages.kbytes": WINDOW_BYTES // 1024,
    "queued.min.messages": 5 * WINDOW,
    "fetch.max.bytes": WINDOW_BYTES // 4,
    "receive.message.max.bytes": 2**30,
    "fetch.queue.backoff.ms": 20,  # the default idles for a second whenever the queue has been full
}
_MEMBERSHIP = {
    "auto.offset.reset": "error",  # otherwise librdkafka passes over deleted records without telling how many
    # With cooperative-sticky, librdkafka holds commits back during a rebalance, and may close without leaving.
    "partition.assignment.strategy": "range",
    "session.timeout.ms": 10_000,
    "heartbeat.interval.ms": 1000,
    "topic.metadata.refresh.interval.ms": 10_000,  # finds new partitions
}
_INBOX_BYTES = WINDOW_BYTES // 2
_RUN = 512  # the most offsets that a run spans; it divides a block of receipts, so no run lies in two
_PAUSE_AFTER = 2.0  # seconds with a full inbox before fetching is paused, which throws away what was prefetched
_REVOKE_TIMEOUT = 3.0  # seconds to wait for acknowledgements before a partition goes to another member
# librdkafka reads on at its old offsets when a topic is deleted and made again, so the topic's id is checked before
# records are handed on. A check is good for less time than librdkafka waits after a failed fetch, which is 0.5 s.
_ID_GOOD_FOR = 0.25
_ID_WHEN_IDLE = 2.0
TOPIC_TIMEOUT = 30.0  # seconds without an answer about the topic that make an outage, even if some broker answers


class Member(ClientThread):
    """The driver lets one thread at a time into a consumer, so only `_run` and its callbacks touch it."""

    def __init__(self, locator: Locator, cluster: Cluster, topic: TopicInfo | None, wake: Callable[[], None]) -> None:
        super().__init__()
        queue, context = locator.queue, locator.context
        self.topic = topic  # None until it exists
        self._queue, self._locator, self._cluster, self._wake = queue, locator, cluster, wake
        self._decoder = RecordDecoder(queue.label, cluster.id, queue.name, at_once=context.to_database)
        self._changed = threading.Condition()  # guards the inbox and the partitions
        # Each item is a run of one partition's records, or of events, such as that a partition has ended.
        self._inbox: Inbox[list[Any]] = Inbox(lambda run: sum(map(len, run)))
        self._partitions: dict[int, Partition] = {}
        self._revoked: dict[int, Partition] = {}  # between a revocation and the next assignment
        self._assigned: dict[int, Partition] = {}  # the last assignment, also after it has been revoked
        self._fetched: dict[int, int] = {}  # how far each partition has been fetched
        self._committer = Committer(locator, self._partitions)
        self._revocations = 0
        self.has_joined = self._paused = False
        self._room_at = self._id_checked_at = time.monotonic()
        settings = {**READING, **_MEMBERSHIP, "group.id": queue.group, "on_commit": self._committer.on_commit}
        if context.exclusive:
            # Under one name, a standby takes the place of a dead member at once and shuts out a frozen one.
            settings["group.instance.id"] = f"queue-bridge.{queue.name}"[:249]
        self._consumer = build(Consumer, queue, settings)
        self._thread = self._start("kafka-consume")

    def read(self, count: int, size: int) -> list[Delivery]:
        deliveries: list[Delivery] = []
        with self._changed:
            while self._pass_events() and len(deliveries) < count and size >= 0:
                (run,) = self._inbox.take(1, 0)
                taken = self._deliver(run[: count - len(deliveries)], size)
                if rest := run[len(taken) :]:
                    self._inbox.put_back([rest])
                deliveries += taken
                size -= sum(map(attrgetter("size"), taken))
            self._changed.notify()
        return deliveries

    def _deliver(self, run: list[Any], size: int) -> list[Delivery]:
        """Makes deliveries of the first records of a run, until they are past `size` bytes."""
        partition = self._partitions[run[0].partition()]
        deliveries = self._decoder.deliveries(run, size)
        offsets = [delivery.raw.offset for delivery in deliveries]
        handle, keys = partition.take(offsets, run[0].leader_epoch())
        for delivery, key in zip(deliveries, keys, strict=True):
            delivery.handle, delivery.fingerprint = handle, key
        for delivery in deliveries[: bisect_left(offsets, partition.template.former_end)]:
            delivery.former_identity = delivery.identity
        return deliveries

    def _pass_events(self) -> bool:
        """Acts on the events at the front of the inbox, and tells whether records follow them."""
        while (run := self._inbox.first()) and run[0].error() is not None:
            self._inbox.take(1, 0)
            for event in run:
                if partition := self._partitions.get(event.partition()):
                    if event.error().code() == KafkaError._PARTITION_EOF:
                        partition.reach_end(event.offset())
                    else:
                        partition.out_of_range = event.error().str()
        return run is not None

    def ack(self, deliveries: Iterable[Delivery]) -> None:
        with self._changed:
            for run, settled in groupby(deliveries, attrgetter("handle")):
                run.partition.settle(run, [delivery.raw.offset for delivery in settled])
            self._changed.notify()

    def partitions(self) -> dict[int, Partition]:
        with self._changed:
            return dict(self._partitions)

    def count_unread(self, ends: Mapping[int, int]) -> int:
        """Counts the unsettled offsets of the last assignment, up to these ends or as far as it was fetched.

        The deletion of a topic can revoke its partitions before the member has noticed that deletion.
        """
        with self._changed:
            return sum(
                max(0, max(ends.get(n, 0), self._fetched.get(n, 0), held.next_offset) - held.position().offset)
                for n, held in self._assigned.items()
            )

    def close(self) -> None:
        with self._changed:
            super().close()
            self._changed.notify()
        self._thread.join(4.0 if self._cluster.fault is None else 0.5)  # without a broker, leaving takes a session

    def _run(self) -> None:
        try:
            self._subscribe()
            while self._is_active():
                self._committer.advance(self._consumer)
                self._check_id(_ID_WHEN_IDLE)
                self._come_back_in_range()
                self._fetch()
        except (KafkaException, BridgeError) as error:
            self._fail(error)
        if self._cluster.fault:
            self._fail(self._cluster.fault)

    def _finish(self) -> None:
        self._closing.wait()  # acknowledgements may still come
        try:
            self._committer.flush(self._consumer)
        finally:
            with suppress(KafkaException):
                self._consumer.close()

    def _is_active(self) -> bool:
        return not (self._closing.is_set() or self.fault or self._cluster.fault)

    def _fail(self, error: Exception | str) -> None:
        cause = explain(error) if isinstance(error, KafkaException) else str(error)
        if isinstance(error, KafkaException) and (code(error) == KafkaError.FENCED_INSTANCE_ID or "fenced" in cause):
            cause = "another exclusive consumer has taken over"
        super()._fail(self._cluster.fault or f"topic {self._queue.name}, group {self._queue.group}: {cause}")
        self._wake()

    def _subscribe(self) -> None:
        """Waits for the topic first: a subscription to a missing one is an error, and slow to see it appear."""
        while self.topic is None and self._is_active():
            with suppress(KafkaException):  # an outage is the cluster's to report
                if topic := self._cluster.topic(self._queue.name, PING):
                    self._locator.begin(self._cluster, topic)
                    self.topic = topic
                    break
            self._consumer.poll(0)
            self._closing.wait(1.0)
        if self.topic:
            self._consumer.subscribe([self._queue.name], self._on_assign, self._on_revoke, self._on_lost)

    def _retrying(self, ask: Callable[[], T]) -> T:
        """Repeats a request, since a few of them fail whenever a broker restarts or a leader moves."""
        deadline = time.monotonic() + TOPIC_TIMEOUT
        while True:
            try:
                return ask()
            except KafkaException as error:
                if code(error) in DENIED or time.monotonic() > deadline or not self._is_active():
                    raise
                time.sleep(0.1)

    def _check_id(self, good_for: float) -> None:
        """Raises Down if the topic is no longer the same. Asks only if the last answer is `good_for` seconds old."""
        if self.topic and (asked_at := time.monotonic()) >= self._id_checked_at + good_for:
            topic = self._retrying(lambda: self._cluster.topic(self._queue.name, PING))
            if topic is None or topic.id != self.topic.id:
                raise Down("the topic has been deleted" + (" and made again" if topic else ""))
            self.topic, self._id_checked_at = topic, asked_at

    def _fetch(self) -> None:
        """Fills the inbox. While that stays full it polls with fetching paused, so as to remain in the group."""
        with self._changed:
            self._pass_events()
            room, room_bytes = WINDOW - sum(map(len, self._inbox)), _INBOX_BYTES - self._inbox.size
            if has_room := room > 0 and room_bytes > 0:
                self._room_at = time.monotonic()
            elif not self._paused and time.monotonic() < self._room_at + _PAUSE_AFTER:
                self._changed.wait(COMMIT_EVERY)
                return
        is_half_empty = room >= WINDOW // 2 and room_bytes >= _INBOX_BYTES // 2
        pause = not (is_half_empty if self._paused else has_room)
        if pause != self._paused:
            self._paused = pause
            (self._consumer.pause if pause else self._consumer.resume)(self._consumer.assignment())

        busy = any(held.runs or held.position() != held.committed for held in self._partitions.values())
        if (first := self._consumer.poll(COMMIT_EVERY / 2 if busy else 0.2)) is None:
            return
        revocations = self._revocations
        # This many fit if they are like the first. If they are larger, librdkafka's own queue is the bound.
        records = [first, *self._consumer.consume(max(1, min(room, room_bytes // (len(first) + 1))), 0)]
        if self._revocations == revocations:
            self._receive(records)
        elif self._partitions:  # revoked and assigned within the one call: old records cannot be told from new
            self.fault = f"group {self._queue.group} rebalanced in the middle of a read"

    def _receive(self, records: list[Any]) -> None:
        self._check_id(_ID_GOOD_FOR)
        runs = [list(run) for _, run in groupby(records, _run_of)]
        errors = [event.error() for run in runs if run[0].error() is not None for event in run]
        for error in errors:
            if error.code() not in (KafkaError._PARTITION_EOF, KafkaError._AUTO_OFFSET_RESET):
                raise KafkaException(error)  # librdkafka reads on past a corrupt batch; we must not
        with self._changed:
            self._inbox.put(runs)
            self._fetched |= {run[0].partition(): run[-1].offset() + 1 for run in runs if run[0].error() is None}
        if len(records) > len(errors):
            self._wake()

    def _come_back_in_range(self) -> None:
        """librdkafka stops fetching a partition whose offset is outside the log, until it is assigned again."""
        if any(held.out_of_range for held in self._partitions.values()):
            logs = self._retrying(lambda: self._cluster.ranges(self._queue.name, list(self._partitions)))
            self._check_id(0)
            with self._changed:
                self._inbox.clear()
                self._fetched.clear()  # the log may have been cut short
                for number, held in self._partitions.items():
                    held.fit_into(logs[number])
            self._assign()

    def _on_assign(self, consumer: Consumer, assigned: list[TopicPartition]) -> None:
        """A partition that comes straight back carries on, so that what the rule still holds is not taken twice."""
        revoked, self._revoked = self._revoked, {}
        if self._closing.is_set():  # closing the consumer serves an assignment that was already on its way
            consumer.assign([])
            return
        try:
            self._check_id(0)
            topic = self.topic
            assert topic
            # The broker that told of the topic may not know yet of partitions that were just added.
            topic = topic._replace(partitions=[partition.partition for partition in assigned])
            states = self._retrying(lambda: self._locator.locate(self._cluster, topic)) if assigned else {}
            reader, partitions = self._locator.reader(self._cluster, topic), {}
            for number, state in states.items():
                held = revoked.get(number)
                if (
                    not held
                    or state.is_foreign
                    or state.is_restored
                    or state.position.rank > (held.template.reset_at, held.next_offset)
                ):
                    held = Partition(reader, number, self._locator.start_of(number, state), state.stored)
                partitions[number] = held
            with self._changed:
                for number, held in partitions.items():
                    held.fit_into(states[number].log)
                self._partitions.update(partitions)
                self._assigned = partitions
            if any(state.is_foreign for state in states.values()):
                # Replace the reset before any record is delivered, or it would be obeyed again after a crash.
                self._committer.commit_now(consumer)
            self._assign()
            self.has_joined = True
        except (KafkaException, BridgeError) as error:
            self._fail(error)
            self._on_lost(consumer, assigned)
            consumer.assign([])

    def _assign(self) -> None:
        name, partitions = self._queue.name, self._partitions.values()
        assigned = [TopicPartition(name, held.number, held.assign_at) for held in partitions]
        self._consumer.assign(assigned)
        self._consumer.resume(assigned)  # librdkafka remembers an earlier pause
        self._paused = False
        for held in partitions:
            if held.template.leader_epoch >= 0:  # only a seek makes librdkafka ask whether the log has been cut short
                place = TopicPartition(name, held.number, held.next_offset, leader_epoch=held.template.leader_epoch)
                self._retrying(partial(self._consumer.seek, place))

    def _on_revoke(self, consumer: Consumer, revoked: list[TopicPartition]) -> None:
        """Every rebalance revokes all partitions. Waits a while for what is in flight, and commits it."""
        partitions = dict(self._partitions)
        with self._changed:
            self._inbox.clear()
            self._changed.wait_for(
                lambda: self._closing.is_set() or not any(p.runs for p in partitions.values()), _REVOKE_TIMEOUT
            )
        if not self._closing.is_set():
            self._committer.flush(consumer)
        self._on_lost(consumer, revoked)
        self._revoked = partitions

    def _on_lost(self, consumer: Consumer, lost: list[TopicPartition]) -> None:
        with self._changed:
            self._inbox.clear()
            self._partitions.clear()
        self._revocations += 1


def _run_of(record: Any) -> object:
    """Equal for neighbours that can share a run. All events give None."""
    return (record.partition(), record.leader_epoch(), record.offset() // _RUN) if record.error() is None else None
