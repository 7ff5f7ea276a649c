"""Starts every thread of ours, and notices when one ends that should not have."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from bridge.common import log
from bridge.common.secrets import redact
from bridge.errors import BridgeError

T = TypeVar("T")


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    """The thread does not keep the process from ending. If `work` raises, `Supervisor.check` ends the process."""
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread


def in_background(work: Callable[[], T]) -> "Future[T]":
    """Runs `work` on a thread of its own. An error goes to whoever asks for the result, not to the supervisor."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # or a SystemExit would leave the future open for ever
            future.set_exception(error)

    start_thread("background", run)
    return future


class Supervisor:
    """Watches all threads of the process from now on, also those of libraries. The main thread has the only one.

    A process must not go on without one of its threads: it ends with an error, and systemd starts it again whole.
    """

    def __init__(self) -> None:
        self._deaths: list[str] = []
        threading.excepthook = self._note

    def _note(self, death: threading.ExceptHookArgs) -> None:
        """Called on the dying thread, while its exception is still being handled."""
        name = death.thread.name if death.thread else "unknown"
        self._deaths.append(f"the thread {name!r} has died: {death.exc_type.__name__}: {death.exc_value}")
        log.exception("internal error", thread=name)

    def check(self) -> None:
        """Raises BridgeError if a thread has died."""
        if self._deaths:
            raise BridgeError(redact(f"internal error: {self._deaths[0]}"))
