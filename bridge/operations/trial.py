"""Runs sample messages through a rule's steps and its topic's filters, and delivers nothing."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from bridge.common import values
from bridge.config import Config, Rule, Topic
from bridge.errors import ConfigError, DeliveryError, OutageError, Reject
from bridge.message import Message, Origin, field_to_json, to_json
from bridge.steps import pipeline


@dataclass
class Result:
    outcome: str  # delivered, dropped, unmatched, retry, dead or outage
    message: Message | None = None
    to: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    group: Any = None

    def summary(self) -> str:
        words = {
            "dropped": "dropped by a step",
            "unmatched": "matches no subscription",
            "dead": "would be a dead letter",
        }
        words |= {"delivered": f"would go to {', '.join(self.to)}", "retry": "would be retried", "outage": "would wait"}
        group = "" if self.group is None else f" in the group {self.group}"
        return ": ".join([words[self.outcome] + group, *self.errors])

    def to_json(self) -> dict[str, Any]:
        message, error = self.message and to_json(self.message), "; ".join(self.errors) or None
        return {
            "outcome": self.outcome,
            "to": self.to,
            "error": error,
            "group": field_to_json(self.group),
            "message": message,
        }


def trial(config: Config, pattern: str, samples: Iterable[Message]) -> Iterator[Result]:
    rules = config.select([pattern])
    if len({rule.key for rule in rules}) != 1:
        raise ConfigError(f"{pattern!r} must match one rule; there are: {', '.join(rule.name for rule in rules)}")
    rule = rules[0]
    with pipeline(rule.steps) as apply:
        for sample in samples:
            if sample.origin is None and rule.source:
                sample.origin = Origin(rule.source.label, sample.id, rule.source.name)
            try:
                group = _group(rule, sample)
                messages = apply(sample)
            except DeliveryError as error:
                outcome = (
                    "dead" if isinstance(error, Reject) else "outage" if isinstance(error, OutageError) else "retry"
                )
                yield Result(outcome, errors=[str(error)])
            else:
                yield from [_route(config, rule, message, group) for message in messages] or [Result("dropped")]


def _group(rule: Rule, message: Message) -> Any:
    """Raises Reject where the rule would make a dead letter, as for a group that is nested too deeply to store."""
    group = rule.settings.group_by and rule.settings.group_by.value(message)
    try:
        values.to_text(group)
    except (ValueError, RecursionError) as error:
        raise Reject(f"the group cannot be written as text: {error}") from None
    return group


def _route(config: Config, rule: Rule, message: Message, group: Any) -> Result:
    result = Result("delivered", message, group=group)
    if not isinstance(rule.target, Topic):
        result.to = [config.name_of(rule.target)]
        return result
    result.to, failures = rule.target.route(message)
    result.errors = list(failures.values())
    if not result.to:
        result.outcome = "dead" if failures else "unmatched"
    return result
