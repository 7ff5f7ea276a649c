"""Whether a rule may work on this instance now, by what the store has last said of it."""

from typing import Any, NamedTuple

from bridge.config import Rule
from bridge.registry.registration import Obstacle
from bridge.store.lease import Lease

_UNINFORMED = "not started, since only the store knows whether it is paused: "


class Standing(NamedTuple):
    """What the store has said of one rule."""

    is_known: bool = False  # a rule may be paused, so it starts only once the store has answered
    paused_by: str | None = None
    obstacle: Obstacle | None = None
    registered_under: str | None = None  # our lease's token when the store last said what `obstacle` is
    held_under: str | None = None  # our lease's token when we became the rule's holder
    holder: str | None = None  # the name of another instance that is
    holder_lives: bool = False  # it has renewed its lease since we first saw it
    sharers: int = 1  # the instances that divide its rate limit


class Blocked(NamedTuple):
    """The state and the reason that status shows for a worker that must not work."""

    state: str
    reason: str


class Permit:
    """The heartbeat replaces `standing` as a whole, and the rule's workers only read it.

    The lease is read at each question, so a worker stops once that has run out even if the heartbeat hangs.
    """

    def __init__(self, rule: Rule, lease: Lease, needs_holder: bool) -> None:
        self.rule = rule
        self.needs_holder = needs_holder  # one of its workers runs on one instance at a time
        self.standing = Standing()
        self._lease = lease

    def update(self, **changes: Any) -> None:
        self.standing = self.standing._replace(**changes)

    def inherit(self, old: "Permit") -> None:
        """A reload while the store is down neither stops a rule nor ends its pause."""
        obstacle = old.standing.obstacle if self.rule.queue == old.rule.queue else None
        self.update(is_known=old.standing.is_known, paused_by=old.standing.paused_by, obstacle=obstacle)

    def is_holder(self) -> bool:
        token = self.standing.held_under
        return token is not None and token == self._lease.token

    def is_taken(self) -> bool:
        """An exclusive rule that runs elsewhere does not stand by here."""
        return self.standing.holder_lives and self.rule.settings.mode == "exclusive"

    def blocked(self, exclusive: bool) -> Blocked | None:
        """Why a worker must not work. An `exclusive` one works only on the rule's holder."""
        standing, lease = self.standing, self._lease
        if self.is_taken():
            return Blocked("stopped", f"taken by {standing.holder}")
        if standing.paused_by:
            return Blocked("paused", f"paused by {standing.paused_by}")
        if standing.obstacle:
            return Blocked(standing.obstacle.state, standing.obstacle.reason)
        # While this instance had no lease, another may have started the rule with other settings.
        may_be_outdated = self.rule.settings.mode != "shared" and standing.registered_under != lease.token
        if not standing.is_known or may_be_outdated or (exclusive and not self.is_holder()):
            if fault := lease.fault:
                return Blocked("outage", fault if standing.is_known else _UNINFORMED + fault)
            return Blocked("standby", f"{standing.holder} is active" if standing.holder else "waiting for its turn")
        return None
