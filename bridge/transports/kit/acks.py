"""For brokers whose acknowledgement covers everything before it."""

from collections import deque
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

Handle = TypeVar("Handle", bound=Hashable)


class CumulativeAcks(Generic[Handle]):
    """Follows handles in the order of delivery, and tells how far the unbroken run of settled ones reaches."""

    def __init__(self) -> None:
        self._open: deque[Handle] = deque()
        self._settled: set[Handle] = set()

    def __len__(self) -> int:
        """Handles that no acknowledgement covers yet."""
        return len(self._open)

    def add(self, handles: Iterable[Handle]) -> None:
        self._open.extend(handles)

    def settle(self, handles: Iterable[Handle]) -> Handle | None:
        """The handle to acknowledge now, or None if the run did not grow."""
        settled, waiting = self._settled, self._open
        settled.update(handles)
        last = None
        while waiting and waiting[0] in settled:
            last = waiting.popleft()
            settled.remove(last)
        return last
