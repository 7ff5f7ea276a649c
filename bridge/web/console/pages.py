"""The overview, and the pages that list what the store has recorded."""

from collections.abc import Callable
from functools import partial

from starlette.responses import Response

from bridge.operations import records, status
from bridge.tasks import Task
from bridge.web.console import flows
from bridge.web.console.listings import queue_name
from bridge.web.console.session import Visit, route
from bridge.web.service import Snapshot

LISTED = 200
PAGE_TIMEOUT = 0.15
CHART_HEIGHT = 26


def _bars(minutes: list[tuple[int, int]]) -> tuple[str, str]:
    """Two SVG paths: a bar for each minute's deliveries, and one on top of it for the failures."""
    most = max(map(sum, minutes), default=0) or 1
    good = bad = ""
    for at, counts in enumerate(minutes):
        delivered, failed = (count and max(2, round(count * (CHART_HEIGHT - 2) / most)) for count in counts)
        good += f"M{2 * at + 1} {CHART_HEIGHT}v-{delivered}" if delivered else ""
        bad += f"M{2 * at + 1} {CHART_HEIGHT - delivered}v-{failed}" if failed else ""
    return good, bad


def _with_status(show: Callable[[Visit, Snapshot], Response], visit: Visit) -> Response:
    """Shows a page that needs the status. If counting is slow, a placeholder comes first and its script asks again."""
    waits = visit.term("wait") or "x-refresh" in visit.request.headers
    snapshot = visit.service.snapshot() if waits else visit.service.snapshot_soon(PAGE_TIMEOUT)
    return show(visit, snapshot) if snapshot else visit.page("counting.html", path=visit.request.scope["path"][1:])


def _overview(visit: Visit, snapshot: Snapshot) -> Response:
    config = visit.context.config
    rules, queues = snapshot.of("rule"), snapshot.of("queue", "topic")
    troubled = [row for row in rules.values() if status.problems([row])]
    return visit.page(
        "overview.html",
        snapshot=snapshot,
        rules=rules,
        queues=queues,
        troubled=troubled,
        alerts=[row for row in snapshot.rows if row.get("alert") in ("overdue", "orphaned", "skipped")],
        homes={name: queue_name(config, rule.queue) for name, rule in config.rules.items()},
        tasks={name for name, rule in config.rules.items() if isinstance(rule.target, Task)},
        picture=flows.draw(config),
        box=(flows.WIDTH, flows.HEIGHT),
        bars=_bars,
    )


def _reports(visit: Visit) -> Response:
    rule = visit.term("rule") or ""
    found = status.reports(visit.context, [rule] if rule else [], LISTED)
    return visit.page("reports.html", reports=found[::-1], rule=rule, rules=visit.context.config.rules, most=LISTED)


def _instances(visit: Visit, snapshot: Snapshot) -> Response:
    found = [row for row in snapshot.rows if row["kind"] == "instance"]
    return visit.page("instances.html", instances=found, rules=snapshot.of("rule"))


def _alerts(visit: Visit) -> Response:
    config, found = visit.context.config, records.alerts(visit.context, LISTED)
    for alert in found:
        rule = config.rules.get(alert["subject"]) if alert["alert"] in ("outage", "skipped") else None
        alert["queue"] = queue_name(config, rule.queue) if rule else queue_name(config, alert["subject"])
    return visit.page("alerts.html", alerts=found)


def _activity(visit: Visit) -> Response:
    return visit.page("activity.html", actions=records.actions(visit.context, LISTED))


ROUTES = [
    route("/", partial(_with_status, _overview)),
    route("/reports", _reports),
    route("/instances", partial(_with_status, _instances)),
    route("/alerts", _alerts),
    route("/activity", _activity),
]
