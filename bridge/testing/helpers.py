"""Small functions for tests of transports."""

import time
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

import msgspec

from bridge.transports import transport
from bridge.transports.queue import Queue

T = TypeVar("T")


def eventually(condition: Callable[[], T], timeout: float = 30, what: str | Callable[[], object] | None = None) -> T:
    """The first true value of `condition()`, for state that offers no event to wait on."""
    deadline = time.monotonic() + timeout
    pause = 0.01
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what() if callable(what) else what or condition}"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
    return value


def make_queue(url: str, name: str, **keys: Any) -> Queue:
    """The settings that the config loader would build from a table [queues.Q] with these keys."""
    scheme = url.partition(":")[0]
    kind = transport(scheme)
    assert kind, f"no installed package has a transport for {scheme}://"
    table = {"url": url, "name": name, "label": "Q", "key": "queues.Q", **keys}
    return kind.model_validate(table, context={"key": "queues.Q"})


def exact(value: object) -> object:
    """A form of a message or a value in which 1, 1.0 and True differ, as do time zones, and NaN equals itself."""
    if isinstance(value, msgspec.Struct):
        return exact(msgspec.structs.asdict(value))
    if isinstance(value, dict):
        return {name: exact(item) for name, item in value.items()}
    if isinstance(value, list):
        return [exact(item) for item in value]
    return value.isoformat() if isinstance(value, datetime) else repr(value)
