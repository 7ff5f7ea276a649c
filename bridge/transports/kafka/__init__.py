"""Apache Kafka, through confluent-kafka. docs/kafka.md says how it behaves."""

from collections.abc import Iterator

from bridge.contracts import Destination, Source
from bridge.message import Message
from bridge.transports.context import TransportContext
from bridge.transports.kafka.settings import KafkaSettings
from bridge.transports.queue import Role


class KafkaQueue(KafkaSettings):
    """A topic, read through a consumer group."""

    def source(self, context: TransportContext) -> Source:
        from bridge.transports.kafka.source import KafkaSource

        return KafkaSource(self, context)

    def destination(self, context: TransportContext) -> Destination:
        from bridge.transports.kafka.destination import KafkaDestination

        return KafkaDestination(self, context)

    def peek(self, context: TransportContext) -> Iterator[Message]:
        from bridge.transports.kafka.peek import peek

        return peek(self, context)

    def probe(self, context: TransportContext) -> int | None:
        from bridge.transports.kafka.peek import probe

        return probe(self, context)

    def check_source(self, context: TransportContext) -> list[str]:
        from bridge.transports.kafka.checks import check_source

        return check_source(self, context)

    def check_destination(self, context: TransportContext) -> list[str]:
        from bridge.transports.kafka.checks import check_destination

        return check_destination(self, context)

    def faults(self, role: Role) -> list[str]:
        if not self.options:
            return super().faults(role)
        from bridge.transports.kafka.client import option_faults

        return super().faults(role) + option_faults(self)
