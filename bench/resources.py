"""Memory under a long backlog, and CPU with none."""

import time

from bench.contenders import site_for, start
from bench.ends import ActiveMQ, Postgres, SQLite, Task
from bench.load import Load
from bench.race import cpu_seconds, wait_for, watch
from bench.rows import Figure, at_most, row

SHORT, LONG = "10,000 queued", "long backlog"
FLAT = [at_most(SHORT, 120), at_most(LONG, 120), at_most(LONG, 1.2, SHORT)]


def peaks(lab, source_kind, destination_kind, fill, longest):
    """One round, since memory hardly varies. Of the long backlog, the first 50,000 messages are watched."""
    for label, count in (SHORT, 10_000), (LONG, lab.size(longest)):
        with lab.scope():
            source, destination = source_kind(lab), destination_kind(lab)
            fill(source, count)
            run = watch(lab, start(site_for(lab, source, destination)), destination, min(count, 50_000))
            yield Figure(label, run.memory, "MB")


@row("memory-pg", "The daemon's memory, PostgreSQL to a task, with 1,000,000 queued", "postgres", FLAT)
def memory_postgres(lab):
    yield from peaks(lab, Postgres, Task, lambda source, count: source.seed(count, size=1024), 1_000_000)


@row("memory-amq", "The daemon's memory, ActiveMQ to PostgreSQL, with 200,000 queued", "activemq postgres", FLAT)
def memory_activemq(lab):
    lab.defer(lab.provide, ["postgres"])  # the rest of the backlog goes with the broker
    yield from peaks(lab, ActiveMQ, Postgres, lambda source, count: source.fill(Load(count)), 200_000)


STORES = {"ActiveMQ to PostgreSQL to a task": Postgres, "SQLite to a task": SQLite}


@row("idle", "CPU with nothing to do, task processes included", "activemq postgres", [at_most(s, 1) for s in STORES])
def idle(lab):
    pids = {}
    for label, kind in STORES.items():
        table, task = kind(lab), Task(lab)
        source = ActiveMQ(lab) if kind is Postgres else table
        copy = "" if source is table else f"[rules.copy]\nfrom = {source.toml}\nto = {table.toml}"
        source.fill(Load(10))
        running = start(site_for(lab, table, task, more=copy))
        wait_for(task, 10, running.log)
        pids[label] = running.pid
    time.sleep(2)
    for _ in lab.rounds():
        before = {label: cpu_seconds(pid) for label, pid in pids.items()}
        time.sleep(seconds := 5)
        for label, pid in pids.items():
            yield Figure(label, (cpu_seconds(pid) - before[label]) / seconds * 100, "% of a core")
