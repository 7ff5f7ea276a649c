"""Tries the servers that a config names."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from bridge.config import Config
from bridge.contracts import BridgeError
from bridge.operations.context import Context
from bridge.operations.status import backlog_of
from bridge.secrets import Url
from bridge.store.database import NoStore, sqlite_obstacle
from bridge.transports.database import SqlQueue
from bridge.transports.queue import Queue


def database_urls(config: Config) -> list[Url]:
    return list(dict.fromkeys([config.store.url, *(q.url for q in config.queues.values() if isinstance(q, SqlQueue))]))


def try_connections(config: Config) -> Iterator[tuple[str, str | None]]:
    """Each server's config key, with the reason if it cannot be used. Creates nothing."""
    servers: dict[str, Queue | None] = {"store": None}
    servers |= {queue.key: queue for queue in config.queues.values() if not config.in_store(queue)}
    with closing(Context(config)) as context, ThreadPoolExecutor(8) as threads:

        def attempt(queue: Queue | None) -> str | None:
            url = queue.url if queue else config.store.url
            try:
                if url.scheme == "sqlite" and (obstacle := sqlite_obstacle(url)):
                    return f"{url.key}: {obstacle}"
                with suppress(NoStore):  # `run` and `post` will make it
                    backlog_of(context, queue) if queue else context.store.prepare()
            except BridgeError as error:
                return str(error)
            return None

        yield from zip(servers, threads.map(attempt, servers.values()), strict=True)
