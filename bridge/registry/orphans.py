"""Finds rows in the store that no rule will read."""

from collections.abc import Mapping

from bridge.common.display import plural
from bridge.config import Config
from bridge.config.model import ALERTS, staged, unstaged
from bridge.registry.profiles import is_deleted, summary_of
from bridge.store import registry
from bridge.store.alerts import Condition
from bridge.store.counts import Counts
from bridge.store.database import Database
from bridge.store.registry import ConfigSummary, RegisteredConfig


def by_queue(found: Mapping[str, Counts]) -> dict[str, Counts]:
    """The counts of `counts.of_all`, with staged rows counted for their queue."""
    merged: dict[str, Counts] = {}
    for rows, counted in found.items():
        merged[unstaged(rows)] = merged.get(unstaged(rows), Counts()) + counted
    return merged


def orphans(store: Database, config: Config, found: Mapping[str, Counts]) -> list[Condition]:
    """One condition for each queue with such rows. `found` has the counts of all queues, as `counts.of_all` gives."""
    own = summary_of(config)
    if suspects := {rows for rows, counted in found.items() if counted.backlog or counted.retrying} - _expected(own):
        with store.connect() as connection:
            others, readers = registry.all_configs(connection), registry.all_readers(connection)
        for other in others:
            if other.live or _may_run_again(other, [own, *(each.summary for each in others if each.id > other.id)]):
                suspects -= _expected(other.summary)
        # The rows that a running rule left under its former name are about to follow it.
        running = {reader.rule_id for reader in readers if reader.live}
        followed = {reader.profile.queue for reader in readers if reader.rule_id in running}
        suspects = {rows for rows in suspects if unstaged(rows) not in followed}
    left = by_queue({rows: found[rows] for rows in sorted(suspects)})
    totals = {queue: counted.backlog + counted.retrying for queue, counted in left.items()}
    return [
        Condition(
            "orphaned",
            queue,
            f"{queue} has {plural(total, 'message')} in the store that no rule reads; "
            "give them to a rule with `queue-bridge adopt RULE --from QUEUE`, or delete them",
            total,
        )
        for queue, total in totals.items()
    ]


def _expected(summary: ConfigSummary) -> set[str]:
    """The queues in which this config expects rows."""
    return {*summary.read, *map(staged, summary.read), *summary.unread}


def _may_run_again(stopped: RegisteredConfig, newer: list[ConfigSummary]) -> bool:
    """True unless the config was replaced or deleted. One that cron runs with --drain is stopped most of the time."""
    summary = stopped.summary
    if any(each.file == summary.file or (set(each.read) - {ALERTS}) & set(summary.read) for each in newer):
        return False
    return not is_deleted(summary.file)
