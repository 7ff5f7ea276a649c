"""The one stream through which a worker tells what has become of its messages."""

import time
from collections.abc import Callable, Iterable, Sequence
from enum import Enum

import msgspec

from bridge.common import log
from bridge.contracts import Delivery
from bridge.store.failures import FailedAttempt

LOGGED_A_MINUTE = 20  # failures of one worker; the store has them all


class Fate(Enum):
    """The values are the names of the rule's counters."""

    DELIVERED = "delivered"
    DUPLICATE = "duplicates"  # the destination, or the store, had it from an earlier delivery
    DROPPED = "dropped"
    STAGED = "staged"  # moved to the store, for the rule's other worker
    RETRIED = "retried"
    DEAD = "dead"


class Event(msgspec.Struct, frozen=True):
    """Messages from one read that have met the same fate. It is durable, and their source has not been told yet."""

    fate: Fate
    deliveries: Sequence[Delivery]
    failures: Sequence[FailedAttempt] = ()  # for RETRIED and DEAD, one for each delivery


Listener = Callable[[Event], None]


class Events:
    """Listeners run on the worker's thread, before the acknowledgement. They must be quick, and change no message."""

    def __init__(self, listeners: Iterable[Listener]) -> None:
        self._listeners = tuple(listeners)

    def publish(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)


class FailureLog:
    """Logs the first failures of each minute."""

    def __init__(self) -> None:
        self._minute, self._logged = 0.0, 0

    def listen(self, event: Event) -> None:
        if event.failures and (minute := time.monotonic() // 60) != self._minute:
            self._minute, self._logged = minute, 0
        for failure in event.failures[: LOGGED_A_MINUTE - self._logged]:
            self._logged += 1
            fields = {"rule": failure.rule, "attempt": failure.attempts, "error": failure.error[:500]}
            if failure.wait is None:
                log.error("dead letter", **fields)
            else:
                log.warning("failed, will retry", **fields, seconds=round(failure.wait, 2))
