"""Backs off from a destination, and tells an outage from one message that only looks like it. No I/O."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from bridge.contracts import Delivery, Down, Unavailable, Unconfirmed

MAX_DOUBTS = 20_000
MAX_QUIET = 3600.0
MAX_ROUND = 32  # probes in a round, and as many again of messages that were blamed before


def usual_wait(failures: int) -> float:
    return float(min(0.25 * 2 ** min(failures - 1, 10), 10))


@dataclass
class Fault:
    """Something that cannot be used, and when to try it next."""

    reason: str
    since: float = field(default_factory=time.time)
    failures: int = 0
    retry_at: float = 0.0

    def back_off(self, now: float, wait: Callable[[int], float] = usual_wait) -> None:
        self.failures += 1
        self.retry_at = now + wait(self.failures)


class Outage:
    """During an outage, messages go one at a time as probes, in rounds with growing waits between them.

    A round starts with the oldest message and goes on to others, in case that one is the cause. A message is to blame
    when it fails, another then passes, and it fails again. That proof is needed for every attempt that it spends. But
    once it has been blamed, its refusals say little of the destination, and so never keep other messages waiting.
    """

    def __init__(self, wait: Callable[[int], float] = usual_wait) -> None:
        self.fault: Fault | None = None
        self.probe: Delivery | None = None
        self.scout: Delivery | None = None  # the probe, if it comes from far behind the front
        self.has_blamed = False  # since a message last proved that the destination works
        self.quiet_until = 0.0  # as the destination asked
        self._wait = wait
        self.recoveries = 0
        self._doubts: dict[bytes, int] = {}  # the number of recoveries when each first failed
        self._singly: set[bytes] = set()  # in flight when a connection broke, so they go on one at a time
        self._twice: set[bytes] = set()  # and then again, which any second outage does to one of them
        self._tries: dict[bytes, int] = {}  # in this outage
        self._round: set[bytes] = set()
        self._culprits: set[bytes] = set()  # tried in this outage, and blamed for an earlier one
        self._not_before = 0.0  # as the destination asked of one of them
        self._budget = 0
        self._culprit_budget = MAX_ROUND
        self._round_over = False

    @property
    def is_certain(self) -> bool:
        """One refusal may yet prove to be the message's own."""
        return self.fault is not None and self.fault.failures > 0

    @property
    def is_resting(self) -> bool:
        return self._round_over

    @property
    def has_suspects(self) -> bool:
        return bool(self._singly)

    @property
    def starts_round(self) -> bool:
        return not self._round

    @property
    def tried(self) -> int:
        """How many different messages this outage has refused."""
        return len(self._tries)

    @property
    def has_room_for_culprits(self) -> bool:
        return self._culprit_budget > 0

    def has_tried(self, delivery: Delivery) -> bool:
        """In this round."""
        return delivery.key in self._round

    def has_refused(self, delivery: Delivery) -> bool:
        """In this outage."""
        return delivery.key in self._tries

    def blames(self, delivery: Delivery, error: Unavailable, *, blamed_before: bool) -> bool:
        if type(error) is Down:
            return False
        alone = not isinstance(error, Unconfirmed) or delivery.key in self._twice
        # Once a whole round has been refused, the message that passed says nothing about the destination any more.
        if alone and not self.is_certain and self._is_passed(delivery):
            self.clear([delivery])
            self.has_blamed = True
            return True
        if blamed_before and not isinstance(error, Unconfirmed):
            self._culprits.add(delivery.key)
        return False

    def _is_passed(self, delivery: Delivery) -> bool:
        """Whether another message has been delivered since this one failed."""
        return self._doubts.get(delivery.key, self.recoveries) < self.recoveries

    def note(self, deliveries: Sequence[Delivery], error: Unavailable, now: float) -> None:
        """These, if any, met an outage and will wait."""
        first = self.fault is None
        fault = self.fault = self.fault or Fault(str(error))
        fault.reason = str(error)
        probed = self.probe in deliveries
        asked = min(max(error.after or 0, error.not_before), MAX_QUIET)
        if type(error) is not Down:
            if max(len(self._doubts), len(self._tries)) > MAX_DOUBTS:
                self._doubts, self._singly, self._twice, self._tries, self._culprits = {}, set(), set(), {}, set()
            for delivery in deliveries:
                # A second break counts against a message only if another has passed since the first.
                if isinstance(error, Unconfirmed) and delivery.key in self._singly and self._is_passed(delivery):
                    self._twice.add(delivery.key)
                elif isinstance(error, Unconfirmed) or delivery is not self.scout:
                    # A scout's turn may come hours later, and in another outage.
                    self._doubts[delivery.key] = self.recoveries
                self._tries[delivery.key] = self._tries.get(delivery.key, 0) + 1
                self._round.add(delivery.key)
                if isinstance(error, Unconfirmed):
                    self._singly.add(delivery.key)
        if probed:
            self.probe = None
        if first:
            self._budget, self._culprit_budget, self._round_over = 3, MAX_ROUND, False
        if (
            not isinstance(error, Down | Unconfirmed)
            and deliveries
            and all(d.key in self._culprits for d in deliveries)
        ):
            self._not_before = now + asked
            self._culprit_budget -= 1
            return
        if probed and not first:
            self._budget = min(self._budget, 2) - 1 if isinstance(error, Unconfirmed) else self._budget - 1
        if type(error) is Down or self._budget <= 0 or (first and (asked or isinstance(error, Unconfirmed))):
            self._budget = 0
            self._end_round(now)
        if asked:
            self.quiet_until = now + asked

    def found_none(self, now: float, *, in_flight: bool) -> None:
        """No message is at hand that this round has not tried."""
        if self._round or in_flight:
            self._end_round(now)
        else:
            self.end(proven=False)

    def try_now(self) -> None:
        if self.fault:
            self.fault.retry_at = self.quiet_until = self._not_before = 0

    def _end_round(self, now: float) -> None:
        if self.fault and not self._round_over:
            self._round_over = True
            self.fault.back_off(now, self._wait)
            self.fault.retry_at = max(self.fault.retry_at, self._not_before)

    def begin_round(self, now: float) -> None:
        """Starts the next round if it is time."""
        if self.fault and self._round_over and now >= self.fault.retry_at:
            self._round_over, self._budget = False, min(4 << self.fault.failures, MAX_ROUND)
            self._culprit_budget = MAX_ROUND
            self._round.clear()

    def may_probe(self, now: float) -> bool:
        """A round that ran out of messages early still has room for one that arrives during its wait."""
        return self.probe is None and self._budget > 0 and now >= self.quiet_until

    def choose(self, others: Sequence[Delivery]) -> tuple[Delivery | None, bool]:
        """The one that was tried least, and whether it would be better to look for a message not yet tried."""
        best = min(others, key=lambda delivery: self._tries.get(delivery.key, 0), default=None)
        return best, best is None or best.key in self._tries

    def goes_singly(self, delivery: Delivery) -> bool:
        return delivery.key in self._singly

    def clear(self, deliveries: Sequence[Delivery]) -> None:
        """These have an outcome of their own, so the destination answers."""
        if self._doubts:
            for delivery in deliveries:
                self._doubts.pop(delivery.key, None)
                self._singly.discard(delivery.key)
                self._twice.discard(delivery.key)

    def end(self, *, proven: bool) -> None:
        """`proven` if a message passed; otherwise there was none to try."""
        self.recoveries += proven
        self.has_blamed &= not proven
        self.fault = self.probe = None
        self._not_before = 0
        self._tries.clear()
        self._culprits.clear()
        self._round.clear()
