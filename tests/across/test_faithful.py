"""Things that bridges are known to mangle."""

import json

import pytest

from bridge.common import values
from tests.across.places import rule
from tests.clients import Plain, RabbitMQClient
from tests.support import eventually

OURS = {"bridge_meta", "OriginalUniqueID", "OriginalQueueName"}


def chain(at, name, *kinds):
    """Rules from the queue `name` on the first transport, through the others, to `name`.end on the last."""
    names = [name, *(f"{name}.{number}" for number in range(1, len(kinds) - 1)), f"{name}.end"]
    tables = [at(kind).table(queue) for kind, queue in zip(kinds, names, strict=True)]
    return "".join(rule(f"{name}_{hop}", tables[hop], to=tables[hop + 1]) for hop in range(len(kinds) - 1))


@pytest.mark.parametrize("kind", ["activemq", "artemis"])
def test_reserved_characters_in_stomp_headers_survive_a_retry(site, at, name, kind):
    broker = at(kind)
    headers = {"colons": "ID:a:1", "path": "C:\\new\\conf", "wide": "é日本", "lines": "one\ninjected:yes\r\n"}
    site.write("steps.py", "def once(message):\n    assert message.attempt > 1\n    return message\n")
    keys = {"steps": [{"python": "steps:once"}], "retry": {"delay": "10ms"}}
    site.configure(rule("copy", broker.table(name), to=broker.table(name + "out"), **keys))
    broker.client.send(name, [Plain("text", headers)])
    broker.client.send(name + "bare", [Plain("text")])
    assert "will retry" in site.drain().stderr

    (copy,), (bare,) = (broker.client.receive(name + suffix, 1) for suffix in ("out", "bare"))
    added = copy.headers.keys() - bare.headers.keys() - OURS - {"receipt"}  # Artemis keeps a producer's `receipt`
    assert {key: copy.headers[key] for key in added} == headers


def test_text_and_bytes_keep_their_jms_kind_through_sql(site, at, activemq, name):
    sent = [{"kind": "text", "body": "é text"}, {"kind": "bytes", "body": b"plain"}, {"kind": "bytes", "body": b"a\0b"}]
    activemq.jms_send(name, sent)
    site.configure(chain(at, name, "activemq", "postgresql", "activemq"))
    site.drain()
    assert [{"kind": m["kind"], "body": m["body"]} for m in activemq.jms_receive(f"{name}.end", 3)] == sent


def test_x_death_goes_to_kafka_and_back(site, at, rabbitmq, name):
    dying = {"x-message-ttl": 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": name}
    rabbit = at("rabbitmq").client
    with rabbit.channel(name) as channel:
        RabbitMQClient(rabbitmq.url, dying).send(name + "dying", [b"body"])
        eventually(lambda: channel.queue_declare(name, passive=True).method.message_count)
        (death,) = channel.basic_get(name)[1].headers["x-death"]
    site.configure(chain(at, name, "rabbitmq", "kafka", "rabbitmq"))
    site.drain()

    (record,), (copy,) = at("kafka").client.receive(f"{name}.1", 1), rabbit.receive(f"{name}.end", 1)
    tagged = [death | {"time": {"$datetime": death["time"].isoformat()}}]
    assert copy.body == b"body" and death["reason"] == "expired"
    assert json.loads(record.headers["x-death"]) == tagged
    assert json.loads(copy.headers["bridge_meta"])["hidden"]["x-death"] == tagged
    assert values.untag(tagged) == [death]


def test_no_amqp_property_is_overwritten_and_similar_names_stay_apart(site, at, name):
    properties = {
        **{"content_type": "application/xml", "content_encoding": "gzip", "correlation_id": "c-1", "type": "order"},
        **{"reply_to": "answers", "priority": 7, "timestamp": 1_700_000_000, "message_id": "m-1", "app_id": "shop"},
    }
    headers = {"a_b": 1, "a-b": "2", "yes": True, "nested": {"list": [1, "two", {"three": 3}]}}
    rabbit = at("rabbitmq").client
    rabbit.send(name, [Plain(b"\x1f\x8b", headers, properties)])
    site.configure(chain(at, name, "rabbitmq", "activemq", "artemis", "kafka", "sqlite", "rabbitmq"))
    site.drain()

    (copy,) = rabbit.receive(f"{name}.end", 1)
    assert (copy.body, copy.properties) == (b"\x1f\x8b", properties | {"delivery_mode": 2})
    assert json.dumps({key: copy.headers[key] for key in copy.headers.keys() - OURS}, sort_keys=True) == json.dumps(
        headers, sort_keys=True
    )


def test_empty_null_and_absent_stay_different_through_sql(site, at, name):
    rabbit, kafka, tables = at("rabbitmq").client, at("kafka").client, [{}, {"h": ""}, {"h": None}]
    rabbit.send(name + "r", [Plain(b"x", headers) for headers in tables])
    kafka.send(name + "k", [Plain(None, {"h": None}, {"key": b""}), Plain(b"", {"h": b""})])
    site.configure(
        chain(at, name + "r", "rabbitmq", "postgresql", "sqlite", "rabbitmq")
        + chain(at, name + "k", "kafka", "postgresql", "sqlite", "kafka")
    )
    site.drain()

    copies = rabbit.receive(f"{name}r.end", 3)
    assert [{key: copy.headers[key] for key in copy.headers.keys() - OURS} for copy in copies] == tables
    records = kafka.receive(f"{name}k.end", 2)
    assert [(r.body, r.headers["h"], r.properties["key"]) for r in records] == [(None, None, b""), (b"", b"", None)]
