"""Writes to a topic."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka import Message as Record

from bridge.contracts import NOT_STARTED, BatchRefused, Delivery, Destination, Done, Limits, Outcome, Report
from bridge.errors import ConfigError, Down, Reject, Unconfirmed
from bridge.message import MAX_BODY
from bridge.transports.context import TransportContext
from bridge.transports.kafka.client import code, explain
from bridge.transports.kafka.cluster import TIMEOUT, connected
from bridge.transports.kafka.mapping import record_of
from bridge.transports.kafka.producer import SharedProducer, producing
from bridge.transports.kafka.settings import KafkaSettings

_BATCH_BYTES = 1_000_000
_GATHER = 1000  # a request for every few records would double the broker's work
_CREATE_TIMEOUT = 5.0  # seconds that a broker gets to create a missing topic
_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
# The broker refuses a whole batch with these, whichever record is at fault.
_REFUSALS = (*_TOO_LARGE, KafkaError.INVALID_RECORD, KafkaError.INVALID_MSG, KafkaError._INVALID_DIFFERENT_RECORD)


class _DeliveryReports:
    """Collects librdkafka's reports. Each `open` makes a new one, since a shared producer outlives a `close`."""

    def __init__(self) -> None:
        self.confirmed: deque[Delivery] = deque()
        self.failed: deque[tuple[Delivery, KafkaError]] = deque()

    def note(self, delivery: Delivery, error: KafkaError | None, record: Record) -> None:
        if error is None:
            self.confirmed.append(delivery)
        else:
            self.failed.append((delivery, error))


class KafkaDestination(Destination):
    """librdkafka makes its own batches, from the records of all rules that share a producer.

    So a delivery that is `alone` goes through a second producer, which sends one record in each batch. To keep the
    order, only one of the two has records of this destination in flight at a time.
    """

    def __init__(self, queue: KafkaSettings, context: TransportContext) -> None:
        timeout = queue.confirm_timeout
        self.limits = Limits(gather=_GATHER, confirm_timeout=timeout, stall_timeout=timeout + 10)
        self._queue, self._context = queue, context
        self._resources = ExitStack()
        self._lock = threading.Lock()  # between the caller and the producers' threads
        self._in_flight: set[Delivery] = set()

    def open(self, report: Report) -> None:
        queue = self._queue
        self._report, self._reports = report, _DeliveryReports()
        self._fault: str | None = None
        self._single: SharedProducer | None = None
        with ExitStack() as resources:
            self._cluster = resources.enter_context(connected(queue, self._context))
            if not self._cluster.partitions(queue.name):
                self._create_topic()
            topic = self._cluster.topic_settings(queue.name)
            self._needs_key = "compact" in topic.get("cleanup.policy", "")
            self._max_value = int(topic.get("max.message.bytes", MAX_BODY))
            # Within the topic's limit, a batch is refused for its size only if it is one record.
            overrides = {} if "batch.size" in queue.options else {"batch.size": min(self._max_value, _BATCH_BYTES)}
            if {"compression.type", "compression.codec"} & queue.options.keys():
                self._max_value = MAX_BODY  # a larger value may fit once it is compressed
            self._batching = resources.enter_context(producing(queue, self._context, overrides, self._after_poll))
            self._in_use = self._batching
            self._batching.client.list_topics(queue.name, TIMEOUT)
            self._resources = resources.pop_all()

    def _create_topic(self) -> None:
        """A producer's question about a topic creates it, if the broker is set to allow that."""
        name, deadline = self._queue.name, time.monotonic() + _CREATE_TIMEOUT
        with producing(self._queue, self._context, {}, self._after_poll) as producer:
            while not producer.client.list_topics(name, TIMEOUT).topics[name].partitions:
                if time.monotonic() > deadline:
                    raise Down(f"{self._queue.key}: topic {name} does not exist, and Kafka did not create it")
                time.sleep(0.05)

    def check(self) -> None:
        if fault := self._any_fault():
            raise Down(fault)

    def overdue(self) -> bool:
        self._fail(f"no confirmation in {self._queue.confirm_timeout:g} s")
        self._after_poll()
        return False

    def close(self) -> None:
        with self._lock:
            self._abandon()
        self._resources.close()

    def write(self, batch: Sequence[Delivery]) -> None:
        with self._lock:
            self.check()
            producer = self._single_producer() if batch[0].alone else self._batching
            done = 0
            if producer is self._in_use or not self._in_flight:
                self._in_use = producer
                done = self._produce(batch)
            if rest := batch[done:]:  # the writer brings these again once nothing is in flight
                self._report(rest, Down(fault) if (fault := self._any_fault()) else NOT_STARTED)

    def _single_producer(self) -> SharedProducer:
        if self._single is None:
            try:
                opening = producing(self._queue, self._context, {"batch.num.messages": 1}, self._after_poll)
                self._single = self._resources.enter_context(opening)
            except ConfigError as error:  # a certificate or a secret's file has gone since `open`
                self._fault = str(error)
                raise Down(f"{self._queue.key}: {error}") from None
        return self._single

    def _produce(self, batch: Sequence[Delivery]) -> int:
        """Returns how many of the deliveries, from the first on, are now in flight or reported."""
        produce, note, topic, alone = self._in_use.client.produce, self._reports.note, self._queue.name, batch[0].alone
        for done, delivery in enumerate(batch):
            if delivery.alone != alone:
                return done
            try:
                value, key, headers = record_of(delivery)
                if not alone and (len(value or b"") > self._max_value or (key is None and self._needs_key)):
                    # A refusal would stall the shared producer. This one comes back alone, and the broker decides.
                    self._report([delivery], BatchRefused(self._reject("the topic's settings forbid the record")))
                    return done + 1
                # The arguments go by position, since keywords would double the cost of the call.
                produce(topic, value, key, -1, partial(note, delivery), None, 0, headers)
                self._in_flight.add(delivery)
            except BufferError:
                return done
            except (ValueError, TypeError, OverflowError, RecursionError) as error:
                self._report([delivery], self._reject(f"the message cannot be a record: {error}"))
            except KafkaException as error:
                if code(error) != KafkaError.MSG_SIZE_TOO_LARGE:
                    self._fail(explain(error))
                    return done
                limit = f"max_message_size, {self._queue.max_message_size:,} bytes"
                self._report([delivery], self._reject(f"the record is larger than {limit}"))
        return len(batch)

    def _after_poll(self) -> None:
        """Passes on the reports that have come. After a fault, it gives up all that is still in flight."""
        with self._lock:
            if not self._in_flight:
                return
            confirmed, failed = self._reports.confirmed, self._reports.failed
            delivered, refused = [confirmed.popleft() for _ in range(len(confirmed))], []
            if self._in_use is self._single:  # the topic may have been changed to take what it used to refuse
                self._needs_key &= all(each.message.group is not None for each in delivered)
                if any(len(each.message.body or b"") > self._max_value for each in delivered):
                    self._max_value = MAX_BODY
            self._finish(delivered, Done.DELIVERED)
            while failed:
                delivery, error = failed.popleft()
                if error.code() not in _REFUSALS:
                    self._fail(explain(error))
                elif self._in_use is self._single:
                    self._finish([delivery], self._refusal(delivery, error))
                else:
                    refused.append(delivery)
            self._finish(refused, BatchRefused(self._reject(f"topic {self._queue.name} refused the record's batch")))
            if fault := self._any_fault():
                self._finish(self._abandon(), Unconfirmed(fault))

    def _refusal(self, delivery: Delivery, error: KafkaError) -> Reject:
        cause = explain(error)
        if error.code() in _TOO_LARGE:
            cause = f"too large for its max.message.bytes, with a body of {len(delivery.message.body or b''):,}"
        elif delivery.message.group is None:
            cause += " (it has no key, which a compacted topic requires: the key is the message's group)"
            self._needs_key = True
        return self._reject(f"topic {self._queue.name} refused the record: {cause}")

    def _finish(self, deliveries: list[Delivery], outcome: Outcome) -> None:
        if deliveries:
            self._in_flight.difference_update(deliveries)
            self._report(deliveries, outcome)

    def _abandon(self) -> list[Delivery]:
        abandoned, self._in_flight = sorted(self._in_flight, key=lambda each: each.sequence), set()
        if abandoned:
            self._in_use.is_retired = True
        return abandoned

    def _reject(self, reason: str) -> Reject:
        return Reject(f"{self._queue.key}: {reason}")

    def _fail(self, reason: str) -> None:
        self._fault = self._fault or f"topic {self._queue.name}: {reason}"

    def _any_fault(self) -> str | None:
        fault = self._fault or self._cluster.fault or self._batching.fault or (self._single and self._single.fault)
        return f"{self._queue.key}: {fault}" if fault else None
