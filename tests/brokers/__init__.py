"""Real brokers for tests and benchmarks: containers when a Docker engine answers, local processes otherwise."""

from .activemq import ActiveMQ
from .artemis import Artemis, NewerArtemis
from .fetch import Missing
from .kafka import Kafka, ProxiedKafka
from .postgres import Postgres
from .proxy import Proxy
from .rabbitmq import RabbitMQ
from .tls import certificates

__all__ = [
    "ActiveMQ",
    "Artemis",
    "Kafka",
    "Missing",
    "NewerArtemis",
    "Postgres",
    "ProxiedKafka",
    "Proxy",
    "RabbitMQ",
    "certificates",
]
