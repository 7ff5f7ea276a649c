"""Us, the peers and the ceiling. Each takes its settings, then starts moving a source to a destination."""

import functools
import json
import shutil
import subprocess
import sys

from bench.ends import PROGRAMS, Postgres, Task
from bench.race import Running
from tests.brokers import activemq, jvm
from tests.brokers.fetch import cached, jars, need
from tests.brokers.process import run

CAMEL = "4.17.0"
JARS = (
    *(f"org.apache.camel:camel-{module}:{CAMEL}" for module in ("main", "jms", "sql", "kafka", "spring-rabbitmq")),
    f"org.apache.activemq:activemq-client:{activemq.VERSION}",
    "org.postgresql:postgresql:42.7.15",
    "com.zaxxer:HikariCP:7.1.0",
    "org.slf4j:slf4j-simple:2.0.17",
)
PACKAGES = ("mq-bridge==1.2.0", "pgqueuer==1.6.0", "asyncpg==0.32.0", "uvloop==0.23.0")


def site_for(lab, source, destination, rule="", more=""):
    """One rule, named flow, with nothing but `rule` set."""
    store = next((end for end in (source, destination) if isinstance(end, Postgres)), None)
    target = "task" if isinstance(destination, Task) else "to"
    config = f"[rules.flow]\nfrom = {source.toml}\n{target} = {destination.toml}\n{rule}\n{more}\n"
    site = lab.site(config + (store.config if store else ""), store and store.url)
    shutil.copy(PROGRAMS / "tasks.py", site.folder)
    site.env |= _journal(destination)
    return site


def start(site):
    instance = site.start(wait=False)
    return Running(instance.pid, instance.stop, lambda: instance.log, site=site)


def us(rule="", more=""):
    return lambda lab, source, destination: start(site_for(lab, source, destination, rule, more))


def _journal(destination):
    return {"BENCH_JOURNAL": str(destination.journal)} if isinstance(destination, Task) else {}


def _program(lab, python, name, *arguments, env=None, **options):
    daemon = lab.spawn(python, "-m", f"bench.programs.{name}", *arguments, env=env)
    return Running(daemon.pid, daemon.stop, daemon.log, **options)


def _specs(source, destination, metadata="text"):
    if isinstance(destination, Postgres):
        destination.use("copies", f"parameters {metadata}, body bytea")
    return json.dumps(source.spec), json.dumps(destination.spec)


def _move_backlog(source, table, insert):
    source.client.execute(f"{insert} FROM bridge_messages ORDER BY id; TRUNCATE bridge_messages; ANALYZE {table}")
    source.table = table


def ceiling(prefetch, lab, source, destination):
    if isinstance(source, Postgres):
        source.use("jobs", "leased boolean DEFAULT false, parameters text, body bytea")
        _move_backlog(source, "jobs", "INSERT INTO jobs (parameters, body) SELECT parameters, body")
    specs = _specs(source, destination, "bytea")
    return _program(lab, sys.executable, "ceiling", *specs, prefetch, env=_journal(destination), parameters=False)


def plain_loop(lab, source, destination):
    return _program(lab, sys.executable, "plain_loop", *_specs(source, destination))


class Camel:
    """One JVM for all the routes of its scope, started with the first."""

    def __init__(self, lab, *flags):
        self.process, self.flags = None, flags
        self.output = lab.folder() / "camel"
        lab.defer(lambda: self.process and (self.process.kill(), self.process.communicate()))

    def __call__(self, batch, consumers, lab, source, destination):
        route = f"[{', '.join(_specs(source, destination))}, {batch}, {consumers}]"
        if not self.process:
            flags = [*self.flags, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
            with self.output.open("w") as output:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": output}
                self.process = subprocess.Popen([jvm.java(), *flags, "-cp", _camel(), "Routes"], text=True, **pipes)
        print(route, file=self.process.stdin, flush=True)
        return Running(self.process.pid, self._stop, self.output.read_text)

    def _stop(self):
        print(file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "stopped\n", self.output.read_text()


@functools.cache
def _camel():
    libraries, source = jars("camel", *JARS) / "*", PROGRAMS / "Routes.java"

    def build(folder):
        run(need("javac"), "--release", "17", "-cp", libraries, "-d", folder, source)

    return f"{cached('camel-classes', [JARS, source.read_text()], build)}:{libraries}"


def shovel(shovels, prefetch, lab, source, destination):
    """Through URLs with a host, so over TCP like the others."""
    settings = {"src-uri": source.url, "src-queue": source.name, "src-prefetch-count": prefetch}
    settings |= {"dest-uri": destination.url, "dest-queue": destination.name, "ack-mode": "on-confirm"}

    def each(function, arguments):
        call = 'rabbit_runtime_parameters:{}(<<"/">>, <<"shovel">>, <<"{}-{}">>, {})'
        return ", ".join(call.format(function, source.name, i, arguments) for i in range(shovels))

    # rabbitmqctl takes a core until it has ended, so the shovels are told to start a moment later.
    create = each("parse_set", f"<<{json.dumps(json.dumps(settings))}>>, none")
    lab.rabbitmq.ctl("eval", f"spawn(fun() -> timer:sleep(500), {create} end).")
    return Running(None, lambda: lab.rabbitmq.ctl("eval", each("clear", '<<"bench">>') + "."), lab.rabbitmq.logs)


def _peers():
    def build(folder):
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/pip", "install", "--quiet", *PACKAGES, timeout=900)

    return cached("peers", PACKAGES, build) / "bin"


def mq_bridge(batch, concurrency, lab, source, destination):
    def endpoint(end):
        if end.kind == "rabbitmq":
            return {"amqp": {"url": end.url, "queue": end.name, "prefetch_count": 4 * batch}}
        if end.kind == "postgres":
            return {"sqlx": {"url": end.url, "table": "copies", "insert_query": _by_field(end), "bulk_copy": True}}
        reading = [("fetch.queue.backoff.ms", "5"), ("auto.commit.interval.ms", "500")]
        writing = [("enable.idempotence", "true"), ("acks", "all"), ("compression.type", "none"), ("linger.ms", "5")]
        role = {"group_id": f"queue-bridge.{end.name}", "consumer_options": reading}
        place = {"url": end.url.removeprefix("kafka://"), "topic": end.name}
        return {"kafka": place | (role if end is source else {"producer_options": writing})}

    route = {
        "input": endpoint(source),
        "output": endpoint(destination),
        "batch_size": batch,
        "concurrency": concurrency,
    }
    return _program(lab, _peers() / "python", "run_mq_bridge", json.dumps(route))


def _by_field(table):
    """mq-bridge stores either the body alone, or fields that are named in advance: here, all there are."""
    tokens = {"number": "${payload:n}", "pad": "${payload:pad}"}
    tokens |= {name: f"${{metadata:{name}}}" for name in ("n", "kind", "source")}
    table.use("copies", ", ".join(f"{column} text" for column in tokens))
    table.query = """SELECT convert_to(format('{"n":"%s","pad":"%s"}', number, pad), 'UTF8'),
        CAST(json_build_object('n', n, 'kind', kind, 'source', source) AS text) FROM copies"""
    return f"INSERT INTO copies ({', '.join(tokens)}) VALUES ({', '.join(tokens.values())})"


def pgqueuer(batch, lab, source, destination):
    source.client.execute(run(_peers() / "pgq", "sql", "install"))
    columns = "priority, status, entrypoint, payload, headers"
    insert = f"INSERT INTO pgqueuer ({columns}) SELECT 0, 'queued', 'note', body, CAST(parameters AS jsonb)"
    _move_backlog(source, "pgqueuer", insert)
    return _program(lab, _peers() / "python", "run_pgqueuer", source.url, batch, env=_journal(destination))
