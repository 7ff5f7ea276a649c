"""Unusual but legal things that brokers and producers do, on Classic and Artemis."""

import copy
import random
import re
import socket
import threading
import zlib
from contextlib import contextmanager, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.contracts import WINDOW_BYTES, Delivery
from bridge.errors import ConfigError, Down, Reject
from bridge.message import MAX_BODY, Message, Origin
from bridge.transports.activemq import compression, mapping
from bridge.transports.activemq.subscription import is_redelivered
from bridge.transports.activemq.versions import BrokerVersion
from bridge.transports.context import TransportContext
from tests.brokers import NewerArtemis, Proxy
from tests.brokers.activemq import FarActiveMQ
from tests.clients import ActiveMQClient, ArtemisClient, Plain
from tests.released import released
from tests.support import eventually, make_queue, reading
from tests.transports.test_activemq import (  # noqa: F401
    CONTEXT,
    ORDERED,
    broker,
    consume,
    drain,
    numbered,
    numbers,
    plain_url,
    post,
    url,
)
from tests.transports.test_activemq_jms import STREAM, bodies, jms, text  # noqa: F401
from tests.transports.test_artemis_routing import Admin


def copy_rule(address, name, more=""):
    return (
        f'[queues.OUT]\n[queues.IN]\nurl = "{address}"\nname = "{name}"\n[rules.copy]\nfrom = "IN"\nto = "OUT"\n{more}'
    )


@pytest.mark.parametrize("keys", [{}, {"subscription": "erp"}], ids=["queue", "topic"])
def test_more_messages_come_on_request_while_the_first_is_unacknowledged(broker, name, keys):  # noqa: F811
    target = make_queue(broker.url, name, **keys, **{"topic": name} if keys else {})
    with reading(source := target.source(CONTEXT)) as take:
        source.set_prefetch(1)
        post(target, numbered(1300))
        taken = take(1)
        for wanted in 16, 1200:
            source.set_prefetch(wanted)
            taken += take(wanted - len(taken))
        assert numbers(taken) == list(range(1200))
        source.ack(taken[1:])
        assert sorted(numbers(consume(source, 100))) == list(range(1200, 1300))
    assert numbers(drain(target)) == [0]


def test_a_lost_connection_puts_artemis_messages_at_risk_and_a_clean_stop_does_not(artemis, name):
    post(make_queue(artemis.url, name), numbered(20))
    with Proxy(artemis.port) as proxy:
        source = make_queue(url(artemis, proxy.port), name).source(CONTEXT)
        for _ in range(2):
            with reading(source) as take:
                assert not any(delivery.at_risk for delivery in take(20))
        with reading(source) as take, pytest.raises(Down):
            take(20)
            proxy.cut()
            take(1)
        eventually(lambda: not Admin(artemis).ask(f"queue.{name}", "deliveringCount"))
        post(make_queue(artemis.url, name), numbered(21)[20:])
        with reading(source):
            secured = []

            def secure():
                """The broker counts a delivery for the first message at least, and as a rule for all that we had."""
                secured.extend(batch := source.read_at_risk(WINDOW_BYTES))
                source.ack(batch)
                return any(not is_redelivered(frame) for frame in list(source._subscriber.current().inbox))

            eventually(secure, 60)
            assert source.read_at_risk(WINDOW_BYTES) == []
            rest = consume(source)
    assert secured and all(each.at_risk for each in secured) and not any(each.at_risk for each in rest)
    assert numbers(secured + rest) == list(range(21))


def test_lost_connections_cost_a_slow_rule_no_message(artemis, name, site):
    """The broker discards a message at its second failed delivery."""
    admin = Admin(artemis)
    admin.configure(name, maxDeliveryAttempts=2, deadLetterAddress="")
    post(make_queue(artemis.url, name), numbered(500))
    with Proxy(artemis.port) as proxy:
        site.configure(copy_rule(url(artemis, proxy.port), name, 'rate_limit = "4/s"'))
        instance = site.start()
        for _ in range(3):
            eventually(lambda: admin.ask(f"queue.{name}", "deliveringCount"))
            acknowledged = admin.ask(f"queue.{name}", "messagesAcknowledged")
            proxy.cut()
            eventually(lambda: admin.ask(f"queue.{name}", "messagesAcknowledged") > acknowledged, 60)  # noqa: B023
        assert instance.stop() == 0
    site.configure(copy_rule(artemis.url, name))
    site.drain()
    assert sorted(message.parameters["n"] for message in site.peek("OUT")) == list(range(500))


def test_a_drain_moves_what_waits_on_the_far_broker_of_a_network(activemq, name, site):
    """The link is slow, so the near broker is still empty well after the rule has subscribed."""
    with Proxy(activemq.openwire_port, delay=0.15) as link, FarActiveMQ(link.port) as far:
        ActiveMQClient(far.url).send(f"network.{name}", [b"x"] * 3000)
        eventually(lambda: "has been established" in far.logs(), 60)
        site.configure(copy_rule(activemq.url, f"network.{name}"))
        site.drain()
    assert site.row("copy")["delivered"] == 3000


def test_two_subscriptions_of_one_client_differ_and_a_respelt_url_does_not(broker, name):  # noqa: F811
    def key(address, subscription):
        with reading(
            make_queue(address, "", topic=name, subscription=subscription, client_id=name).source(CONTEXT)
        ) as take:
            return take(1)[0].key

    for subscription in "erp", "crm":
        drain(target := make_queue(broker.url, "", topic=name, subscription=subscription, client_id=name))
    post(target, numbered(1))
    assert key(broker.url, "erp") == key(broker.url.replace("127.0.0.1", "localhost"), "erp") != key(broker.url, "crm")


def test_an_identity_names_the_artemis_broker(artemis, name):
    post(target := make_queue(artemis.url, name), numbered(1))
    assert drain(target)[0].identity.startswith(Admin(artemis).ask("broker", "nodeID"))


def test_a_receipt_of_the_last_release_stops_a_second_copy(broker, name, site):  # noqa: F811
    """The old release stores the messages and dies before the broker has heard its acknowledgements."""
    post(make_queue(broker.url, name), numbered(1))
    with without_acks(broker.port) as port, released(site):
        site.configure(copy_rule(url(broker, port), name))
        instance = site.start()
        eventually(lambda: site.cli("peek", "OUT", "--json").stdout, 60)
        instance.kill()
    site.configure(copy_rule(broker.url, name))
    site.drain()
    assert len(site.peek("OUT")) == 1 and drain(make_queue(broker.url, name)) == []


@contextmanager
def without_acks(target):
    """Yields the port of a relay that passes everything but a client's ACK frames."""

    def pump(source, sink):
        with source, sink, suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(re.sub(rb"ACK\nid:[^\0]*\0", b"", data))
            sink.shutdown(socket.SHUT_RDWR)

    def serve():
        with suppress(OSError):
            while client := server.accept()[0]:
                peer = socket.create_connection(("127.0.0.1", target))
                for ends in (client, peer), (peer.dup(), client.dup()):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield server.getsockname()[1]
        server.shutdown(socket.SHUT_RDWR)


def test_an_ordered_line_waits_behind_a_held_message_until_it_is_removed(broker, jms, name):  # noqa: F811
    ids = jms.jms_send(name, [*(text(str(n)) for n in range(5)), STREAM, STREAM, text("7")])
    target = make_queue(broker.url, name)
    with reading(source := target.source(ORDERED)):
        assert bodies(consume(source)) == [b"0", b"1", b"2", b"3", b"4"]
        (line,) = source.held()
        assert "StreamMessage" in line and "behind this one waits" in line
        assert broker.name == "artemis" or line.startswith(ids[5])
        for _ in range(2):
            source.backlog()
            assert source.read(10, WINDOW_BYTES) == [] and source.held() == [line]
        if broker.name == "artemis":
            assert Admin(broker).ask(f"queue.{name}", "removeMessage", [int(line.partition(":")[0])])
            source.backlog()
            assert consume(source) == [] and source.held() not in ([], [line])
    assert {each["kind"] for each in jms.jms_receive(name, 1 if broker.name == "artemis" else 2)} == {"stream"}
    with reading(source):
        assert bodies(consume(source)) == [b"7"] and source.held() == []


def test_a_failover_rule_stalls_at_a_held_message_and_names_it(activemq, name, site):
    ids = activemq.jms_send(name, [*(text(str(n)) for n in range(5)), STREAM, STREAM, text("7")])
    site.configure(copy_rule(activemq.url, name, 'mode = "failover"'))
    site.start()
    assert ids[5] in site.until("copy", state="stalled", delivered=5)["reason"]
    assert [message.text() for message in site.peek("OUT")] == list("01234")


def test_an_ordered_source_keeps_the_order_of_what_larger_prefetches_gave_back(broker, name):  # noqa: F811
    target = make_queue(broker.url, name)
    post(target, numbered(1200))
    with reading(target.source(CONTEXT)) as take:
        take(1000)
    taken = []
    for count in 10, 100, None:
        with reading(source := target.source(ORDERED)):
            taken += consume(source, count)
    assert numbers(taken) == list(range(1200))


@pytest.mark.parametrize(
    "expression", ["parameters.JMSXGroupID", 'to_string(parameters."JMSXGroupID")', "parameters.JMSCorrelationID"]
)
def test_a_group_by_on_a_hidden_header_is_refused(expression):
    target, context = make_queue("stomp://127.0.0.1:1", "a"), TransportContext(rule="orders", group_by=expression)
    for use in target.source, target.check_source:
        with pytest.raises(ConfigError, match=r"^rules\.orders\.group_by: ActiveMQ never shows JMS"):
            use(context)
    assert target.group_by_fault(f"{expression} || body.customer") is target.group_by_fault("parameters.a") is None


def test_what_a_core_producer_compressed_is_inflated_within_a_limit(artemis, name, tmp_path):
    small, large = b"order 1999 " * 32_728, random.Random(1).randbytes(200_000) + bytes(200_000)
    sent = [(name, small), (name, large), (name, small.decode()), (name, b"last")]
    artemis.core_send(tmp_path, sent, "?compressLargeMessage=true")
    marked = {"_AMQ_LARGE_COMPRESSED": "true"}
    ArtemisClient(artemis.url).send(name, [Plain(zlib.compress(bytes(MAX_BODY + 1)), marked), Plain(b"no", marked)])
    expected = [small, large, small, b"last"] if isinstance(artemis, NewerArtemis) else [small, large, b"last"]
    with reading(source := make_queue(artemis.url, name).source(CONTEXT)) as take:
        *good, bomb, broken = taken = take(len(expected) + 2)
        source.ack(taken)
        if len(expected) < len(sent):  # This broker cannot convert the compressed text, and status must say so.
            eventually(lambda: source.backlog() and source.held())
    assert bodies(good) == expected
    assert all((each.error, list(each.message.parameters)) == (None, ["_AMQ_DUPL_ID"]) for each in good)
    assert isinstance(bomb.error, Reject) and "limit of 100 MiB" in str(bomb.error) and bomb.size < 2**20
    assert isinstance(broken.error, Reject) and broken.message.body == b"no"
    # The duplicate id travels in the envelope, where the broker does not act on it.
    post(target := make_queue(artemis.url, f"{name}.copy"), [good[-1].message] * 2)
    assert [each.message for each in drain(target)] == [good[-1].message] * 2


def test_a_body_that_the_broker_has_inflated_is_not_inflated_again():
    for body in b"plain", zlib.compress(b"the user's own zlib data" * 9), zlib.compress(b""):
        delivery = Delivery(Message(body, {compression.MARK: "true"}))
        compression.inflate(delivery, str(len(body)))
        assert (delivery.message, delivery.error) == (Message(body), None)


def test_what_an_openwire_producer_compressed_arrives_whole(broker, jms, name):  # noqa: F811
    client = copy.copy(jms)
    client.jms_options = "?jms.useCompression=true"
    client.jms_send(name, [text("é😀" * 1000), {"kind": "bytes", "body": b"\0\1" * 1000}])
    assert bodies(drain(make_queue(broker.url, name))) == ["é😀".encode() * 1000, b"\0\1" * 1000]


def test_a_jms_reply_to_keeps_its_meaning_on_the_other_broker(broker, jms, name):  # noqa: F811
    foreign = "/queue/answers" if broker.name == "artemis" else "queue://answers"
    message = Message(
        "x", reply_to=foreign, origin=Origin("A", "ID:1", "/queue/a" if broker.name == "artemis" else "a")
    )
    post(target := make_queue(broker.url, name), [message, message])
    assert jms.jms_receive(name, 1)[0]["reply_to"] == "answers"
    assert drain(target)[0].message.reply_to == foreign


def test_headers_that_a_broker_obeys_do_not_act_again(broker, name):  # noqa: F811
    orders = {
        "AMQ_SCHEDULED_DELAY": "3600000",
        "_AMQ_SCHED_DELIVERY": 2**42,
        "_AMQ_DUPL_ID": "1",
        "persistent": "false",
    }
    post(target := make_queue(broker.url, name), [Message("x", orders)] * 2)
    assert [each.message.parameters for each in drain(target)] == [orders] * 2


def test_what_artemis_makes_of_amqp_fields_and_of_its_own_bytes():
    headers = {"JMS_AMQP_ContentType": "application/json", "JMS_AMQP_ContentEncoding": "gzip", "_AMQ_DUPL_ID": "[B@5e"}
    assert mapping.to_message(headers, b"x", True) == Message(
        "x", content_type="application/json", content_encoding="gzip"
    )


@given(st.text())
def test_text_from_an_older_classic_is_read_as_java_wrote_it(text):
    units = text.encode("utf-16-be")
    chars = "".join(chr(int.from_bytes(units[at : at + 2])) for at in range(0, len(units), 2))
    for body in chars.encode(errors="surrogatepass").replace(b"\0", b"\xc0\x80"), text.encode():
        assert mapping.to_message({}, body, False, java_text=True).text() == text


def test_a_classic_login_needs_no_temporary_queues(activemq, name):
    target = make_queue(activemq.plain_url, f"plain.{name}")
    post(target, numbered(3000))
    with reading(source := target.source(CONTEXT)):
        taken = []
        for wanted, count in (1, 5), (64, 500), (4000, None):
            source.set_prefetch(wanted)
            taken += consume(source, count)
    assert numbers(taken) == list(range(3000)) and target.check_source(CONTEXT) == []
    topic = make_queue(activemq.plain_url, "", topic=f"plain.{name}", subscription="erp")
    assert "temporary queues" in topic.check_source(CONTEXT)[0] and drain(topic) == []
    post(topic, numbered(50))
    assert numbers(drain(topic)) == list(range(50))


def test_check_connect_tries_each_right_and_moves_nothing(activemq, artemis, name, site):
    ends = {"a": (activemq.url, artemis.url), "b": (artemis.url, activemq.url), "c": (activemq.plain_url,) * 2}
    rule = '[rules.{0}]\nfrom = {{ url = "{1}", name = "{3}{4}" }}\nto = {{ url = "{2}", name = "{3}.{0}" }}\n'
    site.configure(
        "".join(
            rule.format(key, *urls, name, ".closed" * (key == "c")) + 'mode = "failover"\n'
            for key, urls in ends.items()
        )
    )
    for each in activemq, artemis:
        post(make_queue(each.url, name), numbered(2))
    lines = site.cli("check", "--connect", status=1).stderr.splitlines()
    assert len(lines) == 2 and all("rules.c" in line and "not authorized" in line for line in lines), lines
    for each, rule in (activemq, "b"), (artemis, "a"):
        assert [(d.message.parameters["n"], d.at_risk) for d in drain(make_queue(each.url, name))] == [
            (0, False),
            (1, False),
        ]
        assert drain(make_queue(each.url, f"{name}.{rule}")) == []


@pytest.mark.parametrize(
    ("name", "keys", "fault"),
    [
        ("queue://orders", {}, "write name = 'orders'"),
        ("topic://news", {}, "write topic = 'news'"),
        ("orders::", {}, "ADDRESS::QUEUE"),
        ("a::b::c", {}, "ADDRESS::QUEUE"),
        ("a", {"topic": "news"}, "one of the two"),
        ("", {"topic": "news::erp"}, "write name = 'news::erp'"),
        ("activemq.management", {}, "belongs to the broker"),
        ("orders.#", {}, "one destination"),
    ],
)
def test_a_name_that_can_only_be_a_mistake(name, keys, fault):
    (found,) = make_queue("stomp://broker", name, **keys).faults("destination")
    assert fault in found


@contextmanager
def answering(greeting):
    """Yields the URL of a server that answers the first frame with `greeting`, and hangs up at the next."""

    def serve():
        with server.accept()[0] as peer:
            peer.recv(4096)
            peer.sendall(greeting.encode() + b"\n\n\0\n")
            peer.recv(4096)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield f"stomp://app:open%20%20sesame@127.0.0.1:{server.getsockname()[1]}"


@pytest.mark.parametrize(
    ("server", "needed"), [("ActiveMQ/5.15.16", "5.16.4"), ("ActiveMQ-Artemis/2.28.0 Messaging Engine", "2.32")]
)
def test_a_server_that_is_known_to_be_unsafe_is_refused(server, needed):
    with answering(f"CONNECTED\nversion:1.2\nserver:{server}") as address, pytest.raises(Down, match=needed):
        make_queue(address, "a").probe(CONTEXT)
    assert "2.38" in BrokerVersion(True, (2, 33, 0)).fault(reads_topic=True)


def test_a_password_that_the_server_repeats_is_masked():
    with answering("ERROR\nmessage:no user with the password open  sesame") as address, pytest.raises(Down) as raised:
        make_queue(address, "a").probe(CONTEXT)
    assert "password ***" in str(raised.value)


def test_a_fault_in_the_connections_thread_is_an_outage(activemq, name, monkeypatch, caplog):
    with reading(source := make_queue(activemq.url, name).source(CONTEXT)) as take:
        monkeypatch.setattr(source._subscriber.connection._parser, "feed", lambda data: 1 / 0)
        with pytest.raises(Down, match="internal error: ZeroDivisionError"):
            take(1)
    assert "internal error" in caplog.text
