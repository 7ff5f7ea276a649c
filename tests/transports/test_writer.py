"""The writer in front of a scripted destination, on a clock that the test moves."""

import random

import pytest

from bridge.common.clock import Clock
from bridge.contracts import NOT_STARTED, BatchRefused, Delivery, Destination, Done, Limits
from bridge.errors import Down, Reject, Unavailable, Unconfirmed
from bridge.message import Message
from bridge.transports.kit.writer import MAX_RETURNS, Writer

CAUSE = Reject("too large")
REFUSED = BatchRefused(CAUSE)


class StillClock(Clock):
    now = 0.0

    def monotonic(self):
        return self.now


class Scripted(Destination):
    """Keeps its batches until the test answers them."""

    def __init__(self, **limits):
        self.limits = Limits(**limits)

    def open(self, report):
        self.report, self.batches = report, []

    def write(self, batch):
        self.batches.append(list(batch))

    def close(self):
        pass

    def answer(self, outcome):
        self.report(self.batches.pop(0), outcome)


class Halting(Scripted):
    """Keeps order as the writer asks: once it has given messages back, it starts nothing until it is recalled."""

    is_halted = False

    def write(self, batch):
        self.before_write()
        if self.is_halted:
            self.report(batch, NOT_STARTED)
        else:
            super().write(batch)

    def before_write(self):
        """A test replaces this, to report as another thread could after the writer has cut its batch."""

    def give_back(self):
        self.is_halted = True
        while self.batches:
            self.answer(NOT_STARTED)

    def recall(self):
        self.is_halted = False


class Owner:
    """Knows each message by its number."""

    def __init__(self, destination):
        self.clock = StillClock()
        self.writer = Writer(destination, "queues.Q", self.clock)
        self.outcomes, self.count, self.is_woken = {}, 0, False
        self.open()

    def open(self):
        self.writer.open(self._note, self._wake)

    def _note(self, deliveries, outcome):
        assert deliveries and not isinstance(outcome, BatchRefused)
        for number in numbers(deliveries):
            assert number not in self.outcomes, "reported twice"
            self.outcomes[number] = outcome
        self._wake()

    def _wake(self):
        self.is_woken = True

    def write(self, count, size=0, alone=False):
        first, self.count = self.count, self.count + count
        self.writer.write([Delivery(Message(), n, size, alone=alone) for n in range(first, self.count)])

    def wait(self, seconds=0):
        self.clock.now += seconds
        self.is_woken = False
        self.writer.advance()

    def kinds(self):
        return [type(self.outcomes[number]) for number in sorted(self.outcomes)]


def numbers(deliveries):
    return [delivery.handle for delivery in deliveries]


def written(destination):
    return [numbers(batch) for batch in destination.batches]


@pytest.mark.parametrize("seed", range(200))
def test_each_message_gets_one_report_and_order_holds_through_refusals_and_returns(seed):
    """The owner advances only when it is woken, so a wake that is missing leaves messages without a report."""
    dice = random.Random(seed)
    limits = {"batch_count": [1, 3, 16, 99], "batch_bytes": [20, 2**63], "batches": [1, 2, 99], "gather": [1, 8]}
    destination = Halting(confirm_timeout=30, **{name: dice.choice(values) for name, values in limits.items()})
    owner, bad = Owner(destination), set(dice.sample(range(60), dice.choice([0, 1, 9])))
    arrived, confirmed, returns = [], [], 0

    def serve():
        nonlocal returns
        if not destination.batches:
            return
        batch, declared = destination.batches[0], destination.limits
        assert len(destination.batches) <= declared.batches and len(batch) <= declared.batch_count
        assert sum(delivery.size for delivery in batch[:-1]) < declared.batch_bytes
        if returns < MAX_RETURNS and dice.random() < 0.2:
            returns += 1
            destination.give_back()
        elif bad.intersection(numbers(batch)):
            for delivery in dice.sample(destination.batches.pop(0), len(batch)):
                destination.report([delivery], REFUSED)
            destination.give_back()
            returns = 1
        else:
            arrived.extend(numbers(batch))
            confirmed.extend(batch)
            destination.answer(Done.DELIVERED)
            destination.report([dice.choice(confirmed)], dice.choice([NOT_STARTED, Down("late"), Done.DROPPED]))
            returns = 0

    destination.before_write = lambda: dice.random() < 0.3 and serve()
    while owner.count < 60 or destination.batches or owner.is_woken:
        if owner.count < 60 and dice.random() < 0.3:
            owner.write(min(dice.randint(1, 25), 60 - owner.count), dice.randint(0, 9), alone=dice.random() < 0.1)
        elif owner.is_woken and dice.random() < 0.7:
            owner.wait(dice.random())
        else:
            serve()
    assert arrived == [number for number in range(60) if number not in bad]
    assert owner.outcomes == {number: CAUSE if number in bad else Done.DELIVERED for number in range(60)}


@pytest.mark.parametrize("seed", range(200))
def test_each_message_gets_one_report_whatever_the_destination_answers(seed):
    dice = random.Random(seed)
    owner = Owner(destination := Scripted(batch_count=dice.choice([1, 4, 99]), batches=3, confirm_timeout=30))
    outcomes = [Done.DELIVERED, NOT_STARTED, REFUSED, CAUSE] * 6 + [Unavailable(), Unconfirmed(), Down()]

    def answer():
        if batch := destination.batches and dice.choice(destination.batches):
            destination.report(dice.sample(batch, dice.randint(1, len(batch))), dice.choice(outcomes))

    steps = [lambda: owner.write(dice.randint(1, 9)), owner.writer.recall, lambda: owner.wait(5), *[answer] * 4]
    for step in dice.choices(steps, k=60):
        step()
    for _ in range(3):
        owner.wait(31)
    assert sorted(owner.outcomes) == list(range(owner.count)) and not owner.writer.has_work


def test_a_small_batch_waits_while_more_than_it_has_is_unanswered():
    owner = Owner(destination := Scripted(gather=4))
    for count in 2, 1, 2, 3, 1:
        owner.write(count)
    assert written(destination) == [[0, 1], [2, 3, 4], [5, 6, 7, 8]]


def test_a_refused_message_is_found_by_halves():
    owner, tried = Owner(destination := Scripted(batch_count=8, batches=1)), []
    owner.write(10)
    while destination.batches:
        tried += written(destination)
        destination.answer(REFUSED if 2 in tried[-1] else Done.DELIVERED)
        owner.wait()
    assert tried[1:] == [[0, 1, 2, 3], [0, 1], [2, 3], [2], [3], [4, 5, 6, 7], [8, 9]]
    assert owner.kinds() == [Done] * 2 + [Reject] + [Done] * 7


def test_a_search_keeps_to_the_limits_and_behind_older_returns():
    owner = Owner(destination := Scripted(batch_count=2))
    owner.write(8)
    for outcome in NOT_STARTED, REFUSED, REFUSED, REFUSED:
        destination.answer(outcome)
    owner.wait()
    assert written(destination) == [[0, 1]]


def test_an_answer_from_an_earlier_connection_is_ignored():
    owner = Owner(destination := Scripted())
    owner.write(2)
    late, (batch,) = destination.report, destination.batches
    owner.writer.close()
    owner.open()
    owner.writer.write(batch)
    late(batch, Done.DELIVERED)
    assert not owner.outcomes
    destination.answer(CAUSE)
    assert owner.kinds() == [Reject] * 2


def test_the_timeout_runs_for_the_oldest_message_and_ends_all():
    owner = Owner(destination := Scripted(batch_count=1, batches=2, confirm_timeout=10))
    owner.write(4)
    owner.wait(9)
    destination.answer(Done.DELIVERED)
    for seconds in 0, 10:
        owner.wait(seconds)
    assert owner.kinds() == [Done]
    owner.wait(0.1)
    destination.answer(Done.DELIVERED)
    assert owner.kinds() == [Done, Unconfirmed, Unconfirmed, Down]
    assert str(owner.outcomes[1]) == "queues.Q: no confirmation in 10 s"


def test_a_timed_destination_gets_more_time_and_the_first_word():
    class Uploading(Scripted):
        def overdue(self):
            if owner.clock.now > 30:
                self.answer(Down("rolled back"))
            return owner.clock.now <= 30

    owner = Owner(Uploading(batch_count=1, confirm_timeout=10))
    owner.write(2)
    for _ in range(2):
        owner.wait(11)
    assert not owner.outcomes
    owner.wait(11)
    assert owner.kinds() == [Down, Unconfirmed]


def test_nothing_starts_between_an_outage_and_the_recall():
    owner = Owner(destination := Scripted(batch_count=1, batches=1))
    owner.write(2)
    destination.answer(Unavailable())
    owner.write(1)
    assert not destination.batches and [owner.outcomes[1], owner.outcomes[2]] == [NOT_STARTED] * 2
    owner.writer.recall()
    owner.write(1)
    assert written(destination) == [[3]]


def test_what_comes_back_after_a_recall_goes_to_the_owner():
    owner = Owner(destination := Scripted(batch_count=1, batches=1))
    owner.write(2)
    owner.writer.recall()
    destination.answer(NOT_STARTED)
    assert owner.outcomes == {0: NOT_STARTED, 1: NOT_STARTED} and not owner.writer.has_work


@pytest.mark.parametrize("step", [Writer.advance, Writer.recall])
def test_what_waits_behind_a_broken_connection_is_down(step):
    owner = Owner(destination := Scripted(batch_count=1, batches=1))
    owner.write(2)
    destination.answer(Unconfirmed())
    step(owner.writer)
    assert owner.kinds() == [Unconfirmed, Down]


def test_endless_returns_are_an_outage():
    owner = Owner(destination := Scripted())
    owner.write(1)
    for _ in range(MAX_RETURNS + 1):
        assert not owner.outcomes
        destination.answer(NOT_STARTED)
        owner.wait()
    assert owner.kinds() == [Down]


@pytest.mark.parametrize(("error", "kind"), [(Down("away"), Down), (KeyError("a bug"), Unconfirmed)])
def test_a_write_that_raises_is_an_outage(error, kind):
    class Raising(Scripted):
        def write(self, batch):
            raise error

    owner = Owner(Raising(batch_count=1))
    owner.write(2)
    assert owner.kinds() == [kind, Down]
