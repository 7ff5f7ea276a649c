"""Tells the sources in this process that a queue may have rows for them."""

import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple


class Waiter(NamedTuple):
    queue: str
    dead: bool  # it reads the queue's dead letters
    poll: float  # seconds between looks when no notice comes
    wake: Callable[[], None]


class Signals:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_owner: dict[object, Waiter] = {}
        self._by_queue: dict[str, tuple[Waiter, ...]] = {}  # tuples, so that `send` needs no lock
        # The watcher sets this. Calling it says that a row will be due in so many seconds.
        self.on_due: Callable[[float], None] = lambda seconds: None

    def add(self, owner: object, waiter: Waiter) -> None:
        """Also makes the watcher look at once, so that it learns the due times of that queue."""
        with self._lock:
            self._by_owner[owner] = waiter
            self._by_queue[waiter.queue] = (*self._by_queue.get(waiter.queue, ()), waiter)
        self.on_due(0)

    def remove(self, owner: object) -> None:
        """Does nothing if the owner has no waiter."""
        with self._lock:
            if gone := self._by_owner.pop(owner, None):
                self._by_queue[gone.queue] = tuple(each for each in self._by_queue[gone.queue] if each is not gone)

    def waiters(self) -> list[Waiter]:
        with self._lock:
            return list(self._by_owner.values())

    def send(self, queues: Iterable[str], *, dead: bool = False) -> None:
        for queue in queues:
            for waiter in self._by_queue.get(queue, ()):
                if waiter.dead == dead:
                    waiter.wake()
