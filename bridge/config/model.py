"""The tables of a config file, and what they resolve to."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from bridge.common import secrets
from bridge.common.settings import Duration, Settings, Url
from bridge.config.faults import did_you_mean
from bridge.config.server import ServerSettings
from bridge.config.timing import Cron, Rate, RetryPolicy, Zone
from bridge.errors import ConfigError, Reject
from bridge.expressions import ExpressionField
from bridge.expressions.selectors import FilterField
from bridge.message import Message
from bridge.steps import Step
from bridge.tasks import Task
from bridge.transports.database import DatabaseQueue
from bridge.transports.queue import Queue

ALERTS = "bridge:alerts"  # the database queue that alerts leave from, and the rule that sends them on

Mode = Annotated[Literal["shared", "exclusive", "failover", "keyed"], BeforeValidator(lambda text: str(text).lower())]


class Store(Settings):
    url: Url = Field(description="sqlite:///FILE or postgresql://...; default: bridge.db beside the config")
    dedupe_window: Duration = Field(86400.0, gt=0, description="How long a copy's receipt is kept")
    keep_reports: Duration = Field(7 * 86400.0, gt=0, description="How long reports and cleared alerts are kept")
    lease: Duration = Field(6.0, ge=1, description="Silence after which others take over an instance's work")

    def location(self) -> str:
        """The database's address, with variables filled in and without the login."""
        return repr(self.url.address())


class DaemonSettings(Settings):
    stop_timeout: Duration = Field(20.0, description="How long a stop waits for the work in flight")
    drain_patience: Duration = Field(15.0, description="How long an outage may last before `run --drain` gives up")


class AlertSettings(Settings):
    to: str | None = Field(None, description="The queue or topic that gets each alert as a JSON message")
    outage_after: Duration = Field(60.0, description="How long an outage or a stall lasts before it is an alert")
    repeat: Duration = Field(900.0, description="The least time between alerts about more of the same")


class SubscriptionSettings(Settings):
    filter: FilterField | None = Field(None, description="Only messages that match, in JMS selector syntax")
    overdue_after: Duration | None = Field(None, description="As on a queue")
    expire_after: Duration | None = Field(None, description="As on a queue")
    on_expiry: Literal["dead", "delete"] = Field("dead", description="As on a queue")


class TopicSettings(Settings):
    subscriptions: dict[str, SubscriptionSettings] = Field({}, description="Each is a database queue of that name")


class RuleSettings(Settings):
    """What [defaults] may hold too."""

    consumers: int = Field(1, ge=1, le=1000, strict=True, description="Messages in work at once, on each instance")
    mode: Mode = Field("shared", description="Who consumes, and in what order")
    group_by: ExpressionField | None = Field(None, description="For keyed mode: JMESPath that picks a message's group")
    retry: RetryPolicy = Field(default_factory=RetryPolicy, description="What follows a failure")
    rate_limit: Rate | None = Field(None, description='The most deliveries over all instances, such as "100/s"')
    schedule: Cron | None = Field(None, description="Drain at these cron times, and not when messages arrive")
    timezone: Zone = Field("UTC", description="The time zone of the schedule")
    loop_delay: Duration = Field(1.0, ge=0.01, description="The pause between drains when nothing wakes the worker")
    dedupe: Literal["source", "id"] = Field(
        "source", description='What makes two messages one: their identity at the source, or with "id" the same `id`'
    )
    max_staged: int = Field(250_000, ge=1, description="The most messages taken into the store for order or clocks")


@dataclass(frozen=True)
class Topic:
    name: str
    subscriptions: dict[str, SubscriptionSettings]
    has_receipts = True  # its subscriptions are database queues

    def route(self, message: Message) -> tuple[list[str], dict[str, str]]:
        """The subscriptions that get the message, and the error of each whose filter failed on it."""
        matching, failures = [], {}
        for name, subscription in self.subscriptions.items():
            try:
                if subscription.filter is None or subscription.filter.matches(message):
                    matching.append(name)
            except Reject as error:
                failures[name] = f"the filter of {name} failed: {error}"
        return matching, failures


@dataclass(frozen=True)
class Rule:
    """A [rules.NAME] table, or one item of its `for_each`, with its names resolved.

    `queue` is the name under which the store keeps the rule's rows. A rule that reads dead letters has no `source`, and
    `dead_of` is the name under which the store keeps those.
    """

    name: str
    key: str
    settings: RuleSettings
    queue: str
    source: Queue | None
    target: Queue | Topic | Task
    steps: tuple[Step, ...] = ()
    dead_of: str | None = None
    text: str = field(default="", repr=False)  # all that the config says about it, to tell a change on reload
    folder: Path = Path()
    handling: str = field(default="", repr=False)  # what the config says of its steps and its task

    @property
    def runs_code(self) -> bool:
        return any(part.runs_code for part in (*self.steps, self.target) if isinstance(part, Step | Task))

    def secrets(self) -> Iterator[secrets.Secret]:
        for part in (self.source, self.target, *self.steps):
            if isinstance(part, Settings):
                yield from part.secrets()

    def references(self) -> Iterator[str]:
        """The present value of each ${...} in the rule's tables, so that a reload can tell that one has changed."""
        for reference in secrets.REFERENCE.finditer(self.text):
            with suppress(ValueError):  # a command's arguments may look like references
                yield secrets.expand(reference[0], self.folder)


def staged(queue: str) -> str:
    """The name under which the store keeps the messages that it has taken in to order them or watch their age."""
    return f"{queue}/staged"


def unstaged(rows: str) -> str:
    """The queue that rows of this name belong to."""
    return rows.removesuffix(staged(""))


@dataclass(frozen=True)
class Config:
    path: Path
    store: Store
    daemon: DaemonSettings
    alerts: AlertSettings
    server: ServerSettings
    queues: dict[str, Queue]
    topics: dict[str, Topic]
    rules: dict[str, Rule]
    loaded_at: float = field(default_factory=time.time, compare=False)

    def in_store(self, queue: Queue | None) -> bool:
        return isinstance(queue, DatabaseQueue) and queue.url == self.store.url

    def outside_urls(self, queues: Iterable[object]) -> list[secrets.Url]:
        """The URLs of the database queues among `queues`, except for those in the store."""
        return list(dict.fromkeys(q.url for q in queues if isinstance(q, DatabaseQueue) and not self.in_store(q)))

    def stored_as(self, name: str) -> str:
        """The `queue` column of the rows that the store keeps for the queue of this config name."""
        queue = self.queues.get(name)
        return queue.name if queue and self.in_store(queue) else name

    def target(self, name: str) -> Queue | Topic:
        if found := self.queues.get(name) or self.topics.get(name):
            return found
        raise ConfigError(
            f"no queue or topic is named {name!r}{did_you_mean(name, [*self.queues, *self.topics], or_list=True)}"
        )

    def select(self, patterns: Iterable[str]) -> list[Rule]:
        """The rules that match any of the globs, or all if there is none. A for_each rule's name matches its items."""
        chosen: dict[str, Rule] = {}
        for pattern in patterns or ["*"]:
            is_glob = pattern not in self.rules  # a name may have a * in it
            found = {
                name: rule
                for name, rule in self.rules.items()
                if name == pattern or rule.key == f"rules.{pattern}" or (is_glob and fnmatchcase(name, pattern))
            }
            if not found and pattern != "*":
                raise ConfigError(f"no rule matches {pattern!r}{did_you_mean(pattern, self.rules, or_list=True)}")
            chosen |= found
        return list(chosen.values())

    def name_of(self, target: Any) -> str:
        if isinstance(target, Queue):
            return next((name for name, queue in self.queues.items() if queue is target), target.label)
        return target.name if isinstance(target, Topic) else str(target)
