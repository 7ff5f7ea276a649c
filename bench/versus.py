"""Us against the peers and the ceiling, on persistent messages of 1 KiB with three parameters."""

import statistics
import time
from contextlib import suppress
from functools import partial

from bench.contenders import Camel, ceiling, mq_bridge, pgqueuer, plain_loop, shovel, site_for, start, us
from bench.ends import ActiveMQ, Kafka, Postgres, RabbitMQ, Task, between
from bench.load import Load, number
from bench.race import drain, missing, race, take_turns, wait_for
from bench.rows import CEILING, US, Figure, at_least, at_most, beats, row
from tests.brokers import Missing

CAMEL, SHOVEL, MQ_BRIDGE, PGQUEUER, LOOP = "Camel", "Shovel", "mq-bridge", "pgqueuer", "plain stomp.py loop"
WARM = 150_000  # messages until the JVM has compiled a route; before that Camel takes twice the CPU or more
PROGRAMS = {SHOVEL: shovel, MQ_BRIDGE: mq_bridge, PGQUEUER: pgqueuer, LOOP: plain_loop, CEILING: ceiling}
# --tune races all of a peer's settings. A key may name the source too.
SETTINGS = {
    CAMEL: [(2000, 2), (2000, 1), (500, 4), (4000, 2)],  # batch, consumers
    (CAMEL, Kafka): [(4000, 2), (4000, 1), (1000, 2), (4000, 4)],
    MQ_BRIDGE: [(256, 2), (256, 1), (128, 4), (512, 2), (2000, 2)],  # batch, concurrency
    (MQ_BRIDGE, Kafka): [(5000, 4), (512, 2), (2000, 4), (10_000, 4)],
    SHOVEL: [(1, 10_000), (1, 2000), (1, 500), (2, 2000), (4, 1000)],  # shovels, prefetch
    PGQUEUER: [(250,), (50,), (100,), (500,), (1000,)],  # batch
    CEILING: [(8000,), (2000,), (20_000,)],  # prefetch; a batch is a quarter of it
    LOOP: [()],
}
# The winners, where they are not the first above.
FASTEST = {
    "pg-task": {PGQUEUER: (500,)},
    "kafka-kafka": {CAMEL: (4000, 4), MQ_BRIDGE: (10_000, 4)},
    "kafka-pg": {MQ_BRIDGE: (2000, 4)},
    "rabbit-pg": {CAMEL: (2000, 1), MQ_BRIDGE: (2000, 2)},
    "rabbit-rabbit": {SHOVEL: (1, 2000), MQ_BRIDGE: (128, 4), CEILING: (2000,)},
    "amq-rabbit": {CAMEL: (4000, 2)},
    "amq-kafka": {CAMEL: (2000, 1), CEILING: (20_000,)},
    "amq-pg": {CAMEL: (4000, 2), CEILING: (20_000,)},
}


def field(lab, name, source, *peers):
    """The contenders by label."""
    contenders = {US: us()}
    for peer in () if lab.options.only_us else peers:
        program = Camel(lab, "-XX:+UseParallelGC", "-Xms1g", "-Xmx1g") if peer == CAMEL else PROGRAMS[peer]
        known = SETTINGS.get((peer, source), SETTINGS[peer])
        fastest = FASTEST.get(name, {}).get(peer, known[0])
        for settings in known if lab.options.tune else [fastest]:
            contenders[peer if settings == fastest else f"{peer} {settings}"] = partial(program, *settings)
    return contenders


def versus(name, source, destination, count, peers, *targets):
    needs = " ".join(end.kind for end in (source, destination) if end is not Task)

    @row(name, f"{source.title} to {destination.title}", needs, targets)
    def measure(lab):
        contenders = field(lab, name, source, *peers, CEILING)
        ends, load = between(source, destination), Load(lab.size(count))
        if CAMEL in contenders:
            with suppress(Missing):
                drain(lab, contenders[CAMEL], ends, Load(max(2 * load.count, lab.size(WARM))))  # not counted
        yield from race(lab, contenders, ends, load, {LOOP: Load(load.count // 10)})


AHEAD = (CAMEL, MQ_BRIDGE), beats(1, CAMEL, MQ_BRIDGE), beats(2, CAMEL, MQ_BRIDGE)
OVER_LOOP = at_least(US, 6, LOOP), at_least(US, 10, LOOP)
OVER_SHOVEL = at_least(US, 0.9, SHOVEL), beats(1.4, SHOVEL, MQ_BRIDGE)

versus("pg-task", Postgres, Task, 40_000, [PGQUEUER], beats(2, PGQUEUER))
versus("kafka-kafka", Kafka, Kafka, 150_000, *AHEAD)
versus("kafka-pg", Kafka, Postgres, 100_000, *AHEAD)
versus("rabbit-pg", RabbitMQ, Postgres, 40_000, *AHEAD)
versus("rabbit-rabbit", RabbitMQ, RabbitMQ, 30_000, [SHOVEL, MQ_BRIDGE], *OVER_SHOVEL)
versus("amq-rabbit", ActiveMQ, RabbitMQ, 25_000, [CAMEL], beats(2, CAMEL))
versus("amq-kafka", ActiveMQ, Kafka, 50_000, [CAMEL], beats(2, CAMEL))
versus("amq-pg", ActiveMQ, Postgres, 60_000, [CAMEL, LOOP], beats(2, CAMEL), *OVER_LOOP)


FLAGS = {CAMEL: (), "Camel on a small JVM": ("-XX:+UseSerialGC", "-Xmx96m", "-XX:TieredStopAtLevel=1")}


@row(
    "footprint",
    "Memory while copying ActiveMQ to PostgreSQL, and time from start to first message",
    "activemq postgres",
    [at_most(f"{US}, {what}", 0.5, f"{peer}, {what}") for peer in FLAGS for what in ("memory", "start")],
)
def footprint(lab):
    for label, flags in take_turns(lab, {US: None} | ({} if lab.options.only_us else FLAGS)):
        with lab.scope():
            contender = us() if label == US else partial(Camel(lab, *flags), 500, 2)
            try:
                run = drain(lab, contender, between(ActiveMQ, Postgres), Load(lab.size(10_000, least=5000)))
            except Missing as reason:
                yield missing(label, reason)
                continue
        yield Figure(f"{label}, memory", run.memory, "MB")
        yield Figure(f"{label}, start", run.first, "s")


CHAIN = f"{US} on to a task"


@row(
    "latency",
    "Latency at 100 messages a second, ActiveMQ to PostgreSQL",
    "activemq postgres",
    [at_most(f"{CHAIN}, p99", 20), at_most(f"{US}, p99", 1, f"{CAMEL}, p99")],
)
def latency(lab):
    # The database's own record of each commit needs no watcher, which would disturb what it measures.
    lab.defer(lab.postgres.restart)
    lab.defer(lab.sql, "ALTER SYSTEM RESET track_commit_timestamp")
    lab.sql("ALTER SYSTEM SET track_commit_timestamp = on")
    lab.postgres.restart()
    lanes = {CHAIN: Lane(lab, None)}
    for label, contender in field(lab, "latency", ActiveMQ, CAMEL, CEILING).items():
        try:
            lanes[label] = Lane(lab, contender)
        except Missing as reason:
            yield missing(label, reason)
    for label, lane in take_turns(lab, lanes):
        percentiles = statistics.quantiles(lane.pace(lab.size(300, least=100)), n=100, method="inclusive")
        yield Figure(f"{label}, p50", percentiles[49], "ms")
        yield Figure(f"{label}, p99", percentiles[98], "ms")
    for lane in lanes.values():
        lane.end.check(Load(lane.sent), lane.running.parameters)


class Lane:
    """A contender that is kept running and warm. Without one, we go on from the table to a task."""

    def __init__(self, lab, contender):
        self.source, self.end = ActiveMQ(lab), Postgres(lab)
        if contender:
            self.running = contender(lab, self.source, self.end)
        else:
            table, self.end = self.end, Task(lab)
            copy = f"[rules.copy]\nfrom = {self.source.toml}\nto = {table.toml}"
            self.running = start(site_for(lab, table, self.end, more=copy))
        self.sent = lab.size(20_000)
        self.source.fill(Load(self.sent))
        wait_for(self.end, self.sent, self.running.log)

    def pace(self, count):
        """Milliseconds from each message's sending to its commit, or to its task."""
        load, client, sent, began = Load(self.sent + count), self.source.client, {}, time.monotonic()
        for n in range(self.sent, load.count):
            frame = client.message(self.source.name, load.body(n), load.parameters(n))
            time.sleep(max(0, began + (len(sent) + 1) / 100 - time.monotonic()))
            sent[n] = time.time()
            client.send(frame)
        self.sent = load.count
        wait_for(self.end, self.sent, self.running.log)
        if isinstance(self.end, Task):
            arrived = {n: at for n, _, _, at in self.end.records()}
        else:
            query = f"SELECT body, pg_xact_commit_timestamp(xmin) FROM {self.end.table} ORDER BY id DESC LIMIT {count}"
            arrived = {number(body): at.timestamp() for body, at in self.end.client.execute(query)}
        return [(arrived[n] - at) * 1000 for n, at in sent.items()]
