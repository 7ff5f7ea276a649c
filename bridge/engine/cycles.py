"""Notices a cycle that branches, long before the limit on hops would end it. No I/O."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from bridge.contracts import Delivery
from bridge.engine.events import Event, Fate
from bridge.message import Message

MAX_COPIES = 50  # of one message that may pass a rule with the same number of hops
GROWTH = 8  # times as many as in the earliest round; producers that reuse an id make many, but never more and more
ROUNDS = 3
MAX_SIGHTINGS = 4096
MAX_FAMILIES = 10_000
FORGET_AFTER = 3600.0


@dataclass(slots=True)
class _Family:
    """The copies of one message that have passed the rule."""

    copies: Counter[int] = field(default_factory=Counter)  # by their hops
    seen_at: float = 0.0


class Cycles:
    """Counts the copies of each original message that pass one rule.

    A loop that does not branch brings one copy in each round, and a fan-out that joins again brings many, but only
    once. Only a branching cycle brings more with every round.
    """

    def __init__(self) -> None:
        self._sightings: set[int] = set()  # of an origin with a number of hops
        self._families: dict[int, _Family] = {}
        self._limits: dict[int, int] = {}  # the hops at which a family was found to multiply
        self._tidy_at = 0.0

    def listen(self, event: Event) -> None:
        if event.fate is Fate.DELIVERED and event.deliveries[0].fetch.needs_screening:
            self.count(event.deliveries)

    def count(self, passed: Sequence[Delivery]) -> None:
        for message in [delivery.taken for delivery in passed if delivery.decoded and delivery.decoded.hops > 1]:
            origin = hash(message.origin)
            sighting = origin + message.hops
            if origin in self._families or sighting in self._sightings:
                self._count_copy(origin, message.hops)
            else:
                self._sightings.add(sighting)
        if len(self._sightings) > MAX_SIGHTINGS:
            self._sightings.clear()

    def _count_copy(self, origin: int, hops: int) -> None:
        now = time.monotonic()
        if now > self._tidy_at:
            self._tidy(now)
        if origin not in self._families:
            if len(self._families) >= MAX_FAMILIES:
                return
            self._families[origin] = _Family(Counter({hops: 1}))
        family = self._families[origin]
        copies, family.seen_at = family.copies, now
        copies[hops] += 1
        if copies[hops] > MAX_COPIES and len(copies) >= ROUNDS and copies[hops] > GROWTH * copies[min(copies)]:
            self._limits.setdefault(origin, hops)

    def _tidy(self, now: float) -> None:
        """Families that came only once go first, so that a busy fan-out leaves room to notice a cycle."""
        self._tidy_at = now + 10
        crowded = len(self._families) >= MAX_FAMILIES
        self._families = {
            origin: family
            for origin, family in self._families.items()
            if now - family.seen_at < FORGET_AFTER and not (crowded and len(family.copies) == 1)
        }
        self._limits = {origin: hops for origin, hops in self._limits.items() if origin in self._families}

    def multiplies(self, message: Message) -> bool:
        return bool(self._limits) and message.hops >= self._limits.get(hash(message.origin), message.hops + 1)
