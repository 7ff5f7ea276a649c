"""What a worker publishes: the fate of each message, and its own status."""

import time
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime

from bridge import Message, Reject, Retry
from bridge.contracts import Delivery, Done
from bridge.engine.events import Fate
from bridge.engine.status import AskDrained, Stop
from bridge.engine.worker import Worker
from tests.engine.rig import Broker, Service, rig
from tests.support import eventually


def listening(rule, listener):
    rule.workers = [Worker(replace(worker.plan, listeners=[listener])) for worker in rule.workers]


def test_each_fate_is_one_event_before_the_acknowledgement_and_the_counters_agree(site):
    broker, service, heard = Broker(), Service(), []
    outcomes = [Done.DELIVERED, Done.DUPLICATE, Done.DROPPED, Retry("later"), Reject("never")]
    service.answer = lambda delivery: outcomes[delivery.message.parameters["n"]]
    broker.add(range(5))
    broker.add([5], expires_at=datetime(2000, 1, 1, tzinfo=UTC))

    def listen(event):
        [number] = [delivery.message.parameters["n"] for delivery in event.deliveries]
        heard.append((number, event.fate, [failure.error[:7] for failure in event.failures], number in broker.queue))

    with rig(site, 'retry.delay = "1h"', broker=broker, service=service) as rule:
        listening(rule, listen)
        rule.until(lambda: not broker.queue)
    assert sorted(heard) == [
        (0, Fate.DELIVERED, [], True),
        (1, Fate.DUPLICATE, [], True),
        (2, Fate.DROPPED, [], True),
        (3, Fate.RETRIED, ["later"], True),
        (4, Fate.DEAD, ["never"], True),
        (5, Fate.DEAD, ["expired"], True),
    ]
    assert rule.totals == Counter(fate.value for _, fate, _, _ in heard)


class Undecoded(Broker):
    def __init__(self):
        super().__init__(prefetch=500)
        self.decoded, self.acks = [], []

    def decode(self, number):
        self.decoded.append(number)
        return Message(b"", {"n": number})

    def _give(self, count):
        return [Delivery(None, each.handle, raw=each.handle, decode=self.decode) for each in super()._give(count)]

    def ack(self, deliveries):
        self.acks.append(len(deliveries))
        super().ack(deliveries)


class Whole(Service):
    """Confirms each batch as one, and looks into only its last message."""

    limits = Service.limits._replace(window=1000)

    def write(self, batch):
        self.last = batch[-1].message
        self.report(batch, Done.DELIVERED)


def test_a_batch_passes_as_one_and_only_what_is_asked_for_is_decoded(site):
    broker, service, sizes = Undecoded(), Whole(), []
    broker.add(range(500))
    with rig(site, broker=broker, service=service) as rule:
        listening(rule, lambda event: sizes.append(len(event.deliveries)))
        rule.until(lambda: not broker.queue)
    assert (sizes, broker.acks, broker.decoded, service.last.hops) == ([500], [500], [499], 1)


class Plain(Broker):
    """Has only the four methods that a source must have."""

    check = drained = read_at_risk = stop_receiving = None


def test_a_source_of_four_methods_is_drained_when_a_read_finds_nothing(site):
    broker, service = Plain(), Service()
    broker.add(range(3))
    with rig(site, broker=broker, service=service) as rule:
        [worker] = rule.workers
        worker.send(AskDrained(asked := time.monotonic()))
        worker.start()
        try:
            status = eventually(lambda: (status := worker.status).drained_at > asked and status)
        finally:
            worker.send(Stop(time.monotonic() + 10))
            worker.join(30)
    assert (service.delivered, status.in_hand, worker.is_alive()) == ([0, 1, 2], 0, False)


def test_an_old_count_of_staged_messages_does_not_pass_for_the_end_of_a_drain(site):
    broker, service = Broker(), Service()
    broker.add(range(10))
    with rig(site, 'mode = "failover"\nmax_staged = 5', broker=broker, service=service) as rule:
        staging = rule.workers[0]
        eventually(lambda: staging._turn() and len(broker.queue) == 5)
        staging.plan.writer.destination._count_at = float("inf")  # as after a count that took long
        rule.until(lambda: len(service.delivered) == 5 and not rule.count("messages"))
        staging.send(AskDrained(time.monotonic()))
        staging._take_commands()
        staging._turn()
        assert staging._is_asked and len(staging._window) == 5
