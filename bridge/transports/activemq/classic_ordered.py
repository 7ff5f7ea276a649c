"""Reads a Classic queue for a rule that keeps order.

Classic puts messages that come back behind those that came back earlier. Say a consumer gives back messages 1 to 1,000,
and the next one takes 1 to 256 and stops: the queue then delivers 257 to 1,000 ahead of 1 to 256. A browser still sees
the true order, so where the two differ, the subscriber asks for the messages by their ids, a few at a time.
"""

import contextlib
from collections.abc import Sequence
from time import monotonic

from bridge.contracts import WINDOW_BYTES
from bridge.transports.activemq import classic
from bridge.transports.activemq.classic_subscriber import ClassicSubscriber
from bridge.transports.activemq.prefetch import MAX_WINDOW
from bridge.transports.activemq.subscription import StompSubscription, SubscriptionOptions

_IDS_AT_ONCE = 32  # They must fit in one header line.
_IDS_TIMEOUT = 5.0


class OrderedQueueSubscriber(ClassicSubscriber):
    _is_order_checked = False
    _ids: Sequence[str] = ()  # all that the present subscription has asked for, in the true order
    _ids_left = 2 * MAX_WINDOW  # More messages than this are not likely to have come back.

    def backlog(self) -> None:
        subscription = self.current() if self.held else None
        if subscription and not classic.has_message(self.connection, self._address, *self.held):
            self.held, subscription.is_blocked = {}, True
            self.wake()

    def ready(self, is_hungry: bool) -> StompSubscription | None:
        subscription = self.current()
        if not subscription or self.held or not (self._is_order_checked or subscription.inbox):
            return None
        if not self._is_order_checked:
            self._is_order_checked = True
            if self._is_in_order(subscription):
                return super().ready(is_hungry)
        elif not self._ids:
            return super().ready(is_hungry)
        elif subscription.arrived < len(self._ids):
            if monotonic() < (deadline := subscription.started + _IDS_TIMEOUT):
                subscription.wake_at(deadline)
                return None
            self._ids_left = 0  # A message has expired since the browse, or is with a consumer that is not exclusive.
        elif subscription.inbox and not subscription.is_blocked:
            ranks = {name: rank for rank, name in enumerate(self._ids)}
            frames = subscription.inbox.clear()
            subscription.put_back(sorted(frames, key=lambda frame: ranks.get(frame.headers["message-id"], 0)))
            return subscription
        if not subscription.unsettled:
            self._subscribe_to_next_ids(subscription)
        return None

    def _is_in_order(self, subscription: StompSubscription) -> bool:
        """Compares the first prefetch with the head of the queue."""
        classic.await_dispatched(self.connection, self._address)
        arrived = [frame.headers.get("message-id", "") for frame in subscription.inbox]
        head = self._head(len(arrived))
        return head == arrived[: len(head)]

    def _subscribe_to_next_ids(self, old: StompSubscription) -> None:
        """Subscribes to the whole queue once its own order can be trusted again."""
        with self._dispatch_paused():
            old.stop()
            self._ids = ids = self._head(min(_IDS_AT_ONCE, self._ids_left)) if self._ids_left > 0 else []
            self._ids_left -= len(ids)
            if ids:
                self._subscribe(SubscriptionOptions(len(ids)), self._renewal_headers | classic.with_ids(ids))
            else:
                self._subscribe(self._options(), self._renewal_headers)

    def _head(self, count: int) -> list[str]:
        ids: list[str] = []
        size = 0
        with contextlib.closing(classic.browse(self.connection, self._address, min(count, 8))) as frames:
            for frame in frames:
                if (size := size + frame.size) > WINDOW_BYTES // 2 and ids:  # They must all fit in the inbox.
                    break
                ids.append(frame.headers.get("message-id", ""))
                if len(ids) >= count:
                    break
        return ids
