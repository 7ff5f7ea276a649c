"""A rule at work on this instance."""

import hashlib

from bridge.config import Rule
from bridge.daemon.state import state_of
from bridge.engine.plan import Plan
from bridge.engine.worker import Worker
from bridge.store.progress import WorkerState


def signature(rule: Rule) -> bytes:
    """Changes when the rule's settings or secrets do. Raises ConfigError if a secret is missing."""
    revealed = sorted(secret.reveal() for secret in rule.secrets())
    return hashlib.sha256(ascii([rule.text, revealed, *rule.references()]).encode()).digest()


class RunningRule:
    def __init__(self, plans: list[Plan], signature: bytes) -> None:
        self.rule, self.permit, self.stats = plans[0].rule, plans[0].permit, plans[0].stats
        self.reads_broker = plans[0].broker is not None
        self.signature = signature
        self.workers = [Worker(plan) for plan in plans]  # the first one reads the rule's queue
        self.state = self.judge(None)  # the main thread replaces it

    def judge(self, before: WorkerState | None) -> WorkerState:
        statuses, is_ordered = [worker.status for worker in self.workers], self.rule.settings.mode != "shared"
        return state_of(statuses, before, is_ordered=is_ordered, is_draining=self.stats.is_draining)

    def wake(self) -> None:
        for worker in self.workers:
            worker.wake()
