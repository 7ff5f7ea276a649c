"""ActiveMQ Classic, assembled from its jars on Maven Central, and a real JMS client for it."""

import base64
import json
from pathlib import Path

from . import jvm
from .base import CONFIG
from .fetch import cached, jars, need
from .process import run
from .stomp_broker import StompBroker

VERSION = "6.3.1"
MODULES = ("broker", "jaas", "kahadb-store", "spring", "stomp")
# For STOMP's `transformation` header; the distribution has these two in lib/optional.
TRANSFORMERS = ("com.thoughtworks.xstream:xstream:1.4.21", "org.codehaus.jettison:jettison:1.5.7")
JARS = (
    *(f"org.apache.activemq:activemq-{module}:{VERSION}" for module in MODULES),
    "org.springframework:spring-context:7.0.8",
    *TRANSFORMERS,
    "org.slf4j:slf4j-simple:2.0.17",
)
SOURCES = sorted((Path(__file__).parent / "java").glob("*.java"))


class ActiveMQ(StompBroker):
    name = "activemq"
    ports = ("port", "tls_port", "openwire_port")
    config = "activemq.xml"
    jms_options = ""  # The query of the JMS client's URL.

    @classmethod
    def install(cls):
        """Return the class path."""
        jvm.java()
        libraries = jars("activemq", *JARS) / "*"
        classes = cached(
            "activemq-classes",
            [JARS, *(source.read_text() for source in SOURCES)],
            lambda folder: run(need("javac"), "--release", "17", "-cp", libraries, "-d", folder, *SOURCES),
        )
        return f"{classes}:{libraries}"

    @property
    def openwire_url(self):
        """As a JMS connection factory takes it, so without credentials."""
        return f"tcp://{self.host}:{self.openwire_port}{self.jms_options}"

    def jms_send(self, queue, messages):
        """Send persistent messages and return their JMS ids.

        A message is a dict with any of: `kind` (text, bytes, map, object, stream or empty), `body`, `properties`,
        `correlation_id`, `reply_to` (a queue name), `type`, `group` and `priority`. A stream's body may be a list.
        """
        return self._jms("send", queue, messages)

    def jms_receive(self, queue, count, timeout=10):
        """Take `count` messages, or fewer if none comes for `timeout` seconds.

        They have the keys that `jms_send` takes, and `id`, `persistent` and `expiration`.
        """
        return self._jms("receive", queue, {"count": count, "timeout": int(timeout * 1000)})

    def _jms(self, action, queue, request):
        command = [jvm.java(), *jvm.TOOL, "-cp", ActiveMQ.install(), "Jms", self.openwire_url, self.user, self.password]
        answer = run(*command, action, queue, stdin=json.dumps(request, default=_pack).encode())
        return json.loads(answer, object_hook=_unpack)

    def _launch(self):
        config = f"xbean:{CONFIG}/{self.config}"
        return self._spawn(jvm.java(), *jvm.SERVER, f"-Dactivemq.data={self.folder}", "-cp", self.home, "Serve", config)


class FarActiveMQ(ActiveMQ):
    """The far broker of a network. It connects to the near one's OpenWire port, which may be behind a proxy."""

    ports = ("port",)
    config = "activemq-far.xml"
    has_container = False

    def __init__(self, near_port):
        super().__init__()
        self.near_port = near_port

    def _variables(self):
        return super()._variables() | {"NEAR_URL": f"tcp://{self.host}:{self.near_port}"}


class OlderActiveMQ(ActiveMQ):
    """The oldest release that the bridge is tested with. Its `jms_send` uses the present client."""

    version = "5.16.7"
    has_container = False

    @classmethod
    def install(cls):
        modules = (f"org.apache.activemq:activemq-{module}:{cls.version}" for module in MODULES)
        others = "org.springframework:spring-context:4.3.30.RELEASE", *TRANSFORMERS
        libraries = jars("activemq", *modules, *others)
        return f"{ActiveMQ.install().partition(':')[0]}:{libraries}/*"


def _pack(data):
    return {"$bytes": base64.b64encode(data).decode()}


def _unpack(value):
    return base64.b64decode(value["$bytes"]) if "$bytes" in value else value
