"""Holds what a broker has sent to a source until the worker reads it."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from bridge.contracts import WINDOW_BYTES

T = TypeVar("T")


class Inbox(Generic[T]):
    """A queue that knows its size in bytes. One thread calls `put`, and one other thread removes items.

    Each of the two threads has a counter of its own, so they need no lock. A transport stops receiving, in whatever way
    its protocol allows, while the inbox `is_full`.
    """

    def __init__(self, size_of: Callable[[T], int], max_bytes: int = 2 * WINDOW_BYTES, max_count: int = 2**31) -> None:
        self._size_of = size_of
        self._max_bytes, self._max_count = max_bytes, max_count
        self._items: deque[T] = deque()
        self._bytes_in = self._bytes_out = 0

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[T]:
        return iter(list(self._items))

    @property
    def size(self) -> int:
        return self._bytes_in - self._bytes_out

    @property
    def is_full(self) -> bool:
        return self.size > self._max_bytes or len(self._items) >= self._max_count

    def first(self) -> T | None:
        return self._items[0] if self._items else None

    def put(self, items: Sequence[T]) -> int:
        """Returns the size of these items."""
        size = sum(map(self._size_of, items))
        self._bytes_in += size
        self._items += items
        return size

    def take(self, count: int, size: int) -> list[T]:
        """The oldest items, as `Source.read` wants them: at most `count`, and no more once past `size` bytes."""
        pop, size_of = self._items.popleft, self._size_of
        taken, total = [], 0
        for _ in range(min(count, len(self._items))):
            taken.append(item := pop())
            if (total := total + size_of(item)) > size:
                break
        self._bytes_out += total
        return taken

    def put_back(self, items: Sequence[T]) -> None:
        """Undoes `take` for the last of the items that it gave."""
        self._items.extendleft(reversed(items))
        self._bytes_out -= sum(map(self._size_of, items))

    def clear(self) -> list[T]:
        """Removes and returns all items."""
        return self.take(len(self._items), 2**63)
