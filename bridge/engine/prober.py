"""Chooses the messages that are tried, one at a time, during an outage."""

import random
import time
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from bridge.contracts import WINDOW, WINDOW_BYTES, Delivery
from bridge.engine.fetcher import Fetcher
from bridge.engine.outage import Outage
from bridge.engine.settlement import Settlement
from bridge.transports.database.deliveries import past_of, was_blamed
from bridge.transports.database.source import RowSource

STEP = 16  # messages that are taken at a time to find one that has not been tried
FRONT = WINDOW // 4  # messages at the front that are held for that search
NEAR = 24  # messages at the front that must be refused before one from further back may overtake the rest
STARVED_AFTER = 4  # rounds
MOVES = 8  # full windows that an outage may move from a broker to the store at once
MOVE_EVERY = 600.0  # seconds of outage for each further window


class Place(NamedTuple):
    """Where to look in one source's line: at a row number or a ticket, and from there forward or backward."""

    feed: int
    position: int
    backward: bool = False


class Prober:
    """Tries the messages at the front first, so that a short outage or a few bad messages leave the order as it was.

    If many are refused, the front may be one long run of bad messages. Every other probe is then a scout: the newest
    message, or one at a random place. Where a scout has passed, good messages are likely, so the next search starts
    there. The window bounds the memory: rows are claimed singly, and a broker's messages make room by moving to the
    store.
    """

    def __init__(self, admission: Fetcher, settlement: Settlement, outage: Outage) -> None:
        self.admission = admission
        self.settlement = settlement
        self.outage = outage
        self.window = admission.window
        self._probe: Delivery | None = None
        self._place: Place | None = None  # of the probe, if it is a scout
        self._recoveries = 0  # the outage's count when the probe was chosen
        self._leads: list[Place] = []  # on either side of the scout that ended the last outage
        self._scouted = False  # a scout ended the last outage
        self._searching = False
        self._turns = count()
        self._moves = 0.0  # in full windows
        self._starved_at = STARVED_AFTER  # the round in which a broker that sends nothing new is next helped along
        self._beyond: dict[int, int] = {}  # by feed: the last row that was tried behind a full window
        self._newest: dict[int, int] = {}  # by feed: how far this round has come from the end

    def choose(self) -> Delivery | None:
        """A waiting message that this round has not tried, if one can be found."""
        self._searching, self._place, self._recoveries = True, None, self.outage.recoveries
        if self.outage.starts_round:
            self._newest.clear()
            if not self.window.waiting:
                self.admission.take(STEP)
            self._probe = next(iter(self.window.waiting), None)
        elif self.admission.plan.keeps_order:
            self._probe = None
        else:
            self._probe = self._far() or self._near() or self._behind_window()
        self.outage.scout = self._probe if self._place else None
        return self._probe

    def follow(self) -> None:
        """Draws the conclusions from the last probe's outcome, once that has come. Called on every turn."""
        outage, probe, place = self.outage, self._probe, self._place
        if probe and outage.probe is not probe:
            self._probe = outage.scout = None
            if outage.recoveries > self._recoveries:
                self._scouted, self._leads = place is not None, _around(place) if place else []
            elif place and self._rows(place.feed) and probe in self.window.waiting:
                self.settlement.release([probe])
        if self._searching and not outage.fault:
            self._searching, self._moves, self.admission.reach = False, 0, 0
            self._starved_at = STARVED_AFTER
            self._beyond.clear()
            if self.admission.store_is_ahead:  # or the broker's messages in hand would overtake the store's
                self.settlement.adopt_waiting()

    def _near(self) -> Delivery | None:
        """The first of the messages at the front that have been tried least."""
        admission = self.admission
        probe, look_further = self.outage.choose(self._untried())
        while look_further and len(self.window) < admission.share.of(FRONT):
            admission.reach = max(admission.reach, admission.share.of(STEP << (len(self.window) // STEP).bit_length()))
            if not admission.take(STEP):
                break
            probe, look_further = self.outage.choose(self._untried())
        if look_further and self._is_starved():
            self._move()
            return None
        return (self._behind_window() or probe) if look_further and probe else probe

    def _is_starved(self) -> bool:
        """Has the broker sent nothing new for several rounds, although it may have more?

        Some hold all further messages back until one is acknowledged, for example within a message group.
        """
        broker, fault = self.admission.broker, self.outage.fault
        if broker is None or self._rows(broker) or not fault or fault.failures < self._starved_at:
            return False
        held, backlog = [d for d in self.window.waiting if d.feed == broker], self.admission.feeds[broker].backlog
        may_have_more = backlog is None or backlog > len(held)
        return bool(held) and may_have_more and not self._is_full(FRONT) and all(map(self.outage.has_refused, held))

    def _behind_window(self) -> Delivery | None:
        """The next message after those in hand, if they leave no room for it."""
        if not self._is_full(FRONT):
            return None
        for number in range(len(self.admission.feeds)):
            if self._rows(number):
                if probe := self._at(Place(number, self._beyond.pop(number, 0) + 1)):
                    self._beyond[number] = past_of(probe).id
                    return probe
            elif number == self.admission.broker:
                self._refill(number, STEP)
                probe, look_further = self.outage.choose(self._untried(number))
                if not look_further:
                    return probe
        return None

    def _far(self) -> Delivery | None:
        outage = self.outage
        if self._scouted and outage.has_blamed:
            while self._leads:
                if probe := self._at(self._leads.pop(0)):
                    return probe
        elif outage.tried < NEAR:
            return None
        turn = next(self._turns)
        if turn % 2:
            return None
        return next(filter(None, map(self._at, self._places(newest=turn % 4 == 0))), None)

    def _places(self, *, newest: bool) -> Iterator[Place]:
        """One place in each source that has messages. A random one of them comes first."""
        numbers = range(len(self.admission.feeds))
        for number in random.sample(numbers, len(numbers)):
            span = None
            if rows := self._rows(number):
                feed = self.admission.feeds[number]
                span = feed.attempt(rows.span) if feed.is_open else None
            elif number == self.admission.broker:
                self._refill(number, WINDOW)
                tickets = [delivery.ticket for delivery in self._untried(number)]
                span = (tickets[0], tickets[-1]) if tickets else None
            if span and newest:
                yield Place(number, min(span[1], self._newest.get(number, span[1])), backward=True)
            elif span:
                yield Place(number, random.randint(*span))

    def _at(self, place: Place) -> Delivery | None:
        number, position, backward = place
        feed = self.admission.feeds[number]
        if rows := self._rows(number):
            taken = feed.attempt(lambda: rows.take_at(position, backward=backward)) if feed.is_open else None
            if not taken:
                return None
            [probe] = self.admission.admit(taken, number)
            position = past_of(probe).id
        else:
            side = [d for d in self._untried(number) if (d.ticket <= position if backward else d.ticket >= position)]
            if not side:
                return None
            probe = side[-1 if backward else 0]
            position = probe.ticket
        if backward:
            self._newest[number] = position - 1
        if not self._may_try(probe):
            self.settlement.release([probe])
            return None
        self._place = Place(number, position, backward)
        return probe

    def _refill(self, number: int, most: int) -> None:
        """Takes more from the broker. A full window is emptied first, once its last message has been refused too."""
        admission, settlement = self.admission, self.settlement
        if self._is_full(WINDOW):
            last = next((delivery for delivery in reversed(self.window.waiting) if delivery.feed == number), None)
            if last and not self.outage.has_refused(last):
                return
            settlement.release(list(self.window.waiting))
            admission.expect_rows()
            if self._is_full(WINDOW):
                self._move()
        limit = admission.share.of(min(WINDOW, len(self.window) + most))
        admission.reach = max(admission.reach, limit)
        while admission.take_from(number, limit - len(self.window)):
            pass

    def _move(self) -> None:
        """Moves the broker's messages in hand to the store, so that it sends more.

        A real outage looks the same as an endless run of bad messages and must not fill the store, so there is a limit.
        """
        fault, window = self.outage.fault, self.window
        if fault and self._moves < MOVES + (time.time() - fault.since) // MOVE_EVERY:
            load = min(1.0, max(len(window) / WINDOW, window.size / WINDOW_BYTES))
            self._moves += load * self.settlement.adopt_waiting()
            self._starved_at = max(STARVED_AFTER, fault.failures + 1)
            self.settlement.settle()

    def _is_full(self, most: int) -> bool:
        return len(self.window) >= self.admission.share.of(most) or self.window.size >= WINDOW_BYTES

    def _rows(self, number: int) -> RowSource | None:
        """The source, if any of its messages can be claimed without those before it."""
        source = self.admission.feeds[number].source
        return source if isinstance(source, RowSource) and source.can_skip else None

    def _untried(self, number: int | None = None) -> list[Delivery]:
        return [d for d in self.window.waiting if number in (None, d.feed) and self._may_try(d)]

    def _may_try(self, delivery: Delivery) -> bool:
        outage = self.outage
        return not outage.has_tried(delivery) and (outage.has_room_for_culprits or not was_blamed(delivery))


def _around(place: Place) -> list[Place]:
    """The places next to this one, the first in the direction in which it was found."""
    sides = [Place(place.feed, place.position + 1), Place(place.feed, place.position - 1, backward=True)]
    return sides[::-1] if place.backward else sides
