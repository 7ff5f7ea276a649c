"""The transport suite on every built-in transport, against its real server."""

import socket
from contextlib import ExitStack, closing, contextmanager
from itertools import count

import pytest

from bridge.config.model import Store
from bridge.store.databases import Databases
from bridge.testing import Harness, ServerControl, TransportSuite, make_queue
from bridge.transports.context import TransportContext
from tests.across.places import through
from tests.brokers import Proxy
from tests.clients import Plain


class RealServer(ServerControl):
    """Other producers are the plain clients. The queues are reached through a proxy, which can block them."""

    def __init__(self, place, broker, proxy, closed_port):
        self.place, self.broker, self.proxy, self.closed_port = place, broker, proxy, closed_port

    def send(self, queue, messages):
        field = "group_key" if self.place.is_database else "key"
        self.place.client.send(queue.name, [Plain(m.body, {}, {field: m.group} if m.group else {}) for m in messages])
        return True

    def restart(self):
        self.broker.restart()

    @contextmanager
    def blocked(self):
        if not self.proxy:
            pytest.skip("Kafka in a container has no proxy")
        self.proxy.stall()
        try:
            yield
        finally:
            self.proxy.resume()
            self.proxy.cut()

    def unreachable(self, queue):
        return make_queue(through(self.place.client.url, self.closed_port), queue.name, **self.place.keys)


class SqliteFile(RealServer):
    restart = ServerControl.restart

    @contextmanager
    def blocked(self):
        with self.place.client.connect() as connection:
            connection.execute("BEGIN EXCLUSIVE")
            yield

    def unreachable(self, queue):
        return make_queue(self.place.client.url + ".missing/queues.db", queue.name)


@pytest.fixture
def new_context(tmp_path):
    """Each context has the databases, and so the leases, of an instance of its own."""
    store, numbers = Store.model_validate({"url": f"sqlite:///{tmp_path}/bridge.db"}), count()
    with ExitStack() as stack:
        yield lambda: TransportContext(stack.enter_context(closing(Databases(store, f"test-{next(numbers)}"))))


class OnRealServer(TransportSuite):
    kind = broker = None  # the names of the place and of the server's fixture

    @pytest.fixture
    def server(self, request, at):
        broker = request.getfixturevalue(self.broker)
        with ExitStack() as stack:
            (closed := stack.enter_context(socket.socket())).bind(("127.0.0.1", 0))
            if self.broker == "kafka":  # its clients would bypass any proxy but the one that it advertises
                proxy = getattr(broker, "proxy", None)
            else:
                proxy = stack.enter_context(Proxy(broker.port))
            yield RealServer(at(self.kind), broker, proxy, closed.getsockname()[1])

    @pytest.fixture
    def queue(self, server, name):
        url = server.place.client.url
        return make_queue(through(url, server.proxy.port) if server.proxy else url, name, **server.place.keys)

    @pytest.fixture
    def harness(self, queue, server, new_context):
        return Harness(queue, server, new_context)


class TestClassic(OnRealServer):
    kind = broker = "activemq"


class TestArtemis(OnRealServer):
    kind = broker = "artemis"


class TestRabbitMQ(OnRealServer):
    kind = broker = "rabbitmq"

    @pytest.fixture
    def restarted(self, harness, at):
        quorum = make_queue(harness.queue.url.template, harness.queue.name + "quorum", **at("quorum").keys)
        return [harness, Harness(quorum, harness.server, harness.new_context)]


class TestQuorum(OnRealServer):
    kind, broker = "quorum", "rabbitmq"
    test_a_restart_of_the_server_loses_nothing = None  # TestRabbitMQ runs it for both kinds of queue at once


class TestKafka(OnRealServer):
    kind = broker = "kafka"


class TestPostgres(OnRealServer):
    kind, broker = "postgresql", "postgres"


class TestSqlite(OnRealServer):
    @pytest.fixture
    def server(self, at):
        return SqliteFile(at("sqlite"), None, None, None)
