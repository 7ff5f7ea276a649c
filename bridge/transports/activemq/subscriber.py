"""Keeps a source subscribed, on terms that fit its rule."""

import contextlib
from collections.abc import Callable
from time import monotonic

from bridge.transports.activemq import artemis, classic
from bridge.transports.activemq.connection import ConnectionHolder
from bridge.transports.activemq.frames import StompError
from bridge.transports.activemq.prefetch import MAX_WINDOW, StompPrefetchPolicy
from bridge.transports.activemq.reorder import Reordering
from bridge.transports.activemq.routing import Route
from bridge.transports.activemq.settings import ActiveMQQueue
from bridge.transports.activemq.subscription import StompSubscription, SubscriptionOptions

_PAGE = 200  # what Classic reads of a queue at a time
_STUCK_AFTER = 0.25  # Seconds without an ack, when the rule has asked for a larger window.
_STUCK_AT_MOST_AFTER = 2.0  # The same when the window is as large as one subscription's gets.


class Subscriber:
    """To change its window or its way of acknowledging, it subscribes anew at a moment when nothing is unsettled.

    What it had only prefetched goes back to the broker then, without using up a delivery. Where that could upset the
    order, it first lets the old subscription run empty.

    A message may stay unsettled for long, as in an outage, while the rule wants to try those behind it. The intake then
    subscribes a second time, and ends the earlier subscription once all that it brought is settled.
    """

    def __init__(
        self,
        settings: ActiveMQQueue,
        exclusive: bool,
        link: ConnectionHolder,
        counters: artemis.QueueCounters,
        route: Route,
        wake: Callable[[], None],
    ) -> None:
        self._settings, self._exclusive, self._link, self._wake = settings, exclusive, link, wake
        self._counters, self._route = counters, route
        self.connection = link.connect()
        self.on_artemis = self.connection.is_artemis
        self.on_classic_queue = not self.on_artemis and settings.topic is None
        sole = not self.on_artemis and not self.on_classic_queue  # Classic lets one consumer read a subscription.
        self._may_add = not exclusive and not sole
        self.pace = StompPrefetchPolicy(constant=exclusive and self.on_classic_queue, sole=sole)
        self.pace.returned = MAX_WINDOW if self.on_classic_queue else 0
        self.held_room = 0  # how much of a window the held messages take up
        self.transform = False
        self.is_suspended = False
        self._subscription: StompSubscription | None = None
        self._earlier: list[StompSubscription] = []
        self._is_order_checked = not (exclusive and self.on_classic_queue)
        self._reordering: Reordering | None = None
        self._lock: artemis.ConsumerLock | None = None

    def start(self) -> None:
        if not self._exclusive and not self.on_artemis:
            self._subscribe(SubscriptionOptions(0))  # the rule has yet to say how many it wants
            self._wake()
        elif self._exclusive and self.on_artemis:
            self._lock = artemis.ConsumerLock(self.connection, self._route, self._wake)
            self._lock.contend()
        else:
            self._subscribe(self._terms(), classic.EXCLUSIVE if self.on_classic_queue else {})

    def stop(self) -> None:
        subscription, lock, self._subscription, self._lock = self._subscription, self._lock, None, None
        earlier, self._earlier = self._earlier, []
        with contextlib.suppress(StompError):
            for each in earlier:
                each.stop(None)
            if subscription:
                subscription.stop(2)
        if lock and self.connection.handlers.pop(lock.name, None):
            self.connection.unsubscribe(lock.name)

    def current(self) -> StompSubscription | None:
        """None while another bridge has the lock."""
        if self.connection.wire.fault:
            raise StompError(self.connection.wire.fault)
        if self._subscription and not self._subscription.terms.window:
            self._subscription.stop()
            self._subscribe(self._terms())
        elif not self._subscription and self._may_subscribe():
            self._subscribe(self._terms())
        return self._subscription

    def _may_subscribe(self) -> bool:
        """On Artemis, newer messages must not overtake what the last holder had, or what the broker has mislaid."""
        if self.is_suspended or not (self._lock and self._lock.is_ours):
            return False
        return not any(self._counters.read("deliveringCount") or ())

    def subscriptions(self) -> list[StompSubscription]:
        """Oldest first."""
        return [*self._earlier, self._subscription] if self._subscription else []

    def suspend(self) -> None:
        """On Artemis, gives back what was prefetched and keeps the lock."""
        if self._subscription and not self._subscription.unsettled:
            self._subscription.stop()
            self._subscription, self.is_suspended = None, True

    def ack(self, handles: list[str]) -> None:
        if not (subscription := self.current()):
            return
        for earlier in self._earlier:
            earlier.ack(handles)
        self.pace.acked(len(handles), subscription.ack(handles))
        self._end_earlier()
        if not subscription.unsettled and (subscription.inbox or subscription.is_waiting() or self._reordering):
            self._wake()  # a change of terms may have been waiting for this

    def ready(self, is_hungry: bool) -> StompSubscription | None:
        """The subscription whose frames may be handed out now. `is_hungry` says that the rule has room for more."""
        subscription, pace = self.current(), self.pace
        self._end_earlier()
        for earlier in self._earlier:
            if earlier.inbox and not earlier.blocked:
                self._wake()  # The later subscriptions may have frames too.
                return earlier
        if subscription and (self._reordering or (subscription.inbox and not self._is_order_checked)):
            return self._ready_in_order(subscription)
        if not subscription or not subscription.arrived:  # so a standby never usurps
            return subscription
        if not pace.size and subscription.inbox:
            pace.saw(1, subscription.inbox[0][3])
        if subscription.blocked or (subscription.overflowed and not subscription.inbox):
            if not subscription.unsettled:
                self._renew(subscription, in_order=False)
            return None
        if is_hungry and self._is_stuck(subscription):
            if not subscription.inbox:
                # Without acks the broker sends the earlier subscription nothing more, so it does come to an end.
                subscription.withholding = True
                self._earlier.append(subscription)
                self._subscribe(self._terms()._replace(cumulative=False))
            return self._subscription
        if not pace.is_outgrown(subscription, self._terms(subscription.arrived)):
            pace.settled()
            subscription.flush()
            return subscription
        may_return = pace.may_return(subscription)
        if not subscription.unsettled and (may_return or not subscription.inbox):
            return None if self._renew(subscription, in_order=not may_return) else subscription
        if not (until := pace.pause()):
            subscription.flush()
            return subscription
        subscription.alarm, subscription.withholding = until, not may_return
        return None if may_return else subscription

    def _ready_in_order(self, subscription: StompSubscription) -> StompSubscription | None:
        """For an ordered rule's first messages from a Classic queue, and for as long as they are out of order."""
        reordering = self._reordering
        if reordering is None:
            self._is_order_checked = True
            reordering = Reordering(self.connection, self._settings.address())
            if not reordering.is_needed(subscription):
                return self.ready(is_hungry=False)
        elif not reordering.has_all(subscription):
            if not reordering.gives_up(subscription):
                return None
        elif subscription.inbox and not subscription.blocked:
            return subscription
        if not subscription.unsettled:
            with self._frozen():
                subscription.stop()
                ids = reordering.next_ids()
                self._reordering = reordering if ids else None
                options = classic.USURP | (classic.with_ids(ids) if ids else {})
                self._subscribe(SubscriptionOptions(len(ids)) if ids else self._terms(), options)
        return None

    def _is_stuck(self, subscription: StompSubscription) -> bool:
        """True if unsettled messages have filled the window for a while, and the rule wants more."""
        if not (self._may_add and subscription.unsettled):
            return False
        if sum(len(each.unsettled) for each in self.subscriptions()) >= self.pace.wanted:
            return False
        patience = _STUCK_AFTER if self._terms().window > subscription.terms.window else _STUCK_AT_MOST_AFTER
        if monotonic() > subscription.busy_at + patience:
            subscription.flush()  # Acks that were kept back may be all that the broker waits for.
        if monotonic() <= subscription.busy_at + patience:
            subscription.stuck_alarm = subscription.busy_at + patience
            return False
        return subscription.may_be_full()

    def _end_earlier(self) -> None:
        for earlier in [each for each in self._earlier if not each.unsettled and (each.blocked or not each.inbox)]:
            with self._frozen():  # Or its last acks would fetch messages, which would then go back out of order.
                earlier.stop()
            self._earlier.remove(earlier)

    def _frozen(self) -> contextlib.AbstractContextManager[None]:
        if self.on_classic_queue:
            return classic.frozen(self.connection, self._settings.address())
        return contextlib.nullcontext()

    def stir(self, subscription: StompSubscription, at_once: bool) -> None:
        """Classic reads the next page of a queue only when something happens there, as a rule an acknowledgement."""
        is_due = at_once or subscription.arrived - subscription.stirred_at >= _PAGE
        if is_due and self.on_classic_queue and not subscription.inbox and subscription.has_room():
            subscription.stirred_at = subscription.arrived
            name = self.connection.new_name()
            self.connection.subscribe(self._settings.address(), name, "client", {"activemq.prefetchSize": "0"})
            self.connection.unsubscribe(name)

    def _terms(self, arrived: int = 0) -> SubscriptionOptions:
        return self.pace.terms(self.on_artemis, self.held_room, self.transform, arrived)

    def _subscribe(self, terms: SubscriptionOptions, options: dict[str, str] | None = None) -> None:
        if self.on_artemis:
            options = {"destination": self._route.destination, "subscription-type": self._route.routing_type}
        self._subscription = StompSubscription(self.connection, terms, self._wake)
        self._subscription.start(self._settings, options or {})

    def _renew(self, old: StompSubscription, in_order: bool) -> bool:
        """With `in_order`, only if nothing has to be returned."""
        connection, pace = self.connection, self.pace
        with self._frozen():
            if self.on_classic_queue and in_order:
                classic.await_dispatched(connection, self._settings.address())
                if old.inbox:
                    return False
            terms = self._terms(old.arrived)
            old.stop()
            if self.on_classic_queue:
                unsent = 0 if in_order else old.terms.window + old.terms.spare
                pace.returned = max(0, pace.returned - old.arrived) + max(unsent, len(old.held))
            pace.settled()
            if self._earlier or not connection.is_broken():
                self._subscribe(terms, classic.USURP if self._exclusive and self.on_classic_queue else {})
                return True
        self.stop()
        self.connection = self._link.connect()
        self.start()
        return True
