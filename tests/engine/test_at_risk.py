"""A message that shows an earlier delivery is in the store before anything can return it again."""

import pytest

from bridge.contracts import Done
from bridge.errors import Down, Reject, Unavailable
from tests.engine.rig import Broker, Service, rig


@pytest.mark.parametrize("mode", ["", 'mode = "failover"\nmax_staged = 5'])
@pytest.mark.parametrize("hindrance", ["pause", "down", "refusals", "rate limit"])
def test_returned_messages_outlive_stops_and_broken_connections_in_order(site, mode, hindrance):
    broker, service = Broker(), Service()
    broker.add(range(120))
    outcome = {"down": Down("away"), "refusals": Unavailable("503")}.get(hindrance, Done.DELIVERED)
    service.answer = lambda delivery: outcome
    limit = 'rate_limit = "1/h"' if hindrance == "rate limit" else ""
    with rig(site, mode, limit, broker=broker, service=service) as rule:
        rule.until(lambda: broker.unacked)
        if hindrance == "pause":
            rule.permit.update(paused_by="test")
        for n in broker.inbox[10:]:  # as if another reader had returned them
            broker.returns[n] = 1
        rule.turn()
        broker.broken = True
        rule.turn()
        rule.stop()
        assert broker.discarded == []
        assert rule.count("messages") <= 50  # the rest of the queue stays at the broker
    service.answer = lambda delivery: Done.DELIVERED
    with rig(site, mode, broker=broker, service=service) as rule:
        rule.until(lambda: len(set(service.delivered)) == 120)
    assert list(dict.fromkeys(service.delivered)) == list(range(120))


def test_a_stop_secures_what_was_returned_to_the_prefetch_since_the_last_turn(site):
    broker = Broker()
    with rig(site, broker=broker, service=Service()) as rule:
        rule.until(lambda: broker.opened)
        broker.add(range(80), returns=1)
        broker.check()
        rule.stop()
        assert (broker.discarded, rule.count("messages"), len(broker.queue)) == ([], 50, 30)


def test_an_unreadable_message_at_risk_becomes_a_dead_letter_even_in_a_pause(site):
    class Garbling(Broker):
        def _give(self, count):
            deliveries = super()._give(count)
            for delivery in deliveries:
                delivery.error = Reject("garbled")
            return deliveries

    broker = Garbling()
    with rig(site, broker=broker, service=Service()) as rule:
        rule.until(lambda: broker.opened)
        rule.permit.update(paused_by="test")
        broker.add([0], returns=1)
        rule.until(lambda: not broker.queue)
        assert rule.totals["dead"] == rule.count("messages") == 1


def test_an_ordered_intake_keeps_the_order_when_the_store_fails_during_a_rescue(site, monkeypatch):
    def refuse(deliveries):
        raise Down("the disk is full")

    broker, service = Broker(prefetch=5), Service()
    with rig(site, 'mode = "failover"', broker=broker, service=service) as rule:
        intake = rule.workers[0]
        rule.until(lambda: broker.opened)
        rule.permit.update(paused_by="test")
        broker.add(range(5), returns=1)
        rule.until(lambda: not broker.queue)
        with monkeypatch.context() as patch:
            patch.setattr(intake.plan.retry_store, "add_untried", refuse)
            broker.add(range(5, 10), returns=1)
            rule.permit.update(paused_by=None)
            rule.until(lambda: intake._outage.is_certain)
        rule.until(lambda: len(service.delivered) == 10)
    assert service.delivered == list(range(10))
