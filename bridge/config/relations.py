"""Faults that show only between tables: competing rules, cycles, and settings that do not suit a source."""

from graphlib import CycleError, TopologicalSorter

from bridge.config.faults import FaultCollector, did_you_mean
from bridge.config.model import Config, Rule, Topic
from bridge.steps import STEPS
from bridge.transports.queue import Queue


def check_relations(config: Config, faults: FaultCollector, names: list[str]) -> None:
    """`names` are all queues and topics, also those that have faults of their own."""
    readers: dict[str, Rule] = {}
    for rule in config.rules.values():
        _check_rule(config, rule, faults)
        for place in (f"rows {rule.queue}", rule.source.place("source") if rule.source else ""):
            if place and (other := readers.setdefault(place, rule)) is not rule:
                faults.add(
                    f"{rule.key}.from",
                    f"rules {other.name} and {rule.name} would compete for one source; to give each every message, "
                    "copy it to a topic; to share the work, set consumers",
                )
    for name, queue in config.queues.items():
        if config.in_store(queue) and (
            queue.name in config.topics or not config.in_store(config.queues.get(queue.name, queue))
        ):
            faults.add(f"queues.{name}", f"the store already uses the name {queue.name!r} for another queue or topic")
    posts = [
        (f"server.tokens.{name}.post", target) for name, token in config.server.tokens.items() for target in token.post
    ]
    for key, target in [*posts, ("alerts.to", config.alerts.to)]:
        if target is not None and target not in names:
            faults.add(key, f"no queue or topic is named {target!r}{did_you_mean(target, names)}")
    _check_cycles(config, faults)


def _check_rule(config: Config, rule: Rule, faults: FaultCollector) -> None:
    settings = rule.settings
    if rule.source:
        for problem in rule.source.faults("source"):
            faults.add(f"{rule.key}.from", problem)
    if isinstance(rule.target, Queue):
        for problem in rule.target.faults("destination"):
            faults.add(f"{rule.key}.to", problem)
    elif isinstance(rule.target, Topic) and not rule.target.subscriptions:
        faults.add(
            f"{rule.key}.to", f"the topic {rule.target.name} has no subscription, so it would discard everything"
        )
    if settings.mode != "shared" and rule.source and (lacks := _lacking_for_order(rule.source)):
        faults.add(
            f"{rule.key}.mode",
            f'"{settings.mode}" promises order, and the transport of {config.name_of(rule.source)} declares no '
            f'{lacks}; use mode = "shared"',
        )
    if settings.group_by and settings.mode != "keyed":
        faults.add(f"{rule.key}.group_by", 'has no effect without mode = "keyed"')
    if settings.group_by and rule.source and (fault := rule.source.group_by_fault(settings.group_by.text)):
        faults.add(f"{rule.key}.group_by", fault)
    if settings.mode == "keyed" and not settings.group_by and rule.source and not rule.source.capabilities.groups:
        faults.add(
            f"{rule.key}.mode",
            f'{config.name_of(rule.source)} cannot show groups: add group_by, such as "parameters.customer"',
        )


def _lacking_for_order(source: Queue) -> str:
    needs = {"order": source.capabilities.order, "exclusive reading": source.capabilities.exclusive}
    return " and no ".join(need for need, is_declared in needs.items() if not is_declared)


def _check_cycles(config: Config, faults: FaultCollector) -> None:
    """Refuses a cycle that every message would go round for ever.

    A cycle with a step or a filter that may drop messages is allowed: the limit on hops ends it for the others.
    """
    shown: dict[str, str] = {}
    feeders: dict[str, set[str]] = {}

    def node(target: Queue | Topic) -> str:
        place = f"topic {target.name}" if isinstance(target, Topic) else target.place("destination")
        shown.setdefault(place, target.name if isinstance(target, Topic) else target.label)
        return place

    for topic in config.topics.values():
        for name, subscription in topic.subscriptions.items():
            if subscription.filter is None and name in config.queues:
                feeders.setdefault(node(config.queues[name]), set()).add(node(topic))
    may_end = (STEPS["drop_unless"], STEPS["python"])
    for rule in config.rules.values():
        if (
            rule.source
            and isinstance(rule.target, Queue | Topic)
            and not any(isinstance(s, may_end) for s in rule.steps)
        ):
            feeders.setdefault(node(rule.target), set()).add(node(rule.source))
    try:
        TopologicalSorter(feeders).prepare()
    except CycleError as error:
        faults.add(
            "rules", f"messages would go round for ever, in the cycle {' > '.join(shown[at] for at in error.args[1])}"
        )
