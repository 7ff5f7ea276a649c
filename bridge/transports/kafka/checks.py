"""For `check --connect`: the rights that a rule needs, and the settings by which a topic may lose records."""

from collections.abc import Mapping

from confluent_kafka import KafkaError, KafkaException, TopicPartition

from bridge.common.display import span
from bridge.errors import Down
from bridge.transports.context import TransportContext
from bridge.transports.kafka.client import code
from bridge.transports.kafka.cluster import NO_TOPIC, TopicInfo, connected
from bridge.transports.kafka.locator import require_topic_id
from bridge.transports.kafka.settings import KafkaSettings

_NO_PARTITION = 2**31 - 2
_DAY = 86_400


def check_source(queue: KafkaSettings, context: TransportContext) -> list[str]:
    with connected(queue, context) as cluster:
        topic = cluster.topic(queue.name)
        require_topic_id(queue, topic)
        try:
            # Kafka checks the rights to read before it finds that there is no such partition, so nothing is committed.
            cluster.group(queue).commit([TopicPartition(queue.name, _NO_PARTITION, 0)])
        except KafkaException as error:
            if code(error) == KafkaError.GROUP_AUTHORIZATION_FAILED:
                raise Down(f"{queue.key}: this user needs the right Read on the group {queue.group}") from None
            if code(error) == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                raise Down(f"{queue.key}: this user needs the right Read on the topic {queue.name}") from None
            if code(error) not in NO_TOPIC:
                raise
        if topic is None:  # the rule waits for it, and loses nothing
            return []
        return risks(queue.name, topic, cluster.topic_settings(queue.name), cluster.brokers(queue.name))


def check_destination(queue: KafkaSettings, context: TransportContext) -> list[str]:
    with connected(queue, context) as cluster:
        if (topic := cluster.topic(queue.name, rights=True)) is None:
            if cluster.broker_settings(queue.name).get("auto.create.topics.enable") == "false":
                raise Down(f"{queue.key}: topic {queue.name} does not exist, and the brokers do not create topics")
            return [f"topic {queue.name} does not exist, so the brokers must create it, with their default settings"]
        if topic.rights is not None and "WRITE" not in topic.rights:
            raise Down(f"{queue.key}: this user needs the right Write on the topic {queue.name}")
        return risks(queue.name, topic, cluster.topic_settings(queue.name), cluster.brokers(queue.name))


def risks(name: str, topic: TopicInfo, settings: Mapping[str, str], brokers: list[int]) -> list[str]:
    """One line for each way in which the topic may lose a record that it has confirmed."""
    found = []
    if topic.replicas == 1 and len(brokers) > 1:
        found.append(f"has one replica in a cluster of {len(brokers)} brokers, so one failed disk loses its records")
    if not settings:
        found.append("does not show its settings to this user, so they were not checked; that needs DescribeConfigs")
    if topic.replicas > 1 and settings.get("min.insync.replicas") == "1":
        found.append(
            f"has min.insync.replicas = 1 with {topic.replicas} replicas, so it may confirm what only one broker has"
        )
    if topic.replicas > 1 and settings.get("unclean.leader.election.enable") == "true":
        found.append("has unclean.leader.election.enable = true, so a new leader may lack confirmed records")
    policy = settings.get("cleanup.policy", "")
    if "compact" in policy:
        found.append("is compacted, so a record is discarded once a later one has its key, read or not")
    if "delete" in policy and (size := int(settings.get("retention.bytes", -1))) >= 0:
        found.append(f"has retention.bytes = {size}, so a full partition discards its oldest records, read or not")
    if "delete" in policy and 0 <= (seconds := int(settings.get("retention.ms", -1)) / 1000) < _DAY:
        found.append(f"discards records after {span(seconds)} (retention.ms), read or not")
    return [f"topic {name} {risk}" for risk in found]
