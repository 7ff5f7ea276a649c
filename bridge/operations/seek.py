"""Moves the position of a rule that reads Kafka."""

from datetime import datetime
from typing import Any, NamedTuple

from bridge.config.faults import did_you_mean
from bridge.engine.ends import reading_context
from bridge.errors import ConfigError
from bridge.operations.context import Context
from bridge.operations.rows import millis_of
from bridge.operations.status import live_workers
from bridge.store import browse
from bridge.transports.kafka import KafkaQueue

CONFIRM_WITHIN = 15.0


class SeekResult(NamedTuple):
    partitions: list[dict[str, Any]]  # each with its `partition`, the offsets `before` and `after`, and the `backlog`
    confirmed: bool  # False if an instance is running and has not followed yet


def seek(context: Context, name: str, to: str | datetime, who: str) -> SeekResult:
    rules = context.config.rules
    if (rule := rules.get(name)) is None:
        raise ConfigError(f"no rule is named {name!r}{did_you_mean(name, rules, or_list=True)}")
    if not isinstance(rule.source, KafkaQueue):
        raise ConfigError(f"rule {name} does not read Kafka, and no other source keeps what has been read")
    from bridge.transports.kafka import seek as kafka

    try:
        target: kafka.Target = "earliest" if to == "earliest" else "latest" if to == "latest" else millis_of(to)
    except ConfigError:
        raise ConfigError(
            f'cannot seek to {to!r}: give earliest, latest, a time like "2030-01-31T08:00", or an age like "2h"'
        ) from None
    store = context.writing.store
    is_running = name in live_workers(store)
    reading = reading_context(context.for_writing(), rule)
    moved, followed = kafka.seek(rule.source, reading, target, CONFIRM_WITHIN if is_running else 0)
    with store.transaction() as connection:
        browse.record(connection, who, "seek", f"{name} to {to}", sum(abs(at.after - at.before) for at in moved))
    partitions = [
        {"partition": at.partition, "before": at.before, "after": at.after, "backlog": at.end - at.after}
        for at in moved
    ]
    return SeekResult(partitions, followed or not is_running)
