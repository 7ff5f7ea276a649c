"""Tries the servers that a config names."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from bridge.common.secrets import Url
from bridge.common.supervisor import in_background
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

AT_ONCE = 8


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
    with closing(Context(config)) as context:
        yield from _in_parallel([partial(_try, context, queue) for queue in (None, *queues)])
        steps = [step for rule in config.rules.values() for step in rule.steps]
        yield from _in_parallel([partial(_try_lookup, s) for s in steps if isinstance(s, Lookup) and s.query])


def _in_parallel(tries: Sequence[Callable[[], Finding]]) -> Iterator[Finding]:
    """Runs up to AT_ONCE of the tries at a time, and yields their findings in order."""
    futures: list[Future[Finding]] = []
    for each in tries:
        if len(running := [future for future in futures if not future.done()]) >= AT_ONCE:
            wait(running, return_when=FIRST_COMPLETED)
        futures.append(in_background(each))
    return (future.result() for future in futures)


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
