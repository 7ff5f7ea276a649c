"""Messages go RabbitMQ > ActiveMQ > Kafka > database > RabbitMQ through a running daemon."""

import time
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bridge import Message, Origin
from bridge.testing import exact
from bridge.transports.context import TransportContext
from tests.across.places import rule
from tests.clients import Plain
from tests.support import make_queue, reading
from tests.transports.test_rabbitmq_mapping import messages, texts, values

# Each means something to one of the brokers, or to the bridge.
NAMES = [
    *("destination", "content-length", "receipt", "transaction", "expires", "persistent", "priority", "ack", "type"),
    *("JMSXGroupID", "AMQ_SCHEDULED_DELAY", "_AMQ_DUPL_ID", "transformation", "message-id", "x-death", "CC"),
    *(
        "bridge_id",
        "bridge_meta_1",
        "OriginalQueueName",
        "$bytes",
        "$map",
        "a:b",
        "a\nb",
        " a ",
        "a\\c",
        "\0",
        "😀",
        "",
    ),
]
parameters = st.dictionaries(st.sampled_from(NAMES) | texts, values, max_size=6)
awkward = st.builds(lambda message, table: message.replace(parameters=table, failure=None), messages, parameters)


@pytest.fixture
def ring(site, at, name):
    """Configures the rules, with the given STOMP broker, from START to END."""

    def ring(stomp="activemq"):
        stops = {"START": "rabbitmq", "STOMP": stomp, "KAFKA": "kafka", "SQL": "postgresql", "END": "rabbitmq"}
        site.configure(
            "".join(at(kind).queue(label, name + label) for label, kind in stops.items())
            + "".join(rule(label, label, to=following) for label, following in pairwise(stops))
        )

    return ring


@pytest.mark.parametrize("stomp", ["activemq", "artemis"])
def test_any_message_comes_back_equal(site, ring, rabbitmq, name, stomp):
    ring(stomp)
    site.start()
    end = make_queue(rabbitmq.url, name + "END").source(TransportContext())
    with site.api() as bridge, reading(end) as take:

        @settings(max_examples=30 if stomp == "activemq" else 15)
        @given(st.lists(awkward, min_size=5, max_size=10))
        @example([Message(b"x", dict.fromkeys(NAMES, value)) for value in ("1", 1, None, b"\0", ["a", {"b": 1.5}])])
        @example([Message(bytes(range(256)) * 999, {"long": "é\n" * 999, **{f"p{n}": n for n in range(998)}})])
        @example([Message(bytes(256), {"long": "é\n" * 9000})])
        def check(sent):
            sent = [message.replace(parameters=message.parameters | {"place": at}) for at, message in enumerate(sent)]
            bridge.post_many("START", sent)
            end.ack(taken := take(len(sent)))
            if stomp == "artemis":  # it delivers by priority
                taken.sort(key=lambda delivery: delivery.message.parameters["place"])
            for message, delivery in zip(sent, taken, strict=True):
                origin = message.origin or Origin("START", message.id, name + "START")
                assert exact(delivery.message) == exact(message.replace(origin=origin, hops=message.hops + 4))

        check()


def test_expiry_is_one_moment_however_many_hops_and_waits(site, ring, at, name):
    """Each broker is told the time that is left, and a message that expires on the way is kept as a dead letter."""
    ring()
    rabbit, hour = at("rabbitmq").client, timedelta(hours=1)
    with site.api() as bridge:
        bridge.pause("KAFKA")
        site.start()
        site.until("START", state="idle")
        before = datetime.now(UTC)
        rabbit.send(name + "START", [Plain(b"long", properties={"expiration": "3600000"})])
        site.until("STOMP", delivered=1)
        rabbit.send(name + "START", [Plain(b"short", properties={"expiration": "1500"})])
        long, short = at("kafka").client.receive(name + "KAFKA", 2)
        assert (long.body, short.body) == (b"long", b"short")
        long, short = bridge.peek("KAFKA")
        assert before + hour <= long.expires_at <= datetime.now(UTC) + hour
        time.sleep(max(0, short.expires_at.timestamp() - time.time()))  # the time passing is what is tested
        resumed = datetime.now(UTC)
        bridge.resume("KAFKA")

        (arrived,) = rabbit.receive(name + "END", 1)
        left = timedelta(milliseconds=int(arrived.properties["expiration"]) - 1)
        assert arrived.body == b"long"
        assert long.expires_at - datetime.now(UTC) - timedelta(milliseconds=1) <= left <= long.expires_at - resumed
        site.until("KAFKA", dead=1)
        (dead,) = bridge.dead()
        assert dead.message.body == b"short" and dead.message.failure.error.startswith("expired")


@pytest.mark.parametrize("stomp", ["activemq", "artemis"])
def test_a_jms_expiry_is_the_same_moment_after_kafka(site, at, name, stomp):
    broker, expires = at(stomp), str(int(time.time() * 1000) + 3_600_000)
    site.configure(
        rule("out", broker.table(name), to=at("kafka").table(name))
        + rule("back", at("kafka").table(name), to=broker.table(name + "back"))
    )
    broker.client.send(name, [Plain(b"", {"expires": expires})])
    site.start()
    assert broker.client.receive(name + "back", 1, 30)[0].headers["expires"] == expires
