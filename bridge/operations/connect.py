"""Tries the servers that a config names."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import NamedTuple

from bridge.common.secrets import Url
from bridge.config import Config
from bridge.engine.ends import reading_context
from bridge.errors import BridgeError
from bridge.operations.context import Context
from bridge.operations.status import backlog_of
from bridge.steps.lookup import Lookup
from bridge.store import inspection
from bridge.store.upgrade import NoStore, OldSchema
from bridge.transports.database import DatabaseQueue
from bridge.transports.queue import Queue


def database_urls(config: Config) -> list[Url]:
    return list(
        dict.fromkeys([config.store.url, *(q.url for q in config.queues.values() if isinstance(q, DatabaseQueue))])
    )


class Finding(NamedTuple):
    key: str  # of the server's table in the config
    fault: str | None  # why it cannot be used
    warnings: list[str]  # settings by which it may lose messages


def try_connections(config: Config) -> Iterator[Finding]:
    """Tries the store, each queue outside it and each SQL lookup, as the rules will use them. Leaves no message."""
    queues = [queue for queue in config.queues.values() if not config.in_store(queue)]
    with closing(Context(config)) as context, ThreadPoolExecutor(8) as threads:
        yield from threads.map(lambda queue: _try(context, queue), [None, *queues])
        steps = [step for rule in config.rules.values() for step in rule.steps]
        yield from threads.map(_try_lookup, [step for step in steps if isinstance(step, Lookup) and step.query])


def _try_lookup(step: Lookup) -> Finding:
    assert isinstance(step.lookup, Url) and step.query
    try:
        inspection.try_query(step.lookup, step.query)
    except BridgeError as error:
        return Finding(step.key, str(error), [])
    return Finding(step.key, None, [])


def _try(context: Context, queue: Queue | None) -> Finding:
    config = context.config
    key, url = (queue.key, queue.url) if queue else ("store", config.store.url)
    readers = [rule for rule in config.rules.values() if queue and rule.source is queue]
    is_written = any(rule.target is queue for rule in config.rules.values())
    warnings: list[str] = []
    try:
        if queue is None or isinstance(queue, DatabaseQueue):
            faults, risks = inspection.inspect(context.looking.at(url), reads=bool(readers), writes=is_written)
            warnings += [f"{url.key}: {risk}" for risk in risks]
            if faults:
                return Finding(key, f"{url.key}: {'; '.join(faults)}", warnings)
        with suppress(NoStore, OldSchema):  # `run` and `post` will make or upgrade the tables
            backlog_of(context, queue) if queue else context.store.prepare()
        if queue and is_written:
            warnings += queue.check_destination(context.for_looking_at(queue))
        for rule in readers:
            assert queue
            with suppress(OldSchema):
                warnings += queue.check_source(reading_context(context.for_looking_at(queue), rule))
    except BridgeError as error:
        return Finding(key, str(error), warnings)
    return Finding(key, None, warnings)
