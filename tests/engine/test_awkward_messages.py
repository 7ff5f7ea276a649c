"""No one message, and no error in a plugin, stops a worker or makes it start over for ever."""

import functools
import time

import pytest

from bridge.contracts import Done
from bridge.engine.outage import MAX_ROUND
from bridge.engine.status import Stop
from bridge.errors import Retry, Unavailable
from tests.engine.flows import numbered, plain_sql
from tests.engine.rig import Broker, Service, rig
from tests.support import eventually

NESTED = functools.reduce(lambda inner, _: [inner], range(5000), [])
REFUSE = """
    CREATE TRIGGER refuse BEFORE {event} ON bridge_messages WHEN {condition} BEGIN SELECT RAISE(ABORT, 'no'); END
"""


def failing_first(error="no"):
    service = Service()
    service.answer = lambda delivery: Done.DELIVERED if delivery.message.parameters["n"] else Retry(error)
    return service


@pytest.mark.parametrize("mode", ["", 'mode = "failover"'])
@pytest.mark.parametrize("returns", [0, 1])
@pytest.mark.parametrize("value", [NESTED, object()], ids=["nested", "no stored form"])
def test_a_message_that_cannot_be_parked_or_staged_is_a_dead_letter(site, mode, returns, value):
    broker, service = Broker(), failing_first()
    broker.add([0], returns, body=b"kept", parameters={"n": 0, "odd": value})
    broker.add([1, 2], returns)
    with rig(site, mode, broker=broker, service=service) as rule:
        rule.until(lambda: len(service.delivered) == 2 and not broker.queue)
    with site.api() as bridge:
        [dead] = bridge.dead()
    assert (dead.message.body, dead.message.hops, broker.opened) == (b"kept", 0, 1)


def test_an_error_text_that_the_store_refuses_is_kept_in_a_plain_form(site):
    service = failing_first("5 €")
    with rig(site, service=service) as rule:
        site.post("IN", numbered(3))
        with plain_sql(f"sqlite:///{site.folder}/bridge.db") as sql:
            sql(REFUSE.format(event="UPDATE", condition="NEW.error LIKE '%€%'"))
        rule.until(lambda: len(service.delivered) == 2)
    with site.api() as bridge:
        assert bridge.dead()[0].message.failure.error.startswith("5 \\u20ac; it could not be stored as it was")


def test_a_message_that_the_store_refuses_in_every_form_stays_at_its_source_alone(site):
    broker, service = Broker(), failing_first()
    broker.add(range(3))
    with rig(site, broker=broker, service=service) as rule:
        with plain_sql(f"sqlite:///{site.folder}/bridge.db") as sql:
            sql(REFUSE.format(event="INSERT", condition="1"))
        rule.until(lambda: list(broker.queue) == [0])
        assert "stays at its source" in rule.workers[0]._settlement.recorder.fault.reason
        assert dict(rule.totals) == {"delivered": 2}


def test_a_row_with_a_garbled_past_is_a_dead_letter(site):
    service = Service()
    with rig(site, service=service) as rule:
        site.post("IN", numbered(3))
        with plain_sql(f"sqlite:///{site.folder}/bridge.db") as sql:
            sql("UPDATE bridge_messages SET attempts = 'many', history = '?', fingerprint = 7 WHERE id = 1")
        rule.until(lambda: len(service.delivered) == 2 and rule.totals["dead"] == 1)


def test_a_message_that_makes_submit_raise_is_found_and_the_source_stays_connected(site):
    broker, service = Broker(), Service()
    service.answer = lambda delivery: 1 / delivery.message.parameters["n"] and Done.DELIVERED
    broker.add(range(3))
    with rig(site, "retry.attempts = 1", broker=broker, service=service) as rule:
        rule.until(lambda: not broker.queue)
        assert (service.delivered, rule.totals["dead"], broker.opened) == ([1, 2], 1, 1)


def test_a_worker_outlives_a_plugin_that_exits(site):
    class Exiting(Broker):
        def open(self, wake):
            super().open(wake)
            if self.opened == 1:
                raise SystemExit(0)

    broker, service = Exiting(), Service()
    broker.add([1])
    with rig(site, 'loop_delay = "50ms"', broker=broker, service=service) as rule:
        [worker] = rule.workers
        worker.start()
        try:
            eventually(lambda: service.delivered)
        finally:
            worker.send(Stop(time.monotonic() + 10))
            worker.join(30)


def test_a_service_that_is_down_is_not_sent_every_message_that_was_once_blamed(site):
    service, tried = Service(), []
    service.answer = lambda delivery: tried.append(delivery) or Unavailable("503")
    history = '[{"attempt": 1, "at": "", "kind": "unavailable", "error": "503"}]'
    with rig(site, service=service) as rule:
        site.post("IN", numbered(300))
        with plain_sql(f"sqlite:///{site.folder}/bridge.db") as sql:
            sql("UPDATE bridge_messages SET state = 'retry', attempts = 1, history = :history", history=history)
        rule.until(lambda: rule.workers[0]._outage.is_certain)
    assert len(tried) <= MAX_ROUND
