"""Child processes that cannot outlive the daemon."""

import os
import re
import signal
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from bridge.common import secrets

# The guard is a shell that leads the process group and kills it when the daemon dies, even by kill -9. Only the
# daemon holds the other end of the guard's input, so `read` returns at that moment.
_GUARD = ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0", "queue-bridge-guard"]
_SYSTEMD = ("NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC", "LISTEN_FDS", "LISTEN_PID")
_HOLDS_A_SECRET = re.compile(r"(PASSWORD|PASSWD|SECRET|TOKEN|APIKEY|_KEY|_PASS|_PWD?)$", re.I)


def environment() -> dict[str, str]:
    """Returns the environment for a child: the daemon's, less the variables with which it speaks to systemd.

    A task may read a secret from it that the config never names, and quote it in an error, so those are concealed.
    """
    for name, value in list(os.environ.items()):
        if _HOLDS_A_SECRET.search(name):
            secrets.conceal_unless_plain(value, "")
        secrets.conceal_parts(value.partition("\n")[0])
    return {name: value for name, value in os.environ.items() if name not in _SYSTEMD}


def describe_exit(status: int) -> str:
    """How a process ended, to follow its name in a sentence."""
    if status >= 0:
        return f"exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"was killed by {name}" + (" (out of memory?)" if status == -signal.SIGKILL else "")


class ProcessGroup:
    """A process group for one child at a time, and all that it starts.

    A Ctrl-C reaches only the daemon's own group, so work in flight can finish. Any thread may call `close`.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._guard: subprocess.Popen[bytes] | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._closed = False

    def spawn(self, arguments: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        """Starts a child in the group, with Popen's options. Raises OSError."""
        with self._lock:
            if self._closed:
                raise OSError("the rule has stopped")
            if self._guard is None or self._guard.poll() is not None:
                self.kill()
                self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0, env={})
            self._child = subprocess.Popen(arguments, process_group=self._guard.pid, **options)
            return self._child

    def kill(self) -> None:
        with self._lock:
            guard, child, self._guard, self._child = self._guard, self._child, None, None
            if guard:
                with suppress(OSError):
                    os.killpg(guard.pid, signal.SIGKILL)
                guard.communicate()
            if child:
                child.kill()  # it may have left the group
                with suppress(subprocess.TimeoutExpired):
                    child.wait(1)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.kill()
