"""The four flows of the model test, the ways in which an operator may write each, and the config that results.

orders   a queue in the store    > an HTTP service
outbox   a queue in shop.db      > another HTTP service
copy     a queue in shop.db      > a queue in sink.db
events   a queue in the store    > a topic, whose subscriptions are read with plain SQL
"""

from dataclasses import dataclass

import tomli_w

SOURCES = {"orders": "bridge.db", "outbox": "shop.db", "copy": "shop.db", "events": "bridge.db"}
FLOWS = tuple(SOURCES)
HTTP_FLOWS = ("orders", "outbox")
ATTEMPTS = 4
RETRY_DELAY = 0.15
SPELLINGS = {"plain": "{file}", "dotted": "./{file}", "absolute": "{folder}/{file}", "linked": "link/{file}"}
# For each order: its mode, its group_by, and the field of a message that then decides its group.
ORDERS = {
    "shared": ("shared", None, None),
    "failover": ("failover", None, "flow"),
    "keyed": ("keyed", None, "customer"),
    "by customer": ("keyed", "parameters.customer", "customer"),
    "by region": ("keyed", "parameters.region", "region"),
}
CHOICES = {
    "rule": ("first", "second", "third"),
    "queue": ("FIRST", "SECOND", "in place"),
    "spelling": tuple(SPELLINGS),
    "order": tuple(ORDERS),
    "consumers": (1, 3),
    "stamp": (None, "one", "two"),
    "drops": (None, "red"),
    "subscribes_blue": (False, True),
}


@dataclass(frozen=True)
class Variant:
    """How one config writes one flow. A release is a dict with a variant for each flow that the config has."""

    rule: str = "first"
    queue: str = "FIRST"
    spelling: str = "plain"
    order: str = "shared"
    consumers: int = 1
    stamp: str | None = None  # the value of a `set` step
    drops: str | None = None  # the colour that a `drop_unless` step discards
    subscribes_blue: bool = False  # only for the topic, which always has a subscription for red

    def group(self, message):
        """The group in which the message keeps its order, or None."""
        field = ORDERS[self.order][2]
        return field and getattr(message, field)


def rule_name(flow, variant):
    return f"{flow}-{variant.rule}"


def render(release, folder, ports):
    """The text of a config. `ports` has the port of each HTTP flow's service."""
    config = {"daemon": {"stop_timeout": "1s"}, "queues": {}, "rules": {}}
    for flow, variant in release.items():
        mode, group_by, _ = ORDERS[variant.order]
        rule = {"mode": mode, "consumers": variant.consumers, "loop_delay": "200ms", "steps": []}
        rule["retry"] = {"attempts": ATTEMPTS, "delay": f"{RETRY_DELAY * 1000:.0f}ms", "backoff": 1}
        if group_by:
            rule["group_by"] = group_by
        if variant.stamp:
            rule["steps"].append({"set": {"stamp": variant.stamp}})
        if variant.drops:
            # No message has a priority, and JMS then takes it to be 4.
            rule["steps"].append({"drop_unless": f"colour <> '{variant.drops}' AND JMSPriority <= 4"})

        rule["from"] = _queue(flow, SOURCES[flow], variant, folder)
        if variant.queue != "in place":
            key = f"{flow}-{variant.queue}"
            config["queues"][key], rule["from"] = rule["from"], key

        if flow in HTTP_FLOWS:
            rule["task"] = {"http": f"http://127.0.0.1:{ports[flow]}/"}
        elif flow == "copy":
            rule["to"] = _queue("copied", "sink.db", variant, folder)
        else:
            colours = ("red", "blue") if variant.subscribes_blue else ("red",)
            config["topics"] = {"NEWS": {"subscriptions": {name: {"filter": f"colour = '{name}'"} for name in colours}}}
            rule["to"] = "NEWS"
        config["rules"][rule_name(flow, variant)] = rule
    return tomli_w.dumps(config)


def _queue(name, file, variant, folder):
    if (file, variant.spelling) == ("bridge.db", "plain"):
        return {"name": name}
    return {"name": name, "url": "sqlite:///" + SPELLINGS[variant.spelling].format(file=file, folder=folder)}


def render_stranger(variant, port):
    """Another team's config. It uses the same store and the same key as the outbox flow, for a different queue."""
    key = f"outbox-{variant.queue}".replace(" ", "-")
    return tomli_w.dumps(
        {
            "queues": {key: {"url": "sqlite:///stranger.db", "name": "outbox"}},
            "rules": {"newsletter": {"from": key, "task": {"http": f"http://127.0.0.1:{port}/"}}},
        }
    )
