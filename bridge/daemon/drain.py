"""Decides when `run --drain` is over."""

import time
from collections.abc import Sequence

from bridge.daemon.maintenance import Maintenance
from bridge.daemon.state import STUCK_AFTER
from bridge.engine.plan import Plan
from bridge.engine.status import AskDrained, WorkerStatus
from bridge.engine.worker import Worker


class Drain:
    """Over when every worker finds its sources empty, twice, and none has moved a message since before the first time.

    A worker that cannot move counts as finished: it is paused, another instance has its rule, or its outage lasts.
    """

    def __init__(self, maintenance: Maintenance, outage_timeout: float) -> None:
        self.finished = False
        self.outages: dict[str, str] = {}  # the reason, by rule
        self.held: dict[str, list[str]] = {}
        self._maintenance, self._outage_timeout = maintenance, outage_timeout
        self._asked_at = self._began = 0.0
        self._answers = 0

    def _cannot_move(self, plan: Plan, status: WorkerStatus) -> bool:
        """Notes the reason in `outages` if that is why."""
        blocked, standing, now = status.blocked, plan.permit.standing, time.monotonic()
        has_waited = now - status.moved_at > self._outage_timeout
        # A probe in flight may be about to end the outage, however long its task takes.
        fault = None if status.is_probing else status.fault or status.store_fault
        reason = fault.reason if fault and time.time() - fault.since > self._outage_timeout else None
        if blocked and blocked.state == "outage" and has_waited:
            reason = blocked.reason
        if now - status.turned_at > STUCK_AFTER:
            reason = "its worker does not respond"
        if reason:
            self.outages[plan.rule.name] = reason
            return True
        if blocked is None or status.in_flight:
            return False
        if standing.obstacle and blocked.state != "paused":
            return not standing.obstacle.passing and has_waited
        return blocked.state == "paused" or standing.holder_lives

    def is_over(self, workers: Sequence[Worker]) -> bool:
        self.outages, statuses = {}, {worker: worker.status for worker in workers}
        active = {worker: status for worker, status in statuses.items() if not self._cannot_move(worker.plan, status)}
        if any(status.in_hand or status.moved_at >= self._began for status in active.values()):
            self._began, self._asked_at, self._answers = time.monotonic(), 0, 0
            return False
        if self._asked_at and all(status.drained_at >= self._asked_at for status in active.values()):
            self._asked_at, self._answers = 0, self._answers + 1
            if self._answers == 2:
                self.held = {w.plan.rule.name: list(status.held) for w, status in statuses.items() if status.held}
                if not self.outages:  # a short run never lives to the daemon's own pruning
                    self._maintenance.prune(receipts=True)
                self.finished = True
                return True
            self._maintenance.look()  # may expire messages or raise alerts, which are work again
        if not self._asked_at:
            self._asked_at = time.monotonic()
            for worker in active:
                worker.send(AskDrained(self._asked_at))
        return False
