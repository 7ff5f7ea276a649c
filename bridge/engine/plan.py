"""Turns a rule into the plans of its workers. All that depends on its mode and its kind of queue is decided here."""

from collections.abc import Callable
from dataclasses import dataclass

from bridge.config import Config, Rule
from bridge.config.model import staged
from bridge.contracts import Destination, Source
from bridge.engine.outage import usual_wait
from bridge.engine.permit import Permit, RateLimiter, Schedule
from bridge.engine.stats import RuleStats
from bridge.steps import Stepped
from bridge.store.databases import Databases, queue_destination, source_context
from bridge.store.ordered import Lanes
from bridge.tasks import Task
from bridge.transports.database import DatabaseQueue
from bridge.transports.database.deliveries import Reading
from bridge.transports.database.grouping import Grouping
from bridge.transports.database.ordered import GroupSource, LineSource, MovingSource
from bridge.transports.database.retries import RetryRows
from bridge.transports.database.source import RowSource
from bridge.transports.database.stage import Stage
from bridge.transports.queue import Queue


@dataclass
class Plan:
    rule: Rule
    gate: Permit
    stats: RuleStats
    sources: list[Source]  # the store's rows for this rule, then `broker` if there is one
    destination: Destination
    parking: RetryRows  # takes the failed messages of sources that cannot keep them
    broker: Source | None = None
    exclusive: bool = False  # runs on one instance at a time
    is_intake: bool = False  # only moves messages into the store, for the rule's other worker
    rules: int = 1  # in the config; they share the instance's memory
    timer: Schedule | None = None
    throttle: RateLimiter | None = None
    outage_wait: Callable[[int], float] = usual_wait

    @property
    def keeps_order(self) -> bool:
        """Is this the intake of an ordered rule? There no message may ever overtake another."""
        return self.is_intake and self.exclusive


class Planner:
    def __init__(self, config: Config, databases: Databases, instance: str, *, drain: bool) -> None:
        self.config = config
        self.databases = databases
        self.instance = instance
        self.drain = drain
        self.lease = databases.lease(config.store.url, instance)

    def plan(self, rule: Rule) -> list[Plan]:
        """One worker; or, where order or clocks need the messages in the store, an intake and a worker behind it."""
        settings, queue = rule.settings, rule.source
        ordered, single = settings.mode != "shared", settings.mode in ("failover", "exclusive")
        outside = bool(rule.dead_of) or (queue is not None and not self.config.in_store(queue))
        clocks = queue is not None and bool(queue.overdue_after or queue.expire_after)
        has_intake = bool(settings.group_by) or (outside and (ordered or clocks))
        gate = Permit(rule, self.lease, needs_holder=single or (ordered and has_intake))
        stats, keep = RuleStats(rule.name, self.instance), self.config.store.dedupe_window

        grouping = _grouping(rule)
        names = (staged(rule.queue), rule.queue)[: 1 if has_intake else 2]
        rows = [self._rows(rule, name, grouping) for name in names]
        parking = RetryRows(rows[-1], keep)
        main = Plan(rule, gate, stats, [*rows], self._destination(rule, single), parking, exclusive=single)
        main.outage_wait = _outage_wait(rule)
        if settings.schedule and not self.drain:
            main.timer = Schedule(settings.schedule, settings.timezone)
        if settings.rate_limit:
            main.throttle = RateLimiter(settings.rate_limit, gate)

        first = main
        if has_intake:
            stage = Stage(self.databases.store, staged(rule.queue), keep, settings.max_staged, grouping)
            arrivals = self._rows(rule, rule.queue, None, intake=True)
            parking = RetryRows(arrivals, keep, hop=0)
            first = Plan(rule, gate, stats, [arrivals], stage, parking, exclusive=ordered, is_intake=True)
        if rule.dead_of:
            first.sources += [self._dead(rule, name) for name in (rule.dead_of, staged(rule.dead_of))]
        elif queue and outside:
            first.broker = self._broker(rule, queue, exclusive=ordered)
            first.sources.append(first.broker)
        first.rules = main.rules = len(self.config.rules)
        return [first, main] if has_intake else [main]

    def _rows(self, rule: Rule, name: str, grouping: Grouping | None, *, intake: bool = False) -> RowSource:
        reading = Reading(
            name,
            rule.source.label if rule.source else rule.queue,
            in_order=rule.settings.mode != "shared",
            runs_code=rule.runs_code and not intake,
            shows_failure=isinstance(rule.target, Task) and not intake,
        )
        # A drain waits for a retry that is about to be due, unless that could go on for ever.
        soon = 0.5 if self.drain and rule.settings.retry.attempts != "unlimited" else 0
        max_age = rule.source.expire_after if rule.source else None
        common = self.lease, reading, rule.settings.loop_delay, max_age, soon
        if intake or not reading.in_order:
            return (MovingSource if reading.in_order else RowSource)(*common)
        lanes = Lanes(rule.queue, staged(rule.queue), grouping.tag if grouping else "")
        return (GroupSource if grouping else LineSource)(*common, lanes=lanes, grouping=grouping)

    def _dead(self, rule: Rule, name: str) -> RowSource:
        return RowSource(self.lease, Reading(name, rule.dead_of or name, dead=True), rule.settings.loop_delay)

    def _broker(self, rule: Rule, queue: Queue, *, exclusive: bool) -> Source:
        if not isinstance(queue, DatabaseQueue):
            return queue.source_for(source_context(rule, self.databases.store))
        lease = self.databases.lease(queue.url, self.instance)
        reading = Reading(
            queue.name, queue.label, in_store=False, in_order=exclusive, runs_code=rule.runs_code and not exclusive
        )
        return (MovingSource if exclusive else RowSource)(lease, reading, rule.settings.loop_delay)

    def _destination(self, rule: Rule, single: bool) -> Destination:
        consumers = 1 if single else rule.settings.consumers
        if isinstance(rule.target, Task):
            task = rule.target.for_dead_letters() if rule.dead_of else rule.target
            destination = task.destination(consumers)
        else:
            destination = queue_destination(self.config, self.databases, rule.target)
        return Stepped(rule.steps, destination, consumers, consumers == 1) if rule.steps else destination


def _grouping(rule: Rule) -> Grouping | None:
    if group_by := rule.settings.group_by:
        return Grouping(group_by.text, group_by.value)
    return Grouping() if rule.settings.mode == "keyed" else None


def _outage_wait(rule: Rule) -> Callable[[int], float]:
    """Where the user has said how long to wait between tries of a task, that holds for its outages too."""
    policy = rule.settings.retry
    if not isinstance(rule.target, Task) or "delay" not in policy.model_fields_set:
        return usual_wait
    longest = policy.max_delay if "max_delay" in policy.model_fields_set else max(policy.delay, 60)
    return lambda failures: max(0.01, min(policy.wait(failures), longest))
