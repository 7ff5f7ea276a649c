"""A rule's real workers and store in this process, between a broker and a destination that the test controls."""

import time
from contextlib import contextmanager

from bridge import Message
from bridge.config.loader import load
from bridge.contracts import Delivery, Destination, Done, Limits, Source
from bridge.engine.plan import Planner
from bridge.engine.status import Stop
from bridge.engine.worker import Worker
from bridge.errors import Down
from bridge.store.databases import Databases
from bridge.transports.context import TransportContext
from bridge.transports.kit.writer import Writer
from tests.support import eventually


class Broker(Source):
    """Prefetches whatever the rule wants, and discards a message that is returned more than `limit` times."""

    def __init__(self, prefetch=50, limit=1):
        self.prefetch, self.limit = prefetch, limit
        self.queue, self.returns = {}, {}  # by the message's number
        self.inbox, self.unacked, self.discarded = [], set(), []
        self.receiving = self.broken = self.loses_acks = False
        self.opened = 0

    def add(self, numbers, returns=0, **fields):
        for n in numbers:
            self.queue[n], self.returns[n] = Message(b"", {"n": n}).replace(**fields), returns

    def open(self, wake):
        self.receiving, self.broken, self.opened = True, False, self.opened + 1

    def _fill(self):
        if self.broken:
            raise Down("the connection broke")
        if self.receiving:
            more = [n for n in self.queue if n not in self.unacked][: self.prefetch - len(self.unacked)]
            self.inbox += more
            self.unacked.update(more)

    def _give(self, count):
        given, self.inbox = self.inbox[:count], self.inbox[count:]
        return [Delivery(self.queue[n].replace(), n, 1, f"id {n}", at_risk=self.returns[n] > 0) for n in given]

    def read(self, count, size):
        self._fill()
        return self._give(count)

    def check(self):
        self._fill()

    def read_at_risk(self, size):
        self._fill()
        return self._give(max((at + 1 for at, n in enumerate(self.inbox) if self.returns[n]), default=0))

    def ack(self, deliveries):
        for delivery in [] if self.loses_acks else deliveries:
            self.unacked.remove(delivery.handle)
            del self.queue[delivery.handle]

    def stop_receiving(self):
        self.receiving = False

    def close(self):
        for n in self.unacked:
            self.returns[n] += 1
            if self.returns[n] > self.limit:
                self.discarded.append(n)
                del self.queue[n]
        self.inbox, self.unacked = [], set()

    def drained(self):
        return not self.queue


class Service(Destination):
    """Takes one message at a time, and answers at once with what `answer` gives."""

    limits = Limits(window=1)

    def __init__(self):
        self.answer = lambda delivery: Done.DELIVERED
        self.delivered = []

    def open(self, report):
        self.report = report

    def write(self, deliveries):
        for delivery in deliveries:
            if (outcome := self.answer(delivery)) is Done.DELIVERED:
                self.delivered.append(delivery.message.parameters["n"])
            self.report([delivery], outcome)

    def close(self):
        pass


class Rig:
    """The test's thread runs the workers' turns, so that it knows what has happened between two of its steps."""

    def __init__(self, planner, rule, broker, service):
        self.store = planner.databases.store
        plans = planner.plan(rule)
        if broker:
            plans[0].sources[-1] = plans[0].broker = broker
        if service:
            plans[-1].writer = Writer(service)
        self.permit, self.totals = plans[0].permit, plans[0].stats.totals
        token = planner.lease.current()
        self.permit.update(is_known=True, held_under=token, registered_under=token)
        self.workers = [Worker(plan) for plan in plans]

    def turn(self):
        return any([worker._turn() for worker in self.workers])  # noqa: C419

    def until(self, condition):
        def holds():
            while not condition() and self.turn():
                pass
            return condition()

        eventually(holds)

    def stop(self):
        for worker in self.workers:
            worker.send(Stop(time.monotonic() + 10))
            worker._run()

    def count(self, table):
        with self.store.connect() as connection:
            return connection.exec_driver_sql(f"SELECT count(*) FROM bridge_{table}").scalar()


@contextmanager
def rig(site, *settings, broker=None, service=None):
    """The rule `work`, from IN to the database queue OUT, unless a broker or a service stands in for them."""
    url = 'url = "sqlite:///unused.db"' if broker else ""
    site.configure("\n".join([f'[queues.IN]\n{url}\n[queues.OUT]\n[rules.work]\nfrom = "IN"\nto = "OUT"', *settings]))
    config = load(site.path)
    databases = Databases(config.store, "test")
    made = Rig(Planner(config, TransportContext(databases), drain=False), config.rules["work"], broker, service)
    try:
        yield made
    finally:
        for worker in made.workers:
            worker._close()
        databases.close()
