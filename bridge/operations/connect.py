"""Tries the servers that a config names."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import NamedTuple

from bridge.config import Config
from bridge.contracts import BridgeError
from bridge.engine.databases import source_context
from bridge.operations.context import Context
from bridge.operations.status import backlog_of
from bridge.secrets import Url
from bridge.store.database import NoStore
from bridge.store.sqlite import sqlite_obstacle
from bridge.transports.database import SqlQueue
from bridge.transports.queue import Queue


def database_urls(config: Config) -> list[Url]:
    return list(dict.fromkeys([config.store.url, *(q.url for q in config.queues.values() if isinstance(q, SqlQueue))]))


class Finding(NamedTuple):
    key: str  # of the server's table in the config
    fault: str | None  # why it cannot be used
    warnings: list[str]  # settings by which it may lose messages


def try_connections(config: Config) -> Iterator[Finding]:
    """Tries the store and each queue outside it, in the roles that the rules give it. Creates nothing."""
    queues = [queue for queue in config.queues.values() if not config.in_store(queue)]
    with closing(Context(config)) as context, ThreadPoolExecutor(8) as threads:
        yield from threads.map(lambda queue: _try(context, queue), [None, *queues])


def _try(context: Context, queue: Queue | None) -> Finding:
    config = context.config
    key, url = (queue.key, queue.url) if queue else ("store", config.store.url)
    warnings: list[str] = []
    try:
        if url.scheme == "sqlite" and (obstacle := sqlite_obstacle(url)):
            return Finding(key, f"{url.key}: {obstacle}", [])
        with suppress(NoStore):  # `run` and `post` will make it
            backlog_of(context, queue) if queue else context.store.prepare()
        if queue:
            for rule in config.rules.values():
                if rule.source is queue:
                    warnings += queue.check_source(source_context(rule, context.store))
            if any(rule.target is queue for rule in config.rules.values()):
                warnings += queue.check_destination()
    except BridgeError as error:
        return Finding(key, str(error), warnings)
    return Finding(key, None, warnings)
