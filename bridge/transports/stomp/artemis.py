"""What STOMP lacks on Artemis: message types, a way to see that a queue is empty, and exclusive consumers."""

import json
from collections.abc import Callable
from time import monotonic
from typing import Any

import msgspec

from bridge.transports.stomp import mapping
from bridge.transports.stomp.classic import Verdict
from bridge.transports.stomp.connection import Connection, Link, Refused, Silent
from bridge.transports.stomp.frames import Broken, Frame
from bridge.transports.stomp.settings import StompQueue

_REPLIES = "queue-bridge.replies"
_CONSUMERS = "listConsumersAsJSON"  # an operation among the counters; it gives what all consumers have in hand
_DELIVERING = "listDeliveringMessagesAsJSON"
_IN_HAND = ("messagesInTransit", "messagesAcknowledgedAwaitingCommit")
_ASK_AGAIN = 3600.0
_PING_EVERY = 0.5
_TYPES = {2: "ObjectMessage", 5: "MapMessage", 6: "StreamMessage"}
_AMQP_TYPES = {"3": 6, "7": 5, "8": 6}  # by JMS_AMQP_ORIGINAL_ENCODING: a sequence, a map, a list
_UNLISTED = "its text may be a JMS StreamMessage, and the broker does not list it among those that it is delivering"


def is_doubtful(frame: Frame) -> bool:
    """Artemis reads every body but bytes as text. An Object comes out empty; a Map empty, or with a NUL in front."""
    _, headers, body, _ = frame
    if body:
        return body[0] == 0 and mapping.is_artemis_text(headers)
    from_stomp = "receipt" in headers or mapping.has_length(headers, body)
    return not from_stomp or mapping.is_from_jms(headers)


def verdict(frame: Frame, settings: StompQueue) -> Verdict:
    if frame[2]:
        return "a JMS MapMessage or StreamMessage, which Artemis cannot show over STOMP"
    if settings.empty_messages == "deliver":
        return b""
    return 'it shows no body, but may be a JMS Map, Object or Stream; if none is sent, set empty_messages = "deliver"'


def number(headers: dict[str, str]) -> str:
    """The broker's own for the message. The consumer's id comes before it."""
    return headers["message-id"].rpartition(",")[2]


def queue_name(settings: StompQueue) -> str:
    return settings.physical_name if settings.topic is None else f"{settings.owner}.{settings.subscription}"


class Counters:
    """A queue's counters, from the management address. It takes the `manage` permission."""

    def __init__(self, settings: StompQueue) -> None:
        self._resource = f"queue.{queue_name(settings)}"
        self._link = Link(settings, "look")
        self._refused_until = 0.0

    def read(self, *names: str) -> list[int] | None:
        """None if the broker will not tell."""
        if monotonic() < self._refused_until:
            return None
        try:
            return list(map(_count, names, self.ask(*names)))
        except (Refused, Silent, ValueError):
            self._refused_until = monotonic() + _ASK_AGAIN
        except Broken:
            pass
        return None

    def ask(self, *names: str) -> list[Any]:
        """Raises Broken, or ValueError for an answer that makes no sense."""
        connection = self._link.connect()
        try:
            with connection.turn:
                return self._ask(connection, names)
        except (Refused, Silent):
            self._link.release()
            raise

    def stranded(self) -> int:
        """Messages that count as being delivered while no consumer has any.

        When a connection drops, Artemis now and then mislays each consumer's oldest message until it is restarted.
        """
        counts = self.read("deliveringCount", _CONSUMERS, "deliveringCount")
        return min(counts[0], counts[2]) if counts and not counts[1] else 0

    def _ask(self, connection: Connection, names: tuple[str, ...]) -> list[Any]:
        with connection.mailbox() as (name, mailbox):
            options = {"subscription-type": "MULTICAST", "receipt": name}
            connection.subscribe(_REPLIES, name, "auto", options)
            mailbox.get()
            try:
                answers = []
                for attribute in names:
                    tag = connection.new_name()
                    is_operation = attribute in (_CONSUMERS, _DELIVERING)
                    kind, body = ("_AMQ_OperationName", "[]") if is_operation else ("_AMQ_Attribute", "")
                    request = {"_AMQ_ResourceName": self._resource, kind: attribute, "reply-to": _REPLIES}
                    request |= {"destination": "activemq.management", "correlation-id": tag, "receipt": name}
                    connection.send_frame("SEND", request, body)  # with no content-length, so it is text
                    while (reply := mailbox.get())[1].get("correlation-id") != tag:
                        pass
                    (answer,) = msgspec.json.decode(reply[2])
                    answers.append(answer)
                return answers
            finally:
                connection.unsubscribe(name)

    def close(self) -> None:
        self._link.release()


def _count(name: str, answer: Any) -> int:
    if name == _CONSUMERS:  # before these fields existed, every consumer counts as busy
        return sum(consumer.get(key, 1) for consumer in json.loads(answer) for key in _IN_HAND)
    return int(answer)


class _Listed(msgspec.Struct):
    number: int = msgspec.field(name="messageID")
    type: Any = None  # an AMQP message has none


class _Consumer(msgspec.Struct):
    elements: list[_Listed]


def _types(answer: str) -> dict[str, Any]:
    consumers = msgspec.json.decode(answer, type=list[_Consumer])
    return {str(listed.number): listed.type for consumer in consumers for listed in consumer.elements}


class Impostors:
    """Finds the frames that show text although their message has none. Any text can be a StreamMessage's first value.

    The broker lists the types of all that it is delivering, so one question covers the whole prefetch.
    """

    def __init__(self, settings: StompQueue) -> None:
        self._management = Counters(settings)
        self._verify = settings.verify_text
        self._types: dict[str, Any] = {}

    def among(self, frames: list[Frame]) -> dict[str, str]:
        """Why to hold each, by the broker's number for it. Raises Broken if the broker does not tell."""
        found, from_jms = {}, []
        for _, headers, body, _ in frames:
            if body and mapping.is_artemis_text(headers):
                if mapping.is_from_jms(headers):
                    from_jms.append(number(headers))
                elif kind := _AMQP_TYPES.get(headers.get("JMS_AMQP_ORIGINAL_ENCODING", "")):
                    found[number(headers)] = _cannot_show(kind)
        if not self._verify:
            return found
        if not all(name in self._types for name in from_jms):
            try:
                self._types = _types(*self._management.ask(_DELIVERING))
            except ValueError:
                raise Broken("the answer is not a list of messages") from None
        for name in from_jms:
            if name not in self._types:
                found[name] = _UNLISTED
            elif self._types[name] in _TYPES:
                found[name] = _cannot_show(self._types[name])
        return found

    def close(self) -> None:
        self._types = {}
        self._management.close()


def _cannot_show(kind: int) -> str:
    return f"a JMS {_TYPES[kind]}, which Artemis cannot show over STOMP"


class Lock:
    """Held by one bridge at a time, for as long as its connection lives.

    Every contender reads a queue of its own kind and pings it in one message group. The broker gives a group to a
    single consumer until that one leaves, so whoever gets a ping holds the lock.
    """

    def __init__(self, connection: Connection, settings: StompQueue, wake: Callable[[], None]) -> None:
        self._connection, self._wake = connection, wake
        self._address = f"queue-bridge.lock.{queue_name(settings)}"
        self._pinged = monotonic()
        self.name = connection.new_name()
        self.is_ours = False

    def contend(self) -> None:
        self._connection.routes[self.name] = self._hear
        headers = {"id": self.name, "destination": self._address, "subscription-type": "ANYCAST", "ack": "auto"}
        try:
            self._connection.ask("SUBSCRIBE", headers)
            self._connection.ask("SEND", self._ping())
        except Refused as error:
            raise Refused(f"an exclusive consumer on Artemis needs the queue {self._address}: {error}") from None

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
