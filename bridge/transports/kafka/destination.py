"""Writes to a topic."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial

from confluent_kafka import KafkaError, KafkaException, Producer
from confluent_kafka import Message as Record

from bridge.contracts import NOT_STARTED, Delivery, Destination, Done, Limits, Outcome, Report
from bridge.errors import ConfigError, Down, Reject, Unconfirmed
from bridge.message import MAX_BODY, Message
from bridge.transports.kafka.client import code, explain
from bridge.transports.kafka.cluster import TIMEOUT, Cluster, as_down, connected
from bridge.transports.kafka.mapping import encode
from bridge.transports.kafka.producer import SharedProducer, sending
from bridge.transports.kafka.settings import KafkaQueue

_BATCH_BYTES = 1_000_000
_GATHER = 1000  # records that are worth a request even while others are on their way
_CREATION = 5.0  # seconds that a broker gets to create a missing topic
_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
# The broker refuses a whole batch with these, whichever record is at fault.
_REFUSALS = (*_TOO_LARGE, KafkaError.INVALID_RECORD, KafkaError.INVALID_MSG, KafkaError._INVALID_DIFFERENT_RECORD)


class KafkaDestination(Destination):
    def __init__(self, queue: KafkaQueue) -> None:
        self._queue = queue
        self.limits = Limits(stall_timeout=queue.confirm_timeout + 10)
        self._held = ExitStack()

    def open(self, report: Report) -> None:
        with ExitStack() as held, as_down(self._queue):
            cluster = held.enter_context(connected(self._queue))
            self._writer = _Writer(self._queue, cluster, report, held.enter_context(ExitStack()))
            held.callback(self._writer.stop)
            self._held = held.pop_all()

    def write(self, deliveries: Sequence[Delivery]) -> None:
        self._writer.write(deliveries)

    def recall(self) -> None:
        self._writer.recall()

    def check(self) -> None:
        if fault := self._writer.fault():
            raise Down(f"{self._queue.key}: {fault}")

    def close(self) -> None:
        self._held.close()


class _Writer:
    """The state of one opening, so that late reports from a shared producer cannot touch the next."""

    def __init__(self, queue: KafkaQueue, cluster: Cluster, report: Report, held: ExitStack) -> None:
        self._queue, self._cluster, self._report, self._held = queue, cluster, report, held
        self._topic = queue.name
        self._lock = threading.Lock()
        self._fault: str | None = None
        self._deadlines: dict[Delivery, float] = {}  # all that is owed a report, oldest first
        self._waiting: deque[Delivery] = deque()  # not given to the producer yet
        self._suspects: deque[Delivery] = deque()  # likewise, but to be sent in a batch of their own
        self._alone: set[Delivery] = set()  # sent that way, so a refusal is about them
        self._confirmed: deque[Delivery] = deque()
        self._failed: deque[tuple[Delivery, KafkaError]] = deque()
        self._single: SharedProducer | None = None

        if not cluster.partitions(queue.name):
            self._create()
        topic = cluster.topic_settings(queue.name)
        self._needs_key = "compact" in topic.get("cleanup.policy", "")
        # Within the topic's limit, a batch is refused for its size only if it is one record.
        self._limit = int(topic.get("max.message.bytes", MAX_BODY))
        batch = min(self._limit, _BATCH_BYTES)
        if {"compression.type", "compression.codec"} & queue.options.keys():
            self._limit = MAX_BODY  # it may fit once compressed
        settings = {} if "batch.size" in queue.options else {"batch.size": batch}
        self._sender = held.enter_context(self._sending(settings))
        self._sender.producer.list_topics(queue.name, TIMEOUT)

    def _sending(self, settings: dict[str, int]) -> AbstractContextManager[SharedProducer]:
        return sending(self._queue, {"message.max.bytes": self._queue.max_message_size, **settings}, self._advance)

    def _create(self) -> None:
        """A producer's question about a topic creates it, if the broker is set to allow that."""
        deadline = time.monotonic() + _CREATION
        with self._sending({}) as sender:
            while not sender.producer.list_topics(self._topic, TIMEOUT).topics[self._topic].partitions:
                if time.monotonic() > deadline:
                    raise Down(f"{self._queue.key}: topic {self._topic} does not exist, and Kafka did not create it")
                time.sleep(0.05)

    def fault(self) -> str | None:
        return self._fault or self._cluster.fault or self._sender.fault or (self._single and self._single.fault) or None

    def write(self, deliveries: Sequence[Delivery]) -> None:
        with self._lock:
            self._deadlines.update(dict.fromkeys(deliveries, time.monotonic() + self._queue.confirm_timeout))
            self._waiting += deliveries
            self._send()

    def recall(self) -> None:
        with self._lock:
            self._finish(self._waiting, NOT_STARTED)
            self._waiting.clear()

    def stop(self) -> None:
        with self._lock:
            self._fault = self._fault or "closed"
            self._abandon()

    def _on_report(self, delivery: Delivery, error: KafkaError | None, record: Record) -> None:
        if error is None:
            self._confirmed.append(delivery)
        else:
            self._failed.append((delivery, error))

    def _advance(self) -> None:
        """Runs on a producer's thread."""
        if not self._deadlines:
            return
        with self._lock:
            if self.fault() and not self._confirmed:
                return self._send()  # which gives up what is in flight
            self._finish([self._confirmed.popleft() for _ in range(len(self._confirmed))], Done.DELIVERED)
            while self._failed:
                self._judge(*self._failed.popleft())
            if next(iter(self._deadlines.values()), float("inf")) < time.monotonic() and not self.fault():
                self._fault = f"topic {self._topic}: no confirmation in {self._queue.confirm_timeout:g} s"
            self._send()

    def _send(self) -> None:
        if not self.fault():
            with suppress(BufferError):  # the rest follows when reports have made room
                self._send_suspects()
                if not self._alone:  # or new records would overtake them
                    self._send_waiting()
                    self._send_suspects()
        if fault := self.fault():
            self._finish(self._waiting, Down(f"{self._queue.key}: {fault}"))
            if unconfirmed := self._abandon():
                self._report(unconfirmed, Unconfirmed(f"{self._queue.key}: {fault}"))

    def _send_waiting(self) -> None:
        waiting, producer = self._waiting, self._sender.producer
        if len(waiting) < min(_GATHER, len(self._deadlines)):
            return  # until the earlier ones are confirmed: a request for every few records doubles the broker's work
        while waiting and not self._fault:
            message = waiting[0].message
            if len(message.body or b"") > self._limit or (self._needs_key and message.group is None):
                # A refusal would stall the shared producer. The broker still decides, since topics get changed.
                self._suspects.append(waiting[0])
            else:
                self._produce(producer, waiting[0])
            waiting.popleft()

    def _send_suspects(self) -> None:
        while self._suspects and not self._fault:
            if self._single is None:
                try:
                    self._single = self._held.enter_context(self._sending({"batch.num.messages": 1}))
                except ConfigError as error:  # a certificate or a secret's file has gone since the opening
                    self._fault = str(error)
                    return
            self._alone.add(self._suspects[0])
            self._produce(self._single.producer, self._suspects[0])
            self._suspects.popleft()

    def _produce(self, producer: Producer, delivery: Delivery) -> None:
        message = delivery.message
        try:
            key, headers = encode(message)
            # By position: keywords would double the cost of the call.
            producer.produce(self._topic, message.body, key, -1, partial(self._on_report, delivery), None, 0, headers)
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            self._finish([delivery], Reject(f"{self._queue.key}: the message cannot be a record: {error}"))
        except KafkaException as error:
            if code(error) == KafkaError.MSG_SIZE_TOO_LARGE:
                limit = f"max_message_size, {self._queue.max_message_size:,} bytes"
                self._finish([delivery], Reject(f"{self._queue.key}: the record is larger than {limit}"))
            else:
                self._fault = f"topic {self._topic}: {explain(error)}"

    def _judge(self, delivery: Delivery, error: KafkaError) -> None:
        if delivery not in self._deadlines:
            return
        if error.code() not in _REFUSALS:
            self._fault = self._fault or f"topic {self._topic}: {explain(error)}"
        elif delivery not in self._alone:
            self._suspects.append(delivery)
        else:
            cause = explain(error)
            if error.code() in _TOO_LARGE:
                cause = f"too large for its max.message.bytes, with a body of {len(delivery.message.body or b''):,}"
            elif delivery.message.group is None:
                cause += " (it has no key, which a compacted topic requires: the key is the message's group)"
                self._needs_key = True
            self._finish([delivery], Reject(f"{self._queue.key}: topic {self._topic} refused the record: {cause}"))

    def _finish(self, deliveries: Iterable[Delivery], outcome: Outcome) -> None:
        owed = self._deadlines.pop
        if finished := [delivery for delivery in deliveries if owed(delivery, None) is not None]:
            if self._alone:
                self._alone.difference_update(finished)
                if outcome is Done.DELIVERED:
                    self._learn([delivery.message for delivery in finished])
            self._report(finished, outcome)

    def _learn(self, accepted: list[Message]) -> None:
        """The topic may have been changed to take what it used to refuse."""
        self._needs_key = self._needs_key and all(message.group is not None for message in accepted)
        if any(len(message.body or b"") > self._limit for message in accepted):
            self._limit = MAX_BODY

    def _abandon(self) -> list[Delivery]:
        unconfirmed = list(self._deadlines)
        for sender in (self._sender, self._single):
            if sender and unconfirmed:
                sender.retired = True
        for held in (self._deadlines, self._waiting, self._suspects, self._alone):
            held.clear()
        return unconfirmed
