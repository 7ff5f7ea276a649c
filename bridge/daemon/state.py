"""What status says of a rule on this instance. It is judged outside the workers, so that a stuck one cannot hide."""

import time
from collections.abc import Sequence
from datetime import datetime

from bridge.common.secrets import redact
from bridge.engine.status import WorkerStatus
from bridge.store.progress import WorkerState

# Among one instance's workers. Across instances, status ranks a rule that works above one that is paused or stopped.
WORST_FIRST = ("outage", "stalled", "paused", "stopped", "running", "idle", "standby")
STUCK_AFTER = 45.0  # seconds; every call that a worker makes has a shorter deadline


def _state(status: WorkerStatus, is_ordered: bool, is_draining: bool) -> tuple[str, str | None, float | None]:
    """The state, its reason, and when it began, if that is known."""
    now, in_flight, blocked, held = time.monotonic(), status.in_flight, status.blocked, status.held
    if (silence := now - status.turned_at) > STUCK_AFTER:
        return "stalled", "its worker does not respond", time.time() - silence
    if blocked and not (in_flight and blocked.state == "paused" and now - status.moved_at < 1):
        return blocked.state, blocked.reason + (f"; finishing {in_flight}" if in_flight else ""), None
    if status.fault:
        return "outage", status.fault.reason, status.fault.since
    if in_flight and (silence := now - status.moved_at) > status.stall_timeout:
        return "stalled", f"no answer for {in_flight} messages in flight", time.time() - silence
    if held and is_ordered:
        return "stalled", f"in order behind a message that is held at the source: {held[0]}", None
    reason = f"{len(held)} held at the source: {held[0]}" if held else None
    if status.in_hand or is_draining:
        return "running", reason, None
    if status.next_run_at:
        reason = f"next run at {datetime.fromtimestamp(status.next_run_at).astimezone().isoformat(timespec='seconds')}"
    elif status.is_full:
        reason = "intake waits: the store holds max_staged messages"
    return "idle", reason, None


def state_of(
    statuses: Sequence[WorkerStatus], before: WorkerState | None, *, is_ordered: bool, is_draining: bool
) -> WorkerState:
    """Judges a rule by its workers. `before` is the last answer, so that `since` stays while the state does."""
    states = [_state(status, is_ordered, is_draining) for status in statuses]
    if states[0][0] == "standby" and states[-1][0] != "standby":  # a keyed rule that another instance stages for
        del states[0]
    state, reason, since = min(states, key=lambda found: (WORST_FIRST.index(found[0]), found[1] is None))
    began = before.since if before and before.state == state else int((since or time.time()) * 1000)
    return WorkerState(state, began, reason and redact(reason), statuses[0].backlog, len(statuses[0].held))
