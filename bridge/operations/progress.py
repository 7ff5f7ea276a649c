"""How far a drain has come, and what it left."""

import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from bridge.config import Config
from bridge.daemon.instance import Daemon
from bridge.daemon.rules import RunningRule
from bridge.engine.permit import Blocked
from bridge.errors import BridgeError
from bridge.operations.context import Context
from bridge.registry.orphans import by_queue, orphans
from bridge.store import counts, overview
from bridge.store.counts import Counts


class Meter:
    """Counts each message once for every rule that it passes."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._rules: list[RunningRule] = []
        self._total: int | None = None
        self._count_at = 0.0

    def done(self) -> int:
        return sum(running.stats.done for running in self._rules)

    def read(self) -> dict[str, Any]:
        self._rules = self._daemon.running
        if (started := time.monotonic()) > self._count_at:
            with suppress(BridgeError):
                self._total = self._estimate()
            self._count_at = started + max(0.2, 20 * (time.monotonic() - started))
        return {"completed": self.done(), "total": self._total and max(self._total, self.done() + 1)}

    def _estimate(self) -> int | None:
        """None where a broker does not tell its backlog."""
        stored = by_queue(counts.of_all(self._daemon.databases.store, exact=True))
        left = 0
        for running in self._rules:
            if running.reads_broker and running.state.backlog is None:
                return None
            since = running.stats.done - running.workers[0].status.done_at_backlog
            left += max(0, (running.state.backlog or 0) - since) + stored.get(running.rule.queue, Counts()).backlog
        return self.done() + left


class Remains(NamedTuple):
    left: list[tuple[str, str]]  # pairs of a rule and what stays with it
    orphaned: list[str]  # a line for each queue with rows that no rule reads
    skipped: list[str]  # a line for each rule whose source has discarded messages


def remains(
    config: Config, ended: Sequence[RunningRule], held: Mapping[str, list[str]], outages: Collection[str]
) -> Remains:
    stored, orphaned, skipped = {}, [], []
    # After an outage, which may be the store's, that is the error to show.
    with suppress(*[BridgeError] if outages else []), closing(Context(config)) as context:
        by_rows = counts.of_all(context.store, exact=True)
        stored, orphaned = by_queue(by_rows), orphans(context.store, config, by_rows)
        names = {running.rule.name for running in ended}
        alerts = overview.latest_alerts(context.store, 1000, only_open=True)
        skipped = [alert.text for alert in alerts if alert.kind == "skipped" and alert.subject in names]
    return Remains(_left_with_rules(ended, stored, held, outages), [each.text for each in orphaned], skipped)


def _left_with_rules(
    ended: Sequence[RunningRule], stored: Mapping[str, Counts], held: Mapping[str, list[str]], outages: Collection[str]
) -> list[tuple[str, str]]:
    left = []
    for running in ended:
        rule, counted = running.rule, stored.get(running.rule.queue, Counts())
        closed = next((worker.status.blocked for worker in running.workers if worker.status.blocked), None)
        if rule.name in outages:
            closed = Blocked("outage", "in an outage")
        # Only rows that are due or retrying have an age.
        blocked = counted.backlog if rule.settings.mode != "shared" and counted.oldest is not None and not closed else 0
        unknown = running.reads_broker or rule.dead_of
        lines = [
            counted.dead and f"{counted.dead:,} dead (see `queue-bridge dead list --rule {rule.name}`)",
            counted.retrying and f"{counted.retrying:,} retrying (see `queue-bridge retries list --rule {rule.name}`)",
            blocked and f"{blocked:,} waiting in order behind a message that is not due",
            closed
            and (counted.backlog or unknown)
            and f"{closed.reason}, with {'its' if unknown else f'a {counted.backlog:,}-message'} backlog",
            *(f"held: {line}" for line in held.get(rule.name, [])[:20]),
            (more := len(held.get(rule.name, [])[20:])) and f"held: {more:,} more",
        ]
        left += [(rule.name, str(line)) for line in lines if line]
    return left
