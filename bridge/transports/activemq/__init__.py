"""ActiveMQ Classic and Artemis over STOMP 1.2. docs/activemq.md says how each behaves."""

from collections.abc import Iterator

from bridge.contracts import Destination, Source
from bridge.errors import ConfigError
from bridge.message import Message
from bridge.transports.activemq.settings import ActiveMQSettings
from bridge.transports.context import TransportContext


class ActiveMQQueue(ActiveMQSettings):
    def source(self, context: TransportContext) -> Source:
        from bridge.transports.activemq.source import ActiveMQSource

        self._require_visible_groups(context)
        return ActiveMQSource(self, context)

    def destination(self, context: TransportContext) -> Destination:
        from bridge.transports.activemq.destination import ActiveMQDestination

        return ActiveMQDestination(self, context)

    def peek(self, context: TransportContext) -> Iterator[Message]:
        from bridge.transports.activemq.classic import peek

        return peek(self, context)

    def probe(self, context: TransportContext) -> None:
        from bridge.transports.activemq.checks import probe

        probe(self)

    def check_source(self, context: TransportContext) -> list[str]:
        from bridge.transports.activemq.checks import check_source

        self._require_visible_groups(context)
        return [f"{self.key}: {warning}" for warning in check_source(self, context)]

    def check_destination(self, context: TransportContext) -> list[str]:
        from bridge.transports.activemq.checks import check_destination

        return [f"{self.key}: {warning}" for warning in check_destination(self)]

    def _require_visible_groups(self, context: TransportContext) -> None:
        if context.group_by and (fault := self.group_by_fault(context.group_by)):
            raise ConfigError(f"rules.{context.rule}.group_by: {fault}")
