"""The state machine by which a worker backs off from its destination. No I/O; docs/architecture.md draws it."""

from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum

from bridge.common.clock import SYSTEM_CLOCK, Clock
from bridge.contracts import Delivery
from bridge.engine.fault import Fault, usual_wait
from bridge.engine.suspects import MAX_SUSPECTS, Suspects
from bridge.errors import Down, OutageError, Unavailable, Unconfirmed

FIRST_ROUND = 3  # probes that must fail too before a refusal counts as an outage
MAX_ROUND = 32  # probes in a later round, and as many again of messages that were blamed before
MAX_ASKED_WAIT = 3600.0  # seconds, however long a wait the destination asks for


class OutageState(Enum):
    HEALTHY = "messages flow in batches"
    SUSPECTED = "the first round of probes, in which a refusal may yet prove to be one message's own"
    BACKING_OFF = "the wait between two rounds"
    PROBING = "a later round of probes"


class Outage:
    """Outside the state HEALTHY, messages go one at a time as probes, in rounds with growing waits between them.

    A round starts with the oldest message and goes on to others, in case that one is the cause. The refusals of a
    message that was blamed before say little of the destination, so they have a budget of their own in each round.
    """

    def __init__(self, wait: Callable[[int], float] = usual_wait, clock: Clock = SYSTEM_CLOCK) -> None:
        self.state = OutageState.HEALTHY
        self.fault: Fault | None = None  # set in every state but HEALTHY
        self.suspects = Suspects()
        self.probe: Delivery | None = None  # while it is in flight
        self.has_blamed = False  # since a delivered message last ended an outage
        self.quiet_until = 0.0  # no probe goes before this time, as the destination asked
        self._wait, self._clock = wait, clock
        self._probe_is_distant = False
        self._refusals: Counter[bytes] = Counter()  # in this outage, by the message's key
        self._round: set[bytes] = set()  # the keys that this round has tried
        self._blamed_before: set[bytes] = set()  # tried in this outage, and blamed for an earlier one
        self._next_round_from = 0.0  # as the destination asked in its answer to one of those
        self._probes_left = 0
        self._blamed_left = MAX_ROUND

    # What happens

    def start_probe(self, delivery: Delivery, *, is_distant: bool = False) -> None:
        """A distant probe comes from far behind the front. Its own turn may come hours later, in another outage."""
        self.probe, self._probe_is_distant = delivery, is_distant

    def cancel_probe(self, deliveries: Sequence[Delivery]) -> None:
        """These have come back without telling anything about the destination."""
        if self.probe and self.probe in deliveries:
            self.probe = None

    def note_answer(self, deliveries: Sequence[Delivery], *, delivered: bool) -> None:
        """The destination has given these an outcome of their own. If the probe is among them, the outage is over."""
        self.suspects.remove(deliveries)
        if self.probe and self.probe in deliveries:
            self._end(delivered=delivered)

    def blames(self, delivery: Delivery, error: OutageError) -> bool:
        """Is this error the message's own doing? If not, the caller goes on to `note_failure`."""
        if isinstance(error, Down):
            return False
        # Once a whole round has been refused, a message that was delivered earlier says nothing about the destination.
        if not self.is_certain and self.suspects.is_proved(delivery, error):
            self.suspects.remove([delivery])
            self.cancel_probe([delivery])
            self.has_blamed = True
            return True
        if delivery.was_blamed and isinstance(error, Unavailable):
            self._blamed_before.add(delivery.key)
        return False

    def note_failure(self, deliveries: Sequence[Delivery], error: OutageError) -> None:
        """These messages, if any, have met this error and will wait."""
        now, is_first = self._clock.monotonic(), self.state is OutageState.HEALTHY
        if is_first:
            self.state, self._probes_left, self._blamed_left = OutageState.SUSPECTED, FIRST_ROUND, MAX_ROUND
        self.fault = (self.fault or Fault("", self._clock.time()))._replace(reason=str(error))
        if not isinstance(error, Down):
            self._note_refused(deliveries, error)
        was_probe = self.probe is not None and self.probe in deliveries
        self.cancel_probe(deliveries)

        asked_wait = min(max(error.after or 0, error.not_before), MAX_ASKED_WAIT)
        if isinstance(error, Unavailable) and deliveries and all(d.key in self._blamed_before for d in deliveries):
            self._next_round_from, self._blamed_left = now + asked_wait, self._blamed_left - 1
            return
        is_break = isinstance(error, Unconfirmed)
        if was_probe and not is_first:  # each broken connection costs a reconnect, so a round allows only two
            self._probes_left = (min(self._probes_left, 2) if is_break else self._probes_left) - 1
        if isinstance(error, Down) or self._probes_left <= 0 or (is_first and (asked_wait or is_break)):
            self._probes_left = 0
            self._end_round()
        if asked_wait:
            self.quiet_until = now + asked_wait

    def _note_refused(self, deliveries: Sequence[Delivery], error: OutageError) -> None:
        if len(self._refusals) > MAX_SUSPECTS:
            self._refusals.clear()
            self._blamed_before.clear()
        keys = [delivery.key for delivery in deliveries]
        self._refusals.update(keys)
        self._round.update(keys)
        exempt = self.probe if self._probe_is_distant and isinstance(error, Unavailable) else None
        self.suspects.add([delivery for delivery in deliveries if delivery is not exempt], error)

    def note_no_candidate(self, *, in_flight: bool) -> None:
        """No message is at hand that this round has not tried."""
        if self._round or in_flight:
            self._end_round()
        else:
            self._end(delivered=False)

    def begin_round(self) -> None:
        """Starts the next round, if the wait before it is over."""
        if self.fault and self.state is OutageState.BACKING_OFF and self._clock.monotonic() >= self.fault.retry_at:
            self.state = OutageState.PROBING
            self._probes_left, self._blamed_left = min(4 << self.fault.failures, MAX_ROUND), MAX_ROUND
            self._round.clear()

    def cut_wait_short(self) -> None:
        if self.fault:
            self.fault, self.quiet_until, self._next_round_from = self.fault._replace(retry_at=0), 0, 0

    def _end_round(self) -> None:
        if self.fault and self.state is not OutageState.BACKING_OFF:
            fault = self.fault.backed_off(self.fault.reason, self._clock.monotonic(), self._wait)
            self.fault = fault._replace(retry_at=max(fault.retry_at, self._next_round_from))
            self.state = OutageState.BACKING_OFF

    def _end(self, *, delivered: bool) -> None:
        self.state, self.fault, self.probe, self._next_round_from = OutageState.HEALTHY, None, None, 0
        self.suspects.recoveries += delivered
        self.has_blamed &= not delivered
        for keys in (self._refusals, self._blamed_before, self._round):
            keys.clear()

    # What follows from it

    @property
    def is_certain(self) -> bool:
        """Has a whole round failed? Only then does status show an outage."""
        return self.state in (OutageState.BACKING_OFF, OutageState.PROBING)

    def may_probe(self) -> bool:
        """A round that ran out of messages early still has room for one that arrives during its wait."""
        return self.probe is None and self._probes_left > 0 and self._clock.monotonic() >= self.quiet_until

    def may_try(self, delivery: Delivery) -> bool:
        """Could this message be a probe in this round?"""
        return delivery.key not in self._round and (self._blamed_left > 0 or not delivery.was_blamed)

    @property
    def is_round_new(self) -> bool:
        return not self._round

    @property
    def refused_messages(self) -> int:
        """How many different messages this outage has refused."""
        return len(self._refusals)

    def refusals_of(self, delivery: Delivery) -> int:
        """How often this outage has refused the message."""
        return self._refusals[delivery.key]
