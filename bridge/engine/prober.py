"""Chooses the messages that are tried, one at a time, during an outage."""

import random
import time
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from bridge.contracts import WINDOW, WINDOW_BYTES, Delivery
from bridge.engine.fetcher import Fetcher
from bridge.engine.outage import Outage
from bridge.engine.retry_store import StoredSource
from bridge.engine.settlement import Settlement

STEP = 16  # messages that are read at a time to find one that has not been tried
FRONT = WINDOW // 4  # messages at the front that are held for that search
NEAR = 24  # messages at the front that must be refused before one from further back may overtake the rest
STARVED_AFTER = 4  # rounds
MOVES = 8  # full windows that an outage may move from a broker to the store at once
MOVE_EVERY = 600.0  # seconds of outage for each further window


class Spot(NamedTuple):
    """Where to look in one source: at a stored message's number or a sequence number, and from there to one side."""

    source: int
    position: int
    backward: bool = False


class Prober:
    """Tries the messages at the front first, so that a short outage or a few bad messages leave the order as it was.

    If many are refused, the front may be one long run of bad messages. Every other probe is then a distant one: the
    newest message, or one at a random spot. Where a distant probe has passed, good messages are likely, so the next
    search starts there. The window bounds the memory: stored messages are read singly, and a broker's messages make
    room by moving to the store.
    """

    def __init__(self, fetcher: Fetcher, settlement: Settlement, outage: Outage) -> None:
        self._fetcher, self._settlement, self._outage, self._window = fetcher, settlement, outage, fetcher.window
        self._probe: Delivery | None = None
        self._spot: Spot | None = None  # of the probe, if it is a distant one
        self._recoveries = 0  # the outage's count when the probe was chosen
        self._ended_by_distant = False  # a distant probe ended the last outage
        self._neighbours: list[Spot] = []  # on either side of that probe
        self._is_searching = False
        self._turns = count()
        self._moves = 0.0  # in full windows
        self._starved_at = STARVED_AFTER  # the round in which a broker that sends nothing new is next made to
        self._beyond: dict[int, int] = {}  # by source: the last stored message that was tried behind a full window
        self._newest: dict[int, int] = {}  # by source: how far this round has come from the end

    @property
    def chose_distant(self) -> bool:
        return self._spot is not None

    def choose(self) -> Delivery | None:
        """A waiting message that this round has not tried, if one can be found."""
        self._is_searching, self._spot, self._recoveries = True, None, self._outage.suspects.recoveries
        if self._outage.is_round_new:
            self._newest.clear()
            if not self._window.waiting:
                self._fetcher.read(STEP)
            self._probe = next(iter(self._window.waiting), None)
        elif self._fetcher.plan.keeps_order:
            self._probe = None
        else:
            self._probe = self._distant() or self._near() or self._behind_window()
        return self._probe

    def follow(self) -> None:
        """Draws the conclusions from the last probe's outcome, once that has come. Called on every turn."""
        outage, probe, spot = self._outage, self._probe, self._spot
        if probe and outage.probe is not probe:
            self._probe = None
            if outage.suspects.recoveries > self._recoveries:
                self._ended_by_distant, self._neighbours = spot is not None, _around(spot) if spot else []
            elif spot and self._skippable(spot.source) and probe in self._window.waiting:
                self._settlement.release([probe])
        if self._is_searching and not outage.fault:
            self._is_searching, self._moves, self._fetcher.outage_prefetch = False, 0, 0
            self._starved_at = STARVED_AFTER
            self._beyond.clear()
            if self._fetcher.store_is_ahead:  # or the broker's messages in hand would overtake the store's
                self._settlement.store_waiting()

    def _near(self) -> Delivery | None:
        """The first of the messages at the front that have been tried least."""
        fetcher = self._fetcher
        probe, is_new = self._least_tried()
        while not is_new and len(self._window) < fetcher.allowance.of(FRONT):
            self._raise_prefetch(STEP << (len(self._window) // STEP).bit_length())
            if not fetcher.read(STEP):
                break
            probe, is_new = self._least_tried()
        if not is_new and self._is_starved():
            self._move_to_store()
            return None
        return (self._behind_window() or probe) if probe and not is_new else probe

    def _least_tried(self, source: int | None = None) -> tuple[Delivery | None, bool]:
        """The best candidate in hand, and whether this outage has yet to try it."""
        best = min(self._candidates(source), key=self._outage.refusals_of, default=None)
        return best, best is not None and not self._outage.refusals_of(best)

    def _is_starved(self) -> bool:
        """Has the broker sent nothing new for several rounds, although it may have more?

        Some hold all further messages back until one is acknowledged, for example within a message group.
        """
        broker, fault = self._fetcher.broker, self._outage.fault
        if broker is None or self._skippable(broker) or not fault or fault.failures < self._starved_at:
            return False
        in_hand, backlog = self._waiting_from(broker), self._fetcher.sources[broker].backlog
        may_have_more = (backlog is None or backlog > len(in_hand)) and not self._is_full(FRONT)
        return bool(in_hand) and may_have_more and all(map(self._outage.refusals_of, in_hand))

    def _behind_window(self) -> Delivery | None:
        """The next message after those in hand, if they leave no room for it."""
        if not self._is_full(FRONT):
            return None
        for source in range(len(self._fetcher.sources)):
            if self._skippable(source):
                if (probe := self._at(Spot(source, self._beyond.pop(source, 0) + 1))) and self._spot:
                    self._beyond[source] = self._spot.position
                    return probe
            elif source == self._fetcher.broker:
                self._refill(source, STEP)
                probe, is_new = self._least_tried(source)
                if is_new:
                    return probe
        return None

    def _distant(self) -> Delivery | None:
        if self._ended_by_distant and self._outage.has_blamed:
            while self._neighbours:
                if probe := self._at(self._neighbours.pop(0)):
                    return probe
        elif self._outage.refused_messages < NEAR:
            return None
        turn = next(self._turns)
        if turn % 2:
            return None
        return next(filter(None, map(self._at, self._spots(newest=turn % 4 == 0))), None)

    def _spots(self, *, newest: bool) -> Iterator[Spot]:
        """One spot in each source that has messages. A random one of them comes first."""
        sources = self._fetcher.sources
        for number in random.sample(range(len(sources)), len(sources)):
            span = None
            if stored := self._skippable(number):
                span = sources[number].attempt(stored.span) if sources[number].is_open else None
            elif number == self._fetcher.broker:
                self._refill(number, WINDOW)
                candidates = self._candidates(number)
                span = (candidates[0].sequence, candidates[-1].sequence) if candidates else None
            if span and newest:
                yield Spot(number, min(span[1], self._newest.get(number, span[1])), backward=True)
            elif span:
                yield Spot(number, random.randint(*span))

    def _at(self, spot: Spot) -> Delivery | None:
        """The candidate that is nearest to this spot on its side."""
        number, position, backward = spot
        source = self._fetcher.sources[number]
        if stored := self._skippable(number):
            found = source.attempt(lambda: stored.read_at(position, backward=backward)) if source.is_open else None
            if not found:
                return None
            position, probe = found
            self._fetcher.admit([probe], number)
        else:
            sign = -1 if backward else 1
            side = [each for each in self._candidates(number)[::sign] if sign * (each.sequence - position) >= 0]
            if not side:
                return None
            position, probe = side[0].sequence, side[0]
        if backward:
            self._newest[number] = position - 1
        if not self._outage.may_try(probe):
            self._settlement.release([probe])
            return None
        self._spot = Spot(number, position, backward)
        return probe

    def _refill(self, broker: int, most: int) -> None:
        """Reads more from the broker. A full window is emptied first, once its last message has been refused too."""
        if self._is_full(WINDOW):
            if (in_hand := self._waiting_from(broker)) and not self._outage.refusals_of(in_hand[-1]):
                return
            self._settlement.release(list(self._window.waiting))
            self._fetcher.expect_rows()
            if self._is_full(WINDOW):
                self._move_to_store()
        limit = self._raise_prefetch(min(WINDOW, len(self._window) + most))
        while self._fetcher.read_from(broker, limit - len(self._window)):
            pass

    def _raise_prefetch(self, wanted: int) -> int:
        """Returns how many of the wanted messages the worker may have in hand."""
        allowed = self._fetcher.allowance.of(wanted)
        self._fetcher.outage_prefetch = max(self._fetcher.outage_prefetch, allowed)
        return allowed

    def _move_to_store(self) -> None:
        """Moves the broker's messages in hand to the store, so that it sends more.

        A real outage looks the same as an endless run of bad messages and must not fill the store, so there is a limit.
        """
        fault, window = self._outage.fault, self._window
        if fault and self._moves < MOVES + (time.time() - fault.since) // MOVE_EVERY:
            load = min(1.0, max(len(window) / WINDOW, window.size / WINDOW_BYTES))
            self._moves += load * self._settlement.store_waiting()
            self._starved_at = max(STARVED_AFTER, fault.failures + 1)
            self._settlement.settle()

    def _is_full(self, most: int) -> bool:
        return len(self._window) >= self._fetcher.allowance.of(most) or self._window.size >= WINDOW_BYTES

    def _skippable(self, source: int) -> StoredSource | None:
        """That source, if any of its messages can be read without those before it."""
        stored = self._fetcher.sources[source].stored
        return stored if stored and stored.can_skip else None

    def _waiting_from(self, source: int | None) -> list[Delivery]:
        return [delivery for delivery in self._window.waiting if source in (None, delivery.fetch.source)]

    def _candidates(self, source: int | None) -> list[Delivery]:
        return list(filter(self._outage.may_try, self._waiting_from(source)))


def _around(spot: Spot) -> list[Spot]:
    """The spots next to this one, the first in the direction in which it was found."""
    sides = [Spot(spot.source, spot.position + 1), Spot(spot.source, spot.position - 1, backward=True)]
    return sides[::-1] if spot.backward else sides
