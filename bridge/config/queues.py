"""Resolves [connections], [queues] and queues written in place."""

import shlex
from importlib.util import find_spec
from typing import Any

from pydantic import ConfigDict

from bridge import transports
from bridge.common import secrets
from bridge.config.faults import FaultCollector, did_you_mean, keys_of, name_problem
from bridge.errors import ConfigError
from bridge.transports.database import DatabaseQueue
from bridge.transports.queue import Capabilities, Queue


class UnresolvedQueue(Queue):
    """A queue whose whole URL is a variable that is not set. Commands that do not touch it still work."""

    model_config = ConfigDict(extra="ignore")
    # Its transport is unknown, so it declares all that a rule may need, and no rule is refused because of it.
    capabilities = Capabilities(identity=True, order=True, exclusive=True, groups=True)


class QueueResolver:
    """Turns queues' tables into the settings of their transports. `found` has those without faults."""

    def __init__(self, faults: FaultCollector, connections: dict[str, Any], store_url: secrets.Url) -> None:
        self.faults = faults
        self.store_url = store_url
        self.connections = connections
        self.found: dict[str, Queue] = {}
        self.tables: dict[str, Any] = {}  # each queue's table and its connection's, as written, even if faulty
        for name, table in self.connections.items():
            if "url" in table:
                self._build(f"connections.{name}", "", {"connection": name})
            else:
                faults.add(f"connections.{name}.url", "is required")

    def add(self, name: str, key: str, table: Any, label: str | None = None) -> Queue | None:
        self.tables[name] = [table, self.connections.get(str(table.get("connection")))]
        if queue := self._build(key, label or name, table):
            self.found[name] = queue
        return queue

    def add_inline(self, key: str, table: dict[str, Any]) -> str | None:
        """Adds a queue that is written inside a rule, and returns the name that it gets."""
        label = next((table[word] for word in ("name", "topic", "exchange") if isinstance(table.get(word), str)), None)
        if not label:
            self.faults.add(f"{key}.name", "is required for a queue written in place")
            return None
        name = f"{label}/{table['subscription']}" if "subscription" in table else label
        if server := table.get("connection") or (table.get("url") and secrets.Url(str(table["url"]))):
            name += f"@{server}"
        if name in self.tables and self.tables[name][0] != table:
            if table == {"name": name} and getattr(self.found.get(name), "url", None) == self.store_url:
                return name
            name = f"{name}#{key}"  # another rule has the same queue with other settings
        return name if name in self.found or self.add(name, key, table, label) else None

    def _build(self, key: str, label: str, table: dict[str, Any]) -> Queue | None:
        own = {name: value for name, value in table.items() if name != "connection"}
        shared, server_key = {}, key
        if "connection" in table:
            name = table["connection"]
            if not isinstance(name, str) or name not in self.connections:
                self.faults.add(f"{key}.connection", f"no [connections.{name}]{did_you_mean(name, self.connections)}")
                return None
            if "url" in own:
                self.faults.add(key, "give either connection or url, not both")
            shared, server_key = self.connections[name], f"connections.{name}"
            if "url" not in shared:
                return None
        merged = {"url": self.store_url, **shared, **own}
        kind = self._transport(merged["url"], server_key)
        if kind is None:
            return None
        known = [*keys_of(kind), "connection"]
        if kind is not UnresolvedQueue:
            self.faults.unknown(key, own, known)
            self.faults.unknown(server_key, shared, known)
        merged = {name: value for name, value in merged.items() if name in known}
        merged = {"name": label or "unnamed", **merged, "label": label, "key": server_key}
        queue = self.faults.validate(kind, merged, server_key, lambda field: key if field in own else server_key)
        if isinstance(queue, DatabaseQueue) and (problem := name_problem(queue.name)):
            self.faults.add(f"{key}.name" if "name" in own else key, problem)
        return queue

    def _transport(self, written: Any, key: str) -> type[Queue] | None:
        if written is self.store_url:
            return DatabaseQueue
        if not isinstance(written, str):
            self.faults.add(f"{key}.url", "expected text in quotes")
            return None
        if written.lower().startswith("failover:"):
            self.faults.add(f"{key}.url", "for failover, join the hosts with commas: stomp://a:61613,b:61613")
            return None
        url = secrets.Url(written, self.faults.folder, f"{key}.url")
        try:
            if written.lstrip().startswith("${"):
                url.reveal()
        except ConfigError:
            return UnresolvedQueue
        try:
            kind = transports.transport(url.scheme)
        except ConfigError as error:
            self.faults.lines[str(error)] = None
            return None
        except (ImportError, AttributeError) as error:
            self.faults.add(f"{key}.url", f"the transport for {url.scheme}:// cannot be loaded: {error}")
            return None
        if kind is None:
            hint = did_you_mean(url.scheme, transports.installed(), or_list=True)
            if url.scheme in ("tcp", "ssl", "nio"):
                hint = "; for ActiveMQ, write stomp:// or stomp+ssl:// with the broker's STOMP port"
            self.faults.add(f"{key}.url", f"unknown scheme {url.scheme!r}{hint}")
        elif (driver := kind.driver) and not find_spec(driver.module):  # finding it does not import it
            missing = f"{url.scheme}:// needs the module {driver.module}, which is not installed"
            self.faults.add(f"{key}.url", f"{missing}; run: pip install {shlex.quote(driver.requirement)}")
        return kind
