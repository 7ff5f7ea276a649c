"""The rules of the campaign and the soak."""

from tests.chaos.ledger import Flow

BROKERS = ("activemq", "artemis", "rabbitmq", "kafka")

# An ordered rule settles one message of a group at a time, so it gets fewer.
STEADY_FLOWS = [
    *(Flow(source, "postgres", weight=40) for source in (*BROKERS, "postgres")),
    *(Flow("postgres", destination, weight=25) for destination in BROKERS),
    *(Flow(BROKERS[at - 1], destination, weight=25) for at, destination in enumerate(BROKERS)),
    Flow("rabbitmq", "task", weight=4),
    Flow("activemq", "task", "failover"),
    Flow("kafka", "task", "keyed", 2),
    Flow("artemis", "postgres", "failover"),
    Flow("kafka", "postgres", "failover"),
    Flow("postgres", "rabbitmq", "failover"),
    Flow("postgres", "activemq", "failover"),
    Flow("postgres", "artemis", "keyed", 2),
    Flow("activemq", "postgres", "keyed", 2),
    Flow("rabbitmq", "kafka", "keyed", 2),
]

# The campaign adds those that have bad messages, new subscriptions or resets. The soak leaves them out.
FLOWS = [
    *STEADY_FLOWS,
    Flow("activemq", "http"),
    Flow("rabbitmq", "http"),
    Flow("postgres", "http"),
    Flow("postgres", "http", "keyed"),
    Flow("postgres", "topic", weight=2),
    Flow("kafka", "postgres", is_reset=True),
    Flow("kafka", "task", is_reset=True),
    Flow("kafka", "task", "keyed", is_reset=True),
]
