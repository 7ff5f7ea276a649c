"""Decides when `run --drain` is over."""

import time
from collections.abc import Sequence

from bridge.daemon.maintenance import Maintenance
from bridge.daemon.state import STUCK_AFTER, fault_of
from bridge.engine.worker import Worker


class Drain:
    """Over when every worker finds its sources empty, twice, and none has moved a message since before the first time.

    A worker that cannot move counts as finished: it is paused, another instance has its rule, or its outage lasts.
    """

    def __init__(self, maintenance: Maintenance, patience: float) -> None:
        self.maintenance = maintenance
        self.patience = patience
        self.finished = False
        self.outages: dict[str, str] = {}  # the reason, by rule
        self.held: dict[str, list[str]] = {}
        self._asked_at = self._began = 0.0
        self._answers = 0

    def _is_stuck(self, worker: Worker) -> bool:
        # A probe in flight may be about to end the outage, however long its task takes.
        fault = None if worker.outlet.outage.probe else fault_of(worker, any_feed=True)
        reason = fault.reason if fault and time.time() - fault.since > self.patience else None
        if worker.closed and worker.closed[0] == "outage" and time.monotonic() - worker.moved_at > self.patience:
            reason = worker.closed[1]
        if time.monotonic() - worker.turned_at > STUCK_AFTER:
            reason = "its worker does not respond"
        if reason:
            self.outages[worker.plan.rule.name] = reason
            return True
        if worker.closed is None or worker.window.in_flight:
            return False
        if (obstacle := worker.plan.gate.obstacle) and worker.closed[0] != "paused":
            return not obstacle.passing and time.monotonic() - worker.moved_at > self.patience
        return worker.closed[0] == "paused" or worker.plan.gate.holder_lives

    def is_over(self, workers: Sequence[Worker]) -> bool:
        self.outages = {}
        active = [worker for worker in workers if not self._is_stuck(worker)]
        if any(worker.window or worker.moved_at >= self._began for worker in active):
            self._began, self._asked_at, self._answers = time.monotonic(), 0, 0
            return False
        if self._asked_at and all(worker.drained_at >= self._asked_at for worker in active):
            self._asked_at, self._answers = 0, self._answers + 1
            if self._answers == 2:
                for worker in workers:
                    if held := [line for feed in worker.feeds for line in feed.held]:
                        self.held[worker.plan.rule.name] = held
                if not self.outages:  # a short run never lives to the daemon's own pruning
                    self.maintenance.prune(receipts=True)
                self.finished = True
                return True
            self.maintenance.look()  # may expire messages or raise alerts, which are work again
        if not self._asked_at:
            self._asked_at = time.monotonic()
            for worker in active:
                worker.asked_at = self._asked_at
                worker.wake()
        return False
