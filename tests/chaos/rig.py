"""Instances of the installed command, the proxies in front of them, and plain clients at both ends of every flow."""

import shutil
import signal
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psycopg

from bridge.operations.status import status
from tests import clients
from tests.brokers import Proxy
from tests.chaos.ledger import Ledger
from tests.site import Site

CLIENTS = {
    "activemq": clients.ActiveMQClient,
    "artemis": clients.ArtemisClient,
    "rabbitmq": clients.RabbitMQClient,
    "kafka": clients.KafkaClient,
    "postgres": clients.RowClient,
}
PATIENCE = 120  # seconds without any progress after which the bridge has not recovered
BREACHES = ("lost", "altered", "duplicated", "reordered", "dead", "attempts")


class Node:
    """One instance, through its restarts. It has proxies of its own, so that it can be cut off alone."""

    def __init__(self, rig, name):
        self.rig, self.name = rig, name
        self.proxies = {
            kind: broker.proxy if kind == "kafka" else rig.stack.enter_context(Proxy(broker.port))
            for kind, broker in rig.brokers.items()
            if kind != "kafka" or hasattr(broker, "proxy")
        }
        self.instance = None
        self.lock = threading.Lock()  # for a fault

    def configure(self, changed=()):
        """The `changed` rules differ from the last time, so a reload restarts them."""
        ports = {kind: proxy.port for kind, proxy in self.proxies.items()}
        draft = self.rig.site.folder / f"{self.name}.new"  # an earlier reload may be reading
        draft.write_text(self.rig.config(ports, changed))
        draft.replace(draft.with_suffix(".toml"))

    def start(self):
        self.instance = self.rig.site.start("-c", f"{self.name}.toml", "--instance", self.name, wait=False)

    def await_start(self):
        self.instance.logged("started", PATIENCE)


class Rig:
    """`store` holds more keys for the config's [store]."""

    def __init__(self, folder, brokers, flows, seed=0, instances=2, store=""):
        self.site, self.brokers, self.flows, self.store = Site(folder), brokers, flows, store
        self.ledger = Ledger(flows, seed)
        self.stack = ExitStack()
        self.urls = {kind: broker.url for kind, broker in brokers.items()}
        self.urls["postgres"] = brokers["postgres"].database()
        self.clients = {kind: CLIENTS[kind](url) for kind, url in self.urls.items()}
        # A broker is killed only between its clients' calls, so what they sent and received is never in doubt.
        self.sending, self.receiving = ({kind: threading.Lock() for kind in brokers} for _ in range(2))
        self.nodes = [Node(self, name) for name in "abc"[:instances]]
        self.prefix = f"chaos{uuid.uuid4().hex[:8]}"
        self.troubles = []
        self.artemis_restarts = self._changes = 0
        self._closing = threading.Event()

    def __enter__(self):
        with self.stack as stack:
            shutil.copy(Path(__file__).with_name("task.py"), self.site.folder)
            self.site.write("history", "")
            self.site.configure(self.config({}))
            self.site.cli("schema", "upgrade")
            for flow in self.flows:
                if flow.source == "kafka":
                    self.brokers["kafka"].create_topic(self.queue(flow), 1 if flow.mode == "failover" else 4)
            destinations = {flow.destination for flow in self.flows}
            if "kafka" in destinations:
                self.brokers["kafka"].create_topic(self.prefix)
            stack.callback(self._kill)
            for node in self.nodes:
                node.configure()
            self._history = stack.enter_context((self.site.folder / "history").open())
            self._line = ""
            self.pool = stack.enter_context(ThreadPoolExecutor(64))
            stack.callback(self._closing.set)
            self._receivers = [self.pool.submit(self._keep_receiving, kind) for kind in destinations]
            self.stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self.stack.close()

    def _kill(self):
        for instance in self.site.instances:
            instance.kill()

    def start(self):
        for node in self.nodes:
            node.start()
        for node in self.nodes:
            node.await_start()

    def queue(self, flow):
        return f"{self.prefix}-{flow.name}"

    def config(self, ports, changed=()):
        urls = {
            kind: url.replace(f":{self.brokers[kind].port}", f":{ports.get(kind, self.brokers[kind].port)}")
            for kind, url in self.urls.items()
        }
        lines = ["[store]", f'url = "{urls.pop("postgres")}"', self.store]
        lines += [f'[connections.{kind}]\nurl = "{url}"' for kind, url in urls.items()]

        def declare(key, kind, name):
            lines.extend([f"[queues.{key}]", f'name = "{name}"', f'connection = "{kind}"' if kind in urls else ""])

        for kind in sorted({flow.destination for flow in self.flows} - {"task"}):
            declare(f"to-{kind}", kind, self.prefix)
        self._changes += bool(changed)
        for flow in self.flows:
            declare(f"from-{flow.name}", flow.source, self.queue(flow))
            lines += [f"[rules.{flow.name}]", f'from = "from-{flow.name}"', f'mode = "{flow.mode}"']
            if flow.mode == "keyed" and flow.source not in ("kafka", "postgres"):
                lines.append('group_by = "parameters.lane"')
            if flow.destination == "task":
                lines += ['task = { python = "task:handle" }', 'retry = { delay = "20ms" }']
                lines.append(f"consumers = {1 if flow.mode == 'failover' else 2}")
            else:
                lines.append(f'to = "to-{flow.destination}"')
            if flow in changed:
                lines.append(f"max_staged = {250_000 + self._changes}")
        return "\n".join(lines)

    def send(self, count, bursts=1, seconds=0):
        """Starts to send `count` messages for each unit of a flow's weight, spread over `seconds`. Returns futures."""
        return [self.pool.submit(self._send, kind, count, bursts, seconds) for kind in self.brokers]

    def send_now(self, count):
        for future in self.send(count):
            future.result()

    def _send(self, kind, count, bursts, seconds):
        began = time.monotonic()
        for burst in range(bursts):
            if self._closing.wait(began + seconds * burst / bursts - time.monotonic()):
                return
            for flow in self.flows:
                total = count * flow.weight
                if flow.source == kind and (size := total * (burst + 1) // bursts - total * burst // bursts):
                    messages = self.ledger.compose(flow, size)
                    self._call(self.sending, kind, "send", self.queue(flow), messages)
                    self.ledger.sent[flow.name] += size

    def _call(self, locks, kind, method, *arguments):
        while not self._closing.is_set():
            try:
                with locks[kind]:
                    return getattr(self.clients[kind], method)(*arguments)
            except psycopg.OperationalError as error:
                # A full disk rolls the call back, or refuses the login.
                if not isinstance(error, psycopg.errors.DiskFull) and "could not write init file" not in str(error):
                    raise
            time.sleep(0.2)
        return []

    def _keep_receiving(self, kind):
        while not self._closing.wait(0.05 if kind == "task" else 1):
            if expected := sum(self.ledger.missing(kind).values()):
                self._receive(kind, expected)

    def _receive(self, kind, count):
        if kind == "task":
            *lines, self._line = (self._line + self._history.read()).split("\n")
            for body, header, unplanned in map(str.split, lines):
                self.ledger.receive(kind, bytes.fromhex(body), header, int(unplanned))
            return
        # One statement on PostgreSQL, so that a full disk cannot take away what an earlier one returned.
        for message in self._call(self.receiving, kind, "receive", self.prefix, count, 0.5 * (kind != "postgres")):
            self.ledger.receive(kind, message.body, message.headers.get("lane"))

    def settle(self, patience=PATIENCE):
        """Waits until all has arrived and every instance shows every rule as well. Returns what is wrong otherwise."""
        before, deadline = None, 0
        while wrong := self.ledger.missing() or self._unwell().keys():
            for receiver in self._receivers:
                if receiver.done():
                    receiver.result()
            if self._restart_artemis_if_told():
                before = None
            elif wrong != before:
                before, deadline = wrong, time.monotonic() + patience
            if time.monotonic() > deadline:
                return f"missing {self.ledger.missing()}; status {self._unwell()}"
            time.sleep(0.5)
        return None

    def _restart_artemis_if_told(self):
        """What an operator has to do for Artemis 2.40: see docs/activemq.md. Only once all else has arrived."""
        missing = self.ledger.missing()
        if not missing or any(self.ledger.flows[name].source != "artemis" for name in missing):
            return False
        if not missing.keys() <= {row["name"] for row in self.status() if "Artemis mislaid" in (row["reason"] or "")}:
            return False
        with self.sending["artemis"], self.receiving["artemis"]:
            self.brokers["artemis"].restart()
        self.artemis_restarts += 1
        return True

    def status(self):
        with self.site.api() as bridge:
            return [row for row in status(bridge.context, ask_brokers=False) if row["kind"] == "rule"]

    def _unwell(self):
        running = {node.name for node in self.nodes if node.instance.process.poll() is None}
        return {
            row["name"]: (row["instances"], row["reason"])
            for row in self.status()
            if row["instances"].keys() != running or set(row["instances"].values()) - {"running", "idle", "standby"}
        }

    def query(self, statement):
        with self.clients["postgres"].connect() as connection:
            return connection.execute(statement).fetchall()

    def verdict(self):
        """Stops the instances and reads what is left. Returns the counts by flow, and a line for each breach."""
        for node in self.nodes:
            node.instance.signal(signal.SIGTERM)
        for node in self.nodes:
            if status := node.instance.process.wait(PATIENCE):
                self.troubles.append(f"instance {node.name} ended with status {status}")
        self._closing.set()
        for receiver in self._receivers:
            receiver.result()
        self._closing.clear()
        for kind in {flow.destination for flow in self.flows}:
            self._receive(kind, 10**6)
        findings = [*self.troubles, *self.ledger.findings]
        findings += [f"a traceback in {i._err}" for i in self.site.instances if "Traceback" in i.log]
        dead = self.query("SELECT rule, error FROM bridge_messages WHERE state = 'dead'")
        findings += [f"{rule}: dead letter: {error}" for rule, error in sorted(set(dead))[:10]]
        retried = dict(self.query("SELECT subject, value FROM bridge_counters WHERE name = 'retried'"))
        counts = {}
        for flow in self.flows:
            name = flow.name
            counts[name] = Counter(self.ledger.counts[name], sent=self.ledger.sent[name])
            counts[name]["dead"] = sum(rule == name for rule, _ in dead)
            if lost := self.ledger.lost(name):
                counts[name]["lost"] = len(lost)
                findings.append(f"{name}: lost: {len(lost)}, from {lost[0]} to {lost[-1]}")
            if flow.destination != "task" and retried.get(name):
                counts[name]["attempts"] = retried[name]
                findings.append(f"{name}: {retried[name]} attempts spent")
        return counts, findings


def table(counts):
    columns = ("sent", *BREACHES, "repeats")
    rows = {"flow": dict(zip(columns, columns, strict=True)), **counts, "all": sum(counts.values(), Counter())}
    return "\n".join(f"{name:28}" + "".join(f"{row[key]:>11}" for key in columns) for name, row in rows.items())
