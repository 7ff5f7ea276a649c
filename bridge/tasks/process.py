"""The daemon's end of one worker process. child.py is the other end, and explains the tokens."""

import os
import pickle
import select
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from bridge.common.streams import STDERR, STDOUT
from bridge.errors import Down
from bridge.message import Message
from bridge.tasks import child
from bridge.tasks.base import one_line
from bridge.tasks.process_group import ProcessGroup, describe_exit, environment

LOAD_WITHIN = 25.0  # seconds for importing the user's module; `open` may take 30 in all


class PythonProcess:
    """A child process that runs the user's function.

    One consumer's thread makes all the calls, except that any thread may call `hang_up` and `close`.
    """

    def __init__(self, target: str, folder: Path, key: str, *, is_step: bool) -> None:
        """Starts the process, and does not wait for its imports. Raises Down."""
        self.loaded = False
        self.ended = False
        self.in_use = threading.RLock()  # held during a batch, so that `close` waits to close the descriptors
        self._label = f"{key}: cannot load {target}"
        self._received = bytearray()
        self._group = ProcessGroup()
        self._channel, far_end = socket.socketpair()
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        self._tokens_out, self._tokens_in = os.fdopen(reader, "rb", 0), os.fdopen(writer, "wb", 0)
        self._poll = select.poll()
        self._poll.register(self._channel, select.POLLIN)
        self._channel.settimeout(LOAD_WITHIN)
        shared = (far_end.fileno(), reader)
        try:
            self._child = self._group.spawn(
                [sys.executable, "-P", child.__file__, target, "step" if is_step else "task", *map(str, shared)],
                cwd=folder,
                env=environment(),
                pass_fds=shared,
                stdin=subprocess.DEVNULL,
                # A step's prints must not mix with the results of `try`.
                stdout=(STDERR if is_step else STDOUT).for_children(),
                stderr=STDERR.for_children(),
            )
        except OSError as error:
            self.close()
            raise Down(f"{self._label}: {error}") from None
        finally:
            far_end.close()

    def await_loading(self) -> None:
        """Waits until the process has imported the function. Raises Down if it cannot."""
        deadline = time.monotonic() + LOAD_WITHIN
        while not (answers := self.receive(deadline)):
            if self.ended:
                raise Down(f"{self._label}: the process {self.ending()} while importing it")
            if time.monotonic() >= deadline:
                raise Down(f"{self._label}: importing it took over {LOAD_WITHIN:g} s")
        if answers[0] is not None:
            raise Down(f"{self._label}: {one_line(answers[0])}")
        self.loaded = True

    def send(self, messages: list[Message]) -> None:
        data = child.frame(messages)
        self._tokens_in.write(bytes(len(messages)))
        try:
            self._channel.sendall(data)
        except OSError:
            self.ended = True

    def withdraw(self, count: int) -> int:
        """Keeps up to `count` messages at the end of the batch from starting, and tells how many that was."""
        return len(self._tokens_out.read(count) or b"")

    def receive(self, deadline: float) -> list[Any]:
        """Returns the answers that have arrived, after waiting up to a quarter of a second for the first."""
        wait = min(max(0.0, deadline - time.monotonic()), 0.25)
        while self._poll.poll(wait * 1000):
            try:
                data = self._channel.recv(2**16)
            except OSError:
                data = b""
            if not data:
                self.ended = True
                break
            self._received += data
            wait = 0
        if wait and not self.is_alive():  # something that it forked may hold the channel open
            self.ended = True
            return self.receive(0)
        answers, received, size = [], self._received, child.LENGTH.size
        while len(received) >= size and len(received) >= (end := size + child.LENGTH.unpack_from(received)[0]):
            answers.append(pickle.loads(received[size:end]))
            del received[:end]
        return answers

    def is_alive(self) -> bool:
        return self._child.poll() is None

    def ending(self) -> str:
        """Describes how the process ended. If it still runs after a second, it is killed."""
        self.wait(time.monotonic() + 1)
        status = self._child.poll()
        self._group.kill()
        return "stopped answering" if status is None else describe_exit(status)

    def hang_up(self) -> None:
        """Closes the channel and withdraws all tokens. An idle process then flushes its files and exits."""
        with suppress(OSError, ValueError):
            self._channel.shutdown(socket.SHUT_RDWR)
            self._tokens_out.read(4096)

    def wait(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(max(0, deadline - time.monotonic()))

    def close(self) -> None:
        self._group.close()
        with self.in_use:
            for file in (self._channel, self._tokens_in, self._tokens_out):
                file.close()
