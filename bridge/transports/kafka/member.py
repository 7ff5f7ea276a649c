"""A consumer that keeps its place in the group on a thread of its own, however long the rule is busy."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import msgspec
from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition
from confluent_kafka import Message as Record

from bridge.contracts import WINDOW, WINDOW_BYTES, Delivery
from bridge.transports.kafka.client import build, explain
from bridge.transports.kafka.cluster import PING, Cluster
from bridge.transports.kafka.mapping import decode
from bridge.transports.kafka.settings import KafkaQueue
from bridge.transports.prefix import Prefix

READING: dict[str, Any] = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "earliest",  # also with start = "latest": a new partition or a lost position skips nothing
    "check.crcs": True,
    "queued.max.messages.kbytes": WINDOW_BYTES // 1024,
    "queued.min.messages": 5 * WINDOW,
    "fetch.max.bytes": WINDOW_BYTES // 4,
    "receive.message.max.bytes": 2**30,
    "fetch.queue.backoff.ms": 20,  # the default idles for a second whenever the queue has been full
}
_MEMBERSHIP = {
    # Not cooperative-sticky: there librdkafka holds commits back during a rebalance, and may close without leaving.
    "partition.assignment.strategy": "range",
    "session.timeout.ms": 10_000,
    "heartbeat.interval.ms": 1000,
    "topic.metadata.refresh.interval.ms": 10_000,  # finds new partitions
}
_BUFFER_BYTES = WINDOW_BYTES // 2
_COMMIT_EVERY = 0.1
_PAUSE_AFTER = 2.0  # a pause throws away what was prefetched, so a short wait for room does without
_HANDOVER = 3.0  # the wait for acknowledgements before a partition goes to another member
_DENIED = (KafkaError.GROUP_AUTHORIZATION_FAILED, KafkaError.TOPIC_AUTHORIZATION_FAILED)


class _Partition:
    """One tenure of a partition. Once it has ended, nothing commits what its late acknowledgements settle."""

    def __init__(self) -> None:
        self.open: Prefix[_Mark] = Prefix()
        self.taken: int | None = None
        self.settled: int | None = None
        self.committed: int | None = None

    def settle(self, marks: "list[_Mark]") -> None:
        if (last := self.open.settle(marks)) is not None:
            self.settled = last.position


class _Mark(msgspec.Struct, eq=False):
    """Compared by identity, since offsets come round again when a log is cut short."""

    partition: _Partition
    position: int  # what to commit once this, and all before it, is settled


class Member:
    """The driver lets one thread at a time into a consumer, so only `_run` and its callbacks touch it."""

    def __init__(self, queue: KafkaQueue, cluster: Cluster, exclusive: bool, wake: Callable[[], None]) -> None:
        self.fault: str | None = None
        self._queue, self._cluster, self._wake = queue, cluster, wake
        self._changed = threading.Condition()  # guards the next three
        self._buffer: deque[Any] = deque()  # records, and ends of partitions in their place among them
        self._bytes = 0
        self._partitions: dict[int, _Partition] = {}
        self._unfinished: dict[int, _Partition] = {}  # between a revocation and the next assignment
        self._revocations = 0
        self._leaving = self._paused = self._committing = False
        self._commit_at = self._room_at = time.monotonic()
        settings = {**READING, **_MEMBERSHIP, "group.id": queue.group, "on_commit": self._on_commit}
        if exclusive:
            # Under one name, a standby takes the place of a dead member at once and shuts out a frozen one.
            settings["group.instance.id"] = f"queue-bridge.{queue.name}"[:249]
        self._consumer = build(Consumer, queue, settings)
        self._thread = threading.Thread(target=self._run, name="kafka-consume", daemon=True)
        self._thread.start()

    def take(self, count: int, size: int) -> list[Delivery]:
        deliveries: list[Delivery] = []
        buffer, partitions, label, cluster = self._buffer, self._partitions, self._queue.label, self._cluster.id
        with self._changed:
            freed = 0
            while buffer and count > 0 and size >= 0:
                record = buffer.popleft()
                freed += len(record)
                if record.error() is not None:
                    self._reach_end(record)
                    continue
                partition = partitions[record.partition()]
                partition.taken = position = record.offset() + 1
                mark = _Mark(partition, position)
                partition.open.add((mark,))
                delivery = decode(record, label, cluster, mark)
                deliveries.append(delivery)
                count -= 1
                size -= delivery.size
            self._bytes -= freed
            self._changed.notify()
        return deliveries

    def ack(self, deliveries: Iterable[Delivery]) -> None:
        marks: defaultdict[_Partition, list[_Mark]] = defaultdict(list)
        for delivery in deliveries:
            marks[delivery.handle.partition].append(delivery.handle)
        with self._changed:
            for partition, settled in marks.items():
                partition.settle(settled)
            self._changed.notify()

    def positions(self) -> dict[int, int]:
        with self._changed:
            return {number: held.settled for number, held in self._partitions.items() if held.settled is not None}

    def leave(self) -> None:
        with self._changed:
            self._leaving = True
            self._changed.notify()
        self._thread.join(4.5 if self._cluster.fault is None else 0.5)  # without a broker, leaving takes a session

    def _run(self) -> None:
        try:
            self._subscribe()
            while self._is_active():
                self._commit()
                self._fetch()
            self.fault = self.fault or self._cluster.fault
        except KafkaException as error:
            self._fail(error.args[0])
        finally:
            if not self._leaving:
                self.fault = self.fault or "the consumer's thread has ended"
                self._wake()
            with self._changed:
                self._changed.wait_for(lambda: self._leaving)  # acknowledgements may still come
            with suppress(KafkaException):
                self._consumer.close()  # revokes, which commits

    def _is_active(self) -> bool:
        return not (self._leaving or self.fault or self._cluster.fault)

    def _fail(self, error: KafkaError) -> None:
        fenced = error.code() == KafkaError.FENCED_INSTANCE_ID or "fenced" in error.str()
        cause = "another exclusive consumer has taken over" if fenced else explain(error)
        self.fault = f"topic {self._queue.name}, group {self._queue.group}: {cause}"

    def _subscribe(self) -> None:
        """Waits for the topic first: a subscription to a missing one is an error, and slow to see it appear."""
        while self._is_active():
            with suppress(KafkaException):  # an outage is the cluster's to report
                if self._cluster.partitions(self._queue.name, PING):
                    self._consumer.subscribe([self._queue.name], self._on_assign, self._on_revoke, self._on_lost)
                    return
            self._consumer.poll(0)
            with self._changed:
                self._changed.wait_for(lambda: self._leaving, 1.0)

    def _fetch(self) -> None:
        with self._changed:
            while self._buffer and self._buffer[0].error() is not None:
                self._bytes -= len(self._buffer[0])
                self._reach_end(self._buffer.popleft())
            if self._has_room():
                self._room_at = time.monotonic()
            elif not self._paused and time.monotonic() < self._room_at + _PAUSE_AFTER:
                self._changed.wait(_COMMIT_EVERY)
                return
            pause = len(self._buffer) > WINDOW // 2 or self._bytes > _BUFFER_BYTES // 2
            pause = pause if self._paused else not self._has_room()
        if pause != self._paused:
            self._paused = pause
            (self._consumer.pause if pause else self._consumer.resume)(self._consumer.assignment())

        busy = any(held.open or held.settled != held.committed for held in self._partitions.values())
        if (first := self._consumer.poll(_COMMIT_EVERY / 2 if busy else 0.2)) is None:
            return
        revocations = self._revocations
        records = [first, *self._consumer.consume(self._batch(len(first)), 0)]
        if self._revocations == revocations:
            self._receive(records)
        elif self._partitions:  # revoked and assigned within the one call: old records cannot be told from new
            self.fault = f"group {self._queue.group} rebalanced in the middle of a read"

    def _has_room(self) -> bool:
        return len(self._buffer) < WINDOW and self._bytes < _BUFFER_BYTES

    def _batch(self, size: int) -> int:
        """How many more fit, if they are like the last. If they are not, librdkafka's own queue is the bound."""
        return max(1, min(WINDOW - len(self._buffer), (_BUFFER_BYTES - self._bytes) // (size + 1)))

    def _receive(self, records: list[Record]) -> None:
        ends = list(filter(None, map(Record.error, records)))
        for error in ends:
            if error.code() != KafkaError._PARTITION_EOF:
                raise KafkaException(error)  # librdkafka reads on past a corrupt batch; we must not
        with self._changed:
            self._buffer += records
            self._bytes += sum(map(len, records))
        if len(records) > len(ends):
            self._wake()

    def _reach_end(self, end: Any) -> None:
        """Moves the position past transaction markers, aborted records and what compaction removed."""
        partition = self._partitions[end.partition()]
        partition.taken = end.offset()
        marks = [_Mark(partition, end.offset())]
        partition.open.add(marks)
        partition.settle(marks)

    def _uncommitted(self) -> list[TopicPartition]:
        positions = self.positions().items()
        return [TopicPartition(self._queue.name, n, at) for n, at in positions if at != self._partitions[n].committed]

    def _commit(self) -> None:
        if not self._committing and time.monotonic() >= self._commit_at and (offsets := self._uncommitted()):
            self._committing, self._commit_at = True, time.monotonic() + _COMMIT_EVERY
            self._consumer.commit(offsets=offsets, asynchronous=True)

    def _on_commit(self, error: KafkaError | None, offsets: list[TopicPartition]) -> None:
        self._committing = False
        if error and error.code() in _DENIED:
            self._fail(error)
        for offset in offsets:  # any other failure leaves the position uncommitted, so it is tried again
            if not (error or offset.error) and (partition := self._partitions.get(offset.partition)):
                partition.committed = offset.offset

    def _on_assign(self, consumer: Consumer, assigned: list[TopicPartition]) -> None:
        """A partition that comes straight back carries on, so that what the rule still holds is not taken twice."""
        with self._changed:
            for partition in assigned:
                held = self._partitions[partition.partition] = self._unfinished.get(partition.partition, _Partition())
                if held.taken is not None:
                    partition.offset = held.taken
        self._unfinished = {}
        consumer.assign(assigned)
        consumer.resume(assigned)  # librdkafka remembers an earlier pause
        self._paused = False

    def _on_revoke(self, consumer: Consumer, revoked: list[TopicPartition]) -> None:
        """Every rebalance revokes all partitions."""
        partitions = dict(self._partitions)
        with self._changed:
            self._unbuffer()
            self._changed.wait_for(lambda: self._leaving or not any(p.open for p in partitions.values()), _HANDOVER)
        if offsets := self._uncommitted():
            with suppress(KafkaException):  # the next owner repeats a little
                self._on_commit(None, consumer.commit(offsets=offsets, asynchronous=False))
        self._on_lost(consumer, revoked)
        self._unfinished = {number: held for number, held in partitions.items() if held.taken != held.committed}

    def _on_lost(self, consumer: Consumer, lost: list[TopicPartition]) -> None:
        with self._changed:
            self._unbuffer()
            self._partitions.clear()
        self._revocations += 1

    def _unbuffer(self) -> None:
        self._buffer.clear()
        self._bytes = 0
