"""What every transport must do: first its source and destination as the planner builds them, then the commands."""

import re
import socket
import uuid
from contextlib import closing

import pytest

from bridge import Message
from bridge.contracts import Done
from bridge.engine.plan import Planner
from bridge.store.databases import Databases
from bridge.transports.context import TransportContext
from tests import brokers
from tests.across.places import KINDS, numbered, row_when, rule, toml
from tests.site import Site
from tests.support import eventually, hand_over, reading

PEEK_REFUSALS = {"artemis": "no browser", "quorum": "not a classic queue"}
TELLS_BACKLOG_WHILE_STOPPED = {"rabbitmq", "quorum", "kafka", "postgresql", "sqlite"}
HAS_IDENTITY = {"activemq", "artemis", "kafka", "postgresql", "sqlite"}


@pytest.fixture
def ends(site, place, name):
    """The queue's source and its destination."""
    site.configure(
        place.queue("Q", name) + "queues.IN = {}\n" + rule("read", "Q", task="dump") + rule("write", "IN", to="Q")
    )
    with site.api() as bridge, closing(Databases((config := bridge.context.config).store, "test")) as databases:
        planner = Planner(config, TransportContext(databases), drain=False)
        planner.lease.tried.wait()
        (read,), (write,) = planner.plan(config.rules["read"]), planner.plan(config.rules["write"])
        for lease in databases.leases.values():
            lease.tried.wait()
        yield read.broker, write.writer


def numbers(deliveries):
    return [int(delivery.message.body) for delivery in deliveries]


def test_what_is_not_acknowledged_comes_again(place, name, ends):
    source, _ = ends
    place.client.send(name, numbered(6))
    with reading(source) as take:
        first = take(6)
        source.ack(first[:2])
    with reading(source) as take:
        again = take(4)
        assert numbers(again) == [2, 3, 4, 5]
        if place.kind in HAS_IDENTITY:
            assert [delivery.key for delivery in again] == [delivery.key for delivery in first[2:]]
            assert len({delivery.identity for delivery in first}) == 6
        source.ack(again)
        eventually(source.drained)


def test_later_acknowledgements_never_cover_an_unsettled_message(place, name, ends):
    source, _ = ends
    place.client.send(name, numbered(6))
    with reading(source) as take:
        first = take(6)
        for group in [5], [1], [4, 2], [0]:
            source.ack([first[number] for number in group])
    expected = [3, 4, 5] if place.kind == "kafka" else [3]  # an offset cannot have gaps
    with reading(source) as take:
        again = take(len(expected))
        assert numbers(again) == expected
        source.ack(again)
        eventually(source.drained)


def test_order_holds_on_the_way_in_and_out(ends):
    source, destination = ends
    assert set(hand_over(destination, [Message(body) for body in numbered(1500)])) == {Done.DELIVERED}
    seen = []
    with reading(source) as take:
        while len(seen) < 1500:
            batch = take(1)
            batch += source.read(100, 2**20)
            source.ack(batch)
            seen += batch
    assert numbers(seen) == list(range(1500))


def test_drained_only_when_nothing_is_left(place, name, ends):
    source, _ = ends
    with reading(source) as take:
        eventually(source.drained)
        place.client.send(name, numbered(2))
        for _ in range(2):
            assert not source.drained()
            source.ack(take(1))
        eventually(source.drained)


def test_post_peek_status_and_drain(site, place, name):
    site.configure(place.queue("Q", name) + "queues.OUT = {}\n" + rule("copy", "Q", to="OUT"))
    lines = '{"body": "first", "parameters": {"n": 1}}\n{"body_base64": "AP8="}\n'
    assert site.cli("post", "Q", "--jsonl", "-", stdin=lines).stdout == "posted 2 messages to Q\n"

    if reason := PEEK_REFUSALS.get(place.kind):
        refused = site.cli("peek", "Q", status=1)
        assert re.fullmatch(rf"error: queues\.Q: .*{reason}.*\n", refused.stderr) and not refused.stdout
    else:
        first, second = site.json("peek", "Q")
        assert (first["body"], first["parameters"], second["body_base64"]) == ("first", {"n": 1}, "AP8=")

    (row,) = [row for row in site.json("status") if row["kind"] == "rule"]
    assert (row["state"], row["backlog"]) == ("stopped", 2 if place.kind in TELLS_BACKLOG_WHILE_STOPPED else None)

    site.drain()
    assert [(m.body, m.parameters) for m in site.peek("OUT")] == [(b"first", {"n": 1}), (b"\0\xff", {})]
    row = site.row("copy")
    assert (row["delivered"], row["backlog"]) == (2, 0 if place.kind in TELLS_BACKLOG_WHILE_STOPPED else None)


def test_too_large_is_a_dead_letter_and_no_outage(site, place, name):
    """17 MiB is past the default limits of RabbitMQ and Kafka. A database takes whatever the bridge does."""
    limit = {"max_message_size": "16MiB"} if place.kind in ("activemq", "artemis") else {}
    site.configure(place.queue("Q", name, **limit) + "queues.IN = {}\n" + rule("copy", "IN", to="Q"))
    bodies = [b"before", bytes(17 * 2**20), b"after"]
    site.post("IN", map(Message, bodies))
    done = site.drain(status=0 if place.is_database else 3)
    assert "outage" not in done.stderr
    if not place.is_database:
        with site.api() as bridge:
            (dead,) = bridge.dead()
        assert dead.message.body == bodies.pop(1) and re.search(
            "large|limit|max_message_size", dead.message.failure.error
        )
    assert place.bodies(name, len(bodies)) == bodies


@pytest.fixture(scope="module")
def troubled(at, kafka, tmp_path_factory):
    """One daemon and one `check --connect`. Each transport has a good queue, one that is away, and a wrong password."""
    site, name, config = Site(tmp_path_factory.mktemp("troubled")), uuid.uuid4().hex, ""
    with closing(site), socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for place in map(at, KINDS):
            url = place.client.url
            cases = {
                "good": {},
                "away": {"url": re.sub(r"127\.0\.0\.1:\d+", f"127.0.0.1:{closed.getsockname()[1]}", url)},
                "login": {"url": url.replace("bridge-secret", "not-the-secret")},
            }
            if place.kind == "sqlite":
                cases = {"good": {}, "away": {"url": f"sqlite:///{site.folder}/missing/queues.db"}}
            elif place.kind == "kafka":
                cases["login"] = {
                    "url": f"kafka://bridge:not-the-secret@127.0.0.1:{kafka.sasl_port}",
                    "sasl": {"mechanism": "SCRAM-SHA-512"},
                    "tls": {"ca_file": brokers.certificates().ca},
                }
            for case, keys in cases.items():
                label = f"{place.kind}_{case}"
                config += place.queue(label, name + label, **keys) + rule(
                    label, label, to=toml({"name": f"{label}_out"})
                )
        site.configure(config)
        instance = site.start(wait=False)
        yield site, name, site.cli("check", "--connect", status=1)
        assert instance.stop() == 0 and "not-the-secret" not in instance.log


def test_a_server_that_cannot_be_used_is_named_and_stops_no_other_rule(troubled, place):
    site, name, checked = troubled
    causes = {"away": "refused", "login": "login|password|authentication"}
    if place.kind == "sqlite":
        causes = {"away": "does not exist|unable to open"}
    assert f"queues.{place.kind}_good: connected" in checked.stdout
    assert "not-the-secret" not in checked.stdout + checked.stderr
    assert all(line.startswith("error: queues.") for line in checked.stderr.splitlines())
    for case, cause in causes.items():
        label = f"{place.kind}_{case}"
        told = rf"queues\.{label}\b.*(?i:{cause})"
        assert len(re.findall(told, checked.stderr)) == 1, checked.stderr
        assert re.match(told, row_when(site, label, state="outage")["reason"])
    place.client.send(f"{name}{place.kind}_good", [b"still moving"])
    row_when(site, f"{place.kind}_good", delivered=1)
