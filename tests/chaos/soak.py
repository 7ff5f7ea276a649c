"""Steady traffic for a long time, with an eye on all that could grow."""

import random
import time
from statistics import median

import psutil

RATE = 200  # messages a second
STORE = {"dedupe_window": "2m", "keep_reports": "2m"}  # so that pruning reaches its steady state
SLACK = {"memory MiB": 1.05, "threads": 1.05, "descriptors": 1.1, "store rows": 1.1, "store MiB": 1.1}
ROWS = " + ".join(
    f"(SELECT count(*) FROM bridge_{table})"
    for table in ("messages", "receipts", "reports", "instances", "workers", "counters", "alerts")
)


def sample(rig):
    """The instances together, with their task processes."""
    daemons = [psutil.Process(node.instance.pid) for node in rig.nodes]
    family = [member for daemon in daemons for member in (daemon, *daemon.children(recursive=True))]
    ((rows, size),) = rig.query(f"SELECT {ROWS}, pg_database_size(current_database())")
    return {
        "memory MiB": sum(member.memory_info().rss for member in family) / 2**20,
        "threads": sum(member.num_threads() for member in family),
        "descriptors": sum(member.num_fds() for member in family),
        "store rows": rows,
        "store MiB": size / 2**20,
    }


def soak(faults, seed, minutes):
    """Every 10 s a sample and then a cut connection; every minute a reload too. Returns the median of each quarter."""
    rig, dice, samples, seconds = faults.rig, random.Random(seed), [], round(minutes * 60)
    work = rig.send(RATE * seconds // sum(flow.weight for flow in rig.flows), seconds // 4, seconds)
    for turn in range(seconds // 10):
        time.sleep(10)
        if any(map(faults.notice_exit, rig.nodes)):
            raise SystemExit("\n".join(rig.troubles))
        samples.append(sample(rig))
        print(time.strftime("%X"), *(f"{name} {value:.0f}," for name, value in samples[-1].items()), flush=True)
        for kind in ("cut", "reload")[: 1 + (turn % 6 == 0)]:
            faults.draw(kind, dice, 1)[2]()
    for future in work:
        future.result()
    if wrong := rig.settle():
        rig.troubles.append(f"did not settle: {wrong}")
    quarters = [samples[len(samples) * at // 4 : len(samples) * (at + 1) // 4] for at in range(4)]
    medians = {name: [median(each[name] for each in quarter) for quarter in quarters] for name in SLACK}
    # The first quarter is for warming up.
    rig.troubles += [f"{name} grew" for name, found in medians.items() if found[3] > found[1] * SLACK[name]]
    return medians
