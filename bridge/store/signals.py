"""Tells the sources in this process that a queue may have rows for them."""

import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple


class Waiter(NamedTuple):
    queue: str
    dead: bool  # reads the queue's dead letters
    poll: float  # seconds between looks when no notice comes
    wake: Callable[[], None]


class Signals:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiters: dict[str, tuple[Waiter, ...]] = {}
        self.on_due: Callable[[float], None] = lambda seconds: None  # a row will be due in this many seconds

    def add(self, waiter: Waiter) -> None:
        with self._lock:
            self._waiters[waiter.queue] = (*self._waiters.get(waiter.queue, ()), waiter)

    def remove(self, waiter: Waiter) -> None:
        with self._lock:
            self._waiters[waiter.queue] = tuple(other for other in self._waiters[waiter.queue] if other is not waiter)

    def waiters(self) -> list[Waiter]:
        with self._lock:
            return [waiter for waiters in self._waiters.values() for waiter in waiters]

    def send(self, queues: Iterable[str], *, dead: bool = False) -> None:
        for queue in queues:
            for waiter in self._waiters.get(queue, ()):
                if waiter.dead == dead:
                    waiter.wake()
