"""The receipt of a parked or staged row prevents a second row after a lost acknowledgement, and nothing else."""

import time

import pytest

from bridge.contracts import Done
from bridge.engine.receipts import THROUGH_AFTER
from bridge.errors import Retry
from tests.engine.rig import Broker, Service, rig

FAILOVER = 'mode = "failover"'


def failing_once():
    service = Service()
    service.answer = lambda delivery: Retry("once", after=0) if delivery.message.attempt == 1 else Done.DELIVERED
    return service


@pytest.mark.parametrize("settings", ["", FAILOVER, 'dedupe = "id"', f'{FAILOVER}\ndedupe = "id"'])
def test_a_message_that_is_delivered_again_on_purpose_runs_again(each_site, settings):
    broker, service = Broker(), failing_once()
    for runs in (1, 2):
        broker.add([1], id="m1")
        with rig(each_site, settings, broker=broker, service=service) as rule:
            rule.until(lambda: len(service.delivered) == runs)  # noqa: B023
            rule.stop()
            assert (rule.totals["retried"], rule.count("receipts"), rule.count("messages")) == (1, 0, 0)


def test_a_receipt_that_a_crash_left_swallows_no_failure(site):
    broker, service = Broker(), failing_once()
    for runs in (1, 2):
        broker.add([1])
        with rig(site, broker=broker, service=service) as rule:
            rule.until(lambda: len(service.delivered) == runs and not rule.count("messages"))  # noqa: B023
            assert rule.count("receipts") == 1


def test_a_failure_whose_row_exists_is_a_duplicate_and_not_a_retry(site, caplog):
    broker, service = Broker(), Service()
    service.answer = lambda delivery: Retry("later", after=3600)
    for counted in ("retried", "duplicates"):
        broker.add([1])
        with rig(site, broker=broker, service=service) as rule:
            rule.until(lambda: not broker.queue)
            assert (dict(rule.totals), rule.count("messages")) == ({counted: 1}, 1)
    assert caplog.text.count("will retry") == 1


def test_a_crash_before_the_acknowledgement_stages_no_second_copy(site):
    broker, service = Broker(limit=9), Service()
    broker.add(range(3))
    broker.loses_acks = True
    with rig(site, FAILOVER, broker=broker, service=service) as rule:
        rule.until(lambda: len(service.delivered) == 3 and not rule.count("messages"))
    broker.loses_acks = False
    with rig(site, FAILOVER, broker=broker, service=service) as rule:
        rule.until(lambda: rule.totals["duplicates"] == 3 and not rule.count("messages"))
    assert (service.delivered, broker.queue) == ([0, 1, 2], {})


def test_a_database_queue_gets_one_copy_of_a_message_that_is_staged_twice(site):
    broker = Broker()
    for counted in ("delivered", "duplicates"):
        broker.add([1])
        with rig(site, FAILOVER, broker=broker) as rule:
            rule.until(lambda: rule.totals[counted])  # noqa: B023
            rule.stop()
            assert rule.totals["staged"] == 1
    assert len(site.peek("OUT")) == 1


def test_a_receipt_ends_once_the_connection_has_outlived_the_acknowledgement(site, monkeypatch):
    broker, service, skipped = Broker(), Service(), [0.0]
    monkeypatch.setattr("bridge.engine.receipts.time", type("Clock", (), {"monotonic": lambda: now()}))

    def now():
        return time.monotonic() + skipped[0]

    def receipts_after(seconds):
        skipped[0] += seconds
        rule.turn()
        return rule.count("receipts")

    broker.add([1])
    with rig(site, FAILOVER, broker=broker, service=service) as rule:
        rule.until(lambda: service.delivered and not broker.queue)
        assert receipts_after(THROUGH_AFTER / 2) == 1
        broker.broken = True
        assert receipts_after(THROUGH_AFTER) == 1
        rule.until(lambda: broker.opened == 2)
        assert receipts_after(THROUGH_AFTER + 1) == 0
