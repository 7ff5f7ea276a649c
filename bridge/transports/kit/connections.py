"""Lets the queues of one server share a connection."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar


class Shareable(Protocol):
    def is_broken(self) -> bool: ...

    def close(self) -> None: ...


C = TypeVar("C", bound=Shareable)


@dataclass
class _Server(Generic[C]):
    connecting: threading.Lock = field(default_factory=threading.Lock)
    users: dict[C, int] = field(default_factory=dict)
    failures: int = 0
    error: Exception | None = None


class SharedConnections(Generic[C]):
    """Hands out one connection to at most `limit` users, and closes it after the last."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._servers: dict[Hashable, _Server[C]] = {}

    def acquire(self, key: Hashable, connect: Callable[[], C]) -> C:
        """A working connection of that key that has room, or else a new one. Each call is owed one `release`."""
        with self._lock:
            server = self._servers.setdefault(key, _Server())
        failures = server.failures
        with server.connecting:
            if server.error and server.failures != failures:
                raise server.error  # the attempt that this call waited for has failed; another would take as long
            with self._lock:
                for connection, users in server.users.items():
                    if users < self._limit and not connection.is_broken():
                        server.users[connection] += 1
                        return connection
            try:
                connection = connect()
            except Exception as error:
                server.failures, server.error = failures + 1, error
                raise
            with self._lock:
                server.users[connection] = 1
            return connection

    def release(self, key: Hashable, connection: C) -> None:
        with self._lock:
            users = self._servers[key].users
            users[connection] -= 1
            if users[connection]:
                return
            del users[connection]
        connection.close()
