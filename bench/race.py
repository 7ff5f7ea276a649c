"""One measurement, the same for every contender: fill a backlog, start the contender, and watch the destination."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil

from bench.rows import Figure
from tests.brokers import Missing
from tests.brokers.process import wait_until
from tests.site import Site

POLL = 0.02
PATIENCE = 40  # seconds without a message


@dataclass
class Running:
    """What a contender, `contender(lab, source, destination)`, returns."""

    pid: int | None
    stop: Callable
    log: Callable = str
    parameters: bool = True  # whether they can be read from the copies
    site: Site | None = None  # if it is ours
    started: float = field(default_factory=time.monotonic)


@dataclass
class Run:
    rate: float
    cpu: float | None
    first: float  # seconds from the start to the first message
    memory: float | None  # the process's peak, in MB


def cpu_seconds(pid):
    process, total = psutil.Process(pid), 0
    for member in process, *process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(member.cpu_times()[:4])
    return total


def wait_for(destination, count, log=str, each=lambda: None):
    """Returns the time at which at least `count` messages were seen there, and how many."""
    seen, moved = 0, time.monotonic()
    while (arrived := destination.arrived()) < count:
        if arrived > seen:
            seen, moved = arrived, time.monotonic()
        elif time.monotonic() > moved + PATIENCE:
            raise TimeoutError(f"stuck at {seen} of {count} messages\n{log()[-3000:]}")
        each()
        time.sleep(POLL)
    return time.monotonic(), arrived


def watch(lab, running, destination, count):
    """The clock starts when the first messages are seen, and those are not counted."""
    pid, sizes = running.pid, [0]
    resident = psutil.Process(pid).memory_info if pid else None
    start, before = wait_for(destination, 1, running.log)
    cpu = pid and cpu_seconds(pid)
    with lab.profile(pid) if running.site else contextlib.nullcontext():
        end, after = wait_for(destination, count, running.log, lambda: pid and sizes.append(resident().rss))
        assert after > before, "every message came at once; the backlog is too small to time"
        cpu = pid and (cpu_seconds(pid) - cpu) * 1e6 / (after - before)
    return Run((after - before) / (end - start), cpu, start - running.started, pid and max(sizes) / 1e6)


def drain(lab, contender, ends, load, left=0):
    """`ends` makes a source and a destination. Fails unless all messages arrive once, intact, and are acknowledged."""
    with lab.scope():
        source, destination = ends(lab)
        source.fill(load)
        running = contender(lab, source, destination)
        run = watch(lab, running, destination, load.count)
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: source.left() == left, "the last acknowledgement", timeout=10)
        time.sleep(0.1)  # RabbitMQ shows what is unacknowledged only once its consumer has gone
        running.stop()
        assert (found := source.left()) == left, f"{found} messages were left at the source"
        destination.check(load, running.parameters)
        return run


def take_turns(lab, contenders):
    """Each round starts with the next contender."""
    turns = list(contenders.items())
    for number in lab.rounds():
        shift = number % len(turns)
        for label, contender in turns[shift:] + turns[:shift]:
            lab.turn = label
            yield label, contender


def race(lab, contenders, ends, load, smaller=None):
    """`smaller` has the loads of those that would take too long over the usual one."""
    for label, contender in take_turns(lab, contenders):
        try:
            run = drain(lab, contender, ends, (smaller or {}).get(label, load))
            yield Figure(label, run.rate, "msg/s", run.cpu)
        except Missing as reason:
            yield missing(label, reason)


def missing(label, reason):
    return Figure(label, None, f"not measured: {str(reason).splitlines()[0]}")


def seconds(action):
    began = time.monotonic()
    action()
    return time.monotonic() - began
