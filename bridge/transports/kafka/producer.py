"""A producer that several destinations share, and the thread that serves its delivery reports."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from confluent_kafka import KafkaException, Producer

from bridge.transports.context import TransportContext
from bridge.transports.kafka.client import ClientThread, build, explain
from bridge.transports.kafka.settings import KafkaSettings
from bridge.transports.kit.connections import SharedConnections

_WRITING = {
    "enable.idempotence": True,
    "acks": "all",
    "partitioner": "murmur2_random",  # puts each key where Java's producer does
    "linger.ms": 2,  # so that the records of one `write` share their requests
    "message.timeout.ms": 0,  # never, or later records would overtake one that librdkafka has given up on
}


class SharedProducer(ClientThread):
    def __init__(self, queue: KafkaSettings, overrides: Mapping[str, int]) -> None:
        super().__init__()
        self.is_retired = False  # it holds abandoned records, so it gets no new users and ends with its last
        self.listeners: set[Callable[[], None]] = set()
        self.client = build(lambda chosen: Producer({**chosen, **overrides}), queue, _WRITING)
        self._start("kafka-produce")

    def is_broken(self) -> bool:
        return self.is_retired or self.fault is not None

    def close(self) -> None:
        with suppress(KafkaException):
            self.client.purge(blocking=False)
        super().close()

    def _run(self) -> None:
        while not self._closing.is_set():
            try:
                self.client.poll(0.2)
            except KafkaException as error:
                self._fail(f"the producer failed: {explain(error)}")
            self._notify()

    def _notify(self) -> None:
        for listener in tuple(self.listeners):
            listener()

    def _finish(self) -> None:
        """After a fault of this thread, each destination must still answer for what it has in flight."""
        while not self._closing.wait(0.2):
            self._notify()
        with suppress(KafkaException):
            self.client.purge()
            self.client.close()


def _producers() -> SharedConnections[SharedProducer]:
    return SharedConnections(limit=24)  # so many full windows fit librdkafka's queue of 100,000 records


@contextmanager
def producing(
    queue: KafkaSettings, context: TransportContext, overrides: Mapping[str, int], listener: Callable[[], None]
) -> Iterator[SharedProducer]:
    """`listener` is called after each round of delivery reports, and five times a second without any."""
    overrides = {"message.max.bytes": queue.max_message_size, **overrides}
    # A producer whose queue the user has resized is not shared, or one rule could leave another no room in it.
    owner = listener if "queue.buffering.max.messages" in queue.options else None
    producers, key = context.shared.get(_producers), (frozenset((queue.properties() | overrides).items()), owner)
    producer = producers.acquire(key, lambda: SharedProducer(queue, overrides))
    producer.listeners.add(listener)
    try:
        yield producer
    finally:
        producer.listeners.discard(listener)
        producers.release(key, producer)
