"""A short campaign on the session's brokers, and proof that it notices a real loss and a rule that is stuck."""

from contextlib import suppress

import pytest

from tests.brokers import Missing
from tests.chaos.faults import Faults, campaign, small_disk
from tests.chaos.flows import FLOWS
from tests.chaos.ledger import Flow
from tests.chaos.rig import Rig, table
from tests.support import eventually

pytestmark = pytest.mark.timeout(600)  # the brokers' start counts too; every wait has a deadline of its own

ACKNOWLEDGE_EARLY = """
import sys

if sys.orig_argv[2:3] == ["run"]:
    from bridge.engine.fetcher import Fetcher

    admit = Fetcher.admit

    def admit_and_acknowledge(self, deliveries, source):
        self.sources[source].ack(deliveries)
        return admit(self, deliveries, source)

    Fetcher.admit = admit_and_acknowledge
"""


def test_short_campaign(tmp_path, postgres, activemq, artemis, rabbitmq, kafka):
    """Brokers that take long to start, and stalls, which take long to notice, are left to the full one."""
    brokers = {broker.name: broker for broker in (postgres, activemq, artemis, rabbitmq, kafka)}
    with Rig(tmp_path, brokers, FLOWS, seed=7) as rig:
        kinds, disk = ["seek", "slow", "cut", "change", "recreate", "freeze", "restore", "kill", "cut"], None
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


def test_the_checker_catches_a_rule_that_is_stuck_while_status_gives_no_reason(tmp_path, postgres):
    """A row that is due in the far future stands in for one that the bridge has forgotten."""
    flow = Flow("postgres", "postgres")
    with Rig(tmp_path, {"postgres": postgres}, [flow], instances=1) as rig:
        (message,) = rig.ledger.compose(flow, 1)
        with rig.clients["postgres"].connect() as connection:
            insert = "INSERT INTO bridge_messages (queue, body, due_at) VALUES (%s, %s, %s)"
            connection.execute(insert, (rig.queue(flow), message.body, 2**42))
        assert "missing" in rig.settle(patience=0.3, silence=0.1)
        assert not rig.troubles  # status says that no instance runs the rule

        rig.start()
        rig.site.until(flow.name, state="idle")
        assert "missing" in rig.settle(patience=0.3, silence=0.1)
        assert rig.troubles == [f"{flow.name}: stuck: 1 waited for 0.1 s while status said idle"]
