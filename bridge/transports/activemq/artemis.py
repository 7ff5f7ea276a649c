"""What STOMP lacks on Artemis: message types, a way to see that a queue is empty, and exclusive consumers."""

import contextlib
import json
from collections.abc import Callable, Iterator
from itertools import pairwise
from time import monotonic
from typing import Any

import msgspec

from bridge.transports.activemq import compression, mapping
from bridge.transports.activemq.connection import ConnectionHolder, StompConnection
from bridge.transports.activemq.frames import Frame, StompError, StompRefusal, StompTimeout
from bridge.transports.activemq.management import Management, managing
from bridge.transports.activemq.mapping import artemis_id
from bridge.transports.activemq.routing import Route
from bridge.transports.activemq.settings import ActiveMQSettings
from bridge.transports.context import TransportContext

UNSEEN = "Artemis cannot convert it for STOMP and never showed it; it may be a JMS StreamMessage or a compressed text"
UNVERIFIED = (
    "Artemis does not tell whether a text from JMS is a garbled StreamMessage (that takes the manage permission and "
    "room on its disk; if none is ever sent, set verify_text = false)"
)
_CONSUMERS = "listConsumersAsJSON"  # Read as a counter, it gives how many messages all consumers have in hand.
_DELIVERING = "listDeliveringMessagesAsJSON"
_FIRST = "peekFirstMessageAsJSON"
_OPERATIONS = (_CONSUMERS, _DELIVERING, _FIRST)
_IN_HAND = ("messagesInTransit", "messagesAcknowledgedAwaitingCommit")
_AFTER_REFUSAL = 3600.0
_AFTER_TIMEOUT = 60.0
_PING_EVERY = 0.5
_TYPES = {2: "ObjectMessage", 5: "MapMessage", 6: "StreamMessage"}
_CANNOT_SHOW = {code: f"a JMS {name}, which Artemis cannot show over STOMP" for code, name in _TYPES.items()}
_AMQP_TYPES = {"3": 6, "7": 5, "8": 6}  # by JMS_AMQP_ORIGINAL_ENCODING: a sequence, a map, a list
_UNLISTED = "its text may be a JMS StreamMessage, and the broker does not list it among those that it is delivering"


def may_hide(frame: Frame) -> bool:
    """Artemis reads every body but bytes as text. An Object comes out empty; a Map empty, or with a NUL in front."""
    headers, body = frame.headers, frame.body
    if body:
        return mapping.is_artemis_text(headers) and (body[0] == 0 or compression.is_garbled_text(headers, body))
    from_stomp = "receipt" in headers or mapping.has_length(headers, body)
    return not from_stomp or mapping.is_from_jms(headers)


def content_of(frame: Frame, settings: ActiveMQSettings) -> bytes | str:
    """The body to deliver for a frame that `may_hide`, or why its message must be held."""
    if frame.headers.get(compression.MARK) == "true":
        return "a compressed message, which this Artemis cannot show over STOMP"
    if frame.body:
        return "a JMS MapMessage or StreamMessage, which Artemis cannot show over STOMP"
    if settings.empty_messages == "deliver":
        return b""
    return 'it shows no body, but may be a JMS Map, Object or Stream; if none is sent, set empty_messages = "deliver"'


class QueueCounters:
    """Asks about a queue on a connection apart from the consumer's, since the broker hangs up when it refuses."""

    def __init__(self, settings: ActiveMQSettings, context: TransportContext, beside: ConnectionHolder | None) -> None:
        self.queue = ""
        self._holder = ConnectionHolder(settings, context, "inspect", beside)
        self._ask_at = 0.0  # After a refusal or a timeout, `read` leaves the broker alone until then.

    def read(self, *names: str) -> list[int] | None:
        """None if the broker will not tell."""
        try:
            return list(map(_count, names, self.ask(*names))) if monotonic() >= self._ask_at else None
        except (StompError, ValueError):
            return None

    def ask(self, *names: str) -> list[Any]:
        """Raises StompError, or ValueError if there is no such queue."""
        with self.managing() as management:
            return [management.ask(f"queue.{self.queue}", name, [] if name in _OPERATIONS else None) for name in names]

    @contextlib.contextmanager
    def managing(self) -> Iterator[Management]:
        try:
            with managing(self._holder.connect()) as management:
                yield management
        except (StompRefusal, StompTimeout) as error:
            self._ask_at = monotonic() + (_AFTER_REFUSAL if isinstance(error, StompRefusal) else _AFTER_TIMEOUT)
            self._holder.release()
            raise
        self._ask_at = 0.0

    def first(self) -> str | None:
        """The id of the first message that waits for a consumer, "" if none does, and None if that is unknown."""
        waiting = self.read(_FIRST)
        return None if waiting is None else str(waiting[0] or "")

    def stranded(self) -> int:
        """Messages that count as being delivered while no consumer has any.

        When a connection drops, Artemis now and then mislays each consumer's oldest message until it is restarted.
        """
        counts = self.read("deliveringCount", _CONSUMERS, "deliveringCount")
        return min(counts[0], counts[2]) if counts and not counts[1] else 0

    def close(self) -> None:
        self._holder.release()


def _count(name: str, answer: Any) -> int:
    if name == _CONSUMERS:  # If an older broker lacks these fields, every consumer counts as busy.
        return sum(consumer.get(key, 1) for consumer in json.loads(answer) for key in _IN_HAND)
    if name == _FIRST:
        return int((json.loads(answer) or {}).get("messageID", 0))
    return int(answer)


class _Delivering(msgspec.Struct):
    number: int = msgspec.field(name="messageID")
    type: Any = None  # An AMQP message has none.


class _ConsumerListing(msgspec.Struct):
    elements: list[_Delivering]


class TextVerifier:
    """Finds the frames that show text although their message has none. Any text can be a StreamMessage's first value.

    The broker lists the types of all that it is delivering, so one question covers the whole prefetch. The same list
    shows the messages that it failed to convert and skipped.
    """

    def __init__(self, settings: ActiveMQSettings, counters: QueueCounters) -> None:
        self._counters = counters
        self._verify = settings.verify_text
        self._is_refused = False
        self._reasons: dict[str, str | None] = {}  # For each listed message, why STOMP cannot show it.
        self._previous: dict[str, str] = {}  # For each listed message, the one that its consumer got before it.
        self._received: set[str] = set()

    def unreadable(self, frames: list[Frame], in_order: bool = False) -> dict[str, tuple[str, str]]:
        """By a frame's id, the id of the message to hold and the reason. Raises StompError if the broker does not tell.

        With `in_order`, a frame that comes right behind a skipped message is listed too, with the id of that one.
        """
        reasons, from_jms = {}, []
        for frame in frames:
            if frame.body and mapping.is_artemis_text(headers := frame.headers):
                if mapping.is_from_jms(headers):
                    from_jms.append(artemis_id(headers))
                elif kind := _AMQP_TYPES.get(headers.get("JMS_AMQP_ORIGINAL_ENCODING", "")):
                    reasons[artemis_id(headers)] = _CANNOT_SHOW[kind]
        if self._verify:
            self._list(from_jms)
            reasons |= {name: why for name in from_jms if (why := self._reasons.get(name, _UNLISTED))}
        found = {name: (name, reason) for name, reason in reasons.items()}
        return found | self._behind_skipped(frames) if in_order and self._verify and not self._is_refused else found

    def _behind_skipped(self, frames: list[Frame]) -> dict[str, tuple[str, str]]:
        names = [artemis_id(frame.headers) for frame in frames]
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
                found[name] = first, UNSEEN
        return found

    def _list(self, names: list[str]) -> None:
        if all(name in self._reasons for name in names):
            return
        try:
            (answer,) = self._counters.ask(_DELIVERING)
            lines = [consumer.elements for consumer in msgspec.json.decode(answer, type=list[_ConsumerListing])]
        except ValueError:
            raise StompError("the answer is not a list of messages") from None
        self._reasons = {str(listed.number): _CANNOT_SHOW.get(listed.type) for line in lines for listed in line}
        self._previous = {str(later.number): str(first.number) for line in lines for first, later in pairwise(line)}
        self._received &= self._reasons.keys()


class ConsumerLock:
    """Held by one bridge at a time, for as long as its connection lives.

    All contenders read the lock's queue, and send pings to it in one message group. The broker gives a
    group to a single consumer until that one leaves, so whoever gets a ping holds the lock.
    """

    def __init__(self, connection: StompConnection, route: Route, wake: Callable[[], None]) -> None:
        self._connection, self._route, self._wake = connection, route.of_lock(), wake
        self._ping = self._route.send_headers() | {"JMSXGroupID": "lock"}
        self._name, self._pinged, self.is_ours = connection.new_name(), monotonic(), False

    def contend(self) -> None:
        self._connection.handlers[self._name] = self._on_frames
        try:
            self._connection.ask("SUBSCRIBE", {"id": self._name, "ack": "auto", **self._route.subscribe_headers()})
            self._connection.ask("SEND", self._ping)
        except StompRefusal as error:
            needs = f"an exclusive consumer on Artemis needs the queue {self._route.address}"
            raise StompRefusal(f"{needs}: {error}") from None

    def release(self) -> None:
        del self._connection.handlers[self._name]
        self._connection.unsubscribe(self._name)

    def _on_frames(self, frames: list[Frame]) -> None:
        if self.is_ours:
            return
        self.is_ours = bool(frames)
        if frames or self._connection.wire.fault:
            self._wake()
        elif monotonic() - self._pinged > _PING_EVERY:
            self._pinged = monotonic()
            self._connection.send_frame("SEND", self._ping)
