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
    def __init__(self, plans: list[Plan]) -> None:
        self.rule, self.gate, self.stats = plans[0].rule, plans[0].gate, plans[0].stats
        self.signature = signature(self.rule)
        self.workers = [Worker(plan) for plan in plans]
        self.state: WorkerState = state_of(self.workers, None)

    def wake(self) -> None:
        for worker in self.workers:
            worker.wake()
