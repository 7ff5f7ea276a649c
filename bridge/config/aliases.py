"""Corrects a config in which a queue's URL is another spelling of the store's, such as another name of its host.

Only a connection to both can tell, so this happens after loading.
"""

from collections.abc import Collection
from dataclasses import replace

from bridge.common.secrets import Url
from bridge.config.faults import FaultCollector
from bridge.config.model import Config, Rule
from bridge.config.relations import check_relations
from bridge.transports.database import DatabaseQueue


def with_store_aliases(config: Config, aliases: Collection[Url]) -> Config:
    """The config as if those queues had no `url`. Raises ConfigError for faults that show only then."""
    moved = {
        name: queue.model_copy(update={"url": config.store.url})
        for name, queue in config.queues.items()
        if isinstance(queue, DatabaseQueue) and queue.url in aliases
    }
    if not moved:
        return config
    replacement = {id(config.queues[name]): queue for name, queue in moved.items()}

    def corrected(rule: Rule) -> Rule:
        if source := replacement.get(id(rule.source)):
            rule = replace(rule, source=source, queue=source.name, text=f"{rule.text} from the store")
        if target := replacement.get(id(rule.target)):
            rule = replace(rule, target=target, text=f"{rule.text} to the store")
        if rule.dead_of in moved:
            stored = moved[rule.dead_of].name
            rule = replace(rule, dead_of=stored, queue=f"dead:{stored}", text=rule.text + stored)
        return rule

    rules = {name: corrected(rule) for name, rule in config.rules.items()}
    config = replace(config, queues=config.queues | moved, rules=rules)
    faults = FaultCollector(config.path.parent)
    check_relations(config, faults, [*config.queues, *config.topics])
    faults.raise_any()
    return config
