"""Us, the peers and the ceiling. Each starts moving messages from a source to a destination."""

import functools
import json
import os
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
T = os.environ.get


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


def ceiling(lab, source, destination):
    if isinstance(source, Postgres):
        source.use("jobs", "leased boolean DEFAULT false, parameters text, body bytea")
        _move_backlog(source, "jobs", "INSERT INTO jobs (parameters, body) SELECT parameters, body")
    specs = _specs(source, destination, "bytea")
    return _program(lab, sys.executable, "ceiling", *specs, env=_journal(destination), parameters=False)


def plain_loop(lab, source, destination):
    return _program(lab, sys.executable, "plain_loop", *_specs(source, destination))


class Camel:
    """One JVM for all the routes of its scope, started with the first."""

    FAST = ("-XX:+UseSerialGC", "-Xmx512m")
    SMALL = ("-XX:+UseSerialGC", "-Xmx96m", "-XX:TieredStopAtLevel=1")

    def __init__(self, lab, flags=FAST):
        self.process, self.flags = None, flags
        self.output = lab.folder() / "camel"
        lab.defer(lambda: self.process and (self.process.kill(), self.process.communicate()))

    def __call__(self, lab, source, destination):
        route = f"[{', '.join(_specs(source, destination))}]"
        if not self.process:
            flags = [*T("T_JVM", " ".join(self.flags)).split(), "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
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


def shovel(lab, source, destination):
    """Through a URL with a host, so over TCP like the others."""
    settings = {"src-uri": source.url, "src-queue": source.name, "src-prefetch-count": int(T("T_PREFETCH", 2000))}
    settings |= {"dest-uri": destination.url, "dest-queue": destination.name, "ack-mode": "on-confirm"}
    names = [f"{source.name}-{i}" for i in range(int(T("T_N", 1)))]
    # The tool would take a core while it ends, so the shovel is told to start a moment later.
    create = 'rabbit_runtime_parameters:parse_set(<<"/">>, <<"shovel">>, <<"{}">>, <<{}>>, none)'
    calls = ", ".join(create.format(name, json.dumps(json.dumps(settings))) for name in names)
    lab.rabbitmq.ctl("eval", f"spawn(fun() -> timer:sleep(500), {calls} end).")
    clear = ", ".join(
        f'rabbit_runtime_parameters:clear(<<"/">>, <<"shovel">>, <<"{name}">>, <<"bench">>)' for name in names
    )
    return Running(None, lambda: lab.rabbitmq.ctl("eval", f"{clear}."), lab.rabbitmq.logs)


def _peers():
    def build(folder):
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/pip", "install", "--quiet", *PACKAGES, timeout=900)

    return cached("peers", PACKAGES, build) / "bin"


def mq_bridge(lab, source, destination):
    def endpoint(end):
        if end.kind == "rabbitmq":
            return {"amqp": {"url": end.url, "queue": end.name, "prefetch_count": int(T("T_PREFETCH", 2000))}}
        if end.kind == "kafka":
            place = {"url": end.url.removeprefix("kafka://"), "topic": end.name}
            if end is source:
                return {
                    "kafka": place
                    | {"group_id": f"queue-bridge.{end.name}", "consumer_options": json.loads(T("T_CO", "[]"))}
                }
            return {"kafka": place | {"producer_options": json.loads(T("T_PO", '[["enable.idempotence", "true"]]'))}}
        # It stores either the body alone, or fields that are named in advance: here all of them.
        tokens = {"number": "payload:n", "pad": "payload:pad"} | {
            name: f"metadata:{name}" for name in ("n", "kind", "source")
        }
        end.use("copies", ", ".join(f"{column} text" for column in tokens))
        end.query = """SELECT convert_to(format('{"n":"%s","pad":"%s"}', number, pad), 'UTF8'),
            CAST(json_build_object('n', n, 'kind', kind, 'source', source) AS text) FROM copies"""
        insert = f"INSERT INTO copies ({', '.join(tokens)}) VALUES ({', '.join(f'${{{t}}}' for t in tokens.values())})"
        return {
            "sqlx": {"url": end.url, "table": "copies", "insert_query": insert, "bulk_copy": T("T_COPY", "1") == "1"}
        }

    route = {
        "input": endpoint(source),
        "output": endpoint(destination),
        "batch_size": int(T("T_BATCH", 512)),
        "concurrency": int(T("T_N", 2)),
    }
    return _program(lab, _peers() / "python", "run_mq_bridge", json.dumps(route))


def pgqueuer(lab, source, destination):
    source.client.execute(run(_peers() / "pgq", "sql", "install"))
    columns = "priority, status, entrypoint, payload, headers"
    insert = f"INSERT INTO pgqueuer ({columns}) SELECT 0, 'queued', 'note', body, CAST(parameters AS jsonb)"
    _move_backlog(source, "pgqueuer", insert)
    return _program(lab, _peers() / "python", "run_pgqueuer", source.url, T("T_BATCH", 500), env=_journal(destination))
