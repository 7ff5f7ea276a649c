"""More consumers, more instances, and the modes that keep order. All from a PostgreSQL queue to a task."""

import time
from functools import partial

import psutil

from bench.contenders import site_for, start, us
from bench.ends import Postgres, Task, between
from bench.load import Load
from bench.race import drain, race, take_turns, wait_for
from bench.rows import Figure, at_least, at_most, row

INSTANCES, CONSUMERS, WAIT = 4, 8, 0.05
RATE, USED = "share of the ideal 640 msg/s", "burst of 64, consumers used"


@row(
    "instances",
    "4 instances of 8 consumers, with a task of 50 ms",
    "postgres",
    [at_least(RATE, 90), at_least(USED, INSTANCES * CONSUMERS)],
)
def instances(lab):
    table, task = Postgres(lab), Task(lab, "wait")
    site = site_for(lab, table, task, f"consumers = {CONSUMERS}")
    for name in range(INSTANCES):
        site.start("--instance", str(name))

    def serve(count):
        """The seconds from the first task's start to the last one's end, and the processes that took part."""
        task.journal.write_bytes(b"")
        table.fill(load := Load(count))
        wait_for(task, count)
        task.check(load)
        time.sleep(0.5)  # so that the next batch finds everyone idle
        _, _, pids, times = zip(*task.records(), strict=True)
        return max(times) - min(times) + WAIT, set(pids)

    serve(1280)  # until every process is up
    for _ in lab.rounds():
        count = lab.size(1920, least=640)
        yield Figure(RATE, count * WAIT / (INSTANCES * CONSUMERS) / serve(count)[0] * 100, "%")
        took, pids = serve(64)
        yield Figure(USED, len(pids), "of 32")
        yield Figure("burst of 64, instances used", len({psutil.Process(pid).ppid() for pid in pids}), "of 4")
        yield Figure("burst of 64, time (ideal 100)", took * 1000, "ms")


@row("cpu-bound", "A Python task that computes", "postgres", [at_least("2 consumers", 1.7, "1 consumer")])
def cpu_bound(lab):
    contenders = {"1 consumer": us(), "2 consumers": us("consumers = 2")}
    yield from race(lab, contenders, between(Postgres, partial(Task, function="compute")), Load(lab.size(1500, 200)))


class InOrder(Task):
    def __init__(self, lab, groups):
        super().__init__(lab, "stick")
        self.groups = groups

    def check(self, load, parameters=True):
        super().check(load)
        latest = {}
        for n, *_ in self.records():
            assert latest.get(n % self.groups, -1) < n, f"message {n} came out of order"
            latest[n % self.groups] = n


def grouped(lab, stuck=0):
    table = Postgres(lab)
    table.groups = 10_000
    if stuck:
        table.seed(stuck, size=1024, group_key="'stuck'")
    return table


STUCK = "keyed, behind a stuck group of 100,000"


@row(
    "modes",
    "Order: 10,000 groups and 4 consumers",
    "postgres",
    [at_least("keyed", 0.5, "shared"), at_least(STUCK, 0.8, "keyed")],
)
def modes(lab):
    keyed = partial(InOrder, groups=10_000)
    cases = {
        "shared": ("shared", grouped, Task, 40_000),
        "keyed": ("keyed", grouped, keyed, 40_000),
        STUCK: ("keyed", partial(grouped, stuck=lab.size(100_000)), keyed, 40_000),
        "failover": ("failover", grouped, partial(InOrder, groups=1), 5000),
    }
    for label, (mode, source, task, count) in take_turns(lab, cases):
        rule = f'mode = "{mode}"\nconsumers = {1 if mode == "failover" else 4}'
        run = drain(lab, us(rule), between(source, task), Load(lab.size(count, least=count // 4)))
        yield Figure(label, run.rate, "msg/s", run.cpu)


@row("takeover", "Failover mode: from kill -9 to the standby's first message", "postgres", [at_most("takeover", 10)])
def takeover(lab):
    for _ in lab.rounds():
        table, task = Postgres(lab), Task(lab, "wait")
        table.fill(Load(2000))
        site = site_for(lab, table, task, 'mode = "failover"')
        active = start(site)
        wait_for(task, 1, active.log)
        site.start("--instance", "standby")
        wait_for(task, task.arrived() + 10)
        worker, killed = task.records()[-1][2], time.time()
        site.instances[0].kill()
        while not (taken := [at for _, _, pid, at in task.records() if pid != worker]):
            wait_for(task, task.arrived() + 1)
        numbers = list(dict.fromkeys(n for n, *_ in task.records()))
        assert numbers == list(range(len(numbers))) and taken[0] > killed, "the order was not kept"
        yield Figure("takeover", taken[0] - killed, "s")
