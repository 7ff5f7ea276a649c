"""What the store has recorded beside the rules' states: alerts, operators' actions and the last hour's traffic."""

from typing import Any

from bridge.operations.context import Context, iso
from bridge.store import overview
from bridge.store.progress import MINUTE


def alerts(context: Context, limit: int) -> list[dict[str, Any]]:
    """Returns the open alerts and then the cleared ones, each newest first."""
    return [
        {
            **{"alert": row.kind, "subject": row.subject, "text": row.text, "count": row.total},
            **{"since": iso(row.raised_at), "cleared": iso(row.cleared_at)},
        }
        for row in overview.latest_alerts(context.store, limit, only_open=False)
    ]


def actions(context: Context, limit: int) -> list[dict[str, Any]]:
    """Who did what, newest first."""
    return [
        {"at": iso(row.at), "who": row.who, "action": row.action, "subject": row.subject, "count": row.total}
        for row in overview.latest_actions(context.store, limit)
    ]


def last_hour(context: Context) -> dict[str, list[tuple[int, int]]]:
    """By rule: (delivered, failed) for each of 60 minutes, the present one last."""
    now = overview.clock(context.store) // MINUTE
    found: dict[str, list[tuple[int, int]]] = {}
    for sample in overview.recent_samples(context.store, 60):
        if 0 <= (age := now - sample.at // MINUTE) < 60:
            found.setdefault(sample.rule, [(0, 0)] * 60)[59 - age] = sample.delivered, sample.failed
    return found


def counters(context: Context) -> dict[str, dict[str, int]]:
    """Returns the totals, by rule or topic and then by the counter's name."""
    return overview.totals(context.store)


def clock(context: Context) -> int:
    """Returns the time on the store's clock, in milliseconds since 1970."""
    return overview.clock(context.store)
