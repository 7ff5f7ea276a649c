"""What ActiveMQ Classic and Artemis share."""

import socket

from .base import Broker, listening


class StompBroker(Broker):
    ports = ("port", "tls_port")

    @property
    def url(self):
        return f"stomp://{self.user}:{self.password}@{self.host}:{self.port}"

    @property
    def plain_url(self):
        """With a login that has fewer rights; the broker's file in config/ says which."""
        return self.url.replace(f"//{self.user}:", "//plain:")

    @property
    def tls_url(self):
        return f"stomp+ssl://{self.user}:{self.password}@{self.host}:{self.tls_port}"

    def _ready(self):
        connect = f"CONNECT\naccept-version:1.2\nhost:{self.host}\nlogin:{self.user}\npasscode:{self.password}\n\n\0"
        try:
            with socket.create_connection((self.host, self.port), timeout=5) as probe:
                probe.sendall(connect.encode())
                connected = probe.recv(4096).startswith(b"CONNECTED")
        except OSError:
            return False
        return connected and all(listening(getattr(self, port)) for port in self.ports)
