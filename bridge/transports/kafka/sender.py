"""A producer that several destinations share, and the thread that serves its delivery reports."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from confluent_kafka import KafkaException, Producer

from bridge.transports.kafka.client import build, explain
from bridge.transports.kafka.cluster import identity
from bridge.transports.kafka.settings import KafkaQueue
from bridge.transports.shared import Shared

_WRITING = {
    "enable.idempotence": True,
    "acks": "all",
    "partitioner": "murmur2_random",  # Java's
    "linger.ms": 2,  # so that the records of one `submit` share their requests
    # A record that librdkafka gave up on would be overtaken by later ones, so destinations keep the time themselves.
    "message.timeout.ms": 0,
}


class Sender:
    def __init__(self, queue: KafkaQueue, settings: Mapping[str, Any]) -> None:
        self.fault: str | None = None
        self.retired = False  # it holds abandoned records, so it gets no new users and ends with its last
        self.listeners: set[Callable[[], None]] = set()
        self.producer = build(lambda chosen: Producer({**chosen, **settings}), queue, _WRITING)
        self._closing = False
        threading.Thread(target=self._run, name="kafka-produce", daemon=True).start()

    def is_broken(self) -> bool:
        return self.retired or self.fault is not None

    def close(self) -> None:
        with suppress(KafkaException):
            self.producer.purge(blocking=False)
        self._closing = True

    def _run(self) -> None:
        while not self._closing:
            try:
                self.producer.poll(0.2)
            except KafkaException as error:
                self.fault = f"the producer failed: {explain(error)}"
            for listener in tuple(self.listeners):
                listener()
        with suppress(KafkaException):
            self.producer.purge()
            self.producer.close()


_senders: Shared[Sender] = Shared(limit=24)  # so many full windows fit librdkafka's queue of 100,000 records


@contextmanager
def sending(queue: KafkaQueue, settings: Mapping[str, Any], listener: Callable[[], None]) -> Iterator[Sender]:
    """`listener` is called after each round of delivery reports, and five times a second without any."""
    key = (identity(queue), frozenset(settings.items()))
    sender = _senders.acquire(key, lambda: Sender(queue, settings))
    sender.listeners.add(listener)
    try:
        yield sender
    finally:
        sender.listeners.discard(listener)
        _senders.release(key, sender)
