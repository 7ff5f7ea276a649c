"""Restores the order of a Classic queue for an ordered rule.

Classic puts messages that come back behind those that came back earlier. Say a consumer gives back messages 1 to 1,000,
and the next one takes 1 to 256 and stops: the queue then delivers 257 to 1,000 ahead of 1 to 256. A browser still sees
the true order, so where the two differ, the source asks for the messages by their ids, a few at a time.
"""

import contextlib
from collections import deque
from time import monotonic

from bridge.contracts import WINDOW_BYTES
from bridge.transports.activemq import classic
from bridge.transports.activemq.connection import StompConnection
from bridge.transports.activemq.prefetch import MAX_WINDOW
from bridge.transports.activemq.subscription import StompSubscription

_STEP = 32  # Their ids must fit in one header line.
_MOST = 2 * MAX_WINDOW  # More messages than this are not likely to have come back.
_PATIENCE = 5.0


class Reordering:
    def __init__(self, connection: StompConnection, address: str) -> None:
        self._connection, self._address = connection, address
        self._left = _MOST
        self._ranks: dict[str, int] = {}

    def is_needed(self, subscription: StompSubscription) -> bool:
        """Compares the first prefetch of a new subscription with the head of the queue."""
        classic.await_dispatched(self._connection, self._address)
        arrived = [frame[1].get("message-id", "") for frame in list(subscription.inbox)]
        head = self._head(len(arrived))
        return head != arrived[: len(head)]

    def next_ids(self) -> list[str]:
        """What to subscribe to next. Empty once the queue's own order can be trusted again."""
        ids = self._head(min(_STEP, self._left)) if self._left > 0 else []
        self._left -= len(ids)
        self._ranks = {name: rank for rank, name in enumerate(ids)}
        return ids

    def has_all(self, subscription: StompSubscription) -> bool:
        """True once all those have arrived, which it then sorts."""
        if subscription.arrived < len(self._ranks):
            subscription.alarm = subscription.started + _PATIENCE
            return False
        subscription.inbox = deque(sorted(subscription.inbox, key=lambda f: self._ranks.get(f[1]["message-id"], 0)))
        return True

    def gives_up(self, subscription: StompSubscription) -> bool:
        """A message may have expired since the browse, or be with a consumer that is not exclusive."""
        if monotonic() < subscription.started + _PATIENCE:
            return False
        self._left = 0
        return True

    def _head(self, count: int) -> list[str]:
        ids: list[str] = []
        size = 0
        with contextlib.closing(classic.browse(self._connection, self._address, min(count, 8))) as frames:
            for frame in frames:
                size += frame[3]
                if ids and size > WINDOW_BYTES // 2:  # They must all fit in the inbox.
                    break
                ids.append(frame[1].get("message-id", ""))
                if len(ids) >= count:
                    break
        return ids
