"""Runs work on threads, and notices a thread that dies."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from bridge.common import log
from bridge.common.secrets import redact
from bridge.contracts import BridgeError

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> "Future[T]":
    """On a thread that does not keep the process from ending."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # or a SystemExit would leave the future open for ever
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class DeadThreads:
    """A process must not go on without one of its threads: it ends with an error, and systemd starts it again."""

    def __init__(self) -> None:
        self._causes: list[str] = []

    def note(self, death: threading.ExceptHookArgs) -> None:
        """Called on the dying thread, while its exception is still being handled."""
        name = death.thread.name if death.thread else "unknown"
        self._causes.append(f"the thread {name!r} has died: {death.exc_type.__name__}: {death.exc_value}")
        log.exception("internal error", thread=name)

    def raise_any(self) -> None:
        if self._causes:
            raise BridgeError(redact(f"internal error: {self._causes[0]}"))


def watch_threads() -> DeadThreads:
    """Notes from now on every thread of the process that ends with an exception, also those of libraries."""
    dead = DeadThreads()
    threading.excepthook = dead.note
    return dead
