"""Strict order across three instances whose task fails at random, while they are killed and frozen."""

import time

import pytest

from tests.chaos.faults import Faults
from tests.chaos.ledger import Flow
from tests.chaos.rig import PATIENCE, Rig, table
from tests.support import eventually

pytestmark = pytest.mark.timeout(600)  # the brokers' start counts too; every wait has a deadline of its own

SOURCES = ("postgres", "activemq", "rabbitmq", "kafka")


def test_order_holds_through_failures_kills_and_freezes(tmp_path, postgres, activemq, rabbitmq, kafka):
    brokers = {broker.name: broker for broker in (postgres, activemq, rabbitmq, kafka)}
    flows = [Flow(source, "task", mode) for source in SOURCES for mode in ("failover", "keyed")]
    with Rig(tmp_path, brokers, flows, seed=5, instances=3) as rig:
        faults = Faults(rig)

        def active():
            """The instance that works on the first failover rule."""
            states = next(row["instances"] for row in rig.status() if row["name"] == flows[0].name)
            return next((node for node in rig.nodes if states.get(node.name) in ("running", "idle")), None)

        def in_mid_stream():
            heard = rig.ledger.received()
            sending = rig.send(150, bursts=5, seconds=1)
            eventually(lambda: rig.ledger.received() > heard + 100, PATIENCE, "the rules to move")
            return sending, eventually(active, PATIENCE)

        rig.start()
        for fault in ("kill", "freeze", "kill"):
            sending, node = in_mid_stream()
            if fault == "kill":
                faults.kill(node, 0)
            else:
                with faults.frozen(node):
                    eventually(lambda node=node: active() not in (None, node), PATIENCE, "a standby to take over")
                    time.sleep(0.5)  # it wakes with its messages in hand, while their successors are in work
            for future in sending:
                future.result()
        assert rig.settle() is None
        counts, findings = rig.verdict()
    assert not findings, table(counts)
    assert all(counted["sent"] == 450 for counted in counts.values())
    assert any("planned" in instance.log for instance in rig.site.instances)
