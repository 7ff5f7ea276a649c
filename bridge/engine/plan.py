"""Turns a rule into the plans of its workers. All that depends on its mode is decided here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from bridge.config import Config, Rule
from bridge.config.model import staged
from bridge.contracts import Source
from bridge.engine.budget import MemoryBudget
from bridge.engine.ends import reading_context, writer_to
from bridge.engine.events import Listener
from bridge.engine.fault import usual_wait
from bridge.engine.permit import Permit
from bridge.engine.retry_store import RetryStore
from bridge.engine.schedule import RateLimiter, Schedule
from bridge.engine.stats import RuleStats
from bridge.steps import Stepped
from bridge.tasks import Task
from bridge.transports.context import TransportContext
from bridge.transports.database.options import Grouping, ReadOptions
from bridge.transports.database.rule_rows import RuleRows
from bridge.transports.kit.writer import Writer


@dataclass
class Plan:
    """What one worker works with."""

    rule: Rule
    permit: Permit
    stats: RuleStats
    sources: list[Source]  # the store's rows for this rule, and then `broker` if there is one
    writer: Writer | Stepped
    retry_store: RetryStore
    broker: Source | None = None  # the rule's queue, if that is outside the store
    exclusive: bool = False  # it runs on one instance at a time
    is_staging: bool = False  # it only moves messages into the store, for the rule's other worker
    room: Callable[[bool], int] = lambda exact: 2**31  # how many more messages may be staged
    rules: int = 1  # in the config; they share `budget`
    budget: MemoryBudget = field(default_factory=MemoryBudget)
    listeners: Sequence[Listener] = ()  # of its events, beside the counters and the log
    schedule: Schedule | None = None
    rate_limiter: RateLimiter | None = None
    outage_wait: Callable[[int], float] = usual_wait

    @property
    def keeps_order(self) -> bool:
        """Does it stage for an ordered rule? Then no message may ever overtake another."""
        return self.is_staging and self.exclusive


class Planner:
    def __init__(self, config: Config, context: TransportContext, *, drain: bool) -> None:
        assert context.databases
        self.config, self.context, self.databases, self.drain = config, context, context.databases, drain
        self.lease = self.databases.lease(config.store.url)

    def plan(self, rule: Rule) -> list[Plan]:
        """One worker; or, where order or clocks need the messages in the store, a staging worker in front of it."""
        settings, queue = rule.settings, rule.source
        ordered, single = settings.mode != "shared", settings.mode in ("failover", "exclusive")
        outside = bool(rule.dead_of) or (queue is not None and not self.config.in_store(queue))
        clocks = queue is not None and bool(queue.overdue_after or queue.expire_after)
        stages = bool(settings.group_by) or (outside and (ordered or clocks))
        permit = Permit(rule, self.lease, needs_holder=single or (ordered and stages))
        stats, rows = RuleStats(rule.name, self.databases.instance), self._rows(rule)

        sources, retry_store = rows.to_deliver(staged_only=stages)
        first = main = Plan(rule, permit, stats, sources, self._writer(rule, single), retry_store, exclusive=single)
        main.outage_wait = _outage_wait(rule)
        if settings.schedule and not self.drain:
            main.schedule = Schedule(settings.schedule, settings.timezone)
        if settings.rate_limit:
            main.rate_limiter = RateLimiter(settings.rate_limit, permit)
        if stages:
            (sources, retry_store), stage = rows.to_stage(), rows.stage(settings.max_staged)
            first = Plan(rule, permit, stats, sources, Writer(stage), retry_store, exclusive=ordered)
            first.is_staging, first.room = True, stage.room
        if rule.dead_of:
            first.sources += [rows.dead_letters(name, rule.dead_of) for name in (rule.dead_of, staged(rule.dead_of))]
        elif queue and outside:
            first.broker = queue.source(reading_context(self.context, rule))
            first.sources.append(first.broker)
        first.rules = main.rules = len(self.config.rules)
        first.budget = main.budget = self.context.shared.get(MemoryBudget)
        return [first, main] if stages else [main]

    def _rows(self, rule: Rule) -> RuleRows:
        settings = rule.settings
        options = ReadOptions(
            rule.queue,
            label=rule.source.label if rule.source else rule.queue,
            grouping=_grouping(rule),
            in_order=settings.mode != "shared",
            runs_code=rule.runs_code,
            shows_failure=isinstance(rule.target, Task),
            poll_every=settings.loop_delay,
            max_age=rule.source.expire_after if rule.source else None,
            # A drain waits for a retry that is about to be due, unless that could go on for ever.
            soon=0.5 if self.drain and settings.retry.attempts != "unlimited" else 0,
        )
        return RuleRows(self.lease, options, staged(rule.queue), self.config.store.dedupe_window)

    def _writer(self, rule: Rule, single: bool) -> Writer | Stepped:
        consumers = 1 if single else rule.settings.consumers
        if isinstance(rule.target, Task):
            task = rule.target.for_dead_letters() if rule.dead_of else rule.target
            writer = Writer(task.destination(consumers), task.key)
        else:
            writer = writer_to(rule.target, self.config, self.context)
        if not rule.steps:
            return writer
        return Stepped(rule.steps, writer, consumers, consumers == 1, children_singly=rule.settings.mode != "shared")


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
