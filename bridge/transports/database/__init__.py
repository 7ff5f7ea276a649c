"""Database queues: rows of bridge_messages, in the store or in another database."""

from bridge.transports.queue import Queue

__all__ = ["DatabaseQueue"]


class DatabaseQueue(Queue):
    """Its source and destination share the instance's connections and lease, so the planner builds them."""

    shows_group = True
    tells_backlog = True
