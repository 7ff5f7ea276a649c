"""One SUBSCRIBE: the frames that it has brought, and their acknowledgements."""

from collections.abc import Callable
from itertools import islice
from math import inf
from operator import attrgetter
from time import monotonic
from typing import NamedTuple

from bridge.transports.activemq.connection import ANSWER_TIMEOUT, StompConnection
from bridge.transports.activemq.frames import Frame, escape
from bridge.transports.kit.acks import CumulativeAcks
from bridge.transports.kit.inbox import Inbox

_ACK_EVERY = 150  # Classic reads one page of its queue for each ACK, so fewer of them would starve the window.


class SubscriptionOptions(NamedTuple):
    """STOMP fixes these for the life of a subscription. Classic counts a window in messages, Artemis in bytes."""

    window: int
    spare: int = 0  # on top of the window, for held messages
    cumulative: bool = False  # an ACK covers all earlier messages too
    transformed: bool = False  # Classic converts a JMS Map to XML

    @property
    def limit(self) -> int:
        return min(self.window + self.spare, 2**31 - 1)


def is_redelivered(frame: Frame) -> bool:
    return frame.headers.get("redelivered") == "true"


class StompSubscription:
    def __init__(self, connection: StompConnection, options: SubscriptionOptions, wake: Callable[[], None]) -> None:
        self.connection, self.options, self._wake = connection, options, wake
        self.name = connection.new_name()
        self.started = self.busy_at = monotonic()  # It is busy when a frame arrives or an ack goes out.
        self.inbox: Inbox[Frame] = Inbox(attrgetter("size"))
        self.arrived = 0  # frames, dropped ones too
        self.paged_at = 0  # how many had arrived when Classic last had a reason to read the next page of its queue
        self.held: dict[str, int] = {}  # by handle, how much of the window each held message takes up
        self.unsettled: dict[str, int] = {}  # by handle and in order, the bytes of what the worker has
        self.is_overflowed = False  # all frames from some point on were dropped
        self.is_blocked = False  # the next frame needs a subscription with other options
        self.is_withholding = False  # no acks go out, so that the broker does not refill the window
        self._withheld: list[str] = []
        self._cumulative: CumulativeAcks[str] = CumulativeAcks()
        self._may_have_redelivered = False
        self._acknowledged = self._dropped_bytes = 0
        self._alarm = inf

    def start(self, headers: dict[str, str]) -> None:
        self.connection.handlers[self.name] = self._receive
        mode = "client" if self.options.cumulative else "client-individual"
        self.connection.ask("SUBSCRIBE", {"id": self.name, "ack": mode, **headers})

    def stop(self, timeout: float | None = ANSWER_TIMEOUT) -> None:
        """Leaves a durable subscription in place, since the frame does not name it. None does not wait at all."""
        if self.connection.handlers.pop(self.name, None):
            if not self.connection.is_artemis:
                self.connection.abandoned += self.inbox.size + self._dropped_bytes
            self.inbox.clear()
            self.flush()
            if timeout is None:
                self.connection.unsubscribe(self.name)
            else:
                self.connection.ask("UNSUBSCRIBE", {"id": self.name}, timeout)

    def wake_at(self, time: float) -> None:
        """Wakes the worker by then, even if nothing arrives."""
        self._alarm = min(self._alarm, time)

    def _receive(self, frames: list[Frame]) -> None:
        if frames:
            self.arrived += len(frames)
            self.busy_at = monotonic()
            # The inbox fills if messages are far larger than the window was sized for. They are dropped and fetched
            # again later, because not reading the socket would stop the connection's other holders.
            self.is_overflowed |= self.inbox.is_full and len(self.inbox) > 1
            if self.is_overflowed:
                self._dropped_bytes += sum(frame.size for frame in frames)
            else:
                self.inbox.put(frames)
                if self.connection.is_artemis and any(map(is_redelivered, frames)):
                    self._may_have_redelivered = True
        elif monotonic() > self._alarm:
            self._alarm = inf
        elif not self.connection.wire.fault:
            return
        self._wake()

    def count_at_risk(self) -> int:
        """How many frames of the inbox lead up to the last one that Artemis has delivered before."""
        if not self._may_have_redelivered:
            return 0
        self._may_have_redelivered = False  # This comes first, since the connection's thread may add one meanwhile.
        if count := max((at for at, frame in enumerate(self.inbox, 1) if is_redelivered(frame)), default=0):
            self._may_have_redelivered = True
        return count

    def put_back(self, frames: list[Frame]) -> None:
        self.inbox.put_back(frames)
        self._may_have_redelivered = self.connection.is_artemis

    def hand_out(self, sizes: dict[str, int]) -> None:
        self.unsettled |= sizes
        if self.options.cumulative:
            self._cumulative.add(sizes)

    def ack(self, handles: list[str]) -> bool:
        """Returns whether these were the oldest. Handles of another subscription are ignored."""
        unsettled = self.unsettled
        handles = [handle for handle in dict.fromkeys(handles) if handle in unsettled]
        in_order = set(handles).issuperset(islice(unsettled, len(handles)))
        for handle in handles:
            del unsettled[handle]
        self._withheld += handles
        if not self.is_withholding:
            self.flush()
        return in_order

    def flush(self) -> None:
        """Sends the acks that were withheld, and withholds no more."""
        handles, self._withheld, self.is_withholding = self._withheld, [], False
        if not handles:
            return
        self._acknowledged += len(handles)
        self.busy_at, self.paged_at = monotonic(), self.arrived
        if self.options.cumulative:
            runs = (handles[start : start + _ACK_EVERY] for start in range(0, len(handles), _ACK_EVERY))
            handles = [last for run in runs if (last := self._cumulative.settle(run))]
        self.connection.wire.send("".join([f"ACK\nid:{escape(handle)}\n\n\0" for handle in handles]).encode())

    def is_idle(self) -> bool:
        """True if it has nothing in hand, and room for more."""
        if self.inbox or self.unsettled or self.is_blocked or self.is_overflowed or self.is_withholding:
            return False
        return sum(self.held.values()) < self.options.limit

    def has_room(self) -> bool:
        """False if the broker may be waiting for an ack before it sends more."""
        if self.connection.is_artemis:  # Its count of a frame's bytes is not quite ours, hence the margin.
            in_hand = sum(self.unsettled.values()) + sum(self.held.values()) + self.inbox.size
            return 1.25 * in_hand < self.options.limit
        behind_a_gap = len(self._cumulative) - len(self.unsettled) if self.options.cumulative else 0
        return self.arrived - self._acknowledged + behind_a_gap < self.options.limit
