"""A transport for tests, whose queues are in this process's memory and are lost with it.

No config can choose it: it has no URL scheme, and its settings need a `MemoryBroker` object, which TOML cannot spell.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from uuid import uuid4

from pydantic import Field, InstanceOf

from bridge.common.clock import SYSTEM_CLOCK, Clock
from bridge.common.settings import Duration
from bridge.contracts import Delivery, Destination, Done, Report, Source
from bridge.errors import Down, Unconfirmed
from bridge.message import Message, Origin, from_json, to_json
from bridge.transports.context import TransportContext
from bridge.transports.queue import Capabilities, Queue


@dataclass(eq=False)
class MemoryEntry:
    """One message in a queue."""

    form: dict[str, object]  # the JSON form, so that no writer or reader shares an object with the queue
    size: int
    identity: str = field(default_factory=lambda: uuid4().hex)
    holder: object = None  # the source that has read it and not settled it
    held_until: float = 0.0


class MemoryBroker:
    """The queues, and what a test can do to their server. `lock` guards all of it."""

    def __init__(self, clock: Clock = SYSTEM_CLOCK) -> None:
        self.clock = clock
        self.lock = threading.RLock()
        self.queues: defaultdict[str, dict[MemoryEntry, None]] = defaultdict(dict)  # each is an ordered set
        self.readers: dict[object, Callable[[], None]] = {}  # the `wake` of each open source
        self.writers: dict[MemoryDestination, dict[Delivery, MemoryEntry]] = {}  # what each has left unconfirmed
        self.is_running = True
        self.is_blocked = False

    def stop(self) -> None:
        """Breaks every connection and refuses new ones. Confirmed messages stay."""
        with self.lock:
            self.is_running = False
            for writer, unconfirmed in self.writers.items():
                writer.report(list(unconfirmed), Unconfirmed(f"{writer.queue.key}: the connection broke"))
            self.wake_readers()
            self.readers.clear()
            self.writers.clear()
            for entries in self.queues.values():
                for entry in entries:
                    entry.holder = None

    def start(self) -> None:
        self.is_running = True

    def restart(self) -> None:
        self.stop()
        self.start()

    @contextmanager
    def blocked(self) -> Iterator[None]:
        """Within the `with` block, the broker delivers nothing and confirms nothing."""
        self.is_blocked = True
        try:
            yield
        finally:
            self.is_blocked = False
            self.confirm()

    def confirm(self) -> None:
        """Adds what the destinations have written to the queues, unless the broker is blocked."""
        with self.lock:
            if self.is_blocked:
                return
            for writer, unconfirmed in self.writers.items():
                if unconfirmed:
                    self.queues[writer.queue.name] |= dict.fromkeys(unconfirmed.values())
                    writer.report(list(unconfirmed), Done.DELIVERED)
                    unconfirmed.clear()
            self.wake_readers()

    def wake_readers(self) -> None:
        for wake in self.readers.values():
            wake()


class MemoryQueue(Queue):
    capabilities = Capabilities(identity=True, order=True, exclusive=True, groups=True, backlog=True, wake=True)

    broker: InstanceOf[MemoryBroker]
    deadline: Duration = Field(30.0, gt=0, description="How long a reader keeps a message that it does not renew")

    @classmethod
    def on(cls, broker: MemoryBroker, name: str = "Q", **keys: object) -> "MemoryQueue":
        table = {"url": "memory://", "name": name, "label": name, "key": f"queues.{name}", "broker": broker, **keys}
        return cls.model_validate(table)

    def source(self, context: TransportContext) -> Source:
        return MemorySource(self, context.exclusive)

    def destination(self, context: TransportContext) -> Destination:
        return MemoryDestination(self)

    def peek(self, context: TransportContext) -> Iterator[Message]:
        with self.entries() as entries:
            return map(self.message_of, list(entries))

    def probe(self, context: TransportContext) -> int:
        with self.entries() as entries:
            return len(entries)

    @contextmanager
    def entries(self) -> Iterator[dict[MemoryEntry, None]]:
        """The queue's messages, under the broker's lock. Raises Down if the broker is stopped."""
        with self.broker.lock:
            if not self.broker.is_running:
                raise Down(f"{self.key}: the broker is stopped")
            yield self.broker.queues[self.name]

    def message_of(self, entry: MemoryEntry) -> Message:
        message = from_json(entry.form)
        message.origin = message.origin or Origin(self.label, message.id, self.name)
        return message


class MemorySource(Source):
    def __init__(self, queue: MemoryQueue, exclusive: bool) -> None:
        self.queue, self.broker, self.exclusive = queue, queue.broker, exclusive
        self.renew_every = queue.deadline / 3

    def open(self, wake: Callable[[], None]) -> None:
        with self.queue.entries():
            self.broker.readers[self] = wake

    def check(self) -> None:
        if self not in self.broker.readers:
            raise Down(f"{self.queue.key}: the connection broke")

    def read(self, count: int, size: int) -> list[Delivery]:
        with self.queue.entries() as entries:
            self.check()
            now, deliveries = self.broker.clock.monotonic(), list[Delivery]()
            holders = {entry.holder for entry in entries if entry.held_until > now} if self.exclusive else set()
            if self.broker.is_blocked or holders - {self, None}:
                return []
            for entry in entries:
                if len(deliveries) == count or size < 0:
                    break
                if entry.holder is None or entry.held_until <= now:
                    entry.holder, entry.held_until = self, now + self.queue.deadline
                    deliveries.append(Delivery(self.queue.message_of(entry), entry, entry.size, entry.identity))
                    size -= entry.size
            return deliveries

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        with self.queue.entries() as entries:
            for entry in self._still_held(deliveries):
                entries.pop(entry, None)
            self.broker.wake_readers()  # an exclusive reader may have been waiting for these

    def release(self, deliveries: Sequence[Delivery]) -> None:
        with self.queue.entries():
            for entry in self._still_held(deliveries):
                entry.holder = None
            self.broker.wake_readers()

    def renew(self, deliveries: Sequence[Delivery]) -> None:
        with self.queue.entries():
            for entry in self._still_held(deliveries):
                entry.held_until = self.broker.clock.monotonic() + self.queue.deadline

    def _still_held(self, deliveries: Sequence[Delivery]) -> list[MemoryEntry]:
        """Leaves out the messages that another reader has taken since their deadline passed."""
        self.check()
        return [delivery.handle for delivery in deliveries if delivery.handle.holder is self]

    def drained(self) -> bool:
        return not self.backlog()

    def backlog(self) -> int:
        with self.queue.entries() as entries:
            return len(entries)

    def close(self) -> None:
        with self.broker.lock:
            self.broker.readers.pop(self, None)
            for entry in self.broker.queues[self.queue.name]:
                if entry.holder is self:
                    entry.holder = None
            self.broker.wake_readers()


class MemoryDestination(Destination):
    def __init__(self, queue: MemoryQueue) -> None:
        self.queue, self.broker = queue, queue.broker

    def open(self, report: Report) -> None:
        self.report = report
        with self.queue.entries():
            self.broker.writers[self] = {}

    def check(self) -> None:
        if self not in self.broker.writers:
            raise Down(f"{self.queue.key}: the connection broke")

    def write(self, batch: Sequence[Delivery]) -> None:
        with self.broker.lock:
            self.check()
            self.broker.writers[self] |= {
                each: MemoryEntry(to_json(each.message), len(each.message.body or b"")) for each in batch
            }
            self.broker.confirm()

    def close(self) -> None:
        with self.broker.lock:
            self.broker.writers.pop(self, None)
