"""What requests work with, for as long as one config lasts."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TypeVar

from starlette.requests import Request

from bridge.config import Config
from bridge.config.loader import unresolved
from bridge.errors import BridgeError, ConfigError, Down
from bridge.operations import records, status
from bridge.operations.api import Bridge
from bridge.store.databases import Databases
from bridge.web.access import Access
from bridge.web.cache import Cache

T = TypeVar("T")
ASK_BROKERS_EVERY = 30.0


@dataclass
class Snapshot:
    rows: list[status.Row]
    counters: dict[str, dict[str, int]]
    last_hour: dict[str, list[tuple[int, int]]]
    taken_at: str

    def of(self, *kinds: str) -> dict[str, status.Row]:
        return {row["name"]: row for row in self.rows if row["kind"] in kinds}


class Service:
    """The tokens, posters and caches of one config. Building it raises ConfigError if a secret is missing.

    The databases are passed in because they outlast a reload. Under `run --serve`, `writing` are the daemon's.
    """

    def __init__(self, config: Config, looking: Databases, writing: Databases) -> None:
        posted = {name for token in config.server.tokens.values() for name in token.post}
        parts = [config.store, config.server, *(config.queues[name] for name in posted & config.queues.keys())]
        if faults := unresolved(secret for part in parts for secret in part.secrets()) + config.server.faults():
            raise ConfigError(*dict.fromkeys(faults))
        self.config = config
        self.access = Access(config.server)
        bridge = Bridge(config)
        self.posters, self.context = bridge.posters, bridge.context
        self.context.looking, self.context.writing = looking, writing
        self.cache = Cache()
        self._lasting = Cache()  # for what no operator's action changes

    def snapshot(self, timeout: float = 5.0) -> Snapshot:
        snapshot = self.snapshot_soon(timeout)
        if snapshot is None:
            raise Down(f"store: no answer within {timeout:g} s")
        return snapshot

    def snapshot_soon(self, timeout: float) -> Snapshot | None:
        return self.cache.get("status", self._take_snapshot, fresh=1, timeout=timeout)

    def _take_snapshot(self) -> Snapshot:
        context, at = self.context, datetime.now(UTC).isoformat(timespec="seconds")
        context.writing.store.prepare()
        rows = status.status(context, ask_brokers=False)
        if any(row.get("backlog", 0) is None for row in rows):
            asked = self._lasting.get("brokers", self._ask_brokers, fresh=ASK_BROKERS_EVERY, timeout=0.1, stale=120)
            for row in rows:
                outside = (asked or {}).get((row["kind"], row["name"]))
                if row.get("backlog", 0) is None and outside is not None:
                    row["backlog"] = outside + row["in_store"]
        return Snapshot(rows, records.counters(context), records.last_hour(context), at)

    def _ask_brokers(self) -> dict[tuple[str, str], int]:
        known = (row for row in status.status(self.context) if row.get("backlog") is not None)
        return {(row["kind"], row["name"]): row["backlog"] - row["in_store"] for row in known}

    def is_ready(self) -> bool:
        def ask() -> bool:
            self.context.writing.store.prepare()
            return bool(records.clock(self.context))

        with suppress(BridgeError):
            return bool(self._lasting.get("ready", ask, fresh=1, timeout=2, stale=3))
        return False

    def change(self, work: Callable[[], T]) -> T:
        """Runs an operator's action, after which no page may show the figures from before it."""
        try:
            return work()
        finally:
            self.cache.forget()


def service_of(request: Request) -> Service:
    service: Service = request.scope["service"]
    return service
