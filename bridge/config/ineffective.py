"""Finds settings that would do nothing where they stand, although their author relies on them."""

from typing import Any

from bridge.config.faults import FaultCollector
from bridge.config.model import Config, Rule
from bridge.config.queues import UnresolvedQueue
from bridge.transports.queue import Queue

_AGE_KEYS = ("overdue_after", "expire_after", "on_expiry")


def check_effects(config: Config, faults: FaultCollector, rules: dict[str, Any], queues: dict[str, Any]) -> None:
    """Only `check` reports these, since they do no harm to a running rule.

    `rules` and `queues` are the tables as written. A key that comes from [defaults] or a connection is not reported,
    because it may have an effect on another rule or queue.
    """
    sources = [rule.source for rule in config.rules.values()]
    for rule in config.rules.values():
        written = rules.get(rule.key.removeprefix("rules."), {})
        _check_times(rule, written, faults)
        target = rule.target
        if rule.settings.group_by and not rule.settings.group_by.names:
            faults.add(f"{rule.key}.group_by", "is the same for every message; write a name such as body.customer")
        if isinstance(target, Queue) and not (target.has_receipts or isinstance(target, UnresolvedQueue)):
            _check_dedupe(rule, written, faults)
            is_read = any(target is source for source in sources)
            for name in () if is_read else queues[config.name_of(target)][0].keys() & _AGE_KEYS:
                faults.add(
                    f"{rule.key}.to",
                    f"{name} has no effect on {target.label}, since the bridge times a broker's messages only in "
                    "a queue that a rule reads",
                )


def _check_dedupe(rule: Rule, written: dict[str, Any], faults: FaultCollector) -> None:
    """An ordered rule, or one with an age limit, passes its messages through the store, which drops duplicates."""
    has_age_limit = rule.source and (rule.source.overdue_after or rule.source.expire_after)
    if written.get("dedupe") == "id" and rule.settings.mode == "shared" and not has_age_limit:
        faults.add(f"{rule.key}.dedupe", "has no effect on a copy to a broker; copy through a database queue")


def _check_times(rule: Rule, written: dict[str, Any], faults: FaultCollector) -> None:
    settings, retry = rule.settings, written.get("retry", {})
    if "timezone" in written and not (settings.schedule or settings.retry.schedule):
        faults.add(f"{rule.key}.timezone", "has no effect without a schedule")
    if "timezone" in retry and not settings.retry.schedule:
        faults.add(f"{rule.key}.retry.timezone", "has no effect without retry.schedule")
    if retry.get("jitter") and settings.retry.schedule:
        faults.add(f"{rule.key}.retry.jitter", "has no effect with retry.schedule, which gives exact times")
