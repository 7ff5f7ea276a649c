"""What STOMP lacks on Artemis: message types, a way to see that a queue is empty, and exclusive consumers."""

import contextlib
import json
from collections.abc import Callable, Iterator
from itertools import pairwise
from time import monotonic
from typing import Any, NamedTuple

import msgspec

from bridge.transports.activemq import compression, mapping
from bridge.transports.activemq.classic import Verdict
from bridge.transports.activemq.connection import ConnectionHolder, StompConnection, StompRefusal, StompTimeout
from bridge.transports.activemq.frames import Frame, StompError
from bridge.transports.activemq.management import managing
from bridge.transports.activemq.routing import Route
from bridge.transports.activemq.settings import ActiveMQQueue

UNSEEN = "Artemis cannot convert it for STOMP and never showed it; it may be a JMS StreamMessage or a compressed text"
UNVERIFIED = (
    "Artemis does not tell whether a text from JMS is a garbled StreamMessage (that takes the manage permission and "
    "room on its disk; if none is ever sent, set verify_text = false)"
)
_CONSUMERS = "listConsumersAsJSON"  # an operation among the counters; it gives what all consumers have in hand
_DELIVERING = "listDeliveringMessagesAsJSON"
_FIRST = "peekFirstMessageAsJSON"
_OPERATIONS = (_CONSUMERS, _DELIVERING, _FIRST)
_IN_HAND = ("messagesInTransit", "messagesAcknowledgedAwaitingCommit")
_AFTER_REFUSAL = 3600.0
_AFTER_SILENCE = 60.0
_PING_EVERY = 0.5
_TYPES = {2: "ObjectMessage", 5: "MapMessage", 6: "StreamMessage"}
_AMQP_TYPES = {"3": 6, "7": 5, "8": 6}  # by JMS_AMQP_ORIGINAL_ENCODING: a sequence, a map, a list
_UNLISTED = "its text may be a JMS StreamMessage, and the broker does not list it among those that it is delivering"


def may_hide(frame: Frame) -> bool:
    """Artemis reads every body but bytes as text. An Object comes out empty; a Map empty, or with a NUL in front."""
    _, headers, body, _ = frame
    if body:
        return mapping.is_artemis_text(headers) and (body[0] == 0 or compression.is_garbled_text(headers, body))
    from_stomp = "receipt" in headers or mapping.has_length(headers, body)
    return not from_stomp or mapping.is_from_jms(headers)


def verdict(frame: Frame, settings: ActiveMQQueue) -> Verdict:
    if frame[1].get(compression.MARK) == "true":
        return "a compressed message, which this Artemis cannot show over STOMP"
    if frame[2]:
        return "a JMS MapMessage or StreamMessage, which Artemis cannot show over STOMP"
    if settings.empty_messages == "deliver":
        return b""
    return 'it shows no body, but may be a JMS Map, Object or Stream; if none is sent, set empty_messages = "deliver"'


def number(headers: dict[str, str]) -> str:
    """The broker's own for the message. The consumer's id comes before it."""
    return headers["message-id"].rpartition(",")[2]


def lock_address(route: Route) -> str:
    return f"queue-bridge.lock.{route.queue}"


class QueueCounters:
    """A queue's counters, from the broker that the link `beside` is connected to."""

    def __init__(self, settings: ActiveMQQueue, beside: ConnectionHolder | None) -> None:
        self.queue = ""
        self._link = ConnectionHolder(settings, "look", beside)
        self._ask_at = 0.0

    def read(self, *names: str) -> list[int] | None:
        """None if the broker will not tell."""
        if monotonic() < self._ask_at:
            return None
        try:
            return list(map(_count, names, self.ask(*names)))
        except (StompError, ValueError):
            return None

    def ask(self, *names: str) -> list[Any]:
        """Raises StompError, or ValueError if there is no such queue."""
        with self.connected() as connection, managing(connection) as management:
            resource = f"queue.{self.queue}"
            return [management.ask(resource, name, [] if name in _OPERATIONS else None) for name in names]

    @contextlib.contextmanager
    def connected(self) -> Iterator[StompConnection]:
        """A connection apart from the consumer's, because the broker hangs up when it refuses a question."""
        try:
            yield self._link.connect()
        except (StompRefusal, StompTimeout) as error:
            self._ask_at = monotonic() + (_AFTER_REFUSAL if isinstance(error, StompRefusal) else _AFTER_SILENCE)
            self._link.release()
            raise
        self._ask_at = 0.0

    def first(self) -> str | None:
        """The number of the first message that waits for a consumer, "" if none does, and None if that is unknown."""
        waiting = self.read(_FIRST)
        return None if waiting is None else str(waiting[0] or "")

    def stranded(self) -> int:
        """Messages that count as being delivered while no consumer has any.

        When a connection drops, Artemis now and then mislays each consumer's oldest message until it is restarted.
        """
        counts = self.read("deliveringCount", _CONSUMERS, "deliveringCount")
        return min(counts[0], counts[2]) if counts and not counts[1] else 0

    def close(self) -> None:
        self._link.release()


def _count(name: str, answer: Any) -> int:
    if name == _CONSUMERS:  # before these fields existed, every consumer counts as busy
        return sum(consumer.get(key, 1) for consumer in json.loads(answer) for key in _IN_HAND)
    if name == _FIRST:
        return int((json.loads(answer) or {}).get("messageID", 0))
    return int(answer)


class _Listed(msgspec.Struct):
    number: int = msgspec.field(name="messageID")
    type: Any = None  # an AMQP message has none


class _Consumer(msgspec.Struct):
    elements: list[_Listed]


class Hold(NamedTuple):
    """Why a frame cannot be handed out. `number` is its own message's, or that of one which the broker skipped."""

    number: str
    reason: str


class TextVerifier:
    """Finds the frames that show text although their message has none. Any text can be a StreamMessage's first value.

    The broker lists the types of all that it is delivering, so one question covers the whole prefetch. The same list
    shows the messages that it failed to convert and skipped.
    """

    def __init__(self, settings: ActiveMQQueue, counters: QueueCounters) -> None:
        self._counters = counters
        self._verify = settings.verify_text
        self._is_refused = False
        self._types: dict[str, Any] = {}
        self._previous: dict[str, str] = {}  # For each listed message, the one that its consumer got before it.
        self._received: set[str] = set()

    def among(self, frames: list[Frame], in_order: bool = False) -> dict[str, Hold]:
        """By the broker's number for the frame. Raises StompError if the broker does not tell.

        With `in_order`, a frame that comes right behind a skipped message is held too.
        """
        found, from_jms = {}, []
        for _, headers, body, _ in frames:
            if body and mapping.is_artemis_text(headers):
                if mapping.is_from_jms(headers):
                    from_jms.append(number(headers))
                elif kind := _AMQP_TYPES.get(headers.get("JMS_AMQP_ORIGINAL_ENCODING", "")):
                    found[number(headers)] = Hold(number(headers), _cannot_show(kind))
        if not self._verify:
            return found
        self._list(from_jms)
        for name in from_jms:
            if name not in self._types:
                found[name] = Hold(name, _UNLISTED)
            elif self._types[name] in _TYPES:
                found[name] = Hold(name, _cannot_show(self._types[name]))
        return found | self._behind_skipped(frames) if in_order and not self._is_refused else found

    def _behind_skipped(self, frames: list[Frame]) -> dict[str, Hold]:
        names = [number(frame[1]) for frame in frames]
        try:
            self._list(names)
        except StompRefusal:
            self._is_refused = True
            return {}
        self._received.update(names)
        found = {}
        for name in names:
            first = name
            while (previous := self._previous.get(first)) and previous not in self._received:
                first = previous
            if first != name:
                found[name] = Hold(first, UNSEEN)
        return found

    def _list(self, names: list[str]) -> None:
        if all(name in self._types for name in names):
            return
        try:
            (answer,) = self._counters.ask(_DELIVERING)
            lines = [consumer.elements for consumer in msgspec.json.decode(answer, type=list[_Consumer])]
        except ValueError:
            raise StompError("the answer is not a list of messages") from None
        self._types = {str(listed.number): listed.type for line in lines for listed in line}
        self._previous = {str(later.number): str(first.number) for line in lines for first, later in pairwise(line)}
        self._received &= self._types.keys()

    def forget(self) -> None:
        self._types, self._previous, self._received, self._is_refused = {}, {}, set(), False


def _cannot_show(kind: int) -> str:
    return f"a JMS {_TYPES[kind]}, which Artemis cannot show over STOMP"


class ConsumerLock:
    """Held by one bridge at a time, for as long as its connection lives.

    Every contender reads a queue of its own kind and pings it in one message group. The broker gives a group to a
    single consumer until that one leaves, so whoever gets a ping holds the lock.
    """

    def __init__(self, connection: StompConnection, route: Route, wake: Callable[[], None]) -> None:
        self._connection, self._wake = connection, wake
        self._address = lock_address(route)
        self._pinged = monotonic()
        self.name = connection.new_name()
        self.is_ours = False

    def contend(self) -> None:
        self._connection.handlers[self.name] = self._hear
        headers = {"id": self.name, "destination": self._address, "subscription-type": "ANYCAST", "ack": "auto"}
        try:
            self._connection.ask("SUBSCRIBE", headers)
            self._connection.ask("SEND", self._ping())
        except StompRefusal as error:
            raise StompRefusal(f"an exclusive consumer on Artemis needs the queue {self._address}: {error}") from None

    def _ping(self) -> dict[str, str]:
        return {"destination": self._address, "destination-type": "ANYCAST", "JMSXGroupID": "lock"}

    def _hear(self, frames: list[Frame]) -> None:
        if self.is_ours:
            return
        self.is_ours = bool(frames)
        if frames or self._connection.wire.fault:
            self._wake()
        elif monotonic() - self._pinged > _PING_EVERY:
            self._pinged = monotonic()
            self._connection.send_frame("SEND", self._ping())
