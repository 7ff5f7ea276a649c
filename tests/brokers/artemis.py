"""ActiveMQ Artemis from Maven Central, in two versions."""

import shutil
from pathlib import Path

from . import jvm
from .base import CONFIG
from .fetch import Missing, cached, distribution, jars, need
from .process import run
from .stomp_broker import StompBroker

VERSION = "2.40.0"
NEWER = "2.57.0"
JARS = (
    *(f"org.apache.artemis:artemis-{part}:{NEWER}" for part in ("server", "stomp-protocol")),
    "org.slf4j:slf4j-simple:2.0.17",
)
SOURCE = Path(__file__).parent / "java/artemis/Embedded.java"


class _AnyArtemis(StompBroker):
    def core_send(self, folder, messages, options=""):
        """Sends each (queue, body) through Artemis's own JMS client; a str is a TextMessage. `folder` holds files."""
        libraries, source = f"{Artemis.install()}/lib/*", SOURCE.with_name("CoreSend.java")
        classes = cached(
            "artemis-client",
            [VERSION, source.read_text()],
            lambda target: run(need("javac"), "--release", "17", "-cp", libraries, "-d", target, source),
        )
        arguments = [f"tcp://{self.host}:{self.port}{options}", self.user, self.password]
        for number, (queue, body) in enumerate(messages):
            is_text, file = isinstance(body, str), folder / f"message{number}"
            file.write_bytes(body.encode() if is_text else body)
            arguments += queue, "text" if is_text else "bytes", file
        run(jvm.java(), *jvm.TOOL, "-cp", f"{classes}:{libraries}", "CoreSend", *arguments)


class Artemis(_AnyArtemis):
    """From its archive, as `artemis create` sets it up."""

    name = "artemis"
    version = VERSION

    @property
    def plain_url(self):
        """With a login that may not manage."""
        if self._container:
            raise Missing("the container has one login")
        return super().plain_url

    @classmethod
    def install(cls):
        jvm.java()
        return distribution("artemis", f"org.apache.activemq:apache-artemis:{cls.version}")

    def _prepare(self):
        run(
            *(self.home / "bin/artemis", "create", self.folder, "--silent", "--nio", "--no-web", "--no-autotune"),
            *("--user", self.user, "--password", self.password, "--require-login"),
            # The default acceptor speaks STOMP too; the others would take fixed ports.
            *("--host", self.host, "--default-port", self.port),
            *(f"--no-{protocol}-acceptor" for protocol in ("amqp", "hornetq", "mqtt", "stomp")),
        )
        shutil.copy(CONFIG / "artemis.properties", self.folder / "etc/broker.properties")
        for file, value in ("users", self.password), ("roles", None):
            with (self.folder / f"etc/artemis-{file}.properties").open("a") as lines:
                lines.writelines(f"\n{login} = {value or login}\n" for login in ("plain", "reader"))

    def _launch(self):
        env = {"JAVACMD": jvm.java(), "JAVA_ARGS": " ".join([*jvm.SERVER, "-Dlog4j2.disableJmx=true"])}
        return self._spawn(self.folder / "bin/artemis", "run", env=env)


class OlderArtemis(Artemis):
    """The oldest release that the bridge is tested with."""

    version = "2.33.0"
    has_container = False


class NewerArtemis(_AnyArtemis):
    """Does not mislay messages. It is assembled from its jars, and speaks neither OpenWire nor TLS."""

    name = "artemis"
    ports = ("port",)
    has_container = False

    @classmethod
    def install(cls):
        """Return the class path."""
        jvm.java()
        libraries = jars("artemis-jars", *JARS) / "*"

        def build(folder):
            run(need("javac"), "--release", "17", "-cp", libraries, "-d", folder, SOURCE)

        return f"{cached('artemis-classes', [JARS, SOURCE.read_text()], build)}:{libraries}"

    def _launch(self):
        address = f"tcp://{self.host}:{self.port}"
        flags = *jvm.SERVER, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"  # at info, it audits every message
        return self._spawn(jvm.java(), *flags, "-cp", self.home, "Embedded", address, self.user, self.password)
