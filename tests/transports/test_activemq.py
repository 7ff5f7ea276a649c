"""The STOMP transport on real brokers: what holds on both Classic and Artemis."""

import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings

from bridge.contracts import WINDOW, WINDOW_BYTES, Delivery, Done
from bridge.errors import BridgeError, Down, Reject, Unconfirmed
from bridge.message import Message, Origin
from bridge.transports.context import TransportContext
from bridge.transports.kit.writer import Writer
from tests.brokers import Missing, Proxy, certificates
from tests.brokers.base import free_port
from tests.support import eventually, hand_over, make_queue, reading
from tests.transports.test_activemq_mapping import copies

CONTEXT = TransportContext(rule="copy")
ORDERED = TransportContext(shared=CONTEXT.shared, rule="copy", exclusive=True)


@pytest.fixture(params=["activemq", "artemis"])
def broker(request):
    return request.getfixturevalue(request.param)


def url(broker, *ports):
    return f"stomp://{broker.user}:{broker.password}@" + ",".join(f"{broker.host}:{port}" for port in ports)


def plain_url(broker):
    try:
        return broker.plain_url
    except Missing as reason:
        pytest.skip(str(reason))


def post(target, messages):
    assert set(hand_over(target.destination(CONTEXT), messages)) == {Done.DELIVERED}


def numbered(count, padding=0):
    return [Message(b"x" * padding, {"n": n}) for n in range(count)]


def numbers(deliveries):
    return [delivery.message.parameters["n"] for delivery in deliveries]


def consume(source, count=None):
    """Takes and acknowledges that many messages from an open source, or all until it is drained."""
    taken = []

    def is_done():
        while batch := source.read(min(500, (count or sys.maxsize) - len(taken)), WINDOW_BYTES):
            taken.extend(batch)
            source.ack(batch)
        return len(taken) == count if count else source.drained()

    deadline = time.monotonic() + 30
    while not is_done():
        assert time.monotonic() < deadline, f"got {len(taken)} messages; held: {source.held()[:3]}"
        time.sleep(0.002)
    return taken


def drain(target):
    with reading(source := target.source(CONTEXT)):
        return consume(source)


def connections():
    return sum(thread.name == "stomp" for thread in threading.enumerate())


@pytest.fixture(autouse=True)
def no_connection_outlives_its_users():
    before = connections()
    yield
    eventually(lambda: connections() <= before, 5)


def test_any_copy_comes_back_equal(broker, name):
    target, messages = make_queue(broker.url, name), []
    settings(max_examples=150)(given(copies)(lambda message: messages.append(message)))()
    messages += [
        Message(b"", {f"p{n}": n for n in range(1000)}, origin=Origin("A")),
        Message("😀" * 100_000, {"large": "é" * 5000}, origin=Origin("A")),
    ]
    messages = [message.replace(hops=n) for n, message in enumerate(messages)]  # Artemis sorts by priority
    post(target, messages)
    assert sorted((delivery.message for delivery in drain(target)), key=lambda message: message.hops) == messages


def test_a_posted_message_takes_the_brokers_fields(broker, name):
    target = make_queue(broker.url, name)
    expiry = datetime.now(UTC) + timedelta(hours=1)
    post(target, [Message("text", {"n": 1}, expires_at=expiry), Message(""), Message(b""), Message(None)])
    first, *empty = (delivery.message for delivery in drain(target))
    origin = Origin("Q", first.id, name if broker.name == "artemis" else f"/queue/{name}")
    assert first == Message(
        "text", {"n": 1}, first.id, priority=4, timestamp=first.timestamp, expires_at=expiry, origin=origin
    )
    assert first.id and abs(first.timestamp - datetime.now(UTC)) < timedelta(minutes=1)
    assert [(message.body, message.is_text) for message in empty] == [(b"", True), (b"", False), (None, False)]


def test_only_what_is_acknowledged_leaves_the_broker(broker, name):
    target = make_queue(broker.url, name)
    post(target, numbered(6))
    with reading(source := target.source(CONTEXT)) as take:
        first = take(6)
        source.ack([first[4], first[1]])
    rest = drain(target)
    assert numbers(rest) == [0, 2, 3, 5]
    assert [delivery.key for delivery in rest] == [first[n].key for n in (0, 2, 3, 5)]
    assert len({delivery.identity for delivery in first}) == 6


def test_order_holds_and_no_ack_passes_an_unsettled_message(broker, name):
    target = make_queue(broker.url, name)
    post(target, numbered(3000))
    with reading(source := target.source(CONTEXT)) as take:
        assert numbers(consume(source, 2000)) == list(range(2000))
        assert source._subscriber.current().options.cumulative == (broker.name == "activemq")
        some = take(10)
        source.ack(some[:3] + some[4:])
    left = numbers(drain(target))
    assert left[0] == 2003 and left[-990:] == list(range(2010, 3000)) and left == sorted(left)


def test_drained_is_false_while_another_consumer_has_a_message(broker, name):
    target = make_queue(broker.url, name)
    post(target, numbered(1))
    with reading(first := target.source(CONTEXT)) as take:
        taken = take(1)
        with reading(second := target.source(CONTEXT)):
            assert not second.drained()
            assert second.backlog() == (1 if broker.name == "artemis" else None)
            first.ack(taken)
            eventually(second.drained)


def test_a_durable_subscription_keeps_messages_while_nobody_reads(broker, name):
    target = make_queue(broker.url, "", topic=name, subscription="erp")
    other = make_queue(broker.url, "", topic=name, subscription="crm")
    assert drain(target) == drain(other) == []
    post(target, numbered(1500))
    with reading(source := target.source(CONTEXT)) as take:
        source.ack(take(3)[:2])
    first, second = drain(target), drain(other)
    assert numbers(first) == list(range(2, 1500)) and numbers(second) == list(range(1500))
    assert first[0].identity != second[2].identity


def test_a_slow_consumer_leaves_a_burst_to_the_others(broker, name):
    target = make_queue(broker.url, name)
    with reading(slow := target.source(CONTEXT)) as take:
        slow.set_prefetch(2)
        post(target, numbered(300))
        take(1)
        with reading(fast := target.source(CONTEXT)):
            assert len(consume(fast, 296)) == 296


def test_a_consumer_that_slows_down_gives_its_prefetch_back(activemq, name):
    target = make_queue(activemq.url, name)
    post(target, numbered(100))
    with reading(slow := target.source(CONTEXT)) as take:
        slow.ack(take(1))
        slow.set_prefetch(2)
        with reading(fast := target.source(CONTEXT)):
            taken = []
            eventually(lambda: slow.check() or taken.extend(fast.read(100, WINDOW_BYTES)) or len(taken) >= 97)


def test_order_holds_when_the_window_grows_among_returned_messages(broker, name):
    target = make_queue(broker.url, name)
    post(target, [message.replace(group="g") for message in numbered(900)])
    with reading(target.source(CONTEXT)) as take:
        take(900)
    with reading(source := target.source(CONTEXT)):
        taken = []
        for wanted, count in (1, 5), (8, 45), (64, 350), (WINDOW, 500):
            source.set_prefetch(wanted)
            taken += consume(source, count)
    assert numbers(taken) == list(range(900))


def test_memory_levels_off_when_messages_grow(broker, name):
    target = make_queue(broker.url, name)
    with reading(source := target.source(CONTEXT)) as take:
        post(target, numbered(1))
        source.ack(take(1))  # the window is now sized for tiny messages
        tracemalloc.start()
        try:
            post(target, [Message(body, {"n": n}) for body in [b"x" * 200_000] for n in range(400)])
            for n in range(400):
                (delivery,) = take(1)
                assert delivery.message.parameters == {"n": n}
                source.ack([delivery])
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 2.5 * WINDOW_BYTES


def test_a_large_binary_body(broker, name):
    target = make_queue(broker.url, name)
    body = os.urandom(2**10) * 2**14
    post(target, [Message(body), Message("after")])
    assert [delivery.message.body for delivery in drain(target)] == [body, b"after"]


def test_many_queues_share_connections_and_leave_one_by_one(broker, name):
    before = connections()
    targets = [make_queue(broker.url, f"{name}.{n}") for n in range(60)]
    with ExitStack() as stack:
        sources = [target.source(CONTEXT) for target in targets]
        takes = [stack.enter_context(reading(source)) for source in sources]
        for target in targets:
            stack.enter_context(closing(writer := Writer(target.destination(CONTEXT))))
            writer.open(lambda deliveries, outcome: None, lambda: None)
            writer.write([Delivery(Message(target.name))])
        taken = [take(1) for take in takes]
        assert [each[0].message.text() for each in taken] == [target.name for target in targets]
        reading_over = 60 if broker.name == "artemis" else 2
        assert connections() - before == reading_over + 2 + 8  # the first destinations have their own
        sources[0].close()
        assert [delivery.message.text() for delivery in drain(targets[0])] == [targets[0].name]
        sources[1].ack(taken[1])
        eventually(sources[1].drained)


HOLDER = """
import sys
from bridge.transports.context import TransportContext
from tests.support import make_queue, reading
with reading(make_queue(*sys.argv[1:]).source(TransportContext(exclusive=True))) as take:
    print(len(take(2)), flush=True)
    sys.stdin.read()
"""


def test_an_exclusive_consumer_keeps_others_out_until_it_dies(broker, name):
    target = make_queue(broker.url, name)
    post(target, numbered(2))
    command = [sys.executable, "-c", HOLDER, broker.url, name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.readline() == b"2\n"
            holder.send_signal(signal.SIGSTOP)
            with reading(standby := target.source(ORDERED)) as take:
                post(target, numbered(5)[2:])
                with pytest.raises(AssertionError, match="got 0 of 1"):
                    take(1, timeout=0.8)
                assert not standby.drained()
                holder.kill()
                assert numbers(take(5, timeout=5)) == [0, 1, 2, 3, 4]
        finally:
            holder.kill()


def test_an_exclusive_consumer_stays_so_when_it_changes_its_terms(broker, name):
    target = make_queue(broker.url, name)
    with reading(first := target.source(ORDERED)), reading(standby := target.source(ORDERED)):
        post(target, numbered(1000))
        assert numbers(consume(first)) == list(range(1000))
        assert standby.read(1, 1) == []


def test_a_full_destination_is_an_outage_that_leaves_no_duplicates(broker, name):
    target = make_queue(broker.url, f"small.{name}", send_timeout="500ms")
    destination, waiting = target.destination(CONTEXT), numbered(150, 20_000)

    def send():
        outcomes = hand_over(destination, waiting)
        waiting[:] = [message for message, outcome in zip(waiting, outcomes, strict=True) if outcome != Done.DELIVERED]
        return [outcome for outcome in outcomes if outcome != Done.DELIVERED]

    for _ in range(2):
        refusals = send()
        assert refusals and all(isinstance(refusal, Down | Unconfirmed) for refusal in refusals)
    assert all(type(refusal) is Down and "full" in str(refusal) for refusal in refusals)
    arrived = []
    while waiting:
        arrived += drain(target)
        send()
    assert numbers(arrived + drain(target)) == list(range(150))


def test_a_message_that_can_never_be_taken_is_rejected(broker, name):
    target = make_queue(broker.url, name, max_message_size="1KiB")
    before, large, after = hand_over(target.destination(CONTEXT), [Message("a"), Message(b"x" * 1024), Message("b")])
    assert before == after == Done.DELIVERED
    assert isinstance(large, Reject) and "max_message_size is 1,024" in str(large)
    assert [delivery.message.body for delivery in drain(target)] == [b"a", b"b"]


def test_a_message_beyond_the_brokers_own_limit_is_rejected(broker, name):
    target = make_queue(broker.url, name, max_message_size="1GiB")
    large = Message(b"x" * (100 * 2**20 + 1)) if broker.name == "activemq" else Message(b"", {"p": "x" * 600_000})
    (outcome,) = hand_over(target.destination(CONTEXT), [large])
    assert isinstance(outcome, Reject), outcome


@pytest.mark.parametrize(("receipts", "expected"), [(1, [Unconfirmed] * 5), (2, [Done] * 2 + [Unconfirmed] * 3)])
def test_only_a_receipt_confirms(receipts, expected):
    """The broker reads five SENDs, confirms the first two and perhaps their commit, and closes."""

    def serve():
        with server.accept()[0] as peer:
            peer.recv(4096)
            peer.sendall(b"CONNECTED\nversion:1.2\nserver:ActiveMQ/6\n\n\0\n")
            submitted.wait()
            stream, answered = b"", 0
            while stream.count(b"SEND\n") < 5:
                stream += peer.recv(4096)
                ids = [line[8:] for line in stream.split(b"\n")[:-1] if line.startswith(b"receipt:")][:receipts]
                peer.sendall(b"".join(b"RECEIPT\nreceipt-id:%b\n\n\0\n" % each for each in ids[answered:]))
                answered = len(ids)

    reports, submitted = queue.SimpleQueue(), threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        target = make_queue(f"stomp://127.0.0.1:{server.getsockname()[1]}", "a")
        with closing(writer := Writer(target.destination(CONTEXT))):
            writer.open(lambda deliveries, outcome: [reports.put(type(outcome)) for _ in deliveries], lambda: None)
            writer.write([Delivery(message) for message in numbered(2)])
            writer.write([Delivery(message) for message in numbered(3)])
            submitted.set()
            assert [reports.get(timeout=10) for _ in range(5)] == expected
            with pytest.raises(Down, match=r"^queues\.Q: "):
                writer.check()


def test_a_silent_network_is_noticed_and_old_handles_are_void(activemq, name):
    post(make_queue(activemq.url, name), numbered(10))
    with Proxy(activemq.port) as proxy:
        source = make_queue(url(activemq, proxy.port), name, heartbeat="500ms").source(CONTEXT)
        with reading(source) as take:
            stale = take(3)
            proxy.stall()
            with pytest.raises(Down, match=r"^queues\.Q: no heartbeat from the broker for 1\.5 s"):
                take(WINDOW)
        proxy.resume()
        with reading(source) as take:
            source.ack(stale)
            assert sorted(numbers(consume(source))) == list(range(10))


def test_every_new_connection_has_heartbeats(broker, name):
    with Proxy(broker.port) as proxy:
        target = make_queue(url(broker, proxy.port), name, heartbeat="500ms")
        source, before = target.source(CONTEXT), connections()
        for _ in range(3):
            with reading(source) as take, pytest.raises(Down):
                proxy.cut()
                take(1)
        with reading(source) as take:
            with pytest.raises(AssertionError, match="got 0 of 1"):
                take(1, timeout=2.5)  # longer than either side waits for a heartbeat
            assert connections() == before + 1
            post(target, numbered(1))
            assert numbers(consume(source)) == [0]


def test_what_was_confirmed_survives_a_broker_crash(broker, name):
    target = make_queue(broker.url, name)
    post(target, numbered(700))
    with reading(source := target.source(CONTEXT)) as take:
        key = take(1)[0].key
        broker.kill()
        try:
            with pytest.raises(Down):
                take(WINDOW)
        finally:
            broker.start()
    with reading(source):
        taken = consume(source)
    assert numbers(taken) == list(range(700)) and taken[0].key == key


def test_tls(broker, name):
    target = make_queue(broker.tls_url, name, tls={"ca_file": certificates().ca})
    messages = [Message(os.urandom(size)) for size in (10, 3_000_000, 20_000, 10)]
    post(target, messages)
    assert [delivery.message.body for delivery in drain(target)] == [message.body for message in messages]


def test_each_refusal_is_one_line_with_the_key_and_the_cause(broker):
    def refusal(address, **keys):
        with pytest.raises(Down, match=r"^queues\.Q") as caught:
            make_queue(address, "a", **keys).probe(CONTEXT)
        assert "\n" not in str(caught.value) and "not-this" not in str(caught.value)
        return str(caught.value)

    trusted = {"ca_file": certificates().ca}
    assert "login refused" in refusal(broker.url.replace(broker.password, "not-this"))
    assert "unreachable: connection refused" in refusal(url(broker, free_port()))
    assert "certificate is not trusted" in refusal(broker.tls_url, tls={"ca_file": certificates().other_ca})
    assert "certificate is not trusted" in refusal(broker.tls_url)
    # The same loopback address, by a name that the certificate does not have.
    assert "mismatch" in refusal(broker.tls_url.replace("127.0.0.1", "127.1"), tls=trusted)
    assert "tls.ca_file" in refusal(broker.tls_url, tls={"ca_file": "missing.pem"})
    assert "stomp+ssl" in refusal(broker.url, tls=trusted)


def test_the_next_host_is_tried(activemq, name):
    with Proxy(activemq.port) as first:
        target = make_queue(url(activemq, free_port(), first.port, activemq.port), name)
        post(target, numbered(2))
        with reading(source := target.source(CONTEXT)) as take:
            take(1)
            first.target = free_port()
            first.cut()
            with pytest.raises(Down):
                take(WINDOW)
        with reading(source):
            assert sorted(numbers(consume(source))) == [0, 1]


def test_peek_leaves_the_messages(activemq, name):
    target = make_queue(activemq.url, name)
    post(target, numbered(300))
    with closing(target.peek(CONTEXT)) as messages:
        assert next(messages).parameters == {"n": 0}
    assert list(target.peek(CONTEXT)) == [delivery.message for delivery in drain(target)]


def test_artemis_without_its_counters_is_drained_after_a_quiet_second(artemis, name):
    target = make_queue(plain_url(artemis), name, verify_routing=False)
    post(target, numbered(50))
    with reading(source := target.source(CONTEXT)):
        assert source.backlog() is None and not source.drained()
        assert numbers(consume(source)) == list(range(50))


def test_artemis_refuses_to_peek(artemis, name):
    with pytest.raises(BridgeError, match=r"^queues\.Q: Artemis has no browser"):
        next(make_queue(artemis.url, name).peek(CONTEXT))


def test_a_second_reader_of_a_durable_subscription_is_told_to_wait(activemq, name):
    target = make_queue(activemq.url, "", topic=name, subscription="erp")
    second = target.source(CONTEXT)
    with (
        reading(target.source(CONTEXT)),
        pytest.raises(Down, match="another consumer has the durable"),
        reading(second),
    ):
        pass
    with reading(second):
        assert second.drained()
