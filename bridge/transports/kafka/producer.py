"""A producer that several destinations share, and the thread that serves its delivery reports."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from confluent_kafka import KafkaException, Producer

from bridge.transports.kafka.client import build, explain, start_thread
from bridge.transports.kafka.cluster import identity
from bridge.transports.kafka.settings import KafkaQueue
from bridge.transports.kit.connections import Shared

_WRITING = {
    "enable.idempotence": True,
    "acks": "all",
    "partitioner": "murmur2_random",  # Java's
    "linger.ms": 2,  # so that the records of one `submit` share their requests
    # A record that librdkafka gave up on would be overtaken by later ones, so destinations keep the time themselves.
    "message.timeout.ms": 0,
}


class SharedProducer:
    def __init__(self, queue: KafkaQueue, settings: Mapping[str, Any]) -> None:
        self.fault: str | None = None
        self.retired = False  # it holds abandoned records, so it gets no new users and ends with its last
        self.listeners: set[Callable[[], None]] = set()
        self.producer = build(lambda chosen: Producer({**chosen, **settings}), queue, _WRITING)
        self._closing = threading.Event()
        start_thread("kafka-produce", self._run, self._fail, self._finish)

    def is_broken(self) -> bool:
        return self.retired or self.fault is not None

    def close(self) -> None:
        with suppress(KafkaException):
            self.producer.purge(blocking=False)
        self._closing.set()

    def _run(self) -> None:
        while not self._closing.is_set():
            try:
                self.producer.poll(0.2)
            except KafkaException as error:
                self.fault = f"the producer failed: {explain(error)}"
            for listener in tuple(self.listeners):
                listener()

    def _fail(self, reason: str) -> None:
        self.fault = self.fault or reason

    def _finish(self) -> None:
        """After a fault of this thread, each destination must still answer for what it has in flight."""
        while not self._closing.wait(0.2):
            for listener in tuple(self.listeners):
                listener()
        with suppress(KafkaException):
            self.producer.purge()
            self.producer.close()


_senders: Shared[SharedProducer] = Shared(limit=24)  # so many full windows fit librdkafka's queue of 100,000 records


@contextmanager
def sending(queue: KafkaQueue, settings: Mapping[str, Any], listener: Callable[[], None]) -> Iterator[SharedProducer]:
    """`listener` is called after each round of delivery reports, and five times a second without any."""
    key = (identity(queue), frozenset(settings.items()))
    sender = _senders.acquire(key, lambda: SharedProducer(queue, settings))
    sender.listeners.add(listener)
    try:
        yield sender
    finally:
        sender.listeners.discard(listener)
        _senders.release(key, sender)
