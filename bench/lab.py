"""What a row works with: brokers, sites, and a clean start for each round."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from collections import Counter
from pathlib import Path

import psycopg

from tests.brokers import ActiveMQ, Kafka, Postgres, RabbitMQ
from tests.brokers.process import Daemon
from tests.site import Site

BROKERS = {broker.name: broker for broker in (Postgres, ActiveMQ, RabbitMQ, Kafka)}
ROOT = Path(__file__).parents[1]


class Lab:
    """The brokers that the row needs are attributes: `lab.postgres`, `lab.activemq`..."""

    def __init__(self, options):
        self.options = options
        self.stacks = Counter()  # what py-spy saw
        self.turn = ""  # who is being measured, for when that fails
        self._running = {}
        self._scopes = []

    def __getattr__(self, name):
        if name not in self._running:
            raise AttributeError(f"{name} is not among the row's needs")
        return self._running[name]

    def provide(self, needs):
        """Leaves exactly these brokers running. Returns those that are new."""
        for name in set(self._running) - set(needs):
            self._running.pop(name).close()
        new = [name for name in needs if name not in self._running]
        for name in new:
            self._running[name] = BROKERS[name]().__enter__()
        if "postgres" in new:
            self.sql("CREATE DATABASE store")
            with self.scope():
                self.site(store=self._url("store")).cli("schema", "upgrade")
        return new

    @contextlib.contextmanager
    def scope(self):
        """What is made inside is removed at its end."""
        with contextlib.ExitStack() as stack:
            self._scopes.append(stack)
            stack.callback(self._scopes.remove, stack)
            yield

    def enter(self, context):
        return self._scopes[-1].enter_context(context)

    def defer(self, function, *arguments):
        self._scopes[-1].callback(function, *arguments)

    def rounds(self):
        for number in range(self.options.rounds):
            with self.scope():
                yield number

    def size(self, count, least=1):
        return max(least, round(count * self.options.scale))

    def folder(self):
        return Path(self.enter(tempfile.TemporaryDirectory(prefix="queue-bridge-bench-")))

    def sql(self, statement):
        with psycopg.connect(self.postgres.url, autocommit=True) as connection:
            connection.execute(statement)

    def database(self):
        """The URL of a new database, with an empty store in it."""
        name = f"bench_{uuid.uuid4().hex[:12]}"
        self.sql(f"CREATE DATABASE {name} TEMPLATE store")
        self.defer(self.sql, f"DROP DATABASE {name} WITH (FORCE)")
        return self._url(name)

    def _url(self, database):
        return f"{self.postgres.url.rpartition('/')[0]}/{database}"

    def site(self, config="", store=None):
        """A config with a store of its own: on PostgreSQL if the row has it, unless `store` is a URL."""
        site = Site(self.folder())
        site.store_url = store or (self.database() if "postgres" in self._running else None)
        site.configure(config)
        self.defer(site.close)
        return site

    def spawn(self, *command, env=None):
        log = self.folder() / "output"
        daemon = Daemon(command, log, cwd=ROOT, env=os.environ | (env or {}))
        daemon.log = log.read_text
        self.defer(daemon.kill)
        return daemon

    @contextlib.contextmanager
    def profile(self, pid):
        """With --profile, samples a process of ours and its children."""
        if not self.options.profile:
            yield
            return
        raw = self.folder() / "stacks"
        options = ["--subprocesses", "--nonblocking", "--function", "--rate=200", "--format=raw", f"--output={raw}"]
        command = [Path(sys.executable).with_name("py-spy"), "record", f"--pid={pid}", *options]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as spy:
            try:
                yield
            finally:
                spy.send_signal(signal.SIGINT)
        for line in raw.read_text().splitlines() if raw.exists() else ():
            stack, _, samples = line.rpartition(" ")
            self.stacks[stack] += int(samples)
