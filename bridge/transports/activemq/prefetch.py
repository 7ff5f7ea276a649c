"""Chooses a subscription's terms from the rule's pace and the messages seen, and the moment to change them."""

from time import monotonic

from bridge.contracts import WINDOW_BYTES
from bridge.transports.activemq.subscription import StompSubscription, SubscriptionOptions

MAX_WINDOW = 4096
_SINGLE_ACK_WINDOW = 1024
_BULK = 256  # from this window on, cumulative acks are worth having
_SHRINK_AFTER = 1.0
_QUIET = 0.5
_FIRST_PAUSE = 1.0


class StompPrefetchPolicy:
    """A Classic queue puts messages that come back to it behind those that came back earlier. So prefetched messages
    can be returned in order only while none of those is waiting, which a window of `constant` size makes sure of.
    """

    def __init__(self, constant: bool, sole: bool) -> None:
        """A `sole` consumer cannot add a second subscription and leaves nothing to others, so it takes what fits."""
        self._sole = sole
        self.wanted = 64
        self.size = 0.0  # a moving mean of the frames' bytes
        self.returned = 0  # at most this many came back earlier and are ahead of the present subscription's first
        self._constant = constant
        self._streak = 0  # acknowledgements in order
        self._proof = _BULK  # the streak that earns cumulative acks
        self._pause = _FIRST_PAUSE
        self._pause_ends = self._next_pause = 0.0

    def saw(self, count: int, total: int) -> None:
        weight = min(1.0, count / 16 + total / WINDOW_BYTES) if self.size else 1.0
        self.size += weight * (total / count - self.size)

    def acked(self, count: int, in_order: bool) -> None:
        if not in_order and self._streak >= self._proof:
            self._proof *= 4  # so that a rule which is out of order now and then does not keep switching
        self._streak = self._streak + count if in_order else 0

    def terms(self, artemis: bool, held: int, transformed: bool, arrived: int) -> SubscriptionOptions:
        """`held` is how much of a window the held messages take up."""
        if artemis:
            # Never cumulative: Artemis silently skips a message that it cannot convert, and the ack would cover it.
            return SubscriptionOptions(min(_power_of_two(round(self.wanted * self.size)), WINDOW_BYTES), 2 * held)
        fitting = _power_of_two(int(WINDOW_BYTES / (self.size or 1)) + 1) // 2
        count = _BULK if self._constant else min(_power_of_two(self.wanted), max(2, fitting), MAX_WINDOW)
        # A cumulative ack cannot pass an unfinished message, so it suits only a rule that settles in order. Nor can
        # it pass a held one: all behind that must be returned.
        cumulative = count >= max(_BULK, self.returned - arrived) and self._streak >= self._proof and not held
        if self._sole and self.size:
            return SubscriptionOptions(min(max(2, fitting), MAX_WINDOW), 2 * held, cumulative, transformed)
        return SubscriptionOptions(
            count if cumulative else min(count, _SINGLE_ACK_WINDOW), 2 * held, cumulative, transformed
        )

    def may_return(self, subscription: StompSubscription) -> bool:
        if self.returned and monotonic() - subscription.busy_at > _QUIET and subscription.has_room():
            self.returned = 0
        return subscription.arrived >= self.returned

    def is_outgrown(self, subscription: StompSubscription, better: SubscriptionOptions) -> bool:
        terms = subscription.terms
        if sum(subscription.held.values()) > terms.spare + (terms.window - 1) // 2:
            return True
        if better.window > terms.window or better.cumulative != terms.cumulative:
            return True
        if better.window * 4 > terms.window:
            return False
        if monotonic() - subscription.started > _SHRINK_AFTER and self.may_return(subscription):
            return True
        if subscription.inbox:  # others may be idle for want of these
            subscription.alarm = monotonic() + _SHRINK_AFTER
        return False

    def pause(self) -> float | None:
        """Until when to let the rule run dry, so that the terms can change; None if it is not the time for it.

        A slow message must not idle the rule's other consumers, so each pause has an end and a long rest after it.
        """
        now = monotonic()
        if now >= self._next_pause:
            self._pause_ends, self._next_pause = now + self._pause, now + 5 * self._pause
            self._pause *= 2
        return self._pause_ends if now < self._pause_ends else None

    def settled(self) -> None:
        """The terms are right."""
        self._pause, self._next_pause = _FIRST_PAUSE, 0.0


def _power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()
