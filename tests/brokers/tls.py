"""Throw-away certificates for the brokers' TLS listeners."""

import atexit
import functools
import tempfile
from pathlib import Path

from .fetch import need
from .process import delete_at_exit, run


class Certificates:
    """Paths as strings, which is what every client library accepts."""

    def __init__(self, folder):
        self.folder = folder
        self.ca = f"{folder}/ca.pem"
        self.other_ca = f"{folder}/other-ca.pem"
        self.server_cert = f"{folder}/server.pem"
        self.server_key = f"{folder}/server.key"
        self.client_cert = f"{folder}/client.pem"
        self.client_key = f"{folder}/client.key"


@functools.cache
def certificates():
    need("openssl")
    folder = tempfile.mkdtemp(prefix="queue-bridge-certs-")
    atexit.register(delete_at_exit(folder).execute)
    run("sh", Path(__file__).parent / "config/certificates.sh", folder)
    return Certificates(folder)
