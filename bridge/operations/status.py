"""How every rule, instance and queue is doing, from what instances last wrote and how long ago."""

import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from bridge.common.display import span
from bridge.common.supervisor import start_thread
from bridge.config import Config, Rule
from bridge.config.model import ALERTS, staged
from bridge.errors import BridgeError
from bridge.operations.context import Context, iso
from bridge.registry.orphans import by_queue, orphans
from bridge.registry.profiles import namesakes, summary_of
from bridge.store import counts, overview, registry
from bridge.store.alerts import Condition
from bridge.store.counts import Counts
from bridge.store.database import Database, NoStore
from bridge.store.processes import has_died
from bridge.store.registry import ConfigSummary
from bridge.transports.queue import Queue

Row = dict[str, Any]
WORST_FIRST = ("outage", "stalled", "running", "idle", "paused", "standby", "stopped")
GONE_AFTER = 60_000  # milliseconds of silence after which a stalled instance counts as stopped
SHOWN_FOR = 3_600_000  # an instance that died stays in the list this long
PROBE_WITHIN = 3.0


def _instance_state(instance: Any, now: int) -> tuple[str, str | None]:
    if instance.ended == "stopped":
        return "stopped", "stopped in good order"
    if has_died(instance.machine, instance.pid):
        return "stopped", "its process died"
    if instance.ended or instance.late:
        silence = now - instance.seen_at
        return (
            "stopped" if instance.ended or silence > GONE_AFTER else "stalled",
            f"no heartbeat for {span(silence / 1000)}",
        )
    return "running", None


def _instances(store: Database, now: int) -> list[Any]:
    """Returns the instances, newest first, each with a `state` and a `reason`.

    `listed` marks those that status shows. If two of them share a name, each gets the start of its id added.
    """
    found = [SimpleNamespace(**row._mapping) for row in overview.instances_seen(store)]
    last_start = {i.name: i.started_at for i in sorted(found, key=lambda i: i.started_at)}
    for instance in found:
        instance.state, instance.reason = _instance_state(instance, now)
        has_successor = last_start[instance.name] > instance.seen_at
        is_past = has_successor or instance.ended == "stopped" or now - instance.seen_at > SHOWN_FOR
        instance.listed = instance.state != "stopped" or not is_past
    bearers = Counter(instance.name for instance in found if instance.listed)
    for instance in found:
        if instance.listed and bearers[instance.name] > 1:
            instance.name += f"~{instance.id[:6]}"
    return found


def live_workers(store: Database) -> dict[str, list[tuple[Any, Any]]]:
    """By rule: each running instance that has it, with what that instance says of it."""
    return _workers_of(store, _instances(store, overview.clock(store)))


def _workers_of(store: Database, seen: list[Any]) -> dict[str, list[tuple[Any, Any]]]:
    instances = {i.id: i for i in seen if i.state == "running"}
    found: dict[str, list[tuple[Any, Any]]] = {}
    for worker in overview.worker_states(store, instances):
        found.setdefault(worker.rule, []).append((instances[worker.instance], worker))
    return found


@dataclass
class _Facts:
    """All that status reads from the store. The defaults stand for a store that does not exist yet."""

    now: int = 0
    instances: list[Any] = field(default_factory=list)
    live: dict[str, list[tuple[Any, Any]]] = field(default_factory=dict)
    last_run: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    pauses: dict[str, Any] = field(default_factory=dict)
    totals: dict[str, dict[str, int]] = field(default_factory=dict)
    rates: dict[str, float] = field(default_factory=dict)
    counts: dict[str, Counts] = field(default_factory=dict)
    alerts: list[Any] = field(default_factory=list)
    orphans: list[Condition] = field(default_factory=list)
    configs: dict[str, ConfigSummary] = field(default_factory=dict)  # by instance
    backlogs: dict[str, int] = field(default_factory=dict)  # of queues outside the store


def _gather(store: Database, config: Config) -> _Facts:
    try:
        now = overview.clock(store)
        instances = _instances(store, now)
        facts = _Facts(now, instances, _workers_of(store, instances))
    except NoStore:
        return _Facts()
    with store.connect() as connection:
        facts.configs = {each.instance: each.summary for each in registry.all_configs(connection)}
        unrelated = namesakes(config, registry.all_readers(connection))
    for name, pairs in facts.live.items():
        facts.live[name] = [(instance, worker) for instance, worker in pairs if (instance.id, name) not in unrelated]
    recent = {instance.id: instance for instance in facts.instances[:50]}
    for worker in sorted(overview.worker_states(store, recent), key=lambda worker: recent[worker.instance].seen_at):
        if (worker.instance, worker.rule) not in unrelated:
            facts.last_run[worker.rule] = recent[worker.instance], worker
    facts.pauses, facts.totals = overview.pauses(store), overview.totals(store)
    for sample in overview.recent_samples(store, 2):  # this minute so far, and the whole one before
        facts.rates[sample.rule] = facts.rates.get(sample.rule, 0) + sample.delivered / (60 + facts.now % 60_000 / 1000)
    by_rows = counts.of_all(store)
    facts.counts, facts.orphans = by_queue(by_rows), orphans(store, config, by_rows)
    facts.alerts = overview.latest_alerts(store, 1000, only_open=True)
    return facts


def status(context: Context, patterns: Sequence[str] = (), *, ask_brokers: bool = True) -> list[Row]:
    """Returns a row for each rule, instance, queue, topic and alert, or for the rules that match `patterns`.

    With `ask_brokers`, a backlog that no running instance reports is asked of the queue's server.
    """
    config = context.identified()
    facts = _gather(context.store, config)
    rules = config.select(patterns)
    for rule in config.rules.values():
        told = [worker.backlog for _, worker in facts.live.get(rule.name, ()) if worker.backlog is not None]
        if told:
            facts.backlogs[rule.queue] = max(told)
    touched = [end for rule in rules for end in (rule.source, rule.target)]
    queues = {
        name: queue for name, queue in config.queues.items() if not patterns or any(queue is end for end in touched)
    }
    if ask_brokers:
        unknown = {
            name: queue for name, queue in queues.items() if name not in facts.backlogs and not config.in_store(queue)
        }
        facts.backlogs |= _ask(context, unknown)
    rows = [_rule_row(context, facts, rule) for rule in rules]
    rows += _instance_rows(facts, summary_of(config))
    rows += [_queue_row(context, facts, name, queue) for name, queue in queues.items()]
    if not patterns:
        rows += _other_rows(context, facts)
    names = {rule.name for rule in rules}
    rows += [row for row in _alert_rows(facts) if not patterns or (row["alert"] == "skipped" and row["name"] in names)]
    return rows


def _ask(context: Context, queues: dict[str, Queue]) -> dict[str, int]:
    waiting = [(name, queue) for name, queue in queues.items() if queue.capabilities.backlog]
    found: dict[str, int] = {}
    deadline = time.monotonic() + PROBE_WITHIN

    def ask() -> None:
        while time.monotonic() < deadline:
            try:
                name, queue = waiting.pop()
            except IndexError:
                return
            with suppress(BridgeError):  # the backlog stays unknown
                if (backlog := backlog_of(context, queue)) is not None:
                    found[name] = backlog

    threads = [start_thread("backlog probe", ask) for _ in waiting[:8]]
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return dict(found)


def backlog_of(context: Context, queue: Queue) -> int | None:
    """Asks the queue's server how many messages wait. It changes nothing there."""
    return queue.probe(context.for_looking_at(queue))


def _figures(facts: _Facts, stored: str, *, outside: bool) -> Row:
    counted = facts.counts.get(stored, Counts())
    elsewhere = facts.backlogs.get(stored) if outside else 0
    return {
        "backlog": None if elsewhere is None else elsewhere + counted.backlog,
        "in_store": counted.backlog,
        "retrying": counted.retrying,
        "dead": counted.dead,
        "oldest_seconds": counted.oldest,
        "counted_at": iso(counted.counted_at),
    }


def _rule_state(facts: _Facts, name: str) -> tuple[str, int | None, str | None]:
    live, pause, last = facts.live.get(name), facts.pauses.get(name), facts.last_run.get(name)
    if live:
        instance, worker = min(live, key=lambda pair: (WORST_FIRST.index(pair[1].state), pair[1].reason is None))
        differs = (
            worker.reason
            and any(other.state in ("running", "idle") for _, other in live)
            and worker.state in WORST_FIRST[:2]
        )
        since = pause.paused_at if pause and worker.state == "paused" else worker.since
        return worker.state, since, f"on {instance.name}: {worker.reason}" if differs else worker.reason
    if pause:
        return "paused", pause.paused_at, f"paused by {pause.paused_by}; no instance runs it"
    if last:
        instance, worker = last
        why = instance.reason
        if instance.ended == "stopped" and worker.state in WORST_FIRST[:2]:  # a drain that gave up, for one
            why = f"stopped {'in an outage' if worker.state == 'outage' else 'while stalled'}: {worker.reason}"
        return instance.state, instance.seen_at, f"no instance runs it; {instance.name}: {why}"
    return "stopped", None, "no instance runs it"


def _rule_row(context: Context, facts: _Facts, rule: Rule) -> Row:
    config, live = context.config, facts.live.get(rule.name, [])
    state, since, reason = _rule_state(facts, rule.name)
    figures = _figures(facts, rule.queue, outside=rule.source is not None and not config.in_store(rule.source))
    if rule.dead_of:
        figures["backlog"] += facts.counts.get(rule.dead_of, Counts()).dead
    may_be_blocked = state == "idle" and not reason and rule.settings.mode != "shared" and figures["oldest_seconds"]
    if may_be_blocked and (
        first := overview.next_due(context.store, rule.queue) or overview.next_due(context.store, staged(rule.queue))
    ):
        wait = span((first.due_at - facts.now) / 1000)
        is_retry = first.state == "retry"
        reason = f"in order behind a {'retry' if is_retry else 'message'} that is due in {wait}"
        reason += f": {first.error}" if is_retry else ""
        if rule.settings.mode != "keyed" and figures["in_store"]:  # the whole rule stands still
            state = "stalled"
    totals = facts.totals.get(rule.name, {})
    return {
        **{"kind": "rule", "name": rule.name, "state": state, "since": iso(since), "reason": reason},
        **{name: totals.get(name, 0) for name in ("delivered", "duplicates", "dropped")},
        **figures,
        "held": sum(worker.held for _, worker in live),
        "rate": round(facts.rates.get(rule.name, 0), 2),
        "from": f"dead letters of {rule.dead_of}" if rule.dead_of else config.name_of(rule.source),
        "to": config.name_of(rule.target),
        "mode": rule.settings.mode,
        "instances": {instance.name: worker.state for instance, worker in live},
    }


def _config_difference(facts: _Facts, instance: Any, own: ConfigSummary) -> str | None:
    theirs = facts.configs.get(instance.id)
    if theirs is None or theirs.digest == own.digest:
        return None
    if theirs.file == own.file:
        return "its config differs: the file has changed since this instance loaded it"
    return f"its config differs from this one: it runs {theirs.file}"


def _instance_rows(facts: _Facts, own: ConfigSummary) -> Iterator[Row]:
    for instance in (instance for instance in facts.instances if instance.listed):
        state, reason = instance.state, instance.reason
        yield {
            **{"kind": "instance", "name": instance.name, "state": state},
            "since": iso(instance.seen_at if reason else instance.started_at),
            "reason": reason or _config_difference(facts, instance, own),
            "config": summary.digest if (summary := facts.configs.get(instance.id)) else None,
            **{"host": instance.host, "pid": instance.pid, "seen_at": iso(instance.seen_at)},
            "rules": sorted(name for name, found in facts.live.items() if any(i.id == instance.id for i, _ in found)),
        }


def _queue_row(context: Context, facts: _Facts, name: str, queue: Queue) -> Row:
    config, stored = context.config, context.config.stored_as(name)
    reader = next((rule.name for rule in config.rules.values() if rule.queue == stored), None)
    figures = _figures(facts, stored, outside=not config.in_store(queue))
    server = "store" if config.in_store(queue) else str(queue.url)
    return {"kind": "queue", "name": name, **figures, "rule": reader, "server": server, "reason": None}


def _other_rows(context: Context, facts: _Facts) -> Iterator[Row]:
    config = context.config
    owned = {*map(config.stored_as, config.queues), *(rule.queue for rule in config.rules.values()), *config.topics}
    for stored in sorted(facts.counts.keys() - owned):
        reason = (
            "alerts not sent yet"
            if stored == ALERTS and config.alerts.to
            else "no queue or rule in the config owns these"
        )
        figures = _figures(facts, stored, outside=False)
        yield {"kind": "queue", "name": stored, **figures, "rule": None, "server": "store", "reason": reason}
    for name, topic in config.topics.items():
        unmatched = facts.totals.get(name, {}).get("unmatched", 0)
        figures = _figures(facts, name, outside=False)
        yield {
            "kind": "topic",
            "name": name,
            **figures,
            "unmatched": unmatched,
            "subscriptions": list(topic.subscriptions),
        }


def _alert_rows(facts: _Facts) -> Iterator[Row]:
    """Orphaned rows are found afresh, so that they show also while no instance is there to raise the alert."""
    raised = {alert.subject: alert.raised_at for alert in facts.alerts if alert.kind == "orphaned"}
    found = [(a.kind, a.subject, a.text, a.raised_at) for a in facts.alerts if a.kind != "orphaned"]
    found += [(each.kind, each.subject, each.text, raised.get(each.subject, facts.now)) for each in facts.orphans]
    for kind, subject, text, since in found:
        yield {"kind": "alert", "name": subject, "alert": kind, "since": iso(since), "reason": text}


def problems(rows: Sequence[Row]) -> list[str]:
    """What needs a person, for `status --check`."""
    found = []
    for row in rows:
        if row["kind"] == "rule" and (row["state"] in ("outage", "stalled", "stopped") or row["held"]):
            found.append(f"{row['name']}: {row['state']}: {row['reason']}")
        if row["kind"] in ("queue", "topic") and row["dead"]:
            found.append(f"{row['name']}: {row['dead']:,} dead")
        if row["kind"] == "alert" and row["alert"] in ("overdue", "orphaned", "skipped"):
            found.append(row["reason"])
    return found


def reports(context: Context, patterns: Sequence[str], limit: int) -> list[Row]:
    """The latest drains, oldest first."""
    names = [rule.name for rule in context.config.select(patterns)] if patterns else None
    try:
        found = overview.latest_reports(context.store, names, limit)
        running = {instance.id for pairs in live_workers(context.store).values() for instance, _ in pairs}
    except NoStore:
        return []
    return [
        {
            **{"rule": row.rule, "instance": row.instance, "start": iso(row.started_at), "end": iso(row.ended_at)},
            **{"duration": (row.ended_at - row.started_at) / 1000, "counts": json.loads(row.counts)},
            "status": "interrupted" if row.status == "running" and row.lease not in running else row.status,
        }
        for row in reversed(found)
    ]
