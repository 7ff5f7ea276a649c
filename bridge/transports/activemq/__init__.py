"""ActiveMQ Classic and Artemis over STOMP 1.2. docs/activemq.md says how each behaves."""

from bridge.transports.activemq.settings import ActiveMQQueue

__all__ = ["ActiveMQQueue"]
