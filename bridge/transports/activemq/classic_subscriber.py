"""Reads a queue or a durable subscription on ActiveMQ Classic."""

import contextlib
from collections.abc import Callable, Iterator

from bridge.transports.activemq import classic
from bridge.transports.activemq.frames import Frame, StompError
from bridge.transports.activemq.prefetch import MAX_WINDOW
from bridge.transports.activemq.subscriber import DRAINED_AFTER, Inspected, SourceState, Subscriber
from bridge.transports.activemq.subscription import StompSubscription, SubscriptionOptions

_EXCLUSIVE = {"activemq.exclusive": "true"}
_TAKE_OVER = {**_EXCLUSIVE, "activemq.priority": "127"}  # becomes the exclusive consumer at once
_TAKE_NOTHING = {"activemq.prefetchSize": "0"}
_PAGE = 200  # messages that Classic reads of a queue at a time
_NETWORK_DRAINED_AFTER = 5.0
_BEHIND_OBJECT = "it shows no body, and an ObjectMessage in this subscription keeps the broker from telling more"


class ClassicSubscriber(Subscriber):
    handle_header = "ack"

    def __init__(self, state: SourceState, wake: Callable[[], None]) -> None:
        super().__init__(state, wake)
        self._address, self._is_queue = state.settings.address(), state.settings.topic is None
        self._may_add &= self._is_queue  # Classic lets only one consumer read a durable subscription.
        self._renewal_headers = _TAKE_OVER if self._exclusive and self._is_queue else {}
        self.prefetch.returned = MAX_WINDOW if self._is_queue else 0
        self._inspector = classic.BodyInspector(state.settings, state.context, state.holder)
        self._may_use_temporary_queues: bool | None = None
        # If the last connection ended before the broker had converted a message, an ObjectMessage made it hang up.
        self._transform, self._transform_breaks, state.is_transform_untried = False, state.is_transform_untried, False

    def start(self) -> None:
        if self._exclusive:
            self._subscribe(self._options(), _EXCLUSIVE if self._is_queue else {})
        else:
            self._subscribe(SubscriptionOptions(0))  # The rule has yet to say how many it wants.
            self.wake()

    def stop(self) -> None:
        super().stop()
        self._inspector.close()

    def current(self) -> StompSubscription | None:
        if (subscription := super().current()) and not subscription.options.window:
            subscription.stop()
            self._subscribe(self._options())
        return self._subscription

    def inspect(self, subscription: StompSubscription, frames: list[Frame]) -> dict[str, Inspected]:
        transformed = subscription.options.transformed
        doubtful = [each for each in frames if (transformed or not each.body) and classic.may_hide(each, transformed)]
        new = {name: frame for frame in doubtful if (name := frame.headers.get("message-id", "")) not in self.held}
        try:
            found = self._contents(new, transformed) if new else {}
        except StompError as error:
            raise StompError(f"cannot look at a message that shows no body: {error}") from None
        subscription.is_blocked |= self._transform != transformed
        ids = {frame.headers["ack"]: frame.headers.get("message-id", "") for frame in doubtful}
        return {handle: self.held.get(name) or Inspected(name, found.get(name), 1) for handle, name in ids.items()}

    def _contents(self, frames: dict[str, Frame], transformed: bool) -> dict[str, bytes | str]:
        """A durable subscription cannot be browsed, so it asks for the conversion itself once there is a need."""
        if self._is_queue:
            return self._inspector.contents(list(frames))
        if transformed:
            self._state.is_transform_untried = False
            return {name: classic.content_of(frame, self._settings) for name, frame in frames.items()}
        if self._transform_breaks:
            return dict.fromkeys(frames, _BEHIND_OBJECT)
        self._transform = self._state.is_transform_untried = True
        return {}

    def place(self) -> str:
        """It names no broker: Classic's ids are unique across brokers, and last through a failover or a network."""
        settings = self._settings
        if settings.owner == settings.default_owner:  # That holds the subscription's name already.
            return settings.former_place(is_artemis=False)
        return f"{self._address} {settings.owner!r} {settings.subscription!r}"

    def unique_id(self, headers: dict[str, str]) -> str | None:
        name = headers.get("message-id", "")
        return f"{name} {headers.get('timestamp', '0')}" if name[:3] == "ID:" else None

    def after_read(self, subscription: StompSubscription, has_kept_some: bool) -> None:
        """Classic reads the next page of a queue only on an event there, such as an ack or a new consumer."""
        is_due = has_kept_some or subscription.arrived - subscription.paged_at >= _PAGE
        if is_due and self._is_queue and not subscription.inbox and subscription.has_room():
            subscription.paged_at = subscription.arrived
            self.connection.subscribe(self._address, name := self.connection.new_name(), "client", _TAKE_NOTHING)
            self.connection.unsubscribe(name)

    def is_drained(self, subscription: StompSubscription | None) -> bool:
        assert subscription
        if self._is_queue:
            return self._has_only_held(subscription)
        # The broker refills a durable subscription as it takes each ack, so all that it has is on its way to us.
        if self._may_use_temporary_queues is None:
            self._may_use_temporary_queues = classic.may_use_temporary_queues(self._settings)
        if self._may_use_temporary_queues:
            classic.await_dispatched(self.connection, classic.TEMPORARY_QUEUE)
            return subscription.is_idle()
        self.connection.round_trip()
        return self._silence(subscription) > DRAINED_AFTER and subscription.is_idle()

    def _has_only_held(self, subscription: StompSubscription) -> bool:
        # The other brokers of a network forward their messages only once they have heard of our consumer. Nothing
        # tells when they have finished, and a browser sees only the near broker.
        is_recent = self._silence(subscription) < _NETWORK_DRAINED_AFTER
        if is_recent and classic.may_be_in_network(self.connection, self._settings):
            return False
        left = set()
        with contextlib.closing(classic.browse(self.connection, self._address, 1 + len(self.held))) as frames:
            for frame in frames:
                if frame.body or (name := frame.headers.get("message-id", "")) not in self.held:
                    return False
                left.add(name)
        if is_idle := subscription.is_idle():
            self.held = {name: each for name, each in self.held.items() if name in left}
        return is_idle

    def _options(self, arrived: int = 0) -> SubscriptionOptions:
        wanted = None if self._exclusive and self._is_queue else self._state.wanted
        options = self.prefetch.for_classic(wanted, self._spare(), arrived, is_sole=not self._is_queue)
        return options._replace(transformed=self._transform)

    def _headers(self, options: SubscriptionOptions) -> dict[str, str]:
        headers = {"destination": self._address, "activemq.prefetchSize": str(options.limit)}
        # Without this, UNSUBSCRIBE counts as a failed delivery, and after six a Java consumer makes a dead letter.
        headers["activemq.lastDeliveredSequenceId"] = "-1"
        return headers | (classic.TRANSFORM if options.transformed else {})

    def _resubscribe(self, old: StompSubscription, may_return: bool) -> bool:
        with self._dispatch_paused():
            if self._is_queue and not may_return:
                classic.await_dispatched(self.connection, self._address)
                if old.inbox:
                    return False
            options = self._options(old.arrived)
            old.stop()
            if self._is_queue:
                returned = max(old.options.limit if may_return else 0, len(old.held))
                self.prefetch.returned = max(0, self.prefetch.returned - old.arrived) + returned
            self.prefetch.reset_pauses()
            if self._earlier or not self.connection.is_broken():
                self._subscribe(options, self._renewal_headers)
                return True
        self.connection = self._state.holder.connect()
        self.start()
        return True

    @contextlib.contextmanager
    def _dispatch_paused(self) -> Iterator[None]:
        """Stops a queue from dispatching, by giving it an exclusive consumer that takes nothing."""
        with contextlib.ExitStack() as stack:
            if self._is_queue:
                name = self.connection.new_name()
                self.connection.subscribe(self._address, name, "client-individual", _TAKE_NOTHING | _TAKE_OVER)
                stack.callback(self.connection.unsubscribe, name)
            yield
