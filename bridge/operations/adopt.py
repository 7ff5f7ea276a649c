"""Gives a rule rows that the store keeps for no rule, or for another."""

from bridge.config.faults import did_you_mean
from bridge.config.model import staged, unstaged
from bridge.errors import BridgeError, ConfigError
from bridge.operations.context import Context
from bridge.registry.profiles import profiles_of, rule_ids
from bridge.store import browse, counts, moves, registry


def adopt(context: Context, name: str, queue: str | None, who: str) -> int:
    """Makes the rule the owner of the rows under its own name, and moves those of `queue` there. Returns how many."""
    config, store = context.identified(), context.writing.store
    if name not in config.rules:
        raise ConfigError(f"no rule is named {name!r}{did_you_mean(name, config.rules, or_list=True)}")
    own = config.rules[name].queue
    old = config.stored_as(queue) if queue else own
    if old != own and (other := next((rule for rule in config.rules.values() if rule.queue == old), None)):
        raise BridgeError(f"the rule {other.name} reads the rows of {old}")
    with store.transaction() as connection:
        store.lock(connection, "readers")
        filled = {unstaged(each) for each in counts.queues(connection)}
        if old not in filled:
            raise BridgeError(f"the store has no rows of {old!r}{did_you_mean(old, filled, or_list=True)}")
        readers = registry.all_readers(connection)
        rule_id = rule_ids(profiles_of(config), readers)[name]
        owners = [r for r in readers if r.profile.queue == old and (r.rule_id != rule_id or old != own)]
        if running := next((reader for reader in owners if reader.is_running), None):
            raise BridgeError(
                f"{running.instance_name} still runs the rule {running.profile.rule} on the rows of {old}"
            )
        registry.delete_readers(connection, owners)
    if old == own:
        counted = counts.of_queue(store, own) + counts.of_queue(store, staged(own))
        total = counted.backlog + counted.retrying + counted.dead
    else:
        total = 0
        for source, target in ((staged(old), staged(own)), (old, own)):
            while moved := moves.move_piece(store, source, target):
                total += moved
    with store.transaction() as connection:
        browse.record(connection, who, "adopt", f"{name} from {old}", total)
    return total
