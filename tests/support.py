"""Short forms of the helpers in bridge.testing."""

from contextlib import contextmanager

from bridge.testing import SourceRunner, WriterRunner, eventually, make_queue

__all__ = ["eventually", "hand_over", "make_queue", "reading"]


def hand_over(destination, messages, timeout=60):
    """Opens the destination, writes the messages as the worker would, closes it, and returns the outcome of each."""
    with WriterRunner(destination, timeout=timeout) as writer:
        return writer.write(messages)


@contextmanager
def reading(source):
    """Opens the source and yields `take(count)`, which waits for that many deliveries."""
    with SourceRunner(source) as reader:
        yield reader.take
