"""Builds the two ends of a rule from its config. The commands that read or write a queue use the same."""

from dataclasses import replace

from bridge.config import Config, Rule, Topic
from bridge.registry.topics import OtherVersions
from bridge.transports.context import TransportContext
from bridge.transports.database.topic import TopicDestination
from bridge.transports.kit.writer import Writer
from bridge.transports.queue import Queue


def reading_context(context: TransportContext, rule: Rule) -> TransportContext:
    """The context, with what a transport may know of the rule that reads its queue."""
    settings, source, target = rule.settings, rule.source, rule.target
    ordered = settings.mode != "shared"
    is_staged = ordered or bool(source and (source.overdue_after or source.expire_after))
    return replace(
        context,
        rule=rule.name,
        exclusive=ordered,
        group_by=settings.group_by.text if settings.group_by else None,
        to_database=is_staged or (isinstance(target, Queue | Topic) and target.has_receipts),
        runs_code=rule.runs_code,
        poll_every=settings.loop_delay,
    )


def writer_to(target: Queue | Topic, config: Config, context: TransportContext) -> Writer:
    if isinstance(target, Queue):
        return Writer(target.destination(context), target.key)
    assert context.databases
    store, keep = context.databases.store, config.store.dedupe_window
    return Writer(TopicDestination(store, target.name, keep, target.route, OtherVersions(config, target)))
