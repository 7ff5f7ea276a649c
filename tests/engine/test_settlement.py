"""The drain loop against a source, a destination and a store that fail at random."""

import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge import Message
from bridge.config import Rule
from bridge.config.model import RuleSettings
from bridge.contracts import NOT_STARTED, Delivery, Destination, Done, Source
from bridge.engine.permit import Permit
from bridge.engine.plan import Plan
from bridge.engine.stats import RuleStats
from bridge.engine.worker import Worker
from bridge.errors import Down, Reject, Retry, Unavailable, Unconfirmed
from bridge.transports.kit.acks import CumulativeAcks
from bridge.transports.kit.writer import Writer

TOTAL = 60


class World(Source):
    """A broker whose handles die with their connection, and the record of what has been secured."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.trouble = 0.1
        self.left = list(range(TOTAL))
        self.delivered, self.parked = set(), {}
        self.connection = 0

    def may_fail(self):
        if self.chance.random() < self.trouble:
            raise Down("broken")

    def open(self, wake):
        self.may_fail()
        self.unread = list(self.left)

    def read(self, count, size):
        self.may_fail()
        taken = self.unread[: min(count, self.chance.randrange(8))]
        del self.unread[: len(taken)]
        return [Delivery(Message(b"", {"n": n}), (self.connection, n), 10, str(n)) for n in taken]

    def check(self):
        self.may_fail()

    def ack(self, deliveries):
        self.may_fail()
        for connection, n in (delivery.handle for delivery in deliveries):
            assert connection == self.connection, "a handle from an earlier connection"
            assert n in self.delivered or n in self.parked, "acknowledged before it was secured"
            self.left.remove(n)

    def close(self):
        self.connection += 1

    def drained(self):
        return not self.left

    def record_failures(self, failed, plain):
        self.may_fail()
        self.parked |= {delivery.handle[1]: verdict for delivery, verdict in failed}
        return [True] * len(failed)

    def end_receipts(self, keys):
        raise AssertionError("nothing was given a receipt")


class Fickle(Destination):
    def __init__(self, world, setbacks):
        self.world, self.setbacks = world, setbacks
        self.in_flight = []

    def open(self, report):
        self.report = None
        self.world.may_fail()
        self.report = report

    def recall(self):
        assert self.report, "recalled although it could not be opened"

    def write(self, deliveries):
        self.in_flight += deliveries

    def answer_some(self):
        world = self.world
        world.chance.shuffle(self.in_flight)
        for _ in range(world.chance.randint(0, len(self.in_flight))):
            delivery = self.in_flight.pop()
            if world.chance.random() < 3 * world.trouble:
                self.report([delivery], world.chance.choice(self.setbacks))
            else:
                world.delivered.add(delivery.handle[1])
                self.report([delivery], Done.DELIVERED)

    def close(self):
        assert not self.in_flight


@pytest.fixture
def play(monkeypatch):
    def play(seed, setbacks):
        world, clock = World(seed), [1000.0]
        destination = Fickle(world, setbacks)
        rule = Rule("r", "rules.r", RuleSettings(), "Q", None, None)
        permit = Permit(rule, SimpleNamespace(token="t", fault=None), needs_holder=False)
        permit.update(is_known=True)
        worker = Worker(Plan(rule, permit, RuleStats("r", "i"), [world], Writer(destination), world, world))
        with monkeypatch.context() as patch:
            patch.setattr("time.monotonic", lambda: clock[0])
            for turn in range(3000):
                world.trouble = 0.1 * (turn < 150)
                permit.update(paused_by="test" if world.chance.random() < world.trouble else None)
                clock[0] += world.chance.choice([0.01, 1, 20])
                worker._turn()
                destination.answer_some()
                if not (world.left or worker._window):
                    break
        assert (world.left, len(worker._window), worker._window.size) == ([], 0, 0)
        return world

    return play


@given(seed=st.integers())
def test_nothing_is_acknowledged_before_it_is_secured_and_all_is_in_the_end(play, seed):
    world = play(
        seed,
        [
            Retry("r"),
            Reject("r"),
            Unavailable("u"),
            Unavailable("u", after=5),
            Unconfirmed("u"),
            Down("d"),
            NOT_STARTED,
        ],
    )
    assert world.delivered | world.parked.keys() == set(range(TOTAL))


@given(seed=st.integers())
def test_a_destination_that_is_down_never_costs_an_attempt(play, seed):
    world = play(seed, [Down("d"), NOT_STARTED])
    assert (world.delivered, world.parked) == (set(range(TOTAL)), {})


@given(st.permutations(range(12)))
def test_a_cumulative_acknowledgement_covers_exactly_the_settled_run(order):
    prefix, covered = CumulativeAcks(), -1
    prefix.add(range(12))
    for count, handle in enumerate(order, 1):
        if (last := prefix.settle([handle])) is not None:
            covered = last
        assert covered + 1 == min(set(range(13)) - set(order[:count]))
