"""A running daemon and brokers that misbehave, or that could think the daemon does."""

import re
import time
from contextlib import ExitStack

import psutil

from bridge.contracts import WINDOW_BYTES
from bridge.transports.context import TransportContext
from tests.across.places import numbered, row_when, rule, through
from tests.brokers import Proxy
from tests.support import eventually, make_queue, reading
from tests.transports.test_rabbitmq import broker_setting

BEATING = ("activemq", "artemis", "rabbitmq")


def test_a_silent_network_turns_status_bad_and_all_arrive_afterwards(site, at, name, request):
    """With heartbeats each second, STOMP notices within 3 s and AMQP within 12; status follows within 2 more."""
    with ExitStack() as stack:
        proxies, config = [], ""
        for kind in BEATING:
            place, port = at(kind), request.getfixturevalue(kind).port
            proxies.append(proxy := stack.enter_context(Proxy(port)))
            proxied = {"url": through(place.client.url, proxy.port), "heartbeat": "1s"}
            config += rule(f"from_{kind}", place.table(f"{name}.a", **proxied), to=place.table(f"{name}.from"))
            config += rule(f"to_{kind}", place.table(f"{name}.b"), to=place.table(f"{name}.to", **proxied))
        site.configure(config)
        site.start()

        def send(bodies):
            for kind in BEATING:
                for queue in "ab":
                    at(kind).client.send(f"{name}.{queue}", bodies)

        def until(kind, timeout=30, **wanted):
            return [row_when(site, f"{side}_{kind}", timeout, **wanted) for side in ("from", "to")]

        send([b"first"])
        for kind in BEATING:
            until(kind, state="idle", delivered=1)
        for proxy in proxies:
            proxy.stall()
        deadline = time.monotonic() + 20
        send(numbered(10))
        for kind, proxy in zip(BEATING, proxies, strict=True):
            for row in until(kind, deadline - time.monotonic(), state="outage"):
                assert re.match(rf"rules\.{row['name']}\b.*no (heartbeat|answer)", row["reason"])
            proxy.resume()
            proxy.cut()  # as the broker's own heartbeat check would, but sooner
        for kind in BEATING:
            for side in "from", "to":
                assert at(kind).bodies(f"{name}.{side}", 11) == [b"first", *numbered(10)]
            until(kind, state="idle", delivered=11, retrying=0, dead=0)


def test_a_long_task_does_not_look_like_a_dead_consumer(site, at, name):
    """The task outlasts the heartbeats, and Kafka's session and longest poll interval."""
    site.write(
        "tasks.py",
        """
        import time

        def slow(message):
            with open("runs", "a") as file:
                print(message.text(), file=file)
            time.sleep(8)
        """,
    )
    patience = {"options": {"session.timeout.ms": 6000, "max.poll.interval.ms": 6000}}
    keys = {kind: {"heartbeat": "1s"} for kind in BEATING} | {"kafka": patience}
    site.configure("".join(rule(k, at(k).table(name, **keys[k]), task={"python": "tasks:slow"}) for k in keys))
    for kind in keys:
        at(kind).client.send(name, [kind.encode()])
    instance = site.start()
    eventually(lambda: len(site.lines("runs")) == len(keys))
    connections = {each.laddr for each in psutil.Process(instance.pid).net_connections()}
    for kind in keys:
        site.until(kind, state="idle", delivered=1)
    assert connections <= {each.laddr for each in psutil.Process(instance.pid).net_connections()}
    assert instance.stop() == 0 and "outage" not in instance.log
    site.drain()
    assert sorted(site.lines("runs")) == sorted(keys)


def test_a_disk_alarm_is_named_in_status_and_holds_up_no_stop(site, at, rabbitmq, name):
    source, target = at("activemq"), at("rabbitmq")
    site.configure(rule("copy", source.table(name), to=target.table(name)))
    instance = site.start()
    site.until("copy", state="idle")
    with broker_setting(rabbitmq, "rabbit_disk_monitor:set_disk_free_limit(%d).", 2**60, 50_000_000):
        source.client.send(name, numbered(5))
        row = site.until("copy", state="outage")
        assert "alarm" in row["reason"] and "low on disk" in row["reason"]
        assert instance.stop(timeout=15) == 0
        row = site.row("copy")
    assert row["dead"] == row["retrying"] == 0 and row["delivered"] < 5
    assert source.bodies(name, 5 - row["delivered"]) == numbered(5)[row["delivered"] :]


def test_a_backlog_is_not_fetched_into_memory(site, at, name):
    """120 MB waits on each broker, and the task takes two messages a second."""
    site.write("tasks.py", "import time\n\ndef slow(message):\n    time.sleep(0.5)\n")
    kinds = ("activemq", "rabbitmq")
    site.configure("".join(rule(kind, at(kind).table(name), task={"python": "tasks:slow"}) for kind in kinds))
    for kind in kinds:
        at(kind).client.send(name, [bytes(200_000)] * 600)
    with site.api() as bridge:
        bridge.pause("*")
        memory = psutil.Process(site.start().pid).memory_info
        before = memory().rss
        bridge.resume("*")
    for kind in kinds:
        eventually(lambda: site.row(kind)["delivered"] >= 2)  # noqa: B023
    assert memory().rss - before < 4 * WINDOW_BYTES


def test_a_message_near_its_delivery_limit_is_secured_and_spends_no_attempt(site, at, name):
    """Restarts in an outage have used up 15 of a quorum queue's 20 deliveries."""
    quorum = at("quorum")
    quorum.client.send(name, [b"worn"])
    theirs = make_queue(quorum.client.url, name)
    for _ in range(15):
        with reading(theirs.source(TransportContext())) as take:
            take(1)
    site.write(
        "tasks.py",
        """
        from pathlib import Path
        from bridge import Unavailable

        def handle(message):
            if not Path("up").exists():
                raise Unavailable("still down")
            Path("runs").write_text(f"{message.text()} {message.attempt} {message.parameters}\\n")
        """,
    )
    site.configure(rule("work", quorum.table(name), task={"python": "tasks:handle"}))
    instance = site.start()
    site.until("work", state="outage", in_store=1, dead=0, retrying=0)
    assert instance.stop() == 0 and theirs.probe(TransportContext()) == 0
    site.write("up", "")
    site.drain()
    assert site.lines("runs") == ["worn 1 {}"]
