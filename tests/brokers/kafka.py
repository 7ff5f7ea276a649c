"""A single Apache Kafka node in KRaft mode, from its jars on Maven Central."""

from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    NewTopic,
    OffsetSpec,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)

from . import jvm
from .base import CONFIG, Broker, free_port
from .fetch import jars
from .process import Daemon, run, wait_until
from .proxy import Proxy
from .tls import certificates

VERSION = "4.4.0"
JARS = (
    f"org.apache.kafka:kafka_2.13:{VERSION}",
    f"org.apache.kafka:kafka-tools:{VERSION}",
    "org.slf4j:slf4j-simple:1.7.36",
)
CLUSTER_ID = "cXVldWUtYnJpZGdlLXRlcw"


class Kafka(Broker):
    name = "kafka"
    ports = ("port", "tls_port", "sasl_port")

    @classmethod
    def install(cls):
        jvm.java()
        return jars("kafka", *JARS)

    @property
    def bootstrap(self):
        return f"{self.host}:{self.port}"

    @property
    def url(self):
        return f"kafka://{self.bootstrap}"

    def create_topic(self, name, partitions=1, config=None):
        """Create a topic and wait until every partition has a leader."""
        admin = self._admin()
        settings = {key: str(value) for key, value in (config or {}).items()}
        admin.create_topics([NewTopic(name, partitions, 1, config=settings)])[name].result(30)

        def led():
            topic = admin.list_topics(timeout=10).topics.get(name)
            return topic and sum(partition.leader >= 0 for partition in topic.partitions.values()) == partitions

        def served():  # a leader is named a moment before it answers
            asked = admin.list_offsets({TopicPartition(name, n): OffsetSpec.latest() for n in range(partitions)})
            return not any(future.exception(30) for future in asked.values())

        wait_until(lambda: led() and served(), f"leaders for {name}")

    def java(self, main_class, *args, stdin=None):
        """Run one of Kafka's tools, such as org.apache.kafka.tools.ConsoleProducer, and return its output."""
        if self._container:
            return self._container.exec("/opt/kafka/bin/kafka-run-class.sh", main_class, *args, stdin=stdin)
        quiet = "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"
        return run(jvm.java(), *jvm.TOOL, quiet, "-cp", self.home / "*", main_class, *args, stdin=stdin)

    def _admin(self):
        return AdminClient({"bootstrap.servers": self.bootstrap, "log_level": 0})

    def _prepare(self):
        controller = f"{self.host}:{free_port()}"
        listeners = f"PLAIN://{self.bootstrap},TLS://{self.host}:{self.tls_port},SASL://{self.host}:{self.sasl_port}"
        config = self.folder / "server.properties"
        config.write_text(
            (CONFIG / "kafka.properties").read_text().replace("=/certs/", f"={certificates().folder}/")
            + f"listeners={listeners},CONTROLLER://{controller}\n"
            + f"advertised.listeners={listeners}\n"
            + f"controller.quorum.voters=1@{controller}\n"
            + f"log.dirs={self.folder}/data\n"
        )
        self.java("kafka.tools.StorageTool", "format", "--cluster-id", CLUSTER_ID, "--config", config)

    def _launch(self):
        return self._spawn(jvm.java(), *jvm.SERVER, "-cp", self.home / "*", "kafka.Kafka", "server.properties")

    def _ready(self):
        # SCRAM users live in the cluster's metadata, not in its configuration, so they are added here.
        admin = self._admin()
        try:
            if not admin.list_topics(timeout=5).brokers:
                return False
            users = admin.describe_user_scram_credentials().result()
            known = [info.mechanism for info in users[self.user].scram_credential_infos] if users else []
            for mechanism in ScramMechanism.SCRAM_SHA_256, ScramMechanism.SCRAM_SHA_512:
                if mechanism not in known:
                    info = ScramCredentialInfo(mechanism, 4096)
                    change = UserScramCredentialUpsertion(self.user, info, self.password.encode())
                    admin.alter_user_scram_credentials([change])[self.user].result()
                    return False
        except KafkaException:
            return False
        return True


class OldKafka(Kafka):
    """A release from before KRaft was fit for use, with the ZooKeeper that comes among its jars."""

    has_container = False
    ports = ("port", "zookeeper_port")

    def __init__(self, version):
        super().__init__()
        self.version = version
        self._zookeeper = None

    def install(self):
        jvm.java()
        return jars("kafka", f"org.apache.kafka:kafka_2.13:{self.version}", "org.slf4j:slf4j-simple:1.7.36")

    def close(self):
        if self._zookeeper:
            self._zookeeper.kill()
        super().close()

    def _prepare(self):
        (self.folder / "zookeeper.properties").write_text(
            f"dataDir={self.folder}/zookeeper\nclientPortAddress={self.host}\nclientPort={self.zookeeper_port}\n"
            "admin.enableServer=false\n"
        )
        (self.folder / "server.properties").write_text(
            f"listeners=PLAINTEXT://{self.bootstrap}\nlog.dirs={self.folder}/data\n"
            f"zookeeper.connect={self.host}:{self.zookeeper_port}\nzookeeper.connection.timeout.ms=60000\n"
            "offsets.topic.num.partitions=2\noffsets.topic.replication.factor=1\n"
            "transaction.state.log.num.partitions=2\ntransaction.state.log.replication.factor=1\n"
            "transaction.state.log.min.isr=1\ngroup.initial.rebalance.delay.ms=0\n"
        )
        main = "org.apache.zookeeper.server.ZooKeeperServerMain"
        command = [jvm.java(), *jvm.TOOL, "-cp", self.home / "*", main, "zookeeper.properties"]
        self._zookeeper = Daemon(command, self.folder / "zookeeper-output", cwd=self.folder)

    def _ready(self):
        try:
            return bool(self._admin().list_topics(timeout=5).brokers)
        except KafkaException:
            return False


class ProxiedKafka(Kafka):
    """Has one more listener, which gives out the proxy's port as its own. Clients would bypass the proxy otherwise."""

    def __enter__(self):
        self._behind = free_port()
        self._proxy = Proxy(self._behind).__enter__()
        return super().__enter__()

    def __exit__(self, *_):
        self.close()
        self._proxy.__exit__()

    def _prepare(self):  # not called for a container, which so has no `proxy`
        super()._prepare()
        self.proxy, path = self._proxy, self.folder / "server.properties"
        text = path.read_text().replace("protocol.map=", "protocol.map=FAR:PLAINTEXT,")
        text = text.replace("\nlisteners=", f"\nlisteners=FAR://{self.host}:{self._behind},")
        path.write_text(text.replace(".listeners=", f".listeners=FAR://{self.host}:{self.proxy.port},"))
