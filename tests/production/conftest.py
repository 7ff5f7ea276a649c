import contextlib
import os
import socket
import tempfile
import threading
import uuid

import pytest

from tests.support import eventually


class Manager:
    """Stands in for systemd: it owns the notify socket, and keeps the lines that it gets."""

    def __init__(self, link):
        self.lines = []
        self._link = link

    def listen(self):
        while data := self._link.recv(4096):
            self.lines += data.decode().split("\n")

    def heard(self, text, count=1, timeout=30):
        eventually(lambda: self.count(text) >= count, timeout, lambda: f"{count} of {text!r} in {set(self.lines)}")

    def count(self, text):
        return sum(text in line for line in self.lines)


@pytest.fixture
def manager(site):
    # Not in the site's folder, whose path may be too long for a socket.
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
        address = os.path.join(folder, uuid.uuid4().hex[:8])
        link.bind(address)
        site.env |= {"NOTIFY_SOCKET": address, "RUNTIME_DIRECTORY": folder}
        manager = Manager(link)
        thread = threading.Thread(target=manager.listen, daemon=True)
        thread.start()
        yield manager
        with contextlib.suppress(OSError):
            link.sendto(b"", address)
        thread.join(5)
