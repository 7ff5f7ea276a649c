"""What a row works with: brokers, sites, and a clean start for each round."""

import contextlib
import tempfile
from pathlib import Path

import psycopg

from tests.brokers import ActiveMQ, Kafka, Postgres, RabbitMQ
from tests.site import Site

BROKERS = {broker.name: broker for broker in (Postgres, ActiveMQ, RabbitMQ, Kafka)}


class Lab:
    """The brokers that the row needs are attributes: `lab.postgres`, `lab.activemq`..."""

    def __init__(self, options):
        self.options = options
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

    def size(self, count):
        return max(1, count // 10) if self.options.quick else count

    def folder(self):
        return Path(self.enter(tempfile.TemporaryDirectory(prefix="queue-bridge-bench-")))

    def database(self):
        url = self.postgres.database()
        self.defer(self._drop, url.rpartition("/")[2])
        return url

    def _drop(self, name):
        with psycopg.connect(self.postgres.url, autocommit=True) as connection:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")

    def site(self, config="", store=None):
        """A config with a store of its own: on PostgreSQL if the row has it, unless `store` is a URL."""
        site = Site(self.folder())
        site.store_url = store or (self.database() if "postgres" in self._running else None)
        site.configure(config)
        self.defer(site.close)
        return site
