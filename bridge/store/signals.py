"""Tells the readers in this process that a queue may have rows for them."""

import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple


class Reader(NamedTuple):
    queue: str
    dead: bool  # reads the queue's dead letters
    poll: float  # seconds between looks when no notice comes
    wake: Callable[[], None]


class Signals:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readers: dict[str, tuple[Reader, ...]] = {}
        self.on_due: Callable[[float], None] = lambda seconds: None  # a row will be due in this many seconds

    def add(self, reader: Reader) -> None:
        with self._lock:
            self._readers[reader.queue] = (*self._readers.get(reader.queue, ()), reader)

    def remove(self, reader: Reader) -> None:
        with self._lock:
            self._readers[reader.queue] = tuple(other for other in self._readers[reader.queue] if other is not reader)

    def readers(self) -> list[Reader]:
        with self._lock:
            return [reader for readers in self._readers.values() for reader in readers]

    def send(self, queues: Iterable[str], *, dead: bool = False) -> None:
        for queue in queues:
            for reader in self._readers.get(queue, ()):
                if reader.dead == dead:
                    reader.wake()
