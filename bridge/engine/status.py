"""All that other threads know of a worker, and all that they can ask of it."""

from typing import NamedTuple

import msgspec

from bridge.engine.fault import Fault
from bridge.engine.permit import Blocked


class WorkerStatus(msgspec.Struct, frozen=True):
    """Published before each rest of the worker, and often while it works. The first three times are monotonic."""

    turned_at: float
    moved_at: float  # when a turn last did anything
    drained_at: float = 0.0  # when it last found all its sources empty
    in_hand: int = 0  # messages in its window
    in_flight: int = 0
    stall_timeout: float = 0.0
    blocked: Blocked | None = None
    fault: Fault | None = None  # what keeps messages from moving
    store_fault: Fault | None = None  # why a rule that reads a broker cannot read its retries; it goes on meanwhile
    is_probing: bool = False
    is_full: bool = False  # it stages messages, and the store has as many as the rule allows
    next_run_at: float | None = None  # seconds since 1970, while its schedule is closed
    held: tuple[str, ...] = ()
    backlog: int | None = None
    done_at_backlog: int = 0  # the rule's count of finished messages when `backlog` was measured


class Stop(NamedTuple):
    """Finish what is in flight until this time, then end. A later command can bring the time forward."""

    deadline: float


class AskDrained(NamedTuple):
    """Find out whether the sources are empty. If they are, `WorkerStatus.drained_at` will be later than this time."""

    at: float


Command = Stop | AskDrained
