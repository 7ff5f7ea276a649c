"""Reads a queue or a durable subscription on Artemis."""

from collections.abc import Callable

from bridge.errors import Unavailable
from bridge.transports.activemq import artemis, routing
from bridge.transports.activemq.frames import Frame, StompError, StompRefusal, StompTimeout
from bridge.transports.activemq.mapping import artemis_id
from bridge.transports.activemq.subscriber import DRAINED_AFTER, Inspected, SourceState, Subscriber
from bridge.transports.activemq.subscription import StompSubscription, SubscriptionOptions

_CANNOT_ASK = "cannot ask Artemis about the messages that it is delivering"
_STRANDED = "Artemis mislaid it when a connection dropped, and will deliver it once the broker is restarted"


def _is_declined(error: StompError) -> bool:
    """The broker can be reached, and does not answer questions. AMQ229119 says that its disk is full."""
    return isinstance(error, StompRefusal | StompTimeout) or "AMQ229119" in str(error)


class ArtemisSubscriber(Subscriber):
    handle_header = "message-id"  # A property can hide the header `ack`.

    def __init__(self, state: SourceState, wake: Callable[[], None]) -> None:
        super().__init__(state, wake)
        self._counters = artemis.QueueCounters(state.settings, state.context, state.holder)
        self._verifier = artemis.TextVerifier(state.settings, self._counters)
        self._lock: artemis.ConsumerLock | None = None
        self._is_suspended = False
        self._unseen = 0  # messages that the broker counts as delivered to us, and failed to convert
        self._stranded = 0, 0  # at the last two looks, since one alone may fall in the middle of a handover

    def start(self) -> None:
        self._find_queue()
        if self._exclusive:
            self._lock = artemis.ConsumerLock(self.connection, self._state.route, self.wake)
            self._lock.contend()
        else:
            self._subscribe(self._options())

    def _find_queue(self) -> None:
        """A broker whose disk is full answers no question, yet must be read. What it said last then still counts."""
        try:
            with self._counters.managing() as management:
                self._state.route = routing.resolve(management, self._settings, "source")
                self._state.node_id = management.ask("broker", "nodeID")
        except (StompError, ValueError) as error:
            if isinstance(error, StompError) and not _is_declined(error):
                raise
        self._counters.queue = self._state.route.queue
        self._counters.close()

    def stop(self) -> None:
        super().stop()
        if self._lock:
            self._lock.release()
        self._counters.close()

    def current(self) -> StompSubscription | None:
        may_read = not super().current() and self._lock and self._lock.is_ours and not self._is_suspended
        # Newer messages must not overtake what the lock's last holder had, or what the broker has mislaid.
        if may_read and not any(self._counters.read("deliveringCount") or ()):
            self._subscribe(self._options())
        return self._subscription

    def inspect(self, subscription: StompSubscription, frames: list[Frame]) -> dict[str, Inspected]:
        try:
            unreadable = self._verifier.unreadable(frames, self._exclusive)
        except StompError as error:  # The subscription stays, since a reconnect would count as a delivery.
            reason = artemis.UNVERIFIED if _is_declined(error) else _CANNOT_ASK
            raise Unavailable(f"{self._settings.key}: {reason}: {error}") from None
        found = {}
        for frame in frames:
            if unreadable and (held := unreadable.get(artemis_id(frame.headers))):
                found[frame.headers["message-id"]] = Inspected(*held, frame.size + 2)
            elif artemis.may_hide(frame):
                content = artemis.content_of(frame, self._settings)
                found[frame.headers["message-id"]] = Inspected(artemis_id(frame.headers), content, frame.size + 2)
        return found

    def place(self) -> str:
        """It names the broker, since each Artemis numbers its messages by itself."""
        return f"{self._state.node_id} {self._state.route.queue}".lstrip()

    def unique_id(self, headers: dict[str, str]) -> str | None:
        """Without the broker's id, only the time tells the messages of two brokers apart."""
        stamp = headers.get("timestamp", "0")
        return f"{artemis_id(headers)} {stamp}" if self._state.node_id or stamp != "0" else None

    def held_lines(self) -> list[str]:
        never_shown = [artemis.UNSEEN] * self._unseen + [_STRANDED] * min(self._stranded)
        return super().held_lines() + [f"a message: {why}" for why in never_shown if not self.is_waiting_for_held]

    def backlog(self) -> int | None:
        if self.is_waiting_for_held and (first := self._counters.first()) is not None:
            if self._subscription and not self._subscription.unsettled:
                # The console cannot reach a message that a consumer has, and each lost connection would count.
                self._subscription.stop()
                self._subscription, self._is_suspended = None, True
            elif self._is_suspended and first not in self.held:
                self.held, self._is_suspended = {}, False
                self._verifier = artemis.TextVerifier(self._settings, self._counters)
                self.wake()
        subscription, counts = self.current(), self._counters.read("messageCount")
        if counts and counts[0] and subscription and subscription.is_idle():
            self.is_drained(subscription)  # It finds the messages that never come.
        else:
            self._look_for_stranded(counts)
        return counts[0] if counts else None

    def is_drained(self, subscription: StompSubscription | None) -> bool:
        if subscription:
            self.connection.round_trip()
        counts = self._counters.read("messageCount", "scheduledCount", "deliveringCount", "consumerCount")
        stranded = self._look_for_stranded(counts)
        if not subscription:
            return bool(stranded or (counts and counts[0] == counts[1]))
        is_quiet = self._silence(subscription, counts) > DRAINED_AFTER and subscription.is_idle()
        if counts is None:
            return is_quiet
        total, scheduled, delivering, consumers = counts
        extra = total - scheduled - len(subscription.held) - stranded
        # What counts as delivered to the only consumer, yet never came, is what the broker failed to convert.
        if extra > 0 and not (is_quiet and consumers == 1 and delivering == total - scheduled):
            return False
        self._unseen = max(0, extra)
        return True

    def _look_for_stranded(self, counts: list[int] | None) -> int:
        has_messages = bool(counts and counts[0])
        self._stranded = self._stranded[1], self._counters.stranded() if has_messages else 0
        if not has_messages:
            self._unseen = 0
        return min(self._stranded)

    def _options(self, arrived: int = 0) -> SubscriptionOptions:
        """Never cumulative: Artemis silently skips a message that it cannot convert, and such an ack would cover it."""
        return SubscriptionOptions(self.prefetch.artemis_window(self._state.wanted), self._spare())

    def _headers(self, options: SubscriptionOptions) -> dict[str, str]:
        return self._state.route.subscribe_headers() | {"consumer-window-size": str(options.limit)}
