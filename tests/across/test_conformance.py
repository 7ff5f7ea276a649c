"""What the commands must do on every transport. test_suite.py covers the sources and destinations themselves."""

import re
import socket
import uuid
from contextlib import closing

import pytest

from bridge import Message
from tests import brokers
from tests.across.places import KINDS, row_when, rule, through, toml
from tests.site import Site

PEEK_REFUSALS = {"artemis": "no browser", "quorum": "not a classic queue"}
TELLS_BACKLOG_WHILE_STOPPED = {"rabbitmq", "quorum", "kafka", "postgresql", "sqlite"}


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
                "away": {"url": through(url, closed.getsockname()[1])},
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
