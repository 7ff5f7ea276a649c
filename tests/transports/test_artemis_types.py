"""Artemis shows some StreamMessages as text, and the frame does not say so."""

import copy
import random
import socket

import pytest

from bridge.contracts import Down, Unavailable
from bridge.transports.stomp.artemis import Impostors
from bridge.transports.stomp.connection import Link
from bridge.transports.stomp.frames import Broken
from bridge.transports.stomp.garbled import looks_written
from tests.brokers import Missing, Proxy
from tests.support import eventually, make_queue, reading
from tests.transports.test_stomp import consume

WRITTEN = [
    *("OK", "7", "?", '{"name": "Zoë", "icon": "\ue001"}', "8=FIX.4.2\x019=65\x01", "\x0bMSH|^~\\&|A\r\x1c\r"),
    *(
        "你好",
        "订单已发货，请注意查收。",
        "訂單已出貨",
        "ご注文の商品を発送しました",
        "ありがとう",
        "주문이 발송되었습니다",
    ),
    *("Заказ отправлен", "تم شحن الطلب", "आदेश भेजा गया", "จัดส่งแล้ว", "Đã gửi hàng", "Привет 你好 مرحبا", "👍🏽", "é😀"),
]
STREAMS = [
    [b"order 1999: three boxes", "more"],
    [random.Random(1).randbytes(64)],
    [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"],
    [2, "more"],
    [6, 7, 8],
]
LIKE_TEXT = ["no guess can tell".encode("utf-16-le"), "more"]


@pytest.fixture
def jms(activemq, artemis):
    client = copy.copy(activemq)
    client.openwire_port = artemis.port
    return client


@pytest.mark.parametrize("may_manage", [True, False])
def test_a_stream_that_shows_as_text_stays_and_all_text_flows(artemis, jms, name, may_manage):
    try:
        url = artemis.url if may_manage else artemis.plain_url
    except Missing as reason:
        pytest.skip(str(reason))
    streams = [*STREAMS, LIKE_TEXT] if may_manage else STREAMS
    texts = [*WRITTEN, "敨汬\u206f潷汲Ⅴ"] if may_manage else WRITTEN
    sent = [{"kind": "stream", "body": body, "properties": {"type": 3}} for body in streams]
    jms.jms_send(name, [{"body": texts[0]}, *sent, *({"body": text} for text in texts[1:])])
    with reading(source := make_queue(url, name, empty_messages="deliver").source()):
        source.want(2)
        assert [delivery.message.text() for delivery in consume(source)] == texts
        held = source.held()
    assert len(held) == len(streams)
    assert all("StreamMessage" in line and ("manage" in line) != may_manage for line in held)
    assert [each["body"] for each in jms.jms_receive(name, len(streams))] == [body[0] for body in streams]


def test_nothing_is_guessed_while_the_broker_cannot_be_asked(artemis, jms, name):
    jms.jms_send(name, [{"kind": "stream", "body": LIKE_TEXT}, {"body": "text"}])
    source = make_queue(artemis.url, name).source()
    with Proxy(artemis.port) as proxy, socket.socket() as closed:
        closed.bind((proxy.host, 0))
        source._impostors = Impostors(make_queue(artemis.url.replace(str(artemis.port), str(proxy.port)), name))
        proxy.target = closed.getsockname()[1]
        with reading(source):
            with pytest.raises(Unavailable, match="cannot ask for the types") as raised:
                eventually(lambda: source.take(10, 10**6))
            assert not isinstance(raised.value, Down)
            proxy.target = artemis.port
            assert [delivery.message.text() for delivery in consume(source)] == ["text"]


def test_an_amqp_message_names_its_type_in_the_frame(artemis, name):
    """The headers are those that Qpid JMS gave a text and a stream."""
    frames = [
        ("MESSAGE", {"message-id": f"84,{number}", "JMS_AMQP_ORIGINAL_ENCODING": encoding}, b"text", 0)
        for number, encoding in ((71, "5"), (73, "3"))
    ]
    assert list(Impostors(make_queue(artemis.url, name)).among(frames)) == ["73"]


def test_arbitrary_bytes_do_not_pass_for_writing():
    chance = random.Random(1)
    shown = [chance.randbytes(64).decode("utf-16-le", "replace").replace("\ufffd", "?") for _ in range(2000)]
    assert not any(looks_written(text.encode()) for text in shown)


def test_a_broker_with_a_full_disk_is_still_read(artemis, name, monkeypatch):
    """A real one would have to be started for this. It hangs up with these words."""

    def hang_up(*_):
        raise Broken("AMQ229119: Free storage space is at 1.0GB of 10.0GB total.")

    monkeypatch.setattr(Link, "connect", hang_up)
    frames = [
        ("MESSAGE", {"message-id": f"1,{number}", "__AMQ_CID": "c"}, text.encode(), 0)
        for number, text in enumerate(["text", "敨汬\u206f潷汲Ⅴ"])
    ]
    assert list(Impostors(make_queue(artemis.url, name)).among(frames)) == ["1"]
