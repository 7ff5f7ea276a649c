"""Artemis shows some StreamMessages as text, and the frame does not say so."""

import copy
import random
import signal
import socket
from contextlib import closing

import pytest

from bridge.errors import Down, Unavailable
from bridge.transports.activemq.artemis import QueueCounters, TextVerifier
from bridge.transports.activemq.frames import Frame
from tests.brokers import Missing, Proxy
from tests.support import eventually, make_queue, reading
from tests.transports.test_activemq import CONTEXT, consume

TEXTS = ["OK", "?", "8=FIX.4.2\x019=65\x01", "订单已发货", "é😀", b"like bytes".decode("utf-16-le")]
STREAMS = [
    [b"order 1999: three boxes", "more"],
    [random.Random(1).randbytes(64)],
    [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"],
    [2, "more"],
    [6, 7, 8],
    LIKE_TEXT := ["no guess can tell".encode("utf-16-le"), "more"],
]


@pytest.fixture
def jms(activemq, artemis):
    client = copy.copy(activemq)
    client.openwire_port = artemis.port
    return client


def test_a_stream_that_shows_as_text_stays_and_all_text_flows(artemis, jms, name):
    streams = [{"kind": "stream", "body": body, "properties": {"type": 3}} for body in STREAMS]
    jms.jms_send(name, [{"body": TEXTS[0]}, *streams, *({"body": text} for text in TEXTS[1:])])
    with reading(source := make_queue(artemis.url, name, empty_messages="deliver").source(CONTEXT)):
        source.set_prefetch(2)
        assert [delivery.message.text() for delivery in consume(source)] == TEXTS
        held = source.held()
    assert len(held) == len(STREAMS) and all("a JMS StreamMessage, which" in line for line in held)
    assert [each["body"] for each in jms.jms_receive(name, len(STREAMS))] == [body[0] for body in STREAMS]


def test_a_login_that_may_not_manage_reads_jms_text_only_on_the_users_word(artemis, jms, name, site):
    try:
        url = artemis.plain_url
    except Missing as reason:
        pytest.skip(str(reason))
    jms.jms_send(name, [{"body": text} for text in TEXTS])
    config = f'[queues.OUT]\n[rules.copy]\nfrom = "IN"\nto = "OUT"\n[queues.IN]\nurl = "{url}"\nname = "{name}"\n'
    site.configure(config)
    instance = site.start()
    reason = site.until("copy", state="outage")["reason"]
    assert "manage permission" in reason and "verify_text = false" in reason and not site.peek("OUT")
    site.configure(config + "verify_text = false")
    instance.signal(signal.SIGHUP)
    site.until("copy", delivered=len(TEXTS))
    assert [message.text() for message in site.peek("OUT")] == TEXTS


def test_nothing_is_guessed_while_the_broker_cannot_be_asked(artemis, jms, name):
    jms.jms_send(name, [{"kind": "stream", "body": LIKE_TEXT}, {"body": "text"}])
    source = make_queue(artemis.url, name).source(CONTEXT)
    with Proxy(artemis.port) as proxy, socket.socket() as closed:
        closed.bind((proxy.host, 0))
        behind_proxy = make_queue(artemis.url.replace(str(artemis.port), str(proxy.port)), name)
        counters = QueueCounters(behind_proxy, CONTEXT, None)
        counters.queue = name
        proxy.target = closed.getsockname()[1]
        with reading(source), closing(counters):
            source._subscriber._verifier = TextVerifier(behind_proxy, counters)
            with pytest.raises(Unavailable, match="cannot ask Artemis") as raised:
                eventually(lambda: source.read(10, 10**6))
            assert not isinstance(raised.value, Down) and "permission" not in str(raised.value)
            proxy.target = artemis.port
            assert [delivery.message.text() for delivery in consume(source)] == ["text"]


def test_an_amqp_message_names_its_type_in_the_frame(artemis, name):
    """The headers are those that Qpid JMS gave a text and a stream."""
    frames = [
        Frame("MESSAGE", {"message-id": f"84,{number}", "JMS_AMQP_ORIGINAL_ENCODING": encoding}, b"text", 0)
        for number, encoding in ((71, "5"), (73, "3"))
    ]
    queue = make_queue(artemis.url, name)
    assert list(TextVerifier(queue, QueueCounters(queue, CONTEXT, None)).unreadable(frames)) == ["73"]
