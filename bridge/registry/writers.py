"""Keeps one config from writing into the rows that the store keeps for a rule of another config.

A rule on a broker keeps its retries and staged messages under its source's key. If another config has a database queue
of that name in the same store, the rule would take whatever is written there for its own, and deliver it.
"""

from collections.abc import Container, Iterable, Mapping, Sequence

from bridge.config import Config, Topic
from bridge.registry.profiles import file_of, is_deleted, profiles_of, rule_ids
from bridge.store.registry import Profile, RegisteredConfig, RegisteredRule
from bridge.transports.queue import Queue


def written_queues(config: Config, target: object) -> list[str]:
    """The database queues in the store that get rows when a message is sent to this target."""
    if isinstance(target, Topic):
        return [target.name, *target.subscriptions]
    return [target.name] if isinstance(target, Queue) and config.in_store(target) else []


def write_refusals(
    config: Config, writers: Mapping[str, Iterable[str]], readers: Sequence[RegisteredRule]
) -> dict[str, str]:
    """The reason for each writer that must not write. `writers` has the queues that each of them writes to."""
    own_file = file_of(config)
    read_as_queue = {reader.profile.queue for reader in readers if reader.profile.in_store}
    owners = {
        reader.profile.queue: reader
        for reader in readers
        if reader.profile.queue not in read_as_queue
        and reader.profile.file != own_file
        and (reader.is_running or not is_deleted(reader.profile.file))
    }
    clashes = [(writer, owners[queue]) for writer, queues in writers.items() for queue in queues if queue in owners]
    # The owner may be an earlier version of one of this config's own rules.
    own_ids = set(rule_ids(profiles_of(config), readers).values()) if clashes else set()
    return {
        writer: (
            f"{own_file} writes to the database queue {owner.profile.queue!r}, but under that name the store "
            f"keeps the messages of the rule {owner.profile.rule} of {owner.profile.file}, which reads "
            f"{owner.profile.source}: give this queue another name, or this config a [store] of its own"
        )
        for writer, owner in clashes
        if owner.rule_id not in own_ids
    }


def read_refusal(profile: Profile, others: Iterable[RegisteredConfig], filled: Container[str]) -> str | None:
    """Why a rule that is new to the store must not start, if one of the other configs was there first as the writer."""
    for other in others:
        summary = other.summary
        in_use = other.live or (profile.queue in filled and not is_deleted(summary.file))
        if in_use and not profile.in_store and profile.queue in summary.unread:
            return (
                f"rules.{profile.rule}: this rule of {profile.file} reads {profile.source}, and the store would keep "
                f"its messages under the name {profile.queue!r}, which is a database queue of {summary.file}: "
                "give this queue another name, or this config a [store] of its own"
            )
    return None
