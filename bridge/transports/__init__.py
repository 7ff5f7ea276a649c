"""Finds the transport for a URL's scheme. A transport is a subclass of `Queue`."""

from pkgutil import resolve_name

from bridge.transports.queue import Capabilities, Driver, Queue

__all__ = ["SQL_SCHEMES", "Capabilities", "Driver", "Queue", "installed", "transport"]

ENTRY_POINTS = "queue_bridge.transports"
SQL_SCHEMES = ("sqlite", "postgresql", "postgres", "postgresql+psycopg")
BUILT_IN = {
    **dict.fromkeys(("stomp", "stomp+ssl"), "bridge.transports.activemq:ActiveMQQueue"),
    **dict.fromkeys(("amqp", "amqps"), "bridge.transports.rabbitmq:RabbitMQQueue"),
    "kafka": "bridge.transports.kafka:KafkaQueue",
    **dict.fromkeys(SQL_SCHEMES, "bridge.transports.database:DatabaseQueue"),
}


def installed() -> dict[str, str]:
    """Each scheme, with its transport as "module:Class". Another package cannot replace a built-in one."""
    from importlib.metadata import entry_points  # slow, and most configs never need it

    return {point.name: point.value for point in entry_points(group=ENTRY_POINTS)} | BUILT_IN


def transport(scheme: str) -> type[Queue] | None:
    target = BUILT_IN.get(scheme) or installed().get(scheme)
    return resolve_name(target) if target else None
