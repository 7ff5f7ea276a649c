"""What a case of the transport suite works with: one queue, its two ends, and control of its server."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import pytest

from bridge.contracts import Done, Source
from bridge.message import Message
from bridge.testing.runners import SourceRunner, WriterRunner
from bridge.transports.context import TransportContext
from bridge.transports.queue import Queue


class ServerControl:
    """What the suite may do to a transport's server. Override what you can: a case that needs the rest is skipped."""

    def restart(self) -> None:
        """Stops the server, starts it with the same data, and returns once clients can connect."""
        pytest.skip("the `server` fixture has no `restart`")

    def blocked(self) -> AbstractContextManager[object]:
        """Within the `with` block, the server keeps its connections open and answers nothing."""
        pytest.skip("the `server` fixture has no `blocked`")

    def unreachable(self, queue: Queue) -> Queue:
        """Settings like those of `queue`, for a server that is not there."""
        pytest.skip("the `server` fixture has no `unreachable`")

    def send(self, queue: Queue, messages: Sequence[Message]) -> bool:
        """Adds these bodies and groups as another program would, durably. False leaves it to the transport itself."""
        return False


@dataclass(frozen=True)
class Harness:
    """`new_context` gives the context of a further instance of the daemon on each call."""

    queue: Queue
    server: ServerControl
    new_context: Callable[[], TransportContext] = TransportContext
    timeout: float = 30.0  # seconds after which something that must happen counts as missing
    quiet: float = 1.0  # seconds for which a case watches for something that must not happen
    close_within: float = 5.0

    def source(self, *, exclusive: bool = False) -> Source:
        return self.queue.source(replace(self.new_context(), rule="suite", exclusive=exclusive))

    def reader(self, *, exclusive: bool = False) -> SourceRunner:
        """A new source. It is polled only if the transport does not declare `wake`, so every case tests that."""
        polls = not self.queue.capabilities.wake
        return SourceRunner(self.source(exclusive=exclusive), polls=polls, timeout=self.timeout)

    def writer(self) -> WriterRunner:
        return WriterRunner(self.queue.destination(self.new_context()), timeout=2 * self.timeout)

    def write(self, messages: Iterable[Message]) -> None:
        """Adds the messages through the transport's destination."""
        with self.writer() as writer:
            outcomes = set(writer.write(messages))
        assert outcomes == {Done.DELIVERED}, outcomes

    def send(self, messages: Sequence[Message]) -> None:
        """Adds the messages as another program would, if the server's control can do that."""
        if not self.server.send(self.queue, messages):
            self.write(messages)

    def require_capability(self, name: str) -> None:
        if not getattr(self.queue.capabilities, name):
            pytest.skip(f"the transport does not declare `{name}`")

    def require_protocol(self, protocol: type) -> None:
        if not isinstance(self.source(), protocol):
            pytest.skip(f"the source is not {protocol.__name__}")
