"""Other inputs than those of the comparison, for us alone."""

import json
from functools import partial
from urllib.parse import urlsplit

from bench.contenders import us
from bench.ends import ActiveMQ, Command, Http, Postgres, RabbitMQ, SQLite, Task, between
from bench.failures import KINDS
from bench.load import Load
from bench.race import drain, seconds, take_turns
from bench.rows import Figure, at_least, row
from bridge import Message
from tests.brokers import Proxy, certificates

KIB, MIB = 2**10, 2**20


def wide(name, title, needs, cases, targets=()):
    """A case is (source, destination, load), and then any settings of the rule."""

    @row(name, title, needs, targets)
    def measure(lab):
        for label, (source, destination, load, *rule) in take_turns(lab, cases):
            load = Load(lab.size(load.count, least=max(3, load.count // 4)), load.size, load.width, load.binary)
            run = drain(lab, us(*rule), between(source, destination), load)
            rate, unit = (run.rate * load.size / 1e6, "MB/s") if load.size > KIB else (run.rate, "msg/s")
            yield Figure(label, rate, unit, run.cpu)


def over_tls(kind, lab):
    end, files = kind(lab), certificates()
    end.url = getattr(lab, end.kind).tls_url
    end.tls = (
        f', tls = {{ ca_file = "{files.ca}", cert_file = "{files.client_cert}", key_file = "{files.client_key}" }}'
    )
    return end


def far(kind, lab):
    end = kind(lab)
    port = urlsplit(end.url).port
    end.url = end.url.replace(f":{port}", f":{lab.enter(Proxy(port, delay=0.001)).port}")
    return end


class Hundred(ActiveMQ):
    def __init__(self, lab):
        super().__init__(lab)
        self.names = [f"{self.name}.{i}" for i in range(100)]
        self.name += ".{item}"


class Topic(Postgres):
    """Every message goes to two of three subscriptions."""

    config = """
        [topics.ROWS.subscriptions]
        ALL = {}
        VIP = { filter = "kind = 'VIP' AND n >= 0" }
        REST = { filter = "kind IN ('STANDARD', 'BASIC')" }
    """
    query = "SELECT body, parameters FROM bridge_messages WHERE queue = 'ALL'"

    def arrived(self):
        return super().arrived() // 2

    def check(self, load, parameters=True):
        super().check(load)
        load.check(self.client.execute(self.query.replace("=", "<>"), binary=True), self.decode)


USUAL = Load(15_000)
FOR_EACH = f"for_each = {json.dumps([str(i) for i in range(100)])}"
STEPS = """steps = [
    { set = { order = "{body.n}" } },
    { drop_unless = "kind IN ('VIP', 'STANDARD')" },
    { map = "{n: body.n, pad: body.pad}" },
]"""
COPY = ActiveMQ, Postgres

wide(
    "wide-bodies",
    "ActiveMQ to PostgreSQL, other messages",
    "activemq postgres",
    {
        "100 B": (*COPY, Load(15_000, 100)),
        "100 KiB": (*COPY, Load(600, 100 * KIB)),
        "10 MiB": (*COPY, Load(8, 10 * MIB)),
        "50 parameters": (*COPY, Load(4000, width=50)),
    },
)
wide(
    "wide-binary",
    "ActiveMQ to PostgreSQL, large binary bodies",
    "activemq postgres",
    {"16 MiB": (*COPY, Load(6, 16 * MIB, binary=True)), "64 MiB": (*COPY, Load(3, 64 * MIB, binary=True))},
    [at_least("64 MiB", 0.7, "16 MiB")],
)
wide(
    "wide-rules",
    "ActiveMQ to PostgreSQL, other rules",
    "activemq postgres",
    {
        "100 rules": (Hundred, Postgres, USUAL, FOR_EACH),
        "a topic with filters": (ActiveMQ, Topic, USUAL),
        "set, drop_unless and map": (*COPY, USUAL, STEPS),
    },
)
wide(
    "wide-network",
    "TLS to the broker; 2 ms more for each round trip, at both ends",
    "activemq postgres rabbitmq",
    {
        "ActiveMQ to PostgreSQL, TLS": (partial(over_tls, ActiveMQ), Postgres, USUAL),
        "ActiveMQ to PostgreSQL, 2 ms": (partial(far, ActiveMQ), partial(far, Postgres), USUAL),
        "RabbitMQ to RabbitMQ, TLS": (*[partial(over_tls, RabbitMQ)] * 2, USUAL),
        "RabbitMQ to RabbitMQ, 2 ms": (*[partial(far, RabbitMQ)] * 2, USUAL),
    },
)
wide(
    "wide-sqlite",
    "SQLite",
    "activemq",
    {"ActiveMQ to SQLite": (ActiveMQ, SQLite, USUAL), "SQLite to a task": (SQLite, Task, Load(20_000))},
)
wide(
    "wide-tasks",
    "PostgreSQL to other tasks, with 4 consumers",
    "postgres",
    {"http": (Postgres, Http, Load(3000), "consumers = 4"), "command": (Postgres, Command, Load(500), "consumers = 4")},
)


@row("wide-commands", "Commands on 100,000 messages in PostgreSQL, start-up included", "postgres")
def commands(lab):
    load, lines = Load(lab.size(100_000)), lab.folder() / "messages.jsonl"
    messages = [Message(body=load.body(n), parameters=load.parameters(n)) for n in range(load.count)]
    lines.write_text("".join(json.dumps({"body": m.text(), "parameters": m.parameters}) + "\n" for m in messages))

    def timed(label, *arguments):
        instance = site.start(*arguments[1:], command=arguments[0], wait=False)
        with lab.profile(instance.pid):
            took = seconds(instance.process.wait)
        assert instance.process.returncode == 0, instance.log
        return Figure(label, took, "s")

    for turn in lab.rounds():
        table = Postgres(lab)
        site = lab.site(f'{table.config}\n[rules.flow]\nfrom = "ROWS"\ntask = "dump"', table.url)
        yield timed("post --jsonl", "post", "ROWS", "--jsonl", lines)
        yield timed("peek", "peek", "ROWS")
        yield timed("status", "status")
        yield timed("peek --limit 0 --json", "peek", "ROWS", "--limit=0", "--json")
        if turn == 0:
            load.check(
                ((m["body"].encode(), m["parameters"]) for m in map(json.loads, site.lines("instance3.out"))), dict
            )
        table.client.execute("TRUNCATE bridge_messages")
        yield Figure("post_many", seconds(partial(site.post, "ROWS", messages)), "s")
        table.check(load)
        table.client.execute("TRUNCATE bridge_messages")
        table.seed(load.count, size=KIB, **KINDS["dead"])
        yield timed("dead replay --all", "dead", "replay", "--all")
        assert table.client.execute("SELECT count(*) FROM bridge_messages WHERE state <> 'dead'").fetchone() == (
            load.count,
        )


@row("wide-start", "Start-up of a command, with an empty SQLite store")
def start_up(lab):
    site = lab.site('[queues.IN]\n[rules.flow]\nfrom = "IN"\ntask = "dump"')
    site.cli("schema", "upgrade")
    for command, _ in take_turns(lab, dict.fromkeys(["--help", "status"])):
        yield Figure(command, seconds(partial(site.cli, command)), "s")
