"""The checker: compares what plain clients sent with what they received. It uses none of the bridge's code."""

import hashlib
import threading
import zlib
from collections import Counter
from dataclasses import dataclass

from tests.clients import Plain

LANES = 8


@dataclass(frozen=True)
class Flow:
    """One rule. Its ends are transports by name; the destination may be "task"."""

    source: str
    destination: str
    mode: str = "shared"
    weight: int = 1  # its share of the messages

    @property
    def name(self):
        return f"{self.source}-{self.destination}-{self.mode}"

    @property
    def exactly_once(self):
        return self.destination == "postgres" and self.source != "rabbitmq"

    def group(self, number):
        """Messages of one group must first arrive in order."""
        return {"shared": None, "failover": "all", "keyed": lane(number)}[self.mode]


def lane(number):
    return f"lane{number % LANES}"


class Ledger:
    def __init__(self, flows, seed):
        self.flows = {flow.name: flow for flow in flows}
        self.sent = Counter()
        self.counts = {name: Counter() for name in self.flows}
        self.findings = []
        self._seed = seed
        self._seen = {name: set() for name in self.flows}
        self._highest = {}
        self._lock = threading.Lock()

    def body(self, name, number):
        """Up to 512 bytes of any value, behind the flow's name and the message's number."""
        label = f"{name} {number} ".encode()
        noise = hashlib.shake_128(b"%d %b" % (self._seed, label))
        return label + noise.digest(zlib.crc32(label) % 512)

    def compose(self, flow, count):
        """The flow's next messages. The caller adds to `sent` once they are durable."""
        key = {"kafka": "key", "postgres": "group_key"}.get(flow.source) if flow.mode == "keyed" else None
        first = self.sent[flow.name]
        return [
            Plain(self.body(flow.name, number), {"lane": lane(number)}, {key: lane(number)} if key else {})
            for number in range(first, first + count)
        ]

    def receive(self, destination, body, header, unplanned_attempts=0):
        name, _, rest = body.partition(b" ")
        flow, digits = self.flows.get(name.decode(errors="replace")), rest.partition(b" ")[0]
        with self._lock:
            if not flow or not digits.isdigit() or flow.destination != destination:
                return self._find(next(iter(self.flows)), "altered", f"{destination} got {body[:60]}")
            name, number = flow.name, int(digits)
            if body != self.body(name, number) or header not in (lane(number), lane(number).encode()):
                return self._find(name, "altered", number)
            if unplanned_attempts:
                self._find(name, "attempts", number)
            if number in self._seen[name]:
                if flow.exactly_once:
                    return self._find(name, "duplicated", number)
                return self.counts[name].update(["repeats"])
            self._seen[name].add(number)
            if group := flow.group(number):
                if number < (highest := self._highest.get((name, group), 0)):
                    self._find(name, "reordered", f"{number} after {highest}")
                self._highest[name, group] = max(number, highest)

    def _find(self, name, kind, what):
        self.counts[name][kind] += 1
        if self.counts[name][kind] <= 3:
            self.findings.append(f"{name}: {kind}: {what}")

    def received(self):
        return sum(map(len, self._seen.values()))

    def missing(self, destination=None):
        """By flow, how many have been sent and not received."""
        return {
            name: count
            for name, flow in self.flows.items()
            if destination in (None, flow.destination) and (count := self.sent[name] - len(self._seen[name])) > 0
        }

    def lost(self, name):
        return sorted(set(range(self.sent[name])) - self._seen[name])
