"""What failed messages cost the others."""

from functools import partial

from bench.contenders import site_for, start, us
from bench.ends import Postgres, Task, between
from bench.load import Load
from bench.race import drain, seconds, take_turns, watch
from bench.rows import Figure, at_least, at_most, row
from bridge.store.schema import CLOCK

NOW = CLOCK["postgresql"]
FAILED = {
    "rule": "'flow'",
    "attempts": "1",
    "error": "'ValueError: order ' || n || ' is out of stock'",
    "cause": "'ValueError: order N is out of stock'",
    "failed_at": NOW,
    "message_id": "'order-' || 1000000 + n",
}
KINDS = {
    "retries": FAILED | {"state": "'retry'", "due_at": f"{NOW} + 86400000 + n"},
    "dead": FAILED | {"state": "'dead'"},
}
UNHINDERED = [
    at_least("fresh messages, with", 0.8, "fresh messages, without"),
    at_most("status, with", 1.2, "status, without"),
]


def beside(columns, lab):
    """The seeded table serves every round, and so does the empty one."""
    tables, load = {"without": Postgres(lab), "with": Postgres(lab)}, Load(lab.size(50_000))
    tables["with"].seed(lab.size(1_000_000), **columns)
    for label, table in take_turns(lab, tables):
        with lab.scope():
            task = Task(lab)
            table.fill(load)
            running = start(site_for(lab, table, task))
            run = watch(lab, running, task, load.count)
            task.check(load)
            yield Figure(f"fresh messages, {label}", run.rate, "msg/s", run.cpu)
            yield Figure(f"status, {label}", seconds(partial(running.site.cli, "status")), "s")
            running.stop()
            assert not table.left()
            table.client.execute("VACUUM bridge_messages")


for kind, title in ("retries", "waiting retries"), ("dead", "dead letters"):
    register = row(f"million-{kind}", f"PostgreSQL to a task, beside 1,000,000 {title}", "postgres", UNHINDERED)
    register(partial(beside, KINDS[kind]))


@row("failing", "PostgreSQL to a task that fails", "postgres", [at_least("1 in 100 fails", 0.7, "none fails")])
def failing(lab):
    load = Load(lab.size(50_000))
    for label, function in take_turns(lab, {"none fails": "note", "1 in 100 fails": "fail_some"}):
        ends = between(Postgres, partial(Task, function=function))
        run = drain(lab, us(), ends, load, left=0 if function == "note" else len(range(0, load.count, 100)))
        yield Figure(label, run.rate, "msg/s", run.cpu)
