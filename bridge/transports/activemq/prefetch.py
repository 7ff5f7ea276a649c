"""Chooses a subscription's options from the rule's pace and the messages seen, and the moment to change them."""

from time import monotonic

from bridge.contracts import WINDOW_BYTES
from bridge.transports.activemq.subscription import StompSubscription, SubscriptionOptions

MAX_WINDOW = 4096
_MAX_SINGLE_ACK_WINDOW = 1024
_CUMULATIVE_FROM = 256  # From this window on, cumulative acks are worth having.
_SHRINK_AFTER = 1.0
_QUIET = 0.5
_FIRST_PAUSE = 1.0


class StompPrefetchPolicy:
    """A Classic queue puts messages that come back to it behind those that came back earlier. So prefetched messages
    can be returned in order only while none of those is waiting, which a window that never changes makes sure of.
    """

    def __init__(self) -> None:
        self.mean_size = 0.0  # of recent frames, in bytes
        self.returned = 0  # at most this many came back earlier and are ahead of the present subscription's first
        self._streak = 0  # acknowledgements in order
        self._streak_needed = _CUMULATIVE_FROM  # for cumulative acks
        self._pause, self._pause_ends, self._next_pause = _FIRST_PAUSE, 0.0, 0.0

    def note_frames(self, count: int, size: int) -> None:
        weight = min(1.0, count / 16 + size / WINDOW_BYTES) if self.mean_size else 1.0
        self.mean_size += weight * (size / count - self.mean_size)

    def note_acks(self, count: int, in_order: bool) -> None:
        if not in_order and self._streak >= self._streak_needed:
            self._streak_needed *= 4  # A rule that is out of order now and then must not keep switching.
        self._streak = self._streak + count if in_order else 0

    def artemis_window(self, wanted: int) -> int:
        return min(_power_of_two(round(wanted * self.mean_size)), WINDOW_BYTES)

    def for_classic(self, wanted: int | None, spare: int, arrived: int, is_sole: bool) -> SubscriptionOptions:
        """None asks for a fixed window. A sole consumer leaves nothing to others, so it takes all that fits."""
        fitting = min(max(2, _power_of_two(int(WINDOW_BYTES / (self.mean_size or 1)) + 1) // 2), MAX_WINDOW)
        count = _CUMULATIVE_FROM if wanted is None else min(_power_of_two(wanted), fitting)
        # A cumulative ack cannot pass an unfinished message, so it suits only a rule that settles in order. Nor can
        # it pass a held one, for which `spare` is the room.
        is_large = count >= max(_CUMULATIVE_FROM, self.returned - arrived)
        cumulative = is_large and self._streak >= self._streak_needed and not spare
        if is_sole and self.mean_size:
            return SubscriptionOptions(fitting, spare, cumulative)
        return SubscriptionOptions(count if cumulative else min(count, _MAX_SINGLE_ACK_WINDOW), spare, cumulative)

    def may_return(self, subscription: StompSubscription) -> bool:
        """Can its prefetched messages go back to the broker without upsetting the order?"""
        if self.returned and monotonic() - subscription.busy_at > _QUIET and subscription.has_room():
            self.returned = 0  # The queue has nothing more to send.
        return subscription.arrived >= self.returned

    def should_change(self, subscription: StompSubscription, better: SubscriptionOptions) -> bool:
        options = subscription.options
        if sum(subscription.held.values()) > options.spare + (options.window - 1) // 2:
            return True
        if better.window > options.window or better.cumulative != options.cumulative:
            return True
        if better.window * 4 > options.window:
            return False
        if monotonic() - subscription.started > _SHRINK_AFTER and self.may_return(subscription):
            return True
        if subscription.inbox:  # Other consumers may be idle for want of these.
            subscription.wake_at(monotonic() + _SHRINK_AFTER)
        return False

    def pause(self) -> float | None:
        """Until when to let the rule run dry, so that the options can change; None if it is not the time for it.

        A slow message must not idle the rule's other consumers, so each pause has an end and a long rest after it.
        """
        now = monotonic()
        if now >= self._next_pause:
            self._pause_ends, self._next_pause = now + self._pause, now + 5 * self._pause
            self._pause *= 2
        return self._pause_ends if now < self._pause_ends else None

    def reset_pauses(self) -> None:
        self._pause, self._next_pause = _FIRST_PAUSE, 0.0


def _power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()
