"""RabbitMQ from conda-forge, with the shovel plugin."""

import os

from .base import CONFIG, Broker, free_port, listening
from .fetch import conda
from .process import run, wait_until

VERSION = "4.2.5"


class RabbitMQ(Broker):
    name = "rabbitmq"
    version = VERSION
    ports = ("port", "tls_port")
    _epmd = None

    @classmethod
    def install(cls):
        return conda("rabbitmq-server", cls.version)

    @property
    def url(self):
        return f"amqp://{self.user}:{self.password}@{self.host}:{self.port}/%2F"

    @property
    def tls_url(self):
        """This listener requires a client certificate."""
        return f"amqps://{self.user}:{self.password}@{self.host}:{self.tls_port}/%2F"

    def ctl(self, *args):
        """Run rabbitmqctl and return its output."""
        if self._container:
            return self._container.exec("rabbitmqctl", *args)
        return run(self.home / "lib/rabbitmq/sbin/rabbitmqctl", *args, env=os.environ | self._env)

    def close(self):
        if self._epmd:
            self._epmd.kill()
            self._epmd = None
        super().close()

    def _prepare(self):
        epmd_port = free_port()
        loopback = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
        self._env = {
            "PATH": f"{self.home}/bin:{os.environ['PATH']}",
            "HOME": str(self.folder),  # for the Erlang cookie
            "LC_ALL": "C.UTF-8",
            "ERL_EPMD_ADDRESS": self.host,
            "ERL_EPMD_PORT": str(epmd_port),
            "RABBITMQ_NODENAME": f"rabbit{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": loopback,
            "RABBITMQ_CTL_ERL_ARGS": loopback,
            "RABBITMQ_CONFIG_FILE": str(CONFIG / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_LOGS": "-",
        }
        (self.folder / "plugins").write_text((CONFIG / "rabbitmq.plugins").read_text())
        # Erlang would start a port mapper that stays for ever, unless it finds one running.
        self._epmd = self._spawn(self.home / "bin/epmd", env=self._env)
        wait_until(lambda: listening(epmd_port), "epmd to start")

    def _launch(self):
        return self._spawn(self.home / "lib/rabbitmq/sbin/rabbitmq-server", env=self._env)

    def _ready(self):
        # The listeners open a little before the boot is over, and SIGTERM in that gap crashes the node.
        try:
            self.ctl("await_startup")
        except RuntimeError:
            return False
        return True


def release(version):
    """The class of a broker of another version. Compose has only the usual one, so it always runs as a process."""
    return type("RabbitMQ", (RabbitMQ,), {"version": version, "has_container": False})


RabbitMQ3 = release("3.13.7")
