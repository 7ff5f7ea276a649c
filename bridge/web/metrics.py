"""The /metrics endpoint. All figures but the intake's come from the store, so every server gives the same."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from starlette.requests import Request
from starlette.responses import Response

from bridge.engine.stats import BUCKET_NAMES, BUCKETS, COUNTS, TOTAL_TIME
from bridge.errors import BridgeError
from bridge.operations.status import WORST_FIRST
from bridge.web.service import Snapshot, service_of

_FIGURES = {
    "backlog": "Messages that wait for their first try; absent if the broker does not tell",
    "retrying": "Messages that wait for another try",
    "dead": "Dead letters",
    "oldest_seconds": "Age of the oldest message that waits in the store",
}


@dataclass
class _Collected:
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


def _rules(snapshot: Snapshot) -> Iterator[Metric]:
    state = GaugeMetricFamily("bridge_rule_state", "1 for the state that the rule is in", labels=["rule", "state"])
    held = GaugeMetricFamily("bridge_rule_held", "Unreadable messages left at the source", labels=["rule"])
    counts = CounterMetricFamily("bridge_rule_messages", "Messages by what became of them", labels=["rule", "outcome"])
    times = HistogramMetricFamily("bridge_rule_delivery_seconds", "From taking to delivery", labels=["rule"])
    for name, row in snapshot.of("rule").items():
        counters = snapshot.counters.get(name, {})
        held.add_metric([name], row["held"])
        for word in WORST_FIRST:
            state.add_metric([name, word], int(row["state"] == word))
        for outcome in COUNTS:
            counts.add_metric([name, outcome], counters.get(outcome, 0))
        within = accumulate(counters.get(bucket, 0) for bucket in BUCKET_NAMES)
        buckets = list(zip([*(str(float(limit)) for limit in BUCKETS), "+Inf"], within, strict=True))
        times.add_metric([name], buckets, counters.get(TOTAL_TIME, 0) / 1e6)
    yield from (state, held, counts, times)


def _others(snapshot: Snapshot) -> Iterator[Metric]:
    for kind, rows in (("rule", snapshot.of("rule")), ("queue", snapshot.of("queue", "topic"))):
        for figure, meaning in _FIGURES.items():
            gauge = GaugeMetricFamily(f"bridge_{kind}_{figure}", meaning, labels=[kind])
            for name, row in rows.items():
                if row[figure] is not None or figure != "backlog":
                    gauge.add_metric([name], row[figure] or 0)
            yield gauge
    unmatched = CounterMetricFamily("bridge_topic_unmatched", "Messages that no subscription took", labels=["topic"])
    for name, row in snapshot.of("topic").items():
        unmatched.add_metric([name], row["unmatched"])
    instances = GaugeMetricFamily("bridge_instances", "Instances by state", labels=["state"])
    states = Counter(row["state"] for row in snapshot.rows if row["kind"] == "instance")
    for state in ("running", "stalled", "stopped"):
        instances.add_metric([state], states[state])
    alerts = GaugeMetricFamily("bridge_alert_open", "1 for each open alert", labels=["alert", "subject"])
    for row in snapshot.rows:
        if row["kind"] == "alert":
            alerts.add_metric([row["alert"], row["name"]], 1)
    yield from (unmatched, instances, alerts)


def endpoint(answers: Counter[tuple[str, int]]) -> Callable[[Request], Response]:
    def metrics(request: Request) -> Response:
        service = service_of(request)
        service.access.by_header(request.headers.get("authorization")).require("viewer")
        try:
            snapshot = service.snapshot()
        except BridgeError:
            snapshot = None
        intake = CounterMetricFamily("bridge_intake_requests", "This server's answers", labels=["queue", "status"])
        for (queue, status), total in dict(answers).items():
            intake.add_metric([queue, str(status)], total)
        found: list[Metric] = [GaugeMetricFamily("bridge_store_up", "1 if the store answers", bool(snapshot)), intake]
        if snapshot:
            found += [*_rules(snapshot), *_others(snapshot)]
        return Response(generate_latest(_Collected(found)), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return metrics
