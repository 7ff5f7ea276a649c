"""Resolves [defaults] and [rules]."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from bridge.config.faults import FaultCollector, did_you_mean, keys_of
from bridge.config.files import read_text
from bridge.config.model import Rule, RuleSettings, Topic
from bridge.config.queues import QueueResolver
from bridge.steps import STEPS
from bridge.tasks import TASKS, Task
from bridge.tasks.base import Action
from bridge.transports.queue import Queue

ActionT = TypeVar("ActionT", bound=Action)
RULE_ONLY_KEYS = {
    "from": 'The source: a queue\'s name, a queue written in place, or { dead = "RULE or QUEUE" }',
    "to": "The queue or topic to copy to, by name or written in place",
    "task": "The task to run, in place of `to`",
    "steps": "What to do to each message first, in order",
    "for_each": 'A list, or { file = "..." } with one item a line: one rule for each, with {item} filled in',
}
MAX_ITEMS = 10_000
_WAITS = ("delay", "backoff", "max_delay")


def _fill(value: Any, item: str) -> Any:
    if isinstance(value, dict):
        return {name: _fill(part, item) for name, part in value.items()}
    if isinstance(value, list):
        return [_fill(part, item) for part in value]
    return value.replace("{item}", item) if isinstance(value, str) else value


def _over_defaults(own: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    merged = defaults | own
    retry, inherited = own.get("retry"), defaults.get("retry")
    if isinstance(retry, dict) and isinstance(inherited, dict):
        # A schedule and waits exclude each other, so a rule that sets one does not inherit the other.
        replaced = _WAITS if "schedule" in retry else ("schedule",) if retry.keys() & _WAITS else ()
        merged["retry"] = {name: value for name, value in inherited.items() if name not in replaced} | retry
    if isinstance(retry := merged.get("retry"), dict) and "schedule" in retry and "timezone" in merged:
        merged["retry"] = {"timezone": merged["timezone"]} | retry
    if str(merged.get("mode")).lower() != "keyed" and "group_by" not in own:
        merged.pop("group_by", None)
    return merged


class RuleResolver:
    """Turns rules' tables into Rule objects. `found` has those without faults."""

    def __init__(
        self, faults: FaultCollector, queues: QueueResolver, topics: Mapping[str, Topic | None], defaults: Any
    ) -> None:
        self.faults = faults
        self.queues = queues
        self.topics = topics
        self.defaults = faults.table("defaults", defaults)
        if faults.validate(RuleSettings, self.defaults, "defaults") is None:
            self.defaults = {}
        self.found: dict[str, Rule] = {}
        self.names: set[str] = set()  # of all rules, even faulty ones
        self.actions: list[Action] = []  # the steps and tasks of all rules, for `check` to look for their code

    def add(self, name: str, table: Any) -> None:
        key = f"rules.{name}"
        self.faults.unknown(key, table, [*RULE_ONLY_KEYS, *keys_of(RuleSettings)])
        if "for_each" not in table:
            return self._add(name, key, table)
        for item in self._items(f"{key}.for_each", table["for_each"]):
            self._add(f"{name}.{item}", key, _fill({**table, "for_each": None}, item))

    def _items(self, key: str, written: Any) -> list[str]:
        if isinstance(written, dict) and written.keys() == {"file"}:
            path = self.faults.folder / str(written["file"])
            try:
                lines = [re.sub(r"(^|\s)#.*", "", line).strip() for line in read_text(path).splitlines()]
            except ValueError as error:
                self.faults.add(key, f"cannot read {path}: {error}")
                return []
            written = [line for line in lines if line]
        if not isinstance(written, list) or not all(type(item) in (str, int) and item != "" for item in written):
            self.faults.add(key, 'expected a list of names, or { file = "queues.txt" }')
        elif not 0 < len(written) <= MAX_ITEMS:
            self.faults.add(key, f"has {len(written):,} items; expected 1 to {MAX_ITEMS:,}")
        elif odd := [item for item in map(str, written) if not item.isprintable() or len(item) > 255]:
            self.faults.add(key, f"{odd[0]!r:.60} cannot be an item: use up to 255 printable characters, one a line")
        else:
            return list(dict.fromkeys(map(str, written)))
        return []

    def _add(self, name: str, key: str, table: dict[str, Any]) -> None:
        if name in self.names:
            self.faults.add(key, f"makes a second rule named {name!r}")
        self.names.add(name)
        own = _over_defaults({k: v for k, v in table.items() if k in keys_of(RuleSettings)}, self.defaults)
        settings = self.faults.validate(RuleSettings, own, key)
        written = table.get("steps", [])
        if not isinstance(written, list):
            self.faults.add(f"{key}.steps", 'expected a list, such as [{ map = "..." }]')
            written = []
        steps = [self._action(STEPS, step, f"{key}.steps[{at}]") for at, step in enumerate(written)]
        dead_of = self._dead_of(key, table.get("from"))
        source = None if dead_of else self._queue(f"{key}.from", table.get("from"))
        to, target = self._target(key, table)
        if settings and target and (dead_of or source) and all(steps):
            queue = self.queues.found[source] if source else None
            stored = queue.name if queue and queue.url == self.queues.store_url else source or f"dead:{dead_of}"
            text = repr([table, own, self.queues.tables.get(source or ""), self.queues.tables.get(to or "")])
            text += repr(target) if isinstance(target, Topic) else ""
            self.found[name] = Rule(
                name,
                key,
                settings,
                stored,
                queue,
                target,
                tuple(filter(None, steps)),
                dead_of,
                text,
                self.faults.folder,
                repr([written, table.get("task")]),
            )

    def _dead_of(self, key: str, written: Any) -> str | None:
        if not isinstance(written, dict) or "dead" not in written:
            return None
        self.faults.unknown(f"{key}.from", written, ["dead"])
        return str(written["dead"]) or " "

    def _target(self, key: str, table: dict[str, Any]) -> tuple[str | None, Queue | Topic | Task | None]:
        if ("to" in table) == ("task" in table):
            self.faults.add(key, "give either to or task, not both" if "to" in table else "needs either to or task")
            return None, None
        if "task" in table:
            task = {"dump": True} if str(table["task"]).lower() == "dump" else table["task"]
            if not isinstance(task, dict):
                forms = '{ python = "module:function" }, { command = ["./program"] }, { http = "https://..." }'
                self.faults.add(f"{key}.task", f'expected {forms} or "dump"')
                return None, None
            return None, self._action(TASKS, task, f"{key}.task")
        if isinstance(table["to"], str) and table["to"] in self.topics:
            return None, self.topics[table["to"]]
        name = self._queue(f"{key}.to", table["to"])
        return name, self.queues.found[name] if name else None

    def _queue(self, key: str, written: Any) -> str | None:
        if isinstance(written, dict):
            return self.queues.add_inline(key, written)
        if (
            isinstance(written, str) and "://" in written and written not in self.queues.found
        ):  # never quote it: it may hold a password
            self.faults.add(key, 'expected a queue\'s name, or { url = "...", name = "..." }')
            return None
        if not isinstance(written, str):
            several = "; to copy to several, make them a topic's subscriptions" if key.endswith(".to") else ""
            self.faults.add(key, "is required" if written is None else f"expected one queue's name{several}")
        elif "{item}" in written:
            self.faults.add(key, "{item} needs a for_each")
        elif written in self.topics:
            self.faults.add(key, f"{written} is a topic; read one of its subscriptions")
        elif written not in self.queues.tables:
            hint = did_you_mean(written, [*self.queues.tables, *self.topics])
            quoted = written if re.fullmatch(r"[\w-]+", written, re.ASCII) else f'"{written}"'
            hint = hint or f"; add a [queues.{quoted}] table"
            self.faults.add(key, f"no queue is named {written!r}{hint}")
        return written if isinstance(written, str) and written in self.queues.found else None

    def _action(self, kinds: Mapping[str, type[ActionT]], table: Any, key: str) -> ActionT | None:
        """The settings of a task or a step. The table must have exactly one key of `kinds`, which picks the class."""
        named = [name for name in kinds if isinstance(table, dict) and name in table]
        if len(named) == 1:
            part = known = self.faults.validate(kinds[named[0]], table, key)
            if part is None and named == ["python"]:  # `check` can still look for the function
                known = self.faults.validate(kinds["python"], {"python": table["python"]}, key)
            self.actions += [known] if known else []
            return part
        words = table if isinstance(table, dict) else [table]
        hint = "" if named else next(filter(None, (did_you_mean(word, kinds) for word in words)), "")
        self.faults.add(key, f"expected a table with exactly one of the keys {', '.join(kinds)}{hint}")
        return None

    def link_dead_letters(self) -> None:
        """Turns each `dead_of` from the name as written into the name that the store has for those rows."""
        for rule in [rule for rule in self.found.values() if rule.dead_of]:
            name = rule.dead_of or ""
            queue, other = self.queues.found.get(name), self.found.get(name)
            of_queue = queue and (queue.name if queue.url == self.queues.store_url else name)
            if other is rule:
                self.faults.add(f"{rule.key}.from", "a rule cannot read its own dead letters")
            elif other and of_queue and other.queue != of_queue:
                self.faults.add(f"{rule.key}.from", f"{name!r} is both a rule and a queue; rename one")
            elif stored := (other.queue if other else of_queue):
                self.found[rule.name] = replace(rule, dead_of=stored, queue=f"dead:{stored}", text=rule.text + stored)
            elif name not in (known := [*self.names, *self.queues.tables]):
                self.faults.add(
                    f"{rule.key}.from.dead", f"no rule or queue is named {name!r}{did_you_mean(name, known)}"
                )
