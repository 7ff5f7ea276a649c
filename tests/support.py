"""Drives a source or a destination as the worker would, without the engine."""

import queue
import threading
import time
from contextlib import contextmanager

from bridge.contracts import WINDOW, WINDOW_BYTES, Delivery, Destination, Prefetching
from bridge.errors import OutageError
from bridge.transports import transport
from bridge.transports.kit.writer import Writer


def eventually(condition, timeout=30, what=None):
    """The first true value of `condition()`, for state that offers no event to wait on."""
    deadline = time.monotonic() + timeout
    pause = 0.01
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what() if callable(what) else what or condition}"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
    return value


def make_queue(url, name, **keys):
    """The settings that the config loader would build from [queues.Q]."""
    table = {"url": url, "name": name, "label": "Q", "key": "queues.Q", **keys}
    return transport(url.partition(":")[0]).model_validate(table, context={"key": "queues.Q"})


def hand_over(destination, messages, timeout=60):
    """Opens the destination, writes the messages as the worker would, closes it, and returns the outcome of each."""
    writer = Writer(destination) if isinstance(destination, Destination) else destination
    reports, woken = queue.SimpleQueue(), threading.Event()
    deliveries = [Delivery(message, size=len(message.body or b"")) for message in messages]
    outcomes, deadline = {}, time.monotonic() + timeout
    try:
        writer.open(lambda batch, outcome: reports.put((list(batch), outcome)) or woken.set(), woken.set)
        writer.write(deliveries)
        while len(outcomes) < len(deliveries):
            assert time.monotonic() < deadline, f"got {len(outcomes)} of {len(deliveries)} outcomes"
            woken.wait(0.1)
            woken.clear()
            writer.advance()
            while not reports.empty():
                batch, outcome = reports.get()
                deadline = time.monotonic() + timeout
                for delivery in batch:
                    assert delivery not in outcomes, "reported twice"
                    outcomes[delivery] = outcome
                if isinstance(outcome, OutageError):
                    writer.recall()
    finally:
        writer.close()
    return [outcomes[delivery] for delivery in deliveries]


@contextmanager
def reading(source):
    """Opens the source and yields `take(count)`, which waits for that many deliveries."""
    woken = threading.Event()

    def take(count, timeout=30):
        taken, deadline = [], time.monotonic() + timeout
        while True:
            woken.clear()
            batch = source.read(count - len(taken), WINDOW_BYTES)
            taken += batch
            if len(taken) >= count:
                return taken
            assert batch or woken.wait(deadline - time.monotonic()), f"got {len(taken)} of {count} messages"

    try:
        source.open(woken.set)
        if isinstance(source, Prefetching):
            source.set_prefetch(WINDOW)
        yield take
    finally:
        source.close()
