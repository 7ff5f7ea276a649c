"""The outage state machine by itself, on a clock that the test moves."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge import Message
from bridge.common.clock import Clock
from bridge.contracts import Delivery
from bridge.engine.outage import FIRST_ROUND, MAX_ASKED_WAIT, MAX_ROUND, Outage, OutageState
from bridge.errors import Down, Unavailable, Unconfirmed

HEALTHY, SUSPECTED, BACKING_OFF, PROBING = OutageState
REFUSED, DOWN, BROKE = Unavailable("503"), Down("refused"), Unconfirmed("the broker closed the connection")


class StillClock(Clock):
    now = 1000.0

    def monotonic(self):
        return self.now

    def time(self):
        return self.now + 10**9


class Machine(Outage):
    """Takes the steps that a worker takes."""

    def __init__(self):
        super().__init__(clock=StillClock())

    def meet(self, delivery, error):
        """Tells whether the message is blamed."""
        if not (is_blamed := self.blames(delivery, error)):
            self.note_failure([delivery], error)
        return is_blamed

    def fail_probe(self, delivery, error=REFUSED, **how):
        self.start_probe(delivery, **how)
        return self.meet(delivery, error)

    def pass_probe(self):
        self.start_probe(delivery := new())
        self.note_answer([delivery], delivered=True)

    def fail_round(self):
        """Returns how many probes the round had."""
        probes = 0
        while self.may_probe():
            probes += not self.fail_probe(new())
        return probes

    def sit_out_wait(self):
        wait = self.fault.retry_at - self._clock.now
        self._clock.now += wait - 0.001
        self.begin_round()
        assert self.state is BACKING_OFF
        self._clock.now += 0.002
        self.begin_round()
        assert self.state is PROBING
        return round(wait, 2)


def new(**fields):
    return Delivery(Message(), **fields)


@pytest.fixture
def outage():
    return Machine()


def test_a_refusal_is_an_outage_only_once_a_round_of_probes_has_failed(outage):
    assert (outage.state, outage.fault) == (HEALTHY, None)
    outage.meet(new(), REFUSED)
    assert (outage.state, outage.is_certain) == (SUSPECTED, False)
    assert outage.fail_round() == FIRST_ROUND
    assert (outage.state, outage.is_certain, outage.fault.reason) == (BACKING_OFF, True, "503")


@pytest.mark.parametrize("error", [DOWN, BROKE, Unavailable("429", not_before=1)])
def test_a_lost_connection_or_a_request_to_wait_backs_off_at_once(outage, error):
    outage.meet(new(), error)
    assert outage.state is BACKING_OFF and not outage.may_probe()


def test_rounds_and_waits_grow_to_their_limits_and_the_start_is_kept(outage):
    outage.meet(new(), DOWN)
    rounds = [(outage.sit_out_wait(), outage.fail_round()) for _ in range(8)]
    assert rounds == [(0.25, 8), (0.5, 16), *[(wait, MAX_ROUND) for wait in (1, 2, 4, 8, 10, 10)]]
    assert outage.fault.since == 1000 + 10**9


def test_a_delivered_probe_ends_the_outage_and_the_next_starts_afresh(outage):
    for _ in range(2):
        outage.meet(new(), DOWN)
        assert outage.sit_out_wait() == 0.25
        outage.pass_probe()
        assert (outage.state, outage.fault, outage.probe) == (HEALTHY, None, None)


def test_a_message_that_was_in_flight_before_the_outage_does_not_end_it(outage):
    outage.meet(new(), REFUSED)
    outage.note_answer([new()], delivered=True)
    assert outage.state is SUSPECTED


@pytest.mark.parametrize(("asked", "kept"), [(90, 90), (10**9, MAX_ASKED_WAIT)])
def test_no_probe_goes_before_the_time_that_the_destination_asked_for(outage, asked, kept):
    outage.meet(new(), Unavailable("429", not_before=asked))
    outage._clock.now += kept - 1
    outage.begin_round()
    assert not outage.may_probe()
    outage._clock.now += 1
    assert outage.may_probe()


def test_an_operator_can_cut_a_wait_short(outage):
    outage.meet(new(), Unavailable("429", not_before=600))
    outage.cut_wait_short()
    outage.begin_round()
    assert outage.state is PROBING and outage.may_probe()


def test_a_round_without_candidates_waits_and_an_outage_without_messages_ends(outage):
    outage.meet(only := new(), REFUSED)
    outage.note_no_candidate(in_flight=False)
    assert outage.state is BACKING_OFF and not outage.may_try(only)
    assert outage.may_probe()  # for a message that arrives meanwhile
    outage.sit_out_wait()
    assert outage.may_try(only)
    outage.note_no_candidate(in_flight=False)
    assert (outage.state, outage.suspects.recoveries) == (HEALTHY, 0)


def test_each_blame_needs_another_message_delivered_between_two_refusals(outage):
    bad = new()
    for _ in range(2):
        assert not outage.meet(bad, REFUSED) and not outage.fail_probe(bad)
        outage.pass_probe()
        assert outage.meet(bad, REFUSED) and outage.state is HEALTHY


def test_a_distant_probe_is_not_blamed_for_having_met_the_outage(outage):
    outage.meet(new(), REFUSED)
    outage.fail_probe(distant := new(), is_distant=True)
    outage.pass_probe()
    assert not outage.meet(distant, REFUSED)


def test_messages_that_were_blamed_before_use_up_no_round(outage):
    outage.meet(new(), REFUSED)
    while outage.may_try(blamed := new(was_blamed=True)):
        outage.fail_probe(blamed)
    assert (outage.state, outage.refused_messages) == (SUSPECTED, 1 + MAX_ROUND)


def test_a_doubt_from_one_outage_costs_no_attempt_in_the_next(outage):
    outage.meet(late := new(), REFUSED)
    outage.pass_probe()
    outage.meet(new(), REFUSED)
    outage.note_no_candidate(in_flight=False)
    assert not outage.blames(late, REFUSED)


def test_two_broken_connections_in_a_row_are_not_blamed_on_a_message(outage):
    passing, unlucky = new(), new()
    outage.note_failure([passing, unlucky], BROKE)
    outage.start_probe(passing)
    outage.note_answer([passing], delivered=True)
    assert not outage.meet(unlucky, BROKE)
    assert not outage.blames(unlucky, BROKE)  # the second outage still lasts
    outage.pass_probe()
    assert outage.blames(unlucky, BROKE)


def test_connections_that_break_within_one_outage_count_as_one_against_a_message(outage):
    unlucky = new()
    outage.note_failure([unlucky], BROKE)
    outage.note_failure([unlucky], BROKE)
    outage.pass_probe()
    assert not outage.blames(unlucky, BROKE)


MOVES = {
    HEALTHY: {HEALTHY, SUSPECTED, BACKING_OFF},
    SUSPECTED: {SUSPECTED, BACKING_OFF, HEALTHY},
    BACKING_OFF: {BACKING_OFF, PROBING, HEALTHY},
    PROBING: {PROBING, BACKING_OFF, HEALTHY},
}
STEPS = st.one_of(
    st.tuples(st.integers(0, 3), st.sampled_from([REFUSED, DOWN, BROKE, Unavailable("429", not_before=3)])),
    st.sampled_from(["pass", "none", 0.1, 20.0]),
)


@given(st.lists(STEPS, max_size=60))
def test_any_run_keeps_to_the_diagram_and_blames_nothing_without_a_delivery(steps):
    outage, messages, passed_since = Machine(), [new() for _ in range(4)], {}
    for step in steps:
        before = outage.state
        if isinstance(step, float):
            outage._clock.now += step
            outage.begin_round()
        elif step == "none" and outage.fault:
            outage.note_no_candidate(in_flight=False)
        elif step == "pass" and outage.fault and outage.may_probe():
            outage.pass_probe()
            passed_since = dict.fromkeys(passed_since, True)
        elif isinstance(step, tuple) and (before is HEALTHY or outage.may_probe()):
            message, error = messages[step[0]], step[1]
            if outage.meet(message, error) if before is HEALTHY else outage.fail_probe(message, error):
                assert passed_since.pop(message) and error is not DOWN
            else:
                passed_since.setdefault(message, False)
        assert outage.state in MOVES[before] and (outage.fault is None) == (outage.state is HEALTHY)
    outage._clock.now += 20
    outage.begin_round()
    assert outage.state is HEALTHY or outage.may_probe()  # no run leaves it waiting for ever
