"""RabbitMQ over AMQP 0-9-1, as docs/rabbitmq.md describes it. Reading a config does not import pika."""

from collections.abc import Iterator

from bridge.contracts import Destination, Source
from bridge.message import Message
from bridge.transports.context import TransportContext
from bridge.transports.rabbitmq.settings import RabbitMQSettings


class RabbitMQQueue(RabbitMQSettings):
    def source(self, context: TransportContext) -> Source:
        from bridge.transports.rabbitmq.source import RabbitMQSource

        return RabbitMQSource(self, context)

    def destination(self, context: TransportContext) -> Destination:
        from bridge.transports.rabbitmq.destination import RabbitMQDestination

        return RabbitMQDestination(self, context)

    def peek(self, context: TransportContext) -> Iterator[Message]:
        from bridge.transports.rabbitmq.peek import peek

        return peek(self, context)

    def probe(self, context: TransportContext) -> int | None:
        from bridge.transports.rabbitmq.checks import probe

        return probe(self, context)

    def check_source(self, context: TransportContext) -> list[str]:
        from bridge.transports.rabbitmq.checks import check_source

        return check_source(self, context)

    def check_destination(self, context: TransportContext) -> list[str]:
        from bridge.transports.rabbitmq.checks import check_destination

        return check_destination(self, context)
