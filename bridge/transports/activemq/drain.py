"""Tells whether anything is left at the broker, which STOMP itself cannot say."""

import contextlib
from collections.abc import Container
from time import monotonic

from bridge.transports.activemq import artemis, classic
from bridge.transports.activemq.connection import StompConnection
from bridge.transports.activemq.settings import ActiveMQQueue
from bridge.transports.activemq.subscription import StompSubscription

_QUIET = 1.0
_NETWORK_QUIET = 5.0
_STRANDED = "Artemis mislaid it when a connection dropped, and will deliver it once the broker is restarted"


class _Silence:
    def __init__(self) -> None:
        self._state: object = None
        self._since = 0.0

    def length(self, state: object) -> float:
        """Seconds for which the callers have seen this same state."""
        if state != self._state:
            self._state, self._since = state, monotonic()
        return monotonic() - self._since


class ClassicDrain:
    """Asked only while the subscription is idle."""

    def __init__(self, settings: ActiveMQQueue) -> None:
        self._settings = settings
        self._silence = _Silence()
        self._may_fence: bool | None = None

    def left_in_queue(self, subscription: StompSubscription, held: Container[str], most: int) -> set[str] | None:
        """The ids of the held messages that are still there, or None if there may be others."""
        connection, left = subscription.connection, set()
        # The other brokers of a network forward their messages only once they have heard of our consumer. Nothing
        # tells when they have finished, and a browser sees only the near broker.
        silence = self._silence.length((subscription.name, subscription.arrived))
        if silence < _NETWORK_QUIET and classic.may_be_in_network(connection, self._settings):
            return None
        with contextlib.closing(classic.browse(connection, self._settings.address(), 1 + most)) as frames:
            for frame in frames:
                name = frame[1].get("message-id", "")
                if frame[2] or name not in held:
                    return None
                left.add(name)
        return left if subscription.is_idle() else None

    def is_subscription_drained(self, subscription: StompSubscription) -> bool:
        """The broker refills a durable subscription as it takes each ack, so all that it has is on its way to us."""
        connection = subscription.connection
        if self._may_fence is None:
            self._may_fence = classic.may_use_temporary_queues(self._settings)
        if self._may_fence:
            classic.await_dispatched(connection, classic.TEMPORARY_QUEUE)
            return subscription.is_idle()
        _await_acks(connection)
        return self._silence.length((subscription.name, subscription.arrived)) > _QUIET and subscription.is_idle()


class ArtemisDrain:
    """Also notices the messages that the broker counts as being delivered and that never come."""

    def __init__(self, counters: artemis.QueueCounters) -> None:
        self._counters = counters
        self._silence = _Silence()
        self._unseen = 0
        self._stranded = 0, 0  # At the last two looks; one alone may fall in the middle of a handover.

    def held(self) -> list[str]:
        return [f"a message: {artemis.UNSEEN}"] * self._unseen + [f"a message: {_STRANDED}"] * min(self._stranded)

    def backlog(self, subscription: StompSubscription | None) -> int | None:
        counts = self._counters.read("messageCount")
        if counts and counts[0] and subscription and subscription.is_idle():
            self.is_drained(subscription)
        else:
            self._look_for_stranded(counts)
        return counts[0] if counts else None

    def _look_for_stranded(self, counts: list[int] | None) -> None:
        has_messages = bool(counts and counts[0])
        self._stranded = self._stranded[1], self._counters.stranded() if has_messages else 0
        if not has_messages:
            self._unseen = 0

    def is_drained(self, subscription: StompSubscription | None) -> bool:
        """There is no subscription while another bridge has the lock."""
        if subscription:
            _await_acks(subscription.connection)
        counts = self._counters.read("messageCount", "scheduledCount", "deliveringCount", "consumerCount")
        self._look_for_stranded(counts)
        stranded = min(self._stranded)
        if not subscription:
            return bool(stranded or (counts and counts[0] == counts[1]))
        is_quiet = self._silence.length((subscription.name, subscription.received, counts)) > _QUIET
        is_quiet = is_quiet and subscription.is_idle()
        if counts is None:
            return is_quiet
        total, scheduled, delivering, consumers = counts
        extra = total - scheduled - len(subscription.held) - stranded
        # What counts as delivered to the only consumer, yet never came, is what the broker failed to convert.
        if extra > 0 and not (is_quiet and consumers == 1 and delivering == total - scheduled):
            return False
        self._unseen = max(0, extra)
        return True


def _await_acks(connection: StompConnection) -> None:
    with connection.mailbox() as (name, mailbox):
        connection.echo(name)
        mailbox.get()
