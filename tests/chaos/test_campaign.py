"""A short campaign on the session's brokers, and proof that its checker can fail."""

from contextlib import suppress

import pytest

from tests.brokers import Missing
from tests.chaos.faults import Faults, campaign, small_disk
from tests.chaos.flows import FLOWS
from tests.chaos.ledger import Flow, Ledger
from tests.chaos.rig import Rig, table
from tests.support import eventually

pytestmark = pytest.mark.timeout(600)  # the brokers' start counts too; every wait has a deadline of its own

ACKNOWLEDGE_EARLY = """
import sys

if sys.orig_argv[2:3] == ["run"]:
    from bridge.engine.worker import Worker

    admit = Worker._admit

    def admit_and_acknowledge(self, deliveries, feed):
        self.feeds[feed].ack(deliveries)
        admit(self, deliveries, feed)

    Worker._admit = admit_and_acknowledge
"""


def test_short_campaign(tmp_path, postgres, activemq, artemis, rabbitmq, kafka):
    """Brokers that take long to start, and stalls, which take long to notice, are left to the full one."""
    brokers = {broker.name: broker for broker in (postgres, activemq, artemis, rabbitmq, kafka)}
    with Rig(tmp_path, brokers, FLOWS, seed=7) as rig:
        kinds, disk = ["cut", "reload", "cut", "freeze", "cut", "kill", "cut", "cut"], None
        with suppress(Missing):
            disk = small_disk(rig)
            kinds.insert(3, "fill")
        rig.start()
        campaign(Faults(rig, disk), seed=7, messages=8000, rounds=[kinds], longest=3)
        counts, findings = rig.verdict()
    assert not findings, table(counts)
    assert all(counted["sent"] for counted in counts.values())


def test_the_checker_catches_an_early_acknowledgement(tmp_path, postgres, rabbitmq):
    flow = Flow("postgres", "rabbitmq")
    with Rig(tmp_path, {"postgres": postgres, "rabbitmq": rabbitmq}, [flow], instances=1) as rig:
        (node,) = rig.nodes
        (tmp_path / "patch").mkdir()
        rig.site.write("patch/sitecustomize.py", ACKNOWLEDGE_EARLY)
        honest, rig.site.env = rig.site.env, rig.site.env | {"PYTHONPATH": str(tmp_path / "patch")}
        rig.start()
        rig.send_now(10)
        assert rig.settle() is None

        node.proxies["rabbitmq"].stall()
        rig.send_now(10)
        eventually(lambda: not rig.query("SELECT id FROM bridge_messages"), what="the early acknowledgement")
        node.proxies["rabbitmq"].resume()
        rig.site.env = honest
        Faults(rig).kill(node, 0)

        rig.send_now(10)
        eventually(lambda: rig.ledger.missing()[flow.name] <= 10, what="the last ten")
        assert "missing" in rig.settle(patience=0.5)
        counts, findings = rig.verdict()
    assert counts[flow.name]["lost"] == 10
    assert findings == [f"{flow.name}: lost: 10, from 10 to 19"]


def test_the_checker_counts_every_other_breach():
    flow = Flow("kafka", "postgres", "keyed")
    ledger = Ledger([flow], seed=1)
    sent = [(message.body, message.headers["lane"]) for message in ledger.compose(flow, 20)]
    for number in (1, 0, 10, 2, 1):  # 0 and 1 are of different groups, 2 and 10 of one
        ledger.receive("postgres", *sent[number])
    ledger.receive("postgres", sent[3][0] + b"\0", sent[3][1])
    ledger.receive("postgres", sent[4][0], None)
    ledger.receive("kafka", *sent[5])
    ledger.receive("postgres", *sent[6], unplanned_attempts=1)
    assert ledger.counts[flow.name] == {"reordered": 1, "duplicated": 1, "altered": 3, "attempts": 1}
