"""One SUBSCRIBE: the frames that it has brought, and their acknowledgements."""

from collections import deque
from collections.abc import Callable
from itertools import islice
from time import monotonic
from typing import NamedTuple

from bridge.contracts import WINDOW_BYTES
from bridge.transports.activemq import classic
from bridge.transports.activemq.connection import ANSWER_TIMEOUT, StompConnection
from bridge.transports.activemq.frames import Frame, escape
from bridge.transports.activemq.settings import ActiveMQQueue
from bridge.transports.kit.acks import CumulativeAcks

INBOX_BYTES = 2 * WINDOW_BYTES
_ACK_EVERY = 150


class SubscriptionOptions(NamedTuple):
    """STOMP fixes these for the life of a subscription. Classic counts a window in messages, Artemis in bytes."""

    window: int
    spare: int = 0  # on top of the window, for held messages
    cumulative: bool = False
    transformed: bool = False


def is_redelivered(frame: Frame) -> bool:
    return frame[1].get("redelivered") == "true"


class StompSubscription:
    def __init__(self, connection: StompConnection, terms: SubscriptionOptions, wake: Callable[[], None]) -> None:
        self.connection, self.terms, self._wake = connection, terms, wake
        self.name = connection.new_name()
        self.started = monotonic()
        self.inbox: deque[Frame] = deque()
        self.received = 0  # bytes
        self.arrived = 0  # frames, dropped ones too
        self.acknowledged = 0
        self.stirred_at = 0  # how many had arrived when the broker last had a reason to read on
        self.busy_at = monotonic()
        self.held: dict[str, int] = {}  # by id, how much of the window each takes up
        self.unsettled: dict[str, int] = {}  # the bytes of what was handed out, by ack id and in order
        self.overflowed = False  # all frames from some point on were dropped
        self._has_redelivered = False  # on Artemis, the inbox may hold a message that was delivered before
        self.blocked = False  # the next frame needs other terms
        self.alarm = float("inf")  # when to wake the worker even if nothing arrives
        self.stuck_alarm = float("inf")  # the same, for a window that stays full
        self.withholding = False  # no acks go out, so that the broker does not refill the window
        self._withheld: list[str] = []
        self._popped = self._dropped = 0
        self._prefix: CumulativeAcks[str] = CumulativeAcks()

    def start(self, settings: ActiveMQQueue, options: dict[str, str]) -> None:
        connection, terms = self.connection, self.terms
        headers = {"id": self.name, "destination": settings.address(connection.is_artemis), **options}
        headers["ack"] = "client" if terms.cumulative else "client-individual"
        window = str(min(terms.window + terms.spare, 2**31 - 1))
        if connection.is_artemis:
            headers["consumer-window-size"] = window
        else:
            headers["activemq.prefetchSize"] = window
            # Or UNSUBSCRIBE counts as a failed delivery, and after six a Java consumer makes the message a dead letter.
            headers["activemq.lastDeliveredSequenceId"] = "-1"
        if settings.subscription:
            headers["activemq.subscriptionName"] = settings.subscription
        if terms.transformed:
            headers |= classic.TRANSFORM
        connection.handlers[self.name] = self._receive
        connection.ask("SUBSCRIBE", headers)

    def stop(self, timeout: float | None = ANSWER_TIMEOUT) -> None:
        """Leaves a durable subscription in place, since the frame does not name it. None does not wait at all."""
        if self.connection.handlers.pop(self.name, None):
            if not self.connection.is_artemis:
                self.connection.abandoned += self.received - self._popped + self._dropped
            self.inbox.clear()
            self.flush()
            if timeout is None:
                self.connection.unsubscribe(self.name)
            else:
                self.connection.ask("UNSUBSCRIBE", {"id": self.name}, timeout)

    def _receive(self, frames: list[Frame]) -> None:
        if frames:
            size = sum([frame[3] for frame in frames])
            self.arrived += len(frames)
            self.busy_at = monotonic()
            # Messages far larger than the window was sized for. Not reading would stop the connection's other users.
            if self.overflowed or (self.received - self._popped > INBOX_BYTES and len(self.inbox) > 1):
                self.overflowed = True
                self._dropped += size
            else:
                self.received += size
                self.inbox.extend(frames)
                if self.connection.is_artemis and any(map(is_redelivered, frames)):
                    self._has_redelivered = True
        elif monotonic() > self.alarm:
            self.alarm = float("inf")
        elif monotonic() > self.stuck_alarm:
            self.stuck_alarm = float("inf")
        elif not self.connection.wire.fault:
            return
        self._wake()

    def pop(self, count: int, size: int) -> list[Frame]:
        frames, total, pop = [], 0, self.inbox.popleft
        for _ in range(min(count, len(self.inbox))):
            frames.append(frame := pop())
            total += frame[3]
            if total > size:
                break
        self._popped += total
        return frames

    def count_at_risk(self) -> int:
        """How many frames of the inbox lead up to the last one that Artemis has delivered before."""
        if not self._has_redelivered:
            return 0
        self._has_redelivered = False  # First, since the connection's thread may add such a frame meanwhile.
        count = max((at for at, frame in enumerate(list(self.inbox), 1) if is_redelivered(frame)), default=0)
        if count:
            self._has_redelivered = True
        return count

    def put_back(self, frames: list[Frame]) -> None:
        self.inbox.extendleft(reversed(frames))
        self._has_redelivered = self.connection.is_artemis
        self._popped -= sum(frame[3] for frame in frames)

    def hand_out(self, handles: list[str], sizes: list[int]) -> None:
        self.unsettled.update(zip(handles, sizes, strict=False))
        if self.terms.cumulative:
            self._prefix.add(handles)

    def ack(self, handles: list[str]) -> bool:
        """Returns whether these were the oldest. Handles of an earlier subscription are ignored."""
        unsettled = self.unsettled
        handles = [handle for handle in dict.fromkeys(handles) if handle in unsettled]
        in_order = set(handles).issuperset(islice(unsettled, len(handles)))
        for handle in handles:
            del unsettled[handle]
        self._withheld += handles
        if not self.withholding:
            self.flush()
        return in_order

    def flush(self) -> None:
        handles, self._withheld, self.withholding = self._withheld, [], False
        if not handles:
            return
        self.acknowledged += len(handles)
        self.busy_at, self.stirred_at = monotonic(), self.arrived
        if self.terms.cumulative:
            # Classic reads one page of its queue for each ACK, so too few of them would starve the window.
            runs = (handles[start : start + _ACK_EVERY] for start in range(0, len(handles), _ACK_EVERY))
            handles = [last for run in runs if (last := self._prefix.settle(run))]
        self.connection.wire.send("".join([f"ACK\nid:{escape(handle)}\n\n\0" for handle in handles]).encode())

    def is_waiting(self) -> bool:
        """For a renewal."""
        return self.blocked or self.overflowed or self.withholding

    def is_idle(self) -> bool:
        """True if it has nothing in hand, and room for more."""
        if self.inbox or self.unsettled or self.is_waiting():
            return False
        return sum(self.held.values()) < self.terms.window + self.terms.spare

    def may_be_full(self) -> bool:
        """True if the broker may be waiting for an ack before it sends more."""
        if not self.connection.is_artemis:
            return not self.has_room()
        # The broker's count of a frame's bytes is not quite ours.
        in_hand = sum(self.unsettled.values()) + sum(self.held.values()) + self.received - self._popped
        return 1.25 * in_hand >= self.terms.window + self.terms.spare

    def has_room(self) -> bool:
        """On Classic: may the broker send more?"""
        covered = self.acknowledged - (len(self._prefix) - len(self.unsettled) if self.terms.cumulative else 0)
        return self.arrived - covered < self.terms.window + self.terms.spare
