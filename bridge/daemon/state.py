"""What status says of a rule on this instance. Read from outside its workers, so that a stuck one cannot hide."""

import time
from collections.abc import Sequence
from datetime import datetime

from bridge.common.secrets import redact
from bridge.engine.outage import Fault
from bridge.engine.worker import Worker
from bridge.store.progress import WorkerState

# Among one instance's workers. Across instances, status ranks a rule that works above one that is paused or stopped.
WORST_FIRST = ("outage", "stalled", "paused", "stopped", "running", "idle", "standby")
STUCK_AFTER = 45.0  # seconds; every call that a worker makes has a shorter deadline


def fault_of(worker: Worker, *, any_feed: bool = False) -> Fault | None:
    """A rule between two brokers does not need the store until a message fails."""
    outage = worker.outlet.outage
    feeds = [feed for feed in worker.feeds if any_feed or worker.plan.broker in (None, feed.source)]
    parking = worker.settlement.fault if worker.window.failed else None
    faults = [outage.fault if outage.is_certain else None, parking, *(feed.fault for feed in feeds)]
    return next(filter(None, faults), None)


def _state(worker: Worker) -> tuple[str, str | None, float | None]:
    plan, now = worker.plan, time.monotonic()
    if (silence := now - worker.turned_at) > STUCK_AFTER:
        return "stalled", "its worker does not respond", time.time() - silence
    in_flight = len(worker.window.in_flight)
    if worker.closed and not (in_flight and worker.closed[0] == "paused" and now - worker.moved_at < 1):
        return worker.closed[0], worker.closed[1] + (f"; finishing {in_flight}" if in_flight else ""), None
    if fault := fault_of(worker):
        return "outage", fault.reason, fault.since
    if in_flight and (silence := now - worker.moved_at) > plan.destination.patience():
        return "stalled", f"no answer for {in_flight} messages in flight", time.time() - silence
    held = [line for feed in worker.feeds for line in feed.held]
    reason = f"{len(held)} held at the source: {held[0]}" if held else None
    if held and plan.rule.settings.mode != "shared":
        return "stalled", f"in order behind a message that is held at the source: {held[0]}", None
    if worker.window or plan.stats.started:
        return "running", reason, None
    if plan.timer and not plan.timer.is_open():
        reason = f"next run at {datetime.fromtimestamp(plan.timer.due).astimezone().isoformat(timespec='seconds')}"
    elif worker.outlet.is_open and worker.outlet.is_full:
        reason = "intake waits: the store holds max_staged messages"
    return "idle", reason, None


def state_of(workers: Sequence[Worker], before: WorkerState | None) -> WorkerState:
    """`before` is the last answer, so that `since` stays while the state does."""
    states = [_state(worker) for worker in workers]
    if states[0][0] == "standby" and states[-1][0] != "standby":  # a keyed rule whose intake is elsewhere
        del states[0]
    state, reason, since = min(states, key=lambda found: (WORST_FIRST.index(found[0]), found[1] is None))
    began = before.since if before and before.state == state else int((since or time.time()) * 1000)
    feeds = [feed for worker in workers for feed in worker.feeds]
    backlog = next((feed.backlog for feed in feeds if feed.backlog is not None), None)
    return WorkerState(state, began, reason and redact(reason), backlog, sum(len(feed.held) for feed in feeds))
