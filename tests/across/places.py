"""Each transport as the tests see it: a config table, a plain client, and what docs/transports.md says it can do."""

import json
import re
from dataclasses import dataclass, field

from bridge.operations.status import status
from tests import clients
from tests.support import eventually

KINDS = ("activemq", "artemis", "rabbitmq", "quorum", "kafka", "postgresql", "sqlite")


@dataclass
class Place:
    kind: str
    client: object
    keys: dict = field(default_factory=dict)

    def table(self, name, **keys):
        """The queue as an inline table."""
        return toml({"url": self.client.url, "name": name, **self.keys, **keys})

    def queue(self, label, name, **keys):
        return f"queues.{label} = {self.table(name, **keys)}\n"

    def bodies(self, name, count, timeout=30):
        return [message.body for message in self.client.receive(name, count, timeout)]

    @property
    def is_database(self):
        return isinstance(self.client, clients.RowClient)


def through(url, port):
    """The URL of a local server, with the port of a proxy or a closed port in place of its own."""
    return re.sub(r"127\.0\.0\.1:\d+", f"127.0.0.1:{port}", url)


def toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(name)} = {toml(item)}" for name, item in value.items()) + " }"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


def rule(name, source, **keys):
    """`source`, and `to`, are a queue's label or its inline table."""
    ends = {"from": source, **({"to": keys.pop("to")} if "to" in keys else {})}
    written = [f"{key} = {end if end.startswith('{') else toml(end)}" for key, end in ends.items()]
    return f"rules.{name} = {{ {', '.join([*written, *(f'{key} = {toml(value)}' for key, value in keys.items())])} }}\n"


def numbered(count):
    return [b"%d" % number for number in range(count)]


def row_when(site, name, timeout=30, **wanted):
    """As `site.until`, but it asks no broker for a backlog, which takes seconds where one is silent."""
    with site.api() as bridge:

        def row():
            return status(bridge.context, [name], ask_brokers=False)[0]

        return eventually(lambda: wanted.items() <= (found := row()).items() and found, timeout, row)
