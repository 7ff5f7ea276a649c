"""The campaign's config, as an operator changes it from one release to the next."""

from dataclasses import dataclass, replace

import tomli_w

from tests.brokers.base import HOST
from tests.chaos.ledger import FILTERED_LANE

HEAVY = 5  # a flow of this weight or more would fall behind in an ordered mode


@dataclass(frozen=True)
class Variant:
    """How a release writes one flow. Each number is that of the release which last changed the thing."""

    mode: str
    rule: int = 0
    queue: int = 0
    step: int = 0
    by_name: bool = False  # its source's URL has the host's name in place of its address
    max_staged: int = 250_000
    is_filtered: bool = False
    is_removed: bool = False


@dataclass(frozen=True)
class Release:
    variants: dict
    number: int = 0
    subscription: int = 0  # the topic has one for each number up to this

    @property
    def marker(self):
        """The name of an idle rule that only this release has. Status thus shows which instances have loaded it."""
        return f"release-{self.number}"

    def rule(self, flow):
        return flow.name + (f"--{number}" if (number := self.variants[flow].rule) else "")

    def with_changes(self, changes, **others):
        """`changes` are pairs of a flow and the name of a change. A filter lasts for one release."""
        variants = {flow: replace(variant, is_filtered=False) for flow, variant in self.variants.items()}
        for flow, change in changes:
            variants[flow] = replace(variants[flow], **_changed(flow, variants[flow], self.number + 1)[change])
        return replace(self, variants=variants, number=self.number + 1, **others)

    def touched(self, flows):
        changed = {flow: replace(self.variants[flow], max_staged=self.variants[flow].max_staged + 1) for flow in flows}
        return replace(self, variants=self.variants | changed)


def variable(kind, by_name=False):
    return f"CHAOS_{kind.upper()}" + "_BY_NAME" * by_name


def flow_name(rule):
    return rule.partition("--")[0]


def _changed(flow, variant, number):
    other_mode = "failover" if flow.mode == "keyed" else "keyed"
    return {
        "rule": {"rule": number},
        "queue": {"queue": number},
        "steps": {"step": number},
        "url": {"by_name": not variant.by_name},
        "mode": {"mode": other_mode if variant.mode == flow.mode else flow.mode},
        "filter": {"is_filtered": True},
        "presence": {"is_removed": not variant.is_removed},
    }


def draw_changes(flows, dice):
    """Each kind of change, for one or two flows."""
    candidates = dict.fromkeys(("rule", "queue", "steps", "url"), flows)
    candidates["mode"] = [flow for flow in flows if flow.weight < HEAVY and not flow.has_503]
    candidates["filter"] = [flow for flow in flows if not flow.is_reset]
    return [(flow, change) for change, among in candidates.items() for flow in dice.sample(among, min(2, len(among)))]


def render(rig, release):
    """The text of a config, with a variable for each URL."""

    def url(kind, by_name=False):
        return {"url": f"${{{variable(kind, by_name)}}}"}

    def queue(kind, name, by_name=False):
        return {"name": name} | ({} if kind == "postgres" and not by_name else url(kind, by_name))

    destinations = sorted({flow.destination for flow in rig.flows} & rig.urls.keys())
    queues = {f"to-{kind}": queue(kind, rig.prefix) for kind in destinations}
    queues[release.marker] = {}
    rules = {release.marker: {"from": release.marker, "task": "dump", "loop_delay": "1m"}}
    for flow, variant in release.variants.items():
        key = f"from-{flow.name}-{variant.queue}"
        queues[key] = queue(flow.source, rig.queue(flow), variant.by_name)
        if not variant.is_removed:
            rules[release.rule(flow)] = {"from": key, **_rule(flow, variant, rig.service.port)}
    names = [f"s{number}" for number in range(release.subscription + 1)]
    topic = {"subscriptions": {f"subscription-{name}": {"filter": f"subscription = '{name}'"} for name in names}}
    store = url("postgres") | rig.store
    return tomli_w.dumps({"store": store, "queues": queues, "topics": {"to-topic": topic}, "rules": rules})


def _rule(flow, variant, port):
    rule = {"mode": variant.mode, "max_staged": variant.max_staged, "steps": []}
    if variant.mode == "keyed" and not (flow.mode == "keyed" and flow.source in ("kafka", "postgres")):
        rule["group_by"] = "parameters.lane"
    if variant.step:
        rule["steps"].append({"set": {"release": variant.step}})
    if variant.is_filtered:
        rule["steps"].append({"drop_unless": f"lane <> '{FILTERED_LANE}'"})
    if flow.destination == "task":
        consumers = 1 if variant.mode == "failover" or flow.is_reset else 2
        return rule | {"task": {"python": "task:handle"}, "retry": {"delay": "20ms"}, "consumers": consumers}
    if flow.destination == "http":
        rule["steps"].append({"set": {"price": "{parameters.price}"}})
        return rule | {"task": {"http": f"http://{HOST}:{port}/"}, "retry": {"attempts": 4, "delay": "20ms"}}
    return rule | {"to": f"to-{flow.destination}"}
