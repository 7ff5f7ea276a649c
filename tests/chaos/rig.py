"""Instances of the installed command, the proxies in front of them, and plain clients at both ends of every flow."""

import shutil
import signal
import threading
import time
import uuid
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from string import Template

import psycopg

from bridge.operations.status import status
from tests import clients
from tests.brokers import Proxy
from tests.brokers.base import HOST
from tests.chaos.consumers import Endpoint, StoreClient
from tests.chaos.ledger import Ledger
from tests.chaos.recovery import PATIENCE, SILENCE, Recovery
from tests.chaos.release import Release, Variant, flow_name, render, variable
from tests.chaos.service import Service
from tests.site import Instance, Site

CLIENTS = {
    "activemq": clients.ActiveMQClient,
    "artemis": clients.ArtemisClient,
    "rabbitmq": clients.RabbitMQClient,
    "kafka": clients.KafkaClient,
    "postgres": StoreClient,
}
FATES = ("delivered", "planned", "dropped", "gone")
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

    def start(self):
        """Instances share one config file, and each has the addresses of its proxies in its environment."""
        site, ports = self.rig.site, {kind: proxy.port for kind, proxy in self.proxies.items()}
        arguments = ["run", "-c", "instances.toml", "--instance", self.name]
        with self.rig.launching:  # the instances are numbered in turn
            self.instance = Instance(site, arguments, site.env | self.rig.addresses(ports))
            site.instances.append(self.instance)

    def await_start(self):
        self.instance.logged("started", PATIENCE)


class Rig:
    """`store` holds more keys for the config's [store]."""

    def __init__(self, folder, brokers, flows, seed=0, instances=2, store=()):
        self.site, self.brokers, self.flows, self.store = Site(folder), brokers, flows, dict(store)
        self.ledger = Ledger(flows, seed)
        self.release = Release({flow: Variant(flow.mode) for flow in flows})  # the newest
        self.batches = defaultdict(list)  # for each flow, the time and the first number of each batch in its queue
        self.stack = ExitStack()
        self._endpoint = Endpoint(self.ledger, seed)
        self.urls = {kind: broker.url for kind, broker in brokers.items()}
        self.urls["postgres"] = brokers["postgres"].database()
        self.clients = {kind: CLIENTS[kind](url) for kind, url in self.urls.items()}
        # A broker is killed only between its clients' calls, so what they sent and received is never in doubt.
        self.sending, self.receiving = ({kind: threading.RLock() for kind in brokers} for _ in range(2))
        self.nodes = [Node(self, name) for name in "abc"[:instances]]
        self.prefix = f"chaos{uuid.uuid4().hex[:8]}"
        self.troubles = []
        self.artemis_restarts = 0
        self.launching, self._publishing = threading.Lock(), threading.RLock()
        self._closing = threading.Event()

    def __enter__(self):
        with self.stack as stack:
            shutil.copy(Path(__file__).with_name("task.py"), self.site.folder)
            self.site.write("history", "")
            self.service = stack.enter_context(Service(self._endpoint.decide, self._endpoint.accept))
            self.publish(self.release)
            self.site.cli("schema", "upgrade")
            for flow in self.flows:
                if flow.source == "kafka":
                    self.create_topic(flow)
            self._ends = {flow.destination for flow in self.flows} - {"http"} | {"dead letters"}
            if "kafka" in self._ends:
                self.brokers["kafka"].create_topic(self.prefix)
            stack.callback(self._kill)
            self._history = stack.enter_context((self.site.folder / "history").open())
            self._line = ""
            self.pool = stack.enter_context(ThreadPoolExecutor(64))
            stack.callback(self._closing.set)
            self._receivers = [self.pool.submit(self._keep_receiving, kind) for kind in self._ends]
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

    def create_topic(self, flow):
        self.brokers["kafka"].create_topic(self.queue(flow), flow.partitions)

    def addresses(self, ports):
        """The variables that the config names, with these ports in place of the servers' own."""
        variables = {}
        for kind, url in self.urls.items():
            url = url.replace(f":{self.brokers[kind].port}", f":{ports.get(kind, self.brokers[kind].port)}")
            variables |= {variable(kind): url, variable(kind, by_name=True): url.replace(HOST, "localhost")}
        return variables

    def publish(self, release):
        """Writes the config. Instances may load it from now on. The operator's own copy passes no proxy."""
        with self._publishing:
            for flow, variant in release.variants.items():
                self.ledger.allow(flow, variant.mode, variant.is_filtered)
            text = render(self, release)
            for name, content in ("instances", text), ("bridge", Template(text).substitute(self.addresses({}))):
                draft = self.site.folder / f"{name}.new"  # an earlier reload may be reading
                draft.write_text(content)
                draft.replace(draft.with_suffix(".toml"))
            self.release = release

    def amend(self, changes, **others):
        with self._publishing:
            self.publish(self.release.with_changes(changes, **others))

    def touch(self, flows):
        """Changes a setting that does not matter here, so that a reload restarts those rules."""
        with self._publishing:
            self.publish(self.release.touched(flows))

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
                    self.send_to(flow, size)

    def send_to(self, flow, count):
        with self.sending[flow.source]:
            self.batches[flow].append((time.time(), self.ledger.accounts[flow.name].sent))
            self._call(self.sending, flow.source, "send", self.queue(flow), self.ledger.compose(flow, count))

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
            if (expected := sum(self.ledger.missing(kind).values())) or kind == "dead letters":
                self._receive(kind, expected + 5000)  # second copies may stand in front of those that are awaited

    def _receive(self, kind, count):
        if kind == "task":
            *lines, self._line = (self._line + self._history.read()).split("\n")
            for body, header, unplanned in map(str.split, lines):
                self.ledger.receive(kind, bytes.fromhex(body), header, int(unplanned))
        elif kind == "topic":
            for body, header in self._call(self.receiving, "postgres", "take_subscribed"):
                self.ledger.receive(kind, body, header)
        elif kind == "dead letters":
            for body, error in self._call(self.receiving, "postgres", "take_dead"):
                self.ledger.receive_dead(body, error)
        else:
            # One statement on PostgreSQL, so that a full disk cannot take away what an earlier one returned.
            for message in self._call(self.receiving, kind, "receive", self.prefix, count, 0.5 * (kind != "postgres")):
                self.ledger.receive(kind, message.body, message.headers.get("lane"))

    def raise_from_receivers(self):
        for receiver in self._receivers:
            if receiver.done():
                receiver.result()

    def settle(self, patience=PATIENCE, silence=SILENCE):
        """Waits until all has arrived and every instance shows every rule as well. Returns what is wrong otherwise."""
        if not (wrong := Recovery(self, patience, silence).wait()):
            for flow, variant in self.release.variants.items():
                self.ledger.require(flow, variant.mode, variant.is_filtered)
        return wrong

    def status(self):
        with self.site.api() as bridge:
            return status(bridge.context, ask_brokers=False)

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
        for kind in self._ends:
            self._receive(kind, 10**6)
        counts = self.ledger.balance()
        findings = [*self.troubles, *self.ledger.findings]
        findings += [f"a traceback in {i._err}" for i in self.site.instances if "Traceback" in i.log]
        for rule, retried in self.query("SELECT subject, value FROM bridge_counters WHERE name = 'retried'"):
            if retried and self.ledger.accounts[flow_name(rule)].flow.destination not in ("task", "http"):
                counts[flow_name(rule)]["attempts"] += retried
                findings.append(f"{rule}: {retried} attempts spent")
        return counts, findings


def table(counts):
    columns = ("sent", *FATES, *BREACHES, "again", "repeats")
    rows = {"flow": dict(zip(columns, columns, strict=True)), **counts, "all": sum(counts.values(), Counter())}
    return "\n".join(
        f"{name:28}" + "".join(f"{row[key]:>{max(len(key), 7) + 1}}" for key in columns) for name, row in rows.items()
    )
