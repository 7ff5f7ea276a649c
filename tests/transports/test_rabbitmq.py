"""The RabbitMQ transport against a real broker, with plain pika on the other side."""

import signal
import struct
import subprocess
import sys
import threading
import tracemalloc
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import cycle
from pathlib import Path

import pika
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bridge.contracts import WINDOW, WINDOW_BYTES, Delivery, Done
from bridge.errors import BridgeError, Down, Reject, Retry, Unavailable, Unconfirmed
from bridge.message import Message, Origin
from bridge.testing import WriterRunner
from bridge.transports.context import TransportContext
from bridge.transports.rabbitmq.queues import lock
from tests.brokers import Proxy, certificates
from tests.brokers.base import free_port
from tests.support import eventually, hand_over, make_queue, reading
from tests.transports.test_rabbitmq_mapping import exact, messages, stamped, with_table

pytestmark = pytest.mark.filterwarnings("ignore:.*BlockingConnection")
SHARED = TransportContext(rule="work")
ORDERED = replace(SHARED, exclusive=True)  # it uses the same connections
both_types = pytest.mark.parametrize("kind", ["classic", "quorum"])


@pytest.fixture
def plain(rabbitmq):
    with pika.BlockingConnection(pika.URLParameters(rabbitmq.url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel


@pytest.fixture
def make(rabbitmq, name):
    return lambda suffix="", url=rabbitmq.url, **keys: make_queue(url, name + suffix, **keys)


class Raw(pika.BasicProperties):
    def __init__(self, encoded):
        self.encoded = encoded

    def encode(self):
        return [self.encoded]


def fill(target, count, size=0):
    batch = [Message(b"%d" % number + b" " * size) for number in range(count)]
    assert set(hand_over(target.destination(SHARED), batch)) == {Done.DELIVERED}


def numbers(deliveries):
    return [int(delivery.message.body) for delivery in deliveries]


def consume(origin, count):
    with reading(source := origin.source(SHARED)) as take:
        taken = take(count)
        source.ack(taken)
    return taken


def copy(origin, target, count):
    taken = [delivery.message for delivery in consume(origin, count)]
    assert set(hand_over(target.destination(SHARED), taken)) == {Done.DELIVERED}
    return taken


def via(rabbitmq, *ports):
    hosts = ",".join(f"{rabbitmq.host}:{port}" for port in ports)
    return rabbitmq.url.replace(f"{rabbitmq.host}:{rabbitmq.port}", hosts)


def outage(source):
    with pytest.raises(Down, match=r"^queues\.Q: ") as caught:
        eventually(lambda: source.check())
    return str(caught.value)


@contextmanager
def writing(destination):
    """Yields `open()` and `send(deliveries)`, which returns their outcomes."""
    runner = WriterRunner(destination, timeout=30)

    def send(deliveries):
        runner.writer.write(deliveries)
        return runner.wait_for(deliveries)

    def reopen():
        runner.close()
        runner.open()

    with runner:
        yield reopen, send
    assert not runner._reports


@contextmanager
def broker_setting(rabbitmq, term, value, default):
    rabbitmq.ctl("eval", term % value)
    try:
        yield
    finally:
        rabbitmq.ctl("eval", term % default)


# Content


@both_types
def test_any_message_survives_a_trip(make, name, kind):
    target = make(queue_type=kind)
    with writing(target.destination(SHARED)) as (_, send), reading(source := target.source(SHARED)) as take:

        @settings(max_examples=20)
        @given(st.lists(messages, min_size=3, max_size=6))
        def trip(drawn):
            for is_urgent in True, False:  # a quorum queue lets a priority above 4 overtake the others
                batch = [message for message in drawn if ((message.priority or 0) > 4) == is_urgent]
                assert all(outcome is Done.DELIVERED for outcome in send([Delivery(message) for message in batch]))
                source.ack(taken := take(len(batch)))
                assert [exact(item.message) for item in taken] == [exact(stamped(item, name)) for item in batch]

        trip()


def test_properties_and_headers_are_copied(make, plain, name, rabbitmq):
    sent = {"content_type": "text/x", "content_encoding": "gzip", "correlation_id": b"\xff", "reply_to": "r"}
    sent |= {"priority": 3, "timestamp": 1700000000, "message_id": "m", "type": "t", "app_id": "shop"}
    headers = {"a_b": 1999, "a-b": "x", "empty": "", "null": None}
    plain.queue_declare(name, durable=True)
    plain.basic_publish("", name, b"\0\xff", pika.BasicProperties(headers=headers, user_id=rabbitmq.user, **sent))
    plain.basic_publish("", name, b"")
    first, bare = copy(make(), make("to"), 2)
    assert first.extras == {"amqp.app_id": "shop", "amqp.user_id": rabbitmq.user}
    assert bare == Message(origin=Origin("Q", None, name))
    _, read, body = plain.basic_get(name + "to", auto_ack=True)
    assert read.headers.pop("bridge_meta")
    assert read.headers == headers | {"OriginalUniqueID": "m", "OriginalQueueName": "Q"}
    assert (body, read.delivery_mode, {key: getattr(read, key) for key in sent}) == (b"\0\xff", 2, sent)
    assert consume(make("to"), 1)[0].message == bare


def test_a_message_that_the_broker_dead_lettered_keeps_its_history_and_loses_its_expiry(make, plain, name):
    plain.queue_declare(name + "dead", durable=True)
    dying = make(arguments={"x-dead-letter-exchange": "", "x-dead-letter-routing-key": name + "dead"})
    message = Message(expires_at=datetime.now(UTC) + timedelta(hours=1))
    for deaths in 1, 2:
        assert hand_over(dying.destination(SHARED), [message]) == [Done.DELIVERED]
        plain.basic_reject(plain.basic_get(name)[0].delivery_tag, requeue=False)
        (message,) = copy(make("dead"), make("to"), 1)
        assert [(death["queue"], death["count"]) for death in message.parameters["x-death"]] == [(name, 1)] * deaths
        assert message.expires_at is None
        assert consume(make("to"), 1)[0].message == message


def test_odd_headers_break_nothing(make, plain, name):
    millis = struct.pack(">Q", 1800000000000)
    deep = b"V"
    for _ in range(40):
        deep = b"A" + struct.pack(">I", len(deep)) + deep
    plain.queue_declare(name, durable=True)
    for properties in with_table(b"\1aT" + millis), b"\0\x40" + millis, with_table(b"\1a" + deep), b"\0\0":
        plain.basic_publish("", name, b"body", Raw(properties))
    header, field, nested, normal = taken = consume(make(), 4)
    assert header.message.parameters == {"a": 1800000000000}
    assert "nested deeper" in str(nested.error) and nested.message.extras == {"amqp.raw_headers": b"\1a" + deep}
    assert {item.message.body for item in taken} == {b"body"} and not (header.error or field.error or normal.error)
    hand_over(make().destination(SHARED), [field.message])
    assert plain.basic_get(name)[1].timestamp == 1800000000000


def test_what_can_never_be_sent_is_rejected_alone(make):
    big = bytes(range(256)) * 2**16
    batch = [Message(big + b"!"), Message(parameters={"a": "x" * 200_000}), Message(big)]
    body, headers, largest = hand_over(make().destination(SHARED), batch)
    assert type(body) is Reject and "max_message_size" in str(body)
    assert type(headers) is Reject and "headers" in str(headers)
    assert largest is Done.DELIVERED and consume(make(), 1)[0].message.body == big


def test_a_lower_limit_at_the_broker_is_learnt(make):
    with writing(destination := make(max_message_size="1GiB").destination(SHARED)) as (_, send):
        large = Delivery(Message(bytes(2**24 + 1)))
        assert type(send([large])[0]) is Reject
        destination.check()
        again, small = send([large, Delivery(Message())])
        assert "16,777,216" in str(again) and small is Done.DELIVERED


# Routing


def test_exchange_with_a_templated_key(make, name):
    bound = make(exchange=name, exchange_type="topic", routing_key="eu.{type}", binding_keys=["*.order", "*.refund"])
    with reading(bound.source(SHARED)) as take:
        kinds = ["order", "other", "refund", "x" * 300, "other", "order"]
        outcomes = hand_over(bound.destination(SHARED), [Message(type=kind) for kind in kinds])
        assert [type(outcome) for outcome in outcomes] == [Done, Retry, Done, Reject, Retry, Done]
        assert "'eu.other'" in str(outcomes[1])
        assert [item.message.extras["amqp.routing_key"] for item in take(3)] == ["eu.order", "eu.refund", "eu.order"]


def test_returns_are_told_apart_by_their_headers(make, plain, name):
    plain.exchange_declare(name, "headers")
    plain.queue_declare(name, durable=True)
    plain.queue_bind(name, name, arguments={"third": 0})
    outcomes = hand_over(
        make(exchange=name).destination(SHARED), [Message(parameters={"third": n % 3}) for n in range(300)]
    )
    assert [type(outcome) for outcome in outcomes] == [Done, Retry, Retry] * 100


def test_what_is_missing_is_named_and_looking_creates_nothing(make, plain, name):
    assert make().probe(SHARED) == 0
    with pytest.raises(Down, match="there is no queue"):
        next(make().peek(SHARED))
    with pytest.raises(Down, match="there is no queue"):
        hand_over(make(create=False).destination(SHARED), [])
    with pytest.raises(Down, match="there is no exchange"):
        make(exchange=name).probe(SHARED)
    plain.queue_declare(name, durable=True, arguments={"x-queue-type": "stream"})
    with pytest.raises(Down, match="stream"):
        consume(make(), 1)


def test_peek_leaves_a_classic_queue_as_it_was_and_refuses_a_quorum_queue(make, plain, name):
    plain.queue_declare(name, durable=True, arguments={"x-message-ttl": 600000})
    fill(make(), 5)
    with closing(make().peek(SHARED)) as waiting:
        assert next(waiting).body == b"0"
    assert [int(message.body) for message in make().peek(SHARED)] == numbers(consume(make(), 5)) == [0, 1, 2, 3, 4]
    fill(make("q", queue_type="quorum"), 1)
    with pytest.raises(BridgeError, match="not a classic queue"):
        next(make("q").peek(SHARED))
    assert not plain.basic_get(name + "q")[0].redelivered


# Taking


@both_types
def test_order_holds_while_the_prefetch_changes(make, kind):
    fill(origin := make(queue_type=kind), 6000)
    seen = []
    paces = cycle([WINDOW, 2, 300, 20, 1000, 1, 40])
    with reading(source := origin.source(SHARED)) as take:
        while len(seen) < 6000:
            assert not source.drained()
            source.set_prefetch(next(paces))
            source.ack(taken := take(1) + source.read(49, WINDOW_BYTES))
            seen += numbers(taken)
        assert source.drained()
    assert seen == list(range(6000)) and origin.probe(SHARED) == 0


@both_types
def test_only_what_is_acknowledged_goes(make, kind):
    fill(origin := make(queue_type=kind), 6)
    with reading(source := origin.source(SHARED)) as take:
        assert source.backlog() == 6
        taken = take(6)
        for group in [1], [4, 2], [0]:
            source.ack([taken[index] for index in group])
        assert source.backlog() == 0
    eventually(lambda: origin.probe(SHARED) == 2)
    assert [item.message for item in consume(origin, 2)] == [taken[3].message, taken[5].message]


def test_a_burst_of_acknowledgements_is_seen_through_on_close(make):
    fill(origin := make(queue_type="quorum"), 3000)
    with reading(source := origin.source(SHARED)) as take:
        source.ack(take(3000)[1:])
    assert eventually(lambda: origin.probe(SHARED)) == 1


def test_a_slow_rule_hoards_nothing_and_a_stuck_message_stalls_nothing(make):
    fill(origin := make(), 100)
    with reading(source := origin.source(SHARED)) as take:
        source.set_prefetch(4)
        take(1)
        for _ in range(30):
            source.ack(take(1))
        assert origin.probe(SHARED) >= 100 - 31 - 5


@pytest.mark.parametrize("small", [0, 600])
def test_memory_is_bounded_in_bytes(make, small):
    """Small messages first win a large prefetch, which the broker then fills with large ones."""
    origin, count = make(), 2000 if not small else 400
    with reading(source := origin.source(SHARED)) as take:
        if small:
            fill(origin, small)
            source.ack(take(small))
        large = Message(bytes(200_000))
        with writing(origin.destination(SHARED)) as (_, send):
            tracemalloc.start()
            try:
                for _ in range(count // 20):
                    assert set(send([Delivery(large) for _ in range(20)])) == {Done.DELIVERED}
                for done in range(1, count + 1):
                    source.ack(taken := take(1))
                    assert taken[0].message.body == large.body
                    if not small and done % 100 == 0:
                        assert (count - done - origin.probe(SHARED)) * len(large.body) < 2 * WINDOW_BYTES
                peak = tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()
        assert peak < 3 * WINDOW_BYTES and source.drained()


def test_many_queues_share_connections(make):
    threads = threading.active_count()
    with ExitStack() as stack:
        for number in range(110):
            target = make(str(number % 3))
            stack.enter_context(reading(target.source(SHARED)))
            stack.enter_context(writing(target.destination(SHARED)))
        assert sum(thread.name == "amqp" for thread in threading.enumerate()) == 4
    eventually(lambda: threading.active_count() <= threads)


HOLDER = """
import sys
from bridge.transports.context import TransportContext
from tests.support import make_queue, reading
with reading(make_queue(*sys.argv[1:]).source(TransportContext(exclusive=True))) as take:
    print(len(take(1)), flush=True)
    input()
"""


@both_types
def test_an_exclusive_source_waits_for_the_one_before(make, rabbitmq, name, kind):
    fill(origin := make(queue_type=kind), 50)
    command = [sys.executable, "-c", HOLDER, rabbitmq.url, name]
    with ExitStack() as stack:
        pipe = subprocess.PIPE
        holder = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=Path(__file__).parents[2]))
        stack.callback(holder.kill)
        assert holder.stdout.readline() == b"1\n"
        holder.send_signal(signal.SIGSTOP)
        with reading(second := origin.source(ORDERED)) as take:
            with pytest.raises(AssertionError, match="got 0 of 1"):
                take(1, timeout=0.7)
            holder.kill()
            taken = take(50, timeout=5)
            assert numbers(taken) == list(range(50))
            second.ack(taken[:10])
            take = stack.enter_context(reading(third := origin.source(ORDERED)))
            assert not lock(third._channel)  # as if both had found the queue unused at the same moment
            assert third.read(1, 1) == []
        assert numbers(take(40, timeout=5)) == list(range(10, 50))


# Outages


def test_a_deleted_queue_is_an_outage_on_both_sides(make, plain, name):
    with reading(source := make().source(SHARED)), writing(make().destination(SHARED)) as (reopen, send):
        assert source.read(1, 1) == []
        plain.queue_delete(name)
        assert "cancelled the consumer" in outage(source)
        (outcome,) = send([Delivery(Message())])
        assert type(outcome) is Down and "deleted" in str(outcome)
        reopen()
        assert send([Delivery(Message())]) == [Done.DELIVERED]


def test_a_full_queue_is_an_outage(make):
    with writing(destination := make(arguments={"x-max-length": 2}).destination(SHARED)) as (_, send):
        batch = [Delivery(Message(b"%d" % number)) for number in range(4)]
        outcomes = send(batch)
        assert [type(outcome) for outcome in outcomes] == [Done, Done, Unavailable, Unavailable]
        assert "is full" in str(outcomes[2]) and destination.limits.window < 4
        assert numbers(consume(make(), 2)) == [0, 1]
        assert send(batch[2:]) == [Done.DELIVERED] * 2


def test_an_alarm_is_named_holds_up_no_shutdown_and_leaves_no_duplicates(make, rabbitmq):
    fill(make("other"), 1)
    with writing(destination := make().destination(SHARED)) as (reopen, send):
        batch = [Delivery(Message(b"%d" % number)) for number in range(5)]
        with broker_setting(rabbitmq, "rabbit_disk_monitor:set_disk_free_limit(%d).", 2**60, 50_000_000):
            outcomes = dict(zip(batch, send(batch), strict=True))
            batch = [delivery for delivery in batch if outcomes[delivery] is not Done.DELIVERED]
            assert batch and all("low on disk" in str(outcomes[delivery]) for delivery in batch)
            for attempt in destination.check, reopen, reopen, lambda: hand_over(make().destination(SHARED), []):
                with pytest.raises(Down, match=r"^queues\.Q: .*alarm.*low on disk"):
                    attempt()
            assert numbers(consume(make("other"), 1)) == [0]

        def is_back():
            try:
                return reopen() is None
            except Down:
                return False

        eventually(is_back)
        assert set(send(batch)) == {Done.DELIVERED}
    assert make().probe(SHARED) == 5


def test_what_an_alarm_blocked_is_awaited_for_no_longer_than_the_confirm_timeout(make, rabbitmq):
    """The alarm is played to the connection by hand, behind a stalled proxy, so that no confirmation follows it."""
    with Proxy(rabbitmq.port) as proxy:
        destination = make(url=via(rabbitmq, proxy.port), confirm_timeout="1s").destination(SHARED)
        with WriterRunner(destination) as runner:
            channel, connection = destination._channel, destination._channel.connection
            proxy.stall()
            sent = runner.start([Message()])
            connection.call(lambda: connection._on_alarm("low on disk"))
            assert "low on disk" in str(runner.wait_for(sent)[0])
        assert channel.is_lingering
        channel.wait(lambda reply: reply(connection._on_alarm(None)))
        with pytest.raises(Down, match="to confirm what was sent before its alarm"):
            runner.open()
        eventually(lambda: not channel.is_lingering)
        assert "no confirmation" in str(channel.fault)


def test_a_silent_network_is_noticed_and_old_tags_are_not_reused(make, rabbitmq):
    fill(make(), 10)
    with Proxy(rabbitmq.port) as proxy:
        url = via(rabbitmq, proxy.port)
        source = make(url=url, heartbeat="1s").source(SHARED)
        with (
            reading(source) as take,
            writing(make("to", url=url, confirm_timeout="1s").destination(SHARED)) as (_, send),
        ):
            old = take(10)
            proxy.stall()
            (outcome,) = send([Delivery(Message())])
            assert type(outcome) is Unconfirmed and "no confirmation" in str(outcome)
            assert "no heartbeat" in outage(source)
            proxy.cut()
        proxy.resume()
        with reading(source) as take:
            assert numbers(take(10)) == list(range(10))
            source.ack(old)
    eventually(lambda: make().probe(SHARED) == 10)


def test_hosts_are_tried_in_turn_and_a_cut_leaves_messages_unknown(make, rabbitmq):
    with ExitStack() as stack:
        with Proxy(rabbitmq.port) as proxy:
            destination = make(url=via(rabbitmq, free_port(), proxy.port, rabbitmq.port)).destination(SHARED)
            reopen, send = stack.enter_context(writing(destination))
            proxy.stall()
            (cutter := threading.Timer(0.3, proxy.cut)).start()
            (outcome,) = send([Delivery(Message())])
            cutter.join()
        assert type(outcome) is Unconfirmed and f"lost the connection to {proxy.host}:{proxy.port}" in str(outcome)
        reopen()
        assert send([Delivery(Message())]) == [Done.DELIVERED]


def test_the_consumer_timeout_costs_one_delivery_however_long_the_outage(make, plain, name, rabbitmq):
    plain.queue_declare(name, durable=True, arguments={"x-queue-type": "quorum", "x-consumer-timeout": 200})
    fill(make(), 3)
    with broker_setting(rabbitmq, "application:set_env(rabbit, channel_tick_interval, %d).", 100, 60000):
        with reading(source := make().source(SHARED)) as take:
            take(3)
            assert "timed out" in outage(source)
        for _ in range(25):
            with reading(source):
                assert source.check() is None
    assert [plain.basic_get(name)[1].headers["x-delivery-count"] for _ in range(3)] == [1, 1, 1]


# Logging in


def test_amqps_with_a_client_certificate(make, rabbitmq):
    files = certificates()
    tls = {"ca_file": files.ca, "cert_file": files.client_cert, "key_file": files.client_key}
    fill(secure := make(url=rabbitmq.tls_url, tls=tls), 3, size=2**21)
    assert numbers(consume(secure, 3)) == [0, 1, 2]
    for wrong, cause in [
        (tls | {"ca_file": files.other_ca}, "certificate is not trusted"),
        (None, "certificate is not trusted"),
        ({"ca_file": files.ca}, "certificate"),
        ({"ca_file": "missing.pem"}, "tls.ca_file"),
    ]:
        with pytest.raises(Down, match=rf"^queues\.Q.*{cause}"):
            make(url=rabbitmq.tls_url, tls=wrong).probe(SHARED)


def test_refusals_name_their_cause(make, rabbitmq):
    for url, cause in [
        (rabbitmq.url.replace(rabbitmq.password, "not-this-one"), "wrong user name or password"),
        (rabbitmq.url.replace("%2F", "nowhere"), "vhost nowhere not found"),
        (via(rabbitmq, free_port()), "Connection refused"),
        (via(rabbitmq, rabbitmq.tls_port), "amqps"),
    ]:
        with pytest.raises(Down, match=rf"^queues\.Q: .*{cause}") as caught:
            make(url=url).probe(SHARED)
        assert "not-this-one" not in str(caught.value) and "\n" not in str(caught.value)
