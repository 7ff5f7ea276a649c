"""Standard output and error for logs and for what tasks print, written so that their reader can never stop a rule.

`logging` has a QueueHandler for this, but it carries only records. These streams also carry the bytes that child
processes print, in order with the log, and limit what they keep by its size.
"""

import atexit
import os
import select
import sys
import threading
import time
from collections import deque
from contextlib import suppress

from bridge.common import log
from bridge.common.secrets import redact
from bridge.common.supervisor import start_thread

MAX_WAITING = 4 * 2**20  # bytes that are kept for a reader that has stopped; what comes after them is dropped
STUCK_AFTER = 2.0  # seconds in which the reader has taken nothing, after which nobody waits for it
LINE_WITHIN = 0.05  # seconds that a thread waits for its own log line, so that a crash rarely loses one


class OutputStream:
    """A buffer in front of a descriptor. One thread writes it out, so only that thread can block or meet an error."""

    def __init__(self, name: str, descriptor: int) -> None:
        self._name, self._descriptor = name, descriptor
        # If the process started with the descriptor closed, its number may belong to a database by now.
        self._exists = getattr(sys, f"__{name}__") is not None
        self._changed = threading.Condition()
        self._waiting: deque[bytes] = deque()  # the first is being written
        self._size = 0
        self._moved_at = 0.0
        self._dropped = 0  # lines that were dropped since the last warning about that
        self._writer: threading.Thread | None = None
        self._relaying = threading.Lock()
        self._pipe: tuple[int, int] | None = None

    def write(self, text: str) -> None:
        """Writes a line of this process, such as a log line. It never raises, and waits LINE_WITHIN at most."""
        current = getattr(sys, self._name)
        if current is not getattr(sys, f"__{self._name}__"):  # a progress bar has taken its place for a while
            with suppress(OSError, ValueError):
                current.write(text)
                current.flush()
        elif self._exists:
            was_idle = not self._waiting
            self._add(text.encode(current.encoding, "backslashreplace"))
            self._wait(LINE_WITHIN if was_idle else 0)

    def for_children(self) -> int:
        """The descriptor to give a child process in place of this stream. All children share it. Raises OSError."""
        with self._relaying:
            if self._pipe is None:
                reader, writer = os.pipe()
                os.set_blocking(reader, False)
                start_thread(f"{self._name} relay", lambda: self._relay(reader))
                self._pipe = reader, writer
            return self._pipe[1]

    def catch_up(self) -> None:
        """Returns when all that has been printed so far is written, unless the reader is stuck."""
        with self._relaying, suppress(BlockingIOError):
            if self._pipe:
                data = os.read(self._pipe[0], 2**20)
                if self._is_log():
                    data = redact(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
                self._add(data)
        self._wait(STUCK_AFTER)

    def _is_log(self) -> bool:
        """Whether this stream goes where the log goes. Only then is it redacted, since stdout may otherwise be data."""
        try:
            return os.path.sameopenfile(self._descriptor, 2)
        except OSError:
            return False

    def _relay(self, reader: int) -> None:
        poll = select.poll()
        poll.register(reader, select.POLLIN)
        while poll.poll():
            self.catch_up()
            self._wait(float("inf"))  # a reader that is merely slow holds the children back, and so misses nothing

    def _add(self, data: bytes) -> None:
        with self._changed:
            if self._size > MAX_WAITING or not self._exists:
                self._dropped += data.count(b"\n")
                return
            if not self._waiting:
                self._moved_at = time.monotonic()
            self._waiting.append(data)
            self._size += len(data)
            self._changed.notify_all()
            if self._writer is None:
                with suppress(RuntimeError):  # no thread can be started now; the next line tries again
                    self._writer = start_thread(f"{self._name} writer", self._write_all)

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with self._changed:
            while self._waiting and (left := min(deadline, self._moved_at + STUCK_AFTER) - time.monotonic()) > 0:
                self._changed.wait(left)

    def _write_all(self) -> None:
        while True:
            with self._changed:
                data = self._changed.wait_for(lambda: self._waiting)[0]
            failed = self._write(data)
            with self._changed:
                self._size -= len(self._waiting.popleft())
                self._dropped += failed
                dropped = 0 if failed or self._waiting else self._dropped
                self._dropped -= dropped
                self._changed.notify_all()
            if dropped:
                log.warning("output was dropped while it could not be written", stream=self._name, lines=dropped)

    def _write(self, data: bytes) -> int:
        """Returns the number of lines that could not be written."""
        at = 0
        while at < len(data):
            try:
                at += os.write(self._descriptor, data[at : at + select.PIPE_BUF])
                self._moved_at = time.monotonic()
            except BlockingIOError:  # another process has made the descriptor non-blocking
                select.select([], [self._descriptor], [])
            except OSError:
                return max(1, data.count(b"\n", at))
        return 0


STDOUT, STDERR = OutputStream("stdout", 1), OutputStream("stderr", 2)


@atexit.register
def catch_up() -> None:
    """Waits until both streams are written, unless their readers are stuck."""
    STDOUT.catch_up()
    STDERR.catch_up()
