"""One SUBSCRIBE: the frames that it has brought, and their acknowledgements."""

from collections import deque
from collections.abc import Callable
from itertools import islice
from time import monotonic
from typing import NamedTuple

from bridge.contracts import WINDOW_BYTES
from bridge.transports.prefix import Prefix
from bridge.transports.stomp import classic
from bridge.transports.stomp.connection import ANSWER_TIMEOUT, Connection
from bridge.transports.stomp.frames import Frame, escape
from bridge.transports.stomp.settings import StompQueue

INBOX_BYTES = 2 * WINDOW_BYTES
_ACK_EVERY = 150


class Terms(NamedTuple):
    """STOMP fixes these for the life of a subscription. Classic counts a window in messages, Artemis in bytes."""

    window: int
    spare: int = 0  # on top of the window, for held messages
    cumulative: bool = False
    transformed: bool = False


class Subscription:
    def __init__(self, connection: Connection, terms: Terms, wake: Callable[[], None]) -> None:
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
        self.unsettled: dict[str, None] = {}  # ack ids of what was handed out, in order
        self.overflowed = False  # all frames from some point on were dropped
        self.blocked = False  # the next frame needs other terms
        self.alarm = float("inf")  # when to wake the worker even if nothing arrives
        self.withholding = False  # no acks go out, so that the broker does not refill the window
        self._withheld: list[str] = []
        self._popped = self._dropped = 0
        self._prefix: Prefix[str] = Prefix()

    def start(self, settings: StompQueue, options: dict[str, str]) -> None:
        connection, terms = self.connection, self.terms
        headers = {"id": self.name, "destination": settings.address(connection.artemis), **options}
        headers["ack"] = "client" if terms.cumulative else "client-individual"
        window = str(min(terms.window + terms.spare, 2**31 - 1))
        if connection.artemis:
            headers["consumer-window-size"] = window
            headers["subscription-type"] = "ANYCAST" if settings.topic is None else "MULTICAST"
        else:
            headers["activemq.prefetchSize"] = window
            # Or UNSUBSCRIBE counts as a failed delivery, and after six a Java consumer makes the message a dead letter.
            headers["activemq.lastDeliveredSequenceId"] = "-1"
        if settings.subscription:
            headers["activemq.subscriptionName"] = settings.subscription
        if terms.transformed:
            headers |= classic.TRANSFORM
        connection.routes[self.name] = self._receive
        connection.ask("SUBSCRIBE", headers)

    def stop(self, timeout: float = ANSWER_TIMEOUT) -> None:
        """Leaves a durable subscription in place, since the frame does not name it."""
        if self.connection.routes.pop(self.name, None):
            if not self.connection.artemis:
                self.connection.abandoned += self.received - self._popped + self._dropped
            self.inbox.clear()
            self.flush()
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
        elif monotonic() > self.alarm:
            self.alarm = float("inf")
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

    def put_back(self, frames: list[Frame]) -> None:
        self.inbox.extendleft(reversed(frames))
        self._popped -= sum(frame[3] for frame in frames)

    def hand_out(self, handles: list[str]) -> None:
        self.unsettled.update(dict.fromkeys(handles))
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

    def has_room(self) -> bool:
        """On Classic: may the broker send more?"""
        covered = self.acknowledged - (len(self._prefix) - len(self.unsettled) if self.terms.cumulative else 0)
        return self.arrived - covered < self.terms.window + self.terms.spare
