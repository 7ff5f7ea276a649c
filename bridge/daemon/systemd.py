"""The sd_notify protocol, and the answer that `systemctl reload` waits for. Outside a unit, neither does anything."""

import os
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path

from bridge.common.secrets import redact
from bridge.errors import BridgeError, ConfigError


def _send(address: str, text: str) -> None:
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
        link.setblocking(False)
        link.sendto(text.encode(errors="replace"), address)


def _reload_socket() -> Path | None:
    folder = os.environ.get("RUNTIME_DIRECTORY", "").partition(":")[0]
    return Path(folder, "reload") if folder else None


class Notifier:
    def __init__(self) -> None:
        # Taken out of the environment, so that no task can speak for the daemon.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._status = ""

    def send(self, *lines: str) -> None:
        if self._address:
            _send(self._address, "\n".join(lines))

    def status(self, text: str, *lines: str) -> None:
        text = " ".join(redact(text).split())[:500]
        if lines or text != self._status:
            self._status = text
            self.send(f"STATUS={text}", *lines)

    def needs(self, seconds: float) -> None:
        """Keeps the unit's start, reload or stop from timing out for this long."""
        self.send(f"EXTEND_TIMEOUT_USEC={int(seconds * 10**6)}")

    def reloading(self) -> None:
        self.status("reloading", "RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def answer_reload(self, text: str, *, done: bool) -> None:
        if path := _reload_socket():
            _send(str(path), ("+" if done else "-") + redact(text)[:8000])


def reload(pid: int) -> str:
    """Sends SIGHUP and waits for the result, which a signal alone cannot tell. Raises ConfigError if it is refused."""
    path = _reload_socket()
    if not path:
        raise BridgeError("this is for a unit with a RuntimeDirectory; elsewhere send SIGHUP and read the log")
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            path.unlink(missing_ok=True)
            link.bind(str(path))
            link.settimeout(1)
            os.kill(pid, signal.SIGHUP)
            answer = ""
            while not answer:
                try:
                    answer = link.recv(2**16).decode()
                except TimeoutError:
                    os.kill(pid, 0)
    except OSError as error:
        raise BridgeError(f"cannot reload process {pid}: {error.strerror or error}") from None
    if answer[0] != "+":
        raise ConfigError(answer[1:], "reload refused; the old config stays")
    return answer[1:]
