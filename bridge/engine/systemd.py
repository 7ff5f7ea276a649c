"""The sd_notify protocol. Does nothing unless systemd started us with Type=notify."""

import os
import socket
import time
from contextlib import suppress


class Notifier:
    def __init__(self) -> None:
        # Taken out of the environment, so that no task can speak for the daemon.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._status = ""

    def send(self, *lines: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
                link.setblocking(False)
                link.sendto("\n".join(lines).encode(errors="replace"), self._address)

    def status(self, text: str, *lines: str) -> None:
        text = " ".join(text.split())[:500]
        if lines or text != self._status:
            self._status = text
            self.send(f"STATUS={text}", *lines)

    def reloading(self) -> None:
        self.status("reloading", "RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
