"""What every test broker has: ports, a data folder and a life cycle."""

import os
import random
import signal
import socket
import tempfile
from pathlib import Path

from . import docker
from .process import Daemon, delete_at_exit, wait_until
from .tls import certificates

CONFIG = Path(__file__).parent / "config"
HOST = "127.0.0.1"

# Below the ephemeral range, or an outgoing connection could take the port of a stopped broker.
_candidates = iter(random.SystemRandom().sample(range(10000, 32000), 22000))


def free_port():
    for port in _candidates:
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
            return port
    raise OSError("no free port")


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


class Broker:
    """Subclasses give `install`, `_launch` and `_ready`, and `_prepare` if the first start needs work."""

    name = None  # its service in docker-compose.yml
    has_container = True
    ports = ("port",)  # attributes that each get a free port
    stop_signal = signal.SIGTERM
    host = HOST
    user = "bridge"
    password = "bridge-secret"

    def __init__(self):
        for port in self.ports:
            setattr(self, port, free_port())
        self.running = False
        self.folder = self._daemon = self._container = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    @property
    def pid(self):
        """The local process, or None in a container or while stopped."""
        return self._daemon.pid if self._daemon and self.running else None

    def start(self):
        """Start and wait until clients can log in. Does nothing if the broker is running."""
        if self.running:
            return self
        if not (self.folder or self._container):
            self._create()
        if self._container:
            self._container.start()
        else:
            self._daemon = self._launch()
        self.running = True
        try:
            wait_until(self._probe, f"{self.name} to start")
        except (TimeoutError, ChildProcessError) as error:
            self.kill()
            raise RuntimeError(f"{error}; its log ends:\n{self.logs()[-4000:]}") from None
        return self

    def stop(self):
        if self.running:
            self.running = False
            if self._container:
                self._container.stop()
            else:
                self._daemon.stop(self.stop_signal)

    def kill(self):
        if self.running:
            self.running = False
            (self._container or self._daemon).kill()

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        """End the broker and delete its data."""
        self.kill()
        if self._container:
            self._container.remove()
        if self.folder:
            self._deletion.execute()
        self.folder = self._daemon = self._container = None

    def logs(self):
        return self._container.logs() if self._container else (self.folder / "output").read_text(errors="replace")

    def _create(self):
        if self.has_container and docker.available():
            self._container = docker.Service(self.name, self._variables())
            return
        self.home = self.install()
        self.folder = Path(tempfile.mkdtemp(prefix=f"queue-bridge-{self.name}-"))
        self._deletion = delete_at_exit(self.folder)
        self._prepare()

    def _prepare(self):
        pass

    def _variables(self):
        """What docker-compose.yml and the files in config/ read from the environment."""
        ports = {f"{self.name}_{port}".upper(): str(getattr(self, port)) for port in self.ports}
        return ports | {"BROKER_HOST": HOST, "BROKER_CERTS": certificates().folder}

    def _spawn(self, *command, env=None, **options):
        env = os.environ | self._variables() | (env or {})
        return Daemon(command, self.folder / "output", cwd=self.folder, env=env, **options)

    def _probe(self):
        if self._daemon and not self._daemon.alive():
            raise ChildProcessError(f"{self.name} exited while starting")
        return listening(self.port) and self._ready()
