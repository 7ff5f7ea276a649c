"""Pauses and resumes rules on every instance, and dismisses their alerts."""

import time
from collections.abc import Sequence

from bridge.errors import BridgeError
from bridge.operations.context import Context
from bridge.operations.status import live_workers
from bridge.registry.profiles import former_names
from bridge.store import alerts, browse, progress, registry

CONFIRM_WITHIN = 5.0


def set_paused(
    context: Context, patterns: Sequence[str], who: str, *, paused: bool, wait: bool = True
) -> tuple[list[str], list[str]]:
    """Returns the rules, and any instances that had not followed yet when the wait was over."""
    names = [rule.name for rule in context.config.select(patterns)]
    store = context.writing.store
    with store.transaction() as connection:
        # An instance that has not reloaded yet may run one of these rules under an earlier name.
        former = former_names(context.config, registry.all_readers(connection))
        everywhere = {*names, *(old for name in names for old in former[name] - context.config.rules.keys())}
        for name in sorted(everywhere):
            progress.set_paused(connection, name, who if paused else None)
        browse.record(connection, who, "pause" if paused else "resume", ", ".join(names), len(names))
    deadline = time.monotonic() + CONFIRM_WITHIN * wait
    while True:
        behind = {
            instance.name
            for name, found in live_workers(store).items()
            if name in everywhere
            for instance, worker in found
            if worker.state != "stopped" and (worker.state == "paused") != paused
        }
        if not behind or time.monotonic() > deadline:
            return names, sorted(behind)
        time.sleep(0.1)


def dismiss(context: Context, rule: str, who: str) -> int:
    """Clears the alert about messages that the rule's source discarded, and returns their number."""
    with context.writing.store.transaction() as connection:
        if (total := alerts.dismiss(connection, rule)) is None:
            raise BridgeError(f"{rule!r} has no alert about skipped messages; other alerts clear when their cause does")
        browse.record(connection, who, "dismiss", rule, total)
    return total
