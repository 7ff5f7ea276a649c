"""Keeps a source subscribed, on terms that fit its rule."""

import contextlib
from collections.abc import Callable

from bridge.transports.stomp import artemis, classic
from bridge.transports.stomp.connection import Link
from bridge.transports.stomp.frames import Broken
from bridge.transports.stomp.pace import MAX_WINDOW, Pace
from bridge.transports.stomp.settings import StompQueue
from bridge.transports.stomp.subscription import Subscription, Terms

_PAGE = 200  # what Classic reads of a queue at a time


class Intake:
    """To change its window or its way of acknowledging, it subscribes anew at a moment when nothing is unsettled.

    What it had only prefetched goes back to the broker then, without using up a delivery. Where that could upset the
    order, it first lets the old subscription run empty.
    """

    def __init__(
        self, settings: StompQueue, exclusive: bool, link: Link, counters: artemis.Counters, wake: Callable[[], None]
    ) -> None:
        self._settings, self._exclusive, self._link, self._wake = settings, exclusive, link, wake
        self._counters = counters
        self.connection = link.connect()
        self.on_artemis = self.connection.artemis
        self.on_classic_queue = not self.on_artemis and settings.topic is None
        self.pace = Pace(constant=exclusive and self.on_classic_queue)
        self.pace.returned = MAX_WINDOW if self.on_classic_queue else 0
        self.held_room = 0  # how much of a window the held messages take up
        self.transform = False
        self._subscription: Subscription | None = None
        self._lock: artemis.Lock | None = None

    def start(self) -> None:
        if not self._exclusive and not self.on_artemis:
            self._subscribe(Terms(0))  # the rule has yet to say how many it wants
            self._wake()
        elif self._exclusive and self.on_artemis:
            self._lock = artemis.Lock(self.connection, self._settings, self._wake)
            self._lock.contend()
        else:
            self._subscribe(self._terms(), classic.EXCLUSIVE if self.on_classic_queue else {})

    def stop(self) -> None:
        subscription, lock, self._subscription, self._lock = self._subscription, self._lock, None, None
        with contextlib.suppress(Broken):
            if subscription:
                subscription.stop(2)
        if lock and self.connection.routes.pop(lock.name, None):
            self.connection.unsubscribe(lock.name)

    def current(self) -> Subscription | None:
        """None while another bridge has the lock."""
        if self.connection.wire.fault:
            raise Broken(self.connection.wire.fault)
        if self._subscription and not self._subscription.terms.window:
            self._subscription.stop()
            self._subscribe(self._terms())
        elif not self._subscription and self._lock and self._lock.is_ours and self._is_all_back():
            self._subscribe(self._terms())
        return self._subscription

    def _is_all_back(self) -> bool:
        """On Artemis: or newer messages would overtake what the last holder had, or what the broker has mislaid."""
        return not any(self._counters.read("deliveringCount") or ())

    def ready(self) -> Subscription | None:
        """The subscription, if its frames may be handed out now. Renews it when it is time to."""
        subscription, pace = self.current(), self.pace
        if not subscription or not subscription.arrived:  # so a standby never usurps
            return subscription
        if not pace.size and subscription.inbox:
            pace.saw(1, subscription.inbox[0][3])
        if subscription.blocked or (subscription.overflowed and not subscription.inbox):
            if not subscription.unsettled:
                self._renew(subscription, in_order=False)
            return None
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

    def stir(self, subscription: Subscription, at_once: bool) -> None:
        """Classic reads the next page of a queue only when something happens there, as a rule an acknowledgement."""
        is_due = at_once or subscription.arrived - subscription.stirred_at >= _PAGE
        if is_due and self.on_classic_queue and not subscription.inbox and subscription.has_room():
            subscription.stirred_at = subscription.arrived
            name = self.connection.new_name()
            self.connection.subscribe(self._settings.address(), name, "client", {"activemq.prefetchSize": "0"})
            self.connection.unsubscribe(name)

    def _terms(self, arrived: int = 0) -> Terms:
        return self.pace.terms(self.on_artemis, self.held_room, self.transform, arrived)

    def _subscribe(self, terms: Terms, options: dict[str, str] | None = None) -> None:
        self._subscription = Subscription(self.connection, terms, self._wake)
        self._subscription.start(self._settings, options or {})

    def _renew(self, old: Subscription, in_order: bool) -> bool:
        """With `in_order`, only if nothing has to be returned."""
        connection, pace = self.connection, self.pace
        with contextlib.ExitStack() as stack:
            if self.on_classic_queue:
                stack.enter_context(classic.frozen(connection, self._settings.address()))
                if in_order:
                    classic.fence(connection)
                    if old.inbox:
                        return False
            terms = self._terms(old.arrived)
            old.stop()
            if self.on_classic_queue:
                unsent = 0 if in_order else old.terms.window + old.terms.spare
                pace.returned = max(0, pace.returned - old.arrived) + max(unsent, len(old.held))
            pace.settled()
            if not connection.is_broken():
                self._subscribe(terms, classic.USURP if self._exclusive and self.on_classic_queue else {})
                return True
        self.stop()
        self.connection = self._link.connect()
        self.start()
        return True
