"""Whether a rule may work now: pauses, standby, its schedule and its rate limit."""

import time
from collections.abc import Callable

from bridge.config import Rule
from bridge.config.timing import next_time
from bridge.registry.registration import Obstacle
from bridge.store.lease import Lease

_UNINFORMED = "not started, since only the store knows whether it is paused: "


class Permit:
    """The heartbeat thread sets what it learns from the store; the workers of the rule read it."""

    def __init__(self, rule: Rule, lease: Lease, needs_holder: bool) -> None:
        self.rule = rule
        self.needs_holder = needs_holder
        self.uninformed = True  # it may be paused, so it starts only once the store has said
        self.paused_by: str | None = None
        self.obstacle: Obstacle | None = None
        self.registered_under: str | None = None  # our lease's token when the store last said what `obstacle` is
        self.held_under: str | None = None  # our lease's token when we became the rule's holder
        self.holder: str | None = None  # another instance's name
        self.holder_lives = False  # it has renewed its lease since we first saw it
        self.sharers = 1
        self._lease = lease

    def succeed(self, old: "Permit") -> None:
        """A reload while the store is down neither stops a rule nor ends its pause."""
        self.uninformed, self.paused_by = old.uninformed, old.paused_by
        if self.rule.queue == old.rule.queue:
            self.obstacle = old.obstacle

    def holds(self) -> bool:
        return self.held_under is not None and self.held_under == self._lease.token

    def has_left(self) -> bool:
        return self.holder_lives and self.rule.settings.mode == "exclusive"

    def closed(self, exclusive: bool) -> tuple[str, str] | None:
        """The state and reason, if a worker must not work. An `exclusive` one works only on the rule's holder."""
        if self.has_left():
            return "stopped", f"taken by {self.holder}"
        if self.paused_by:
            return "paused", f"paused by {self.paused_by}"
        if self.obstacle:
            return self.obstacle.state, self.obstacle.reason
        # While this instance had no lease, another may have started the rule with other settings.
        may_be_outdated = self.rule.settings.mode != "shared" and self.registered_under != self._lease.token
        if self.uninformed or may_be_outdated or (exclusive and not self.holds()):
            if self._lease.fault:
                return "outage", (_UNINFORMED if self.uninformed else "") + self._lease.fault
            return "standby", f"{self.holder} is active" if self.holder else "waiting for its turn"
        return None


class Schedule:
    """Open from each cron time until the drain that it starts has ended."""

    def __init__(self, schedule: str, zone: str) -> None:
        self._next: Callable[[], float] = lambda: next_time(schedule, zone, time.time())
        self.due = self._next()

    def is_open(self) -> bool:
        return time.time() >= self.due

    def drained(self) -> None:
        self.due = self._next()


class RateLimiter:
    """Spaces deliveries evenly. The instances at work on a rule divide its rate."""

    def __init__(self, rate: float, gate: Permit) -> None:
        self._rate = rate
        self._gate = gate
        self.next_at = 0.0

    def window(self) -> int:
        return 1 + int(self._rate / self._gate.sharers * 0.1)

    def allow(self, wanted: int, now: float) -> int:
        if now < self.next_at or not wanted:
            return 0
        gap = self._gate.sharers / self._rate
        self.next_at = max(self.next_at, now - 0.05)  # catches up after a late wake, but not after a rest
        allowed = min(wanted, 1 + int((now - self.next_at) / gap))
        self.next_at += allowed * gap
        return allowed
