"""What `check --connect` finds out about Kafka, and that no thread of the transport ends unnoticed."""

import pytest
from confluent_kafka.admin import AclBinding, AclOperation, AclPermissionType, AdminClient, ResourcePatternType
from confluent_kafka.admin import ResourceType as Resource

from bridge.contracts import Delivery
from bridge.errors import Unconfirmed
from bridge.message import Message
from bridge.transports.kafka import cluster, committer, destination
from bridge.transports.kafka.checks import risks
from bridge.transports.kafka.cluster import TopicInfo
from tests.brokers import certificates
from tests.support import eventually, make_queue, reading
from tests.transports.test_kafka import CONTEXT, committed, plain, put, raised, writing


def allow_only(kafka, kind, name, operation):
    """Once a resource has an entry, the test user has no other right to it."""
    admin = AdminClient(plain(make_queue(kafka.url, name)))
    entry = AclBinding(
        kind, name, ResourcePatternType.LITERAL, f"User:{kafka.user}", "*", operation, AclPermissionType.ALLOW
    )
    admin.create_acls([entry])[entry].result(30)


def test_check_names_each_missing_right_and_each_setting_that_discards(site, kafka, name):
    for suffix in ("fine", "unreadable", "unwritable", "grouped"):
        kafka.create_topic(f"{name}.{suffix}")
    kafka.create_topic(f"{name}.short", config={"retention.bytes": 1_000_000, "retention.ms": 600_000})
    allow_only(kafka, Resource.TOPIC, f"{name}.unreadable", AclOperation.WRITE)
    allow_only(kafka, Resource.TOPIC, f"{name}.unwritable", AclOperation.READ)
    allow_only(kafka, Resource.GROUP, f"queue-bridge.{name}.grouped", AclOperation.DESCRIBE)
    queues = ("fine", "unreadable", "unwritable", "grouped", "short", "missing")
    site.configure(
        f"""
        [connections.k]
        url = "kafka://{kafka.user}:{kafka.password}@{kafka.host}:{kafka.sasl_port}"
        sasl = {{ mechanism = "PLAIN" }}
        tls = {{ ca_file = "{certificates().ca}" }}
        [rules]
        a = {{ from = "fine", to = "unwritable" }}
        b = {{ from = "unreadable", to = "short" }}
        c = {{ from = "grouped", to = "missing" }}
        [queues]
        """
        + "".join(f'{queue} = {{ connection = "k", name = "{name}.{queue}" }}\n' for queue in queues)
    )
    done = site.cli("check", "--connect", status=1)
    said = done.stdout + done.stderr
    assert f"Read on the topic {name}.unreadable" in said
    assert f"Write on the topic {name}.unwritable" in said
    assert f"Read on the group queue-bridge.{name}.grouped" in said
    assert f"topic {name}.short has retention.bytes = 1000000" in said
    assert f"topic {name}.short discards records after 10m" in said
    assert f"topic {name}.missing does not exist" in said
    assert f"{name}.fine" not in said
    assert committed(make_queue(kafka.url, f"{name}.fine")) == [None]


@pytest.mark.parametrize(
    ("replicas", "settings", "risk"),
    [
        (3, {"min.insync.replicas": "1"}, "min.insync.replicas = 1 with 3 replicas"),
        (3, {"min.insync.replicas": "2", "unclean.leader.election.enable": "true"}, "unclean.leader.election"),
        (1, {"min.insync.replicas": "1"}, "one replica in a cluster of 3"),
        (3, {"cleanup.policy": "compact", "retention.ms": "1"}, "is compacted"),
        (3, {}, "DescribeConfigs"),
    ],
)
def test_settings_of_a_cluster_that_may_lose_confirmed_records(replicas, settings, risk):
    (found,) = risks("t", TopicInfo("id", [0], replicas, None), settings, [1, 2, 3])
    assert risk in found


def broken(*arguments):
    raise RuntimeError("a fault of ours")


def test_a_fault_in_any_thread_is_an_outage_that_names_it(kafka, name, monkeypatch):
    kafka.create_topic(name)
    q = make_queue(kafka.url, name, options={"client.id": name})  # so that it shares no client with another test

    with monkeypatch.context() as patch, writing(q) as (writer, reports):
        patch.setattr(destination._DeliveryReports, "note", broken)
        writer.write([Delivery(Message())])
        assert type(eventually(lambda: reports)[0][1]) is Unconfirmed
        assert "kafka-produce" in raised(writer.check)

    source = q.source(CONTEXT)
    with monkeypatch.context() as patch, reading(source):
        patch.setattr(committer.Committer, "advance", broken)
        assert "kafka-consume: RuntimeError" in eventually(lambda: raised(source.check))

    with reading(source) as take:
        put(q, [b"x"])
        take(1)  # so the watcher alone still asks for the cluster's id
        monkeypatch.setattr(cluster.Cluster, "confirm_id", broken)
        assert "kafka-watch: RuntimeError" in eventually(lambda: raised(source.check))
