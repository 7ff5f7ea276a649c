"""Apache Kafka, through confluent-kafka."""

from bridge.transports.kafka.settings import KafkaQueue

__all__ = ["KafkaQueue"]
