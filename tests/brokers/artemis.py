"""ActiveMQ Artemis from its archive on Maven Central, as `artemis create` sets it up."""

import shutil

from . import jvm
from .base import CONFIG
from .fetch import Missing, distribution
from .process import run
from .stomp_broker import StompBroker

VERSION = "2.40.0"


class Artemis(StompBroker):
    name = "artemis"

    @property
    def plain_url(self):
        """With a login that may not manage."""
        if self._container:
            raise Missing("the container has one login")
        return self.url.replace(f"//{self.user}:", "//plain:")

    @classmethod
    def install(cls):
        jvm.java()
        return distribution("artemis", f"org.apache.activemq:apache-artemis:{VERSION}")

    def _prepare(self):
        run(
            *(self.home / "bin/artemis", "create", self.folder, "--silent", "--nio", "--no-web", "--no-autotune"),
            *("--user", self.user, "--password", self.password, "--require-login"),
            # The default acceptor speaks STOMP too; the others would take fixed ports.
            *("--host", self.host, "--default-port", self.port),
            *(f"--no-{protocol}-acceptor" for protocol in ("amqp", "hornetq", "mqtt", "stomp")),
        )
        shutil.copy(CONFIG / "artemis.properties", self.folder / "etc/broker.properties")
        for file, line in ("users", f"plain = {self.password}"), ("roles", "plain = plain"):
            with (self.folder / f"etc/artemis-{file}.properties").open("a") as lines:
                lines.write(f"\n{line}\n")

    def _launch(self):
        env = {"JAVACMD": jvm.java(), "JAVA_ARGS": " ".join([*jvm.SERVER, "-Dlog4j2.disableJmx=true"])}
        return self._spawn(self.folder / "bin/artemis", "run", env=env)
