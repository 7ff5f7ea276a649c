"""Keeps a source subscribed, with options that fit its rule. Each kind of broker has a subclass."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from bridge.transports.activemq.connection import ConnectionHolder
from bridge.transports.activemq.frames import Frame, StompError
from bridge.transports.activemq.prefetch import StompPrefetchPolicy
from bridge.transports.activemq.routing import Route
from bridge.transports.activemq.settings import ActiveMQSettings
from bridge.transports.activemq.subscription import StompSubscription, SubscriptionOptions
from bridge.transports.context import TransportContext

DRAINED_AFTER = 1.0  # seconds of silence, where the broker gives no proof that nothing is left
_STUCK_AFTER = 0.25  # seconds without an ack, when the rule has asked for a larger window
_STUCK_AT_MOST_AFTER = 2.0  # the same, when the window is as large as one subscription's gets


@dataclass
class SourceState:
    """What a source keeps from one connection to the next."""

    settings: ActiveMQSettings
    context: TransportContext
    holder: ConnectionHolder
    route: Route  # on Artemis
    node_id: str = ""  # of an Artemis broker; a backup has that of its primary
    wanted: int = 64  # how many messages the rule can have in hand
    is_transform_untried: bool = False  # Classic was asked to convert messages, and has not shown one yet


class Inspected(NamedTuple):
    """What was learnt of a frame that may not show all of its message."""

    message_id: str  # of the message to hold, which is an earlier one if Artemis has skipped that
    content: bytes | str | None  # the body to deliver, or why the message is held, or None if that is not known yet
    room: int  # how much of a window it takes up while it is held


class Subscriber(ABC):
    """To change its window or its way of acknowledging, it subscribes anew at a moment when nothing is unsettled.

    What it had only prefetched goes back to the broker then, without using up a delivery. Where that could upset the
    order, it first lets the old subscription run empty.

    A message may stay unsettled for long, as in an outage, while the rule wants to try those behind it. The subscriber
    then subscribes a second time, and ends the earlier subscription once all that it brought is settled.
    """

    handle_header: str  # the header whose value an ACK takes

    def __init__(self, state: SourceState, wake: Callable[[], None]) -> None:
        self._state, self._settings, self._exclusive, self.wake = state, state.settings, state.context.exclusive, wake
        self.connection = state.holder.connect()
        self.prefetch = StompPrefetchPolicy()
        self.held: dict[str, Inspected] = {}  # by id, the messages that stay at the broker since we cannot read them
        self._may_add = not self._exclusive
        self._subscription: StompSubscription | None = None
        self._earlier: list[StompSubscription] = []
        self._last_seen: tuple[object, float] = None, 0.0

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def inspect(self, subscription: StompSubscription, frames: list[Frame]) -> dict[str, Inspected]:
        """By handle, for each of these frames that cannot simply be delivered."""

    @abstractmethod
    def place(self) -> str:
        """Names the queue or the durable subscription in the identities of its messages."""

    @abstractmethod
    def unique_id(self, headers: dict[str, str]) -> str | None:
        """The rest of a message's identity, if it has one."""

    @abstractmethod
    def is_drained(self, subscription: StompSubscription | None) -> bool:
        """Asked only while the subscription is idle."""

    @abstractmethod
    def _options(self, arrived: int = 0) -> SubscriptionOptions:
        """The options that a new subscription should have."""

    @abstractmethod
    def _headers(self, options: SubscriptionOptions) -> dict[str, str]: ...

    @property
    def is_waiting_for_held(self) -> bool:
        """A rule that keeps order cannot pass a held message."""
        return self._exclusive and bool(self.held)

    def held_lines(self) -> list[str]:
        return [f"{name}: {each.content!s}" for name, each in self.held.items()]

    def backlog(self) -> int | None:
        """Also notices if an operator has removed the held message that the rule waits for, as no consumer is told."""
        return None

    def subscriptions(self) -> list[StompSubscription]:
        """Oldest first."""
        return [*self._earlier, self._subscription] if self._subscription else []

    def current(self) -> StompSubscription | None:
        """None while an ordered rule on Artemis waits for its turn."""
        if self.connection.wire.fault:
            raise StompError(self.connection.wire.fault)
        return self._subscription

    def stop(self) -> None:
        earlier, subscription, self._earlier, self._subscription = self._earlier, self._subscription, [], None
        with contextlib.suppress(StompError):
            for each in earlier:
                each.stop(None)
            if subscription:
                subscription.stop(2)

    def ack(self, handles: list[str]) -> None:
        if subscription := self.current():
            for earlier in self._earlier:
                earlier.ack(handles)
            self.prefetch.note_acks(len(handles), subscription.ack(handles))
            self._end_earlier()
            if not subscription.unsettled:
                self.wake()  # A change of options may have been waiting for this.

    def ready(self, is_hungry: bool) -> StompSubscription | None:
        """The subscription whose frames may be handed out now. `is_hungry` says that the rule has room for more."""
        subscription = self.current()
        if not subscription or self.is_waiting_for_held:
            return None
        self._end_earlier()
        for earlier in self._earlier:
            if earlier.inbox and not earlier.is_blocked:
                self.wake()  # The later subscriptions may have frames too.
                return earlier
        # A standby gets no frames. It must keep its subscription, since a new one would take the queue over.
        return self._adjust(subscription, is_hungry) if subscription.arrived else None

    def _adjust(self, subscription: StompSubscription, is_hungry: bool) -> StompSubscription | None:
        """Replaces the subscription or adds one, if that is needed and possible. Returns what `ready` does."""
        prefetch = self.prefetch
        if not prefetch.mean_size and (first := subscription.inbox.first()):
            prefetch.note_frames(1, first.size)
        if subscription.is_blocked or (subscription.is_overflowed and not subscription.inbox):
            if not subscription.unsettled:
                self._resubscribe(subscription, may_return=True)
            return None
        if is_hungry and self._is_stuck(subscription):
            if not subscription.inbox:
                # Without acks the broker sends the earlier subscription nothing more, so it does come to an end.
                subscription.is_withholding = True
                self._earlier.append(subscription)
                self._subscribe(self._options()._replace(cumulative=False))
            return self._subscription
        if prefetch.should_change(subscription, self._options(subscription.arrived)):
            may_return = prefetch.may_return(subscription)
            if not subscription.unsettled and (may_return or not subscription.inbox):
                return None if self._resubscribe(subscription, may_return) else subscription
            if until := prefetch.pause():
                subscription.wake_at(until)
                subscription.is_withholding = not may_return
                return None if may_return else subscription
        else:
            prefetch.reset_pauses()
        subscription.flush()
        return subscription

    def _resubscribe(self, old: StompSubscription, may_return: bool) -> bool:
        """False if it has kept the old subscription, whose messages may not be returned."""
        old.stop()
        self.prefetch.reset_pauses()
        self._subscribe(self._options())
        return True

    def _is_stuck(self, subscription: StompSubscription) -> bool:
        """True if unsettled messages have filled the window for a while, and the rule wants more."""
        if not (self._may_add and subscription.unsettled):
            return False
        if sum(len(each.unsettled) for each in self.subscriptions()) >= self._state.wanted:
            return False
        timeout = _STUCK_AFTER if self._options().window > subscription.options.window else _STUCK_AT_MOST_AFTER
        if monotonic() > subscription.busy_at + timeout:
            subscription.flush()  # Acks that were withheld may be all that the broker waits for.
        if monotonic() <= subscription.busy_at + timeout:
            subscription.wake_at(subscription.busy_at + timeout)
            return False
        return not subscription.has_room()

    def _end_earlier(self) -> None:
        for earlier in [each for each in self._earlier if not each.unsettled and (each.is_blocked or not each.inbox)]:
            with self._dispatch_paused():  # Its last acks would fetch messages, which would go back out of order.
                earlier.stop()
            self._earlier.remove(earlier)

    def _dispatch_paused(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def after_read(self, subscription: StompSubscription, has_kept_some: bool) -> None:  # noqa: B027
        """`has_kept_some` says that some of the frames were held or put back."""

    def _spare(self) -> int:
        """Room for the held messages and as many again. An ordered rule needs none, as it stops at the first."""
        return 0 if self._exclusive else 2 * sum(each.room for each in self.held.values())

    def _subscribe(self, options: SubscriptionOptions, more: dict[str, str] | None = None) -> None:
        headers = self._headers(options) | (more or {})
        if self._settings.subscription:
            headers["activemq.subscriptionName"] = self._settings.subscription
        self._subscription = StompSubscription(self.connection, options, self.wake)
        self._subscription.start(headers)

    def _silence(self, subscription: StompSubscription, *more: object) -> float:
        """Seconds for which the callers have seen nothing arrive, and the same `more`."""
        if (seen := (subscription.name, subscription.arrived, more)) != self._last_seen[0]:
            self._last_seen = seen, monotonic()
        return monotonic() - self._last_seen[1]
