"""The STOMP transport and a real JMS client."""

import copy
from contextlib import suppress
from datetime import UTC, datetime

import pytest

from bridge.errors import Down
from bridge.message import Message, Origin, to_millis
from bridge.transports.activemq.connection import ConnectionHolder
from bridge.transports.activemq.frames import StompError
from tests.support import eventually, make_queue, reading
from tests.transports.test_activemq import CONTEXT, broker, consume, drain, numbered, post  # noqa: F401

UNTRUSTED = {"kind": "object", "body": ["a java.util.ArrayList"]}  # the broker hangs up if asked to show it
TRUSTED = {"kind": "object", "body": "a java.lang.String"}
STREAM = {"kind": "stream", "body": "content"}
EMPTY = {"kind": "empty", "properties": {"n": 1}}
MAP = {"kind": "map", "body": {"s": "a<\\1;\1\r\né", "n": 1999, "x": 1.5, "yes": True, "raw": b"\0", "no": None}}
MAP_JSON = MAP["body"] | {"raw": {"$bytes": "AA=="}}


@pytest.fixture
def jms(activemq, broker):  # noqa: F811
    """Classic's client, which Artemis understands too."""
    client = copy.copy(activemq)
    if broker is not activemq:
        client.openwire_port = broker.port
    return client


def text(body, **properties):
    return {"kind": "text", "body": body, "properties": properties}


def bodies(deliveries):
    return [delivery.message.body for delivery in deliveries]


def test_from_jms_and_back(broker, jms, name):  # noqa: F811
    fields = {"correlation_id": "c:1", "type": "order", "reply_to": "answers", "priority": 7}
    properties = {"uneChaine": "C:\\new\né日本", "unEntier": 1999, "transaction": "T1"}
    sent = [
        {"kind": "bytes", "body": bytes(range(256)), "properties": properties, **fields},
        text("é😀"),
        text("a\0b"),
    ]
    ids = jms.jms_send(name, sent)
    first, *others = messages = [delivery.message for delivery in drain(make_queue(broker.url, name))]
    assert first.parameters == properties | {"unEntier": "1999"}
    assert (first.body, first.is_text) == (bytes(range(256)), False)
    assert (first.correlation_id, first.type, first.priority) == ("c:1", "order", 7)
    assert [(message.text(), message.is_text) for message in others] == [("é😀", True), ("a\0b", True)]
    if broker.name == "activemq":
        assert (first.origin, first.reply_to) == (Origin("Q", ids[0], f"/queue/{name}"), "/queue/answers")

    expiry = datetime(2200, 1, 1, tzinfo=UTC)
    post(make_queue(broker.url, name), [first.replace(group="g", expires_at=expiry), *messages[1:], Message("")])
    first, *others = jms.jms_receive(name, 4)
    assert (first["kind"], first["body"], first["persistent"]) == ("bytes", bytes(range(256)), True)
    assert (first["correlation_id"], first["priority"], first["group"]) == ("c:1", 7, "g")
    assert first["expiration"] == to_millis(expiry)
    assert {"unEntier": "1999", "OriginalQueueName": "Q"}.items() <= first["properties"].items()
    if broker.name == "activemq":
        assert (first["type"], first["reply_to"]) == ("order", "answers")
    assert [(each["kind"], each["body"] or "") for each in others] == [
        ("text", "é😀"),
        ("bytes", b"a\0b"),
        ("text", ""),
    ]


def test_a_false_length_swallows_nothing(activemq, name):
    target = make_queue(activemq.url, name)
    post(target, numbered(1500))  # enough to bring on cumulative acks
    claims = [1, 300, 2000, "none", 10**6]
    activemq.jms_send(name, [text(f"text {claim}", **{"content-length": claim}) for claim in claims])
    found = [(each.message.text(), each.message.parameters) for each in drain(target)[1500:]]
    assert found == [(f"text {claim}", {"content-length": str(claim)}) for claim in claims]


def test_what_stomp_cannot_show_stays_and_holds_up_nothing(activemq, name):
    """The held messages keep no order among themselves: Classic puts what comes back behind what came back before."""
    target = make_queue(activemq.url, name)
    post(target, numbered(1500))
    messages = [text("a"), UNTRUSTED, MAP, TRUSTED, EMPTY, *[STREAM] * 450, UNTRUSTED, text("b")]
    ids = activemq.jms_send(name, messages)
    with reading(source := target.source(CONTEXT)):
        consume(source, 1500)
        source.set_prefetch(2)
        first, as_json, last = (delivery.message for delivery in consume(source))
        held = source.held()
    assert (first.body, last.body) == (b"a", b"b")
    assert (as_json.json(), as_json.content_type, as_json.parameters) == (MAP_JSON, "application/json", {})
    assert len(held) == 454 and sum("ObjectMessage" in line for line in held) == 3
    for _ in range(7):  # a Java consumer gives up on a message after six redeliveries
        with reading(source):
            eventually(lambda: source.read(1, 1) or source.held())
    assert "ObjectMessage" in next(target.peek(CONTEXT)).extras["stomp.held"]
    kept = activemq.jms_receive(name, 454)
    assert sorted(each["id"] for each in kept) == sorted({*ids} - {ids[0], ids[2], ids[-1]})
    sent = dict(zip(ids, messages, strict=True))
    assert all(each["body"] == sent[each["id"]].get("body") for each in kept)


def test_empty_messages_flow_on_request_but_never_an_object(activemq, name):
    mangled = {"kind": "map", "body": {"s": "😀"}}
    activemq.jms_send(name, [UNTRUSTED, EMPTY, text(""), TRUSTED, mangled, {"kind": "bytes"}])
    with reading(source := make_queue(activemq.url, name, empty_messages="deliver").source(CONTEXT)):
        taken = consume(source)
        assert len(source.held()) == 3
    assert bodies(taken) == [b"", b"", b""] and taken[0].message.parameters == {"n": "1"}


def test_a_durable_subscription_shows_maps_and_gets_past_an_object(activemq, name):
    target = make_queue(activemq.url, "", topic=name, subscription="erp")
    source = target.source(CONTEXT)
    with reading(source):
        activemq.jms_send(f"/topic/{name}", [text("a"), MAP, STREAM, text("b")])
        first, as_json, last = (delivery.message for delivery in consume(source))
        assert (first.body, as_json.json(), last.body, last.parameters) == (b"a", MAP_JSON, b"b", {})
        assert len(source.held()) == 1
    activemq.jms_send(f"/topic/{name}", [UNTRUSTED, text("c")])
    with reading(source), pytest.raises(Down):
        consume(source)

    def is_released():
        """The broker hangs up first, and frees the client id a moment later."""
        holder = ConnectionHolder(target, CONTEXT, "consume")
        with suppress(StompError):
            holder.connect()
            holder.release()
            return True

    eventually(is_released)
    with reading(source):
        assert bodies(consume(source)) == [b"c"]
        assert len(source.held()) == 2


def test_artemis_keeps_what_it_cannot_show(activemq, artemis, name):
    client = copy.copy(activemq)
    client.openwire_port = artemis.port
    client.jms_send(name, [UNTRUSTED, MAP, STREAM, *[EMPTY] * 20, text("a")])
    with reading(source := make_queue(artemis.url, name).source(CONTEXT)):
        source.set_prefetch(2)
        assert bodies(consume(source)) == [b"a"]
        assert len(source.held()) == 23
    for _ in range(12):  # Artemis gives up on a message after ten deliveries
        with reading(source):
            eventually(lambda: source.read(10, 10**6) or source.held())
    assert [each["kind"] for each in client.jms_receive(name, 23)] == ["object", "map", "stream", *["empty"] * 20]
