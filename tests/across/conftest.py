from contextlib import closing
from functools import cache

import pytest

from bridge.common.secrets import Url
from bridge.store.database import Database
from tests import clients
from tests.across.places import KINDS, Place


@pytest.fixture(scope="session")
def at(request, tmp_path_factory):
    """at(kind) is that transport's Place; a database is one apart from the store."""
    server = request.getfixturevalue

    @cache
    def at(kind):
        match kind:
            case "activemq":
                return Place(kind, clients.ActiveMQClient(server(kind).url))
            case "artemis":
                return Place(kind, clients.ArtemisClient(server(kind).url))
            case "rabbitmq":
                return Place(kind, clients.RabbitMQClient(server(kind).url))
            case "quorum":
                client = clients.RabbitMQClient(server("rabbitmq").url, {"x-queue-type": "quorum"})
                return Place(kind, client, {"queue_type": "quorum"})
            case "kafka":
                return Place(kind, clients.KafkaClient(server(kind).url))
            case "postgresql":
                url = server("postgres").database()
            case "sqlite":
                url = f"sqlite:///{tmp_path_factory.mktemp('queues')}/queues.db"
        with closing(Database(Url(url))) as database:
            database.prepare()
        return Place(kind, clients.RowClient(url))

    return at


@pytest.fixture(params=KINDS)
def place(request, at):
    return at(request.param)
