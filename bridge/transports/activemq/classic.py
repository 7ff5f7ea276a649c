"""Browsing on ActiveMQ Classic, and with it the way to learn what a message that shows no body holds."""

import contextlib
import re
from base64 import b64decode
from collections.abc import Callable, Generator, Iterable, Iterator
from time import monotonic
from typing import Any
from xml.etree import ElementTree

from bridge.common import values
from bridge.errors import BridgeError
from bridge.message import Message, Origin
from bridge.transports.activemq import mapping
from bridge.transports.activemq.connection import (
    ConnectionHolder,
    StompConnection,
    StompRefusal,
    StompTimeout,
    as_outage,
    private_connection,
    require_sound,
)
from bridge.transports.activemq.frames import Frame, StompError
from bridge.transports.activemq.settings import ActiveMQQueue

Verdict = bytes | str  # the body to deliver, or why the message must stay where it is

TRANSFORM = {"transformation": "jms-xml"}  # the broker's JSON loses types, and merges entries
EXCLUSIVE = {"activemq.exclusive": "true"}
USURP = {**EXCLUSIVE, "activemq.priority": "127"}  # becomes the exclusive consumer at once
OBJECT = "a JMS ObjectMessage, which STOMP cannot show"
_MAYBE_STREAM = 'it shows no body, but may be a JMS StreamMessage; if none is ever sent, set empty_messages = "deliver"'
_STOMP_PRODUCER = re.compile(r"ID:.+:-1:1:\d+")  # a JMS session's number is never -1
_SELECTOR_ROOM = 4000
_LOOKING_TIME = 2.0
TEMPORARY_QUEUE = "/temp-queue/fence"
_CONNECTIONS = "/topic/ActiveMQ.Advisory.Connection"
_NETWORK_CLIENT = re.compile(rb'"clientId":\s*"[^"]*(?:in|out)bound')  # How the ends of a network connector log in.
_NETWORK_KNOWN_FOR = 30.0
_XML_TYPES: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("byte", "short", "int", "long"), int),
    **dict.fromkeys(("float", "double"), float),
    "string": str,
    "char": lambda text: text or "\0",
    "boolean": "true".__eq__,
    "byte-array": b64decode,
    "null": lambda text: None,
}


def may_hide(frame: Frame, transformed: bool = False) -> bool:
    """Might the message hold something other than the frame's body?"""
    _, headers, body, _ = frame
    if mapping.has_length(headers, body):
        return False
    if body:
        return transformed and headers.get("transformation") != TRANSFORM["transformation"]
    return "transformation" in headers or not _STOMP_PRODUCER.fullmatch(headers.get("message-id", ""))


def verdict(frame: Frame, settings: ActiveMQQueue) -> Verdict:
    """On a frame from a subscription that asked for TRANSFORM."""
    _, headers, body, _ = frame
    if headers.get("transformation") == "jms-map-xml":
        try:
            return _map_as_json(body)
        except (ElementTree.ParseError, ValueError, KeyError, TypeError, RecursionError):
            return "a JMS MapMessage with a value that the broker cannot show unchanged, such as an emoji"
    if body:
        return OBJECT
    if settings.empty_messages == "deliver" or _STOMP_PRODUCER.fullmatch(headers.get("message-id", "")):
        return b""
    return _MAYBE_STREAM


def _map_as_json(xml: bytes) -> bytes:
    if "\ufffd".encode() in xml:  # what the broker makes of a character beyond U+FFFF
        raise ValueError("a character was lost")
    # XStream writes references to characters that XML forbids, so they pass the parser in disguise.
    disguised = re.sub(r"&#x([0-9a-f]+);", r"\\\1;", xml.decode().replace("\\", "&#x5c;"))
    return values.dumps(_value(ElementTree.fromstring(disguised))).encode()


def _value(element: ElementTree.Element) -> Any:
    if element.attrib:
        raise ValueError("a reference to another value")
    if element.tag == "map":
        return {_value(name): _value(value) for name, value in element}
    if element.tag == "list":
        return [_value(item) for item in element]
    return _XML_TYPES[element.tag](re.sub(r"\\(\w+);", lambda code: chr(int(code[1], 16)), element.text or ""))


def fill(message: Message, body: bytes) -> None:
    """Gives a doubtful message the body from its verdict."""
    if body:
        message.body, message.is_text, message.content_type = body, True, "application/json"


def browse(
    connection: StompConnection, address: str, prefetch: int, headers: dict[str, str] | None = None
) -> Generator[Frame, None, None]:
    """Includes messages that consumers have not acknowledged yet."""
    with connection.mailbox() as (name, mailbox):
        options = {"browser": "true", "activemq.prefetchSize": str(prefetch), "receipt": name, **(headers or {})}
        connection.subscribe(address, name, "client", options)
        try:
            while True:
                frame = mailbox.get()
                if frame[0] == "MESSAGE":
                    if "ack" not in frame[1]:  # the end; a property could imitate `browser:end`
                        return
                    connection.ack(frame[1]["ack"])  # on a browser, this only asks for the next
                    yield frame
        finally:
            connection.abandoned += mailbox.backlog()
            connection.unsubscribe(name)


def with_ids(ids: Iterable[str]) -> dict[str, str]:
    quoted = ",".join("'{}'".format(each.replace("'", "''")) for each in ids if mapping.is_native(each))
    return {"selector": "JMSMessageID IN ({})".format(quoted or "''")}


def has_message(connection: StompConnection, address: str, *ids: str) -> bool:
    return bool(list(browse(connection, address, len(ids) + 1, with_ids(ids))))


def await_dispatched(connection: StompConnection, queue: str) -> None:
    """Returns once all that the broker has dispatched to this connection is here; a receipt could overtake it.

    It browses a queue for no message, since the end of a browse waits in line with the dispatched messages.
    """
    has_message(connection, queue)


def may_use_temporary_queues(settings: ActiveMQQueue) -> bool:
    with private_connection(settings) as connection:
        try:
            await_dispatched(connection, TEMPORARY_QUEUE)
        except StompTimeout:
            raise
        except StompError:
            return False
    return True


def may_be_in_network(connection: StompConnection, settings: ActiveMQQueue) -> bool:
    """False only if the broker lists its connections, and none of them belongs to a network connector."""
    with connection.turn:
        if connection.network is None or monotonic() - connection.network[0] > _NETWORK_KNOWN_FOR:
            clients = _clients(connection, settings)
            connection.network = monotonic(), not clients or any(map(_NETWORK_CLIENT.search, clients))
        return connection.network[1]


def _clients(beside: StompConnection, settings: ActiveMQQueue) -> list[bytes]:
    """A new subscriber of the advisory topic gets a message for each connection. Empty if the broker does not tell."""
    frames: list[Frame] = []
    with private_connection(settings, beside) as connection:
        name = connection.new_name()
        connection.handlers[name] = frames.extend
        connection.subscribe(_CONNECTIONS, name, "auto")  # With a receipt, the broker would start to send only later.
        try:
            await_dispatched(connection, settings.address())
        except StompError:
            return []
    return [frame[2] for frame in frames if b'"clientId"' in frame[2]]


@contextlib.contextmanager
def frozen(connection: StompConnection, address: str) -> Iterator[None]:
    """Stops a queue from dispatching, by giving it an exclusive consumer that takes nothing."""
    name = connection.new_name()
    connection.subscribe(address, name, "client-individual", {"activemq.prefetchSize": "0", **USURP})
    try:
        yield
    finally:
        connection.unsubscribe(name)


class BodyInspector:
    """Looks at doubtful messages on a connection apart, because the broker hangs up on most ObjectMessages."""

    def __init__(self, settings: ActiveMQQueue, beside: ConnectionHolder) -> None:
        self._settings = settings
        self._link = ConnectionHolder(settings, "look", beside)
        self._singly = False

    def judge(self, ids: list[str]) -> dict[str, Verdict]:
        """On the first of these, and on as many after it as there is time for."""
        verdicts: dict[str, Verdict] = {}
        deadline = monotonic() + _LOOKING_TIME
        while (ids := [each for each in ids if each not in verdicts]) and (not verdicts or monotonic() < deadline):
            connection = self._link.connect()
            with connection.turn:
                if not connection.wire.fault:
                    count = 1 if self._singly else max(1, _SELECTOR_ROOM // (max(map(len, ids)) + 3))
                    self._look(connection, ids[:count], verdicts)
        return verdicts

    def _look(self, connection: StompConnection, ids: list[str], verdicts: dict[str, Verdict]) -> None:
        missing = "it shows no body, and the broker does not find it by its id"
        selector = with_ids(ids) | TRANSFORM
        self._singly = False
        try:
            for frame in browse(connection, self._settings.address(), len(ids) + 1, selector):
                verdicts[frame[1]["message-id"]] = verdict(frame, self._settings)
        except (StompRefusal, StompTimeout):
            raise
        except StompError:
            self._singly = True
            if len(ids) > 1:
                return
            missing = OBJECT
        for each in ids:
            verdicts.setdefault(each, missing)

    def close(self) -> None:
        self._link.release()


def peek(settings: ActiveMQQueue) -> Iterator[Message]:
    if settings.topic is not None:
        raise BridgeError(f"{settings.key}: a topic cannot be browsed, and reading it would use up a delivery")
    link = ConnectionHolder(settings, "consume")
    inspector = BodyInspector(settings, link)
    try:
        with as_outage(settings):
            require_sound(settings, "source")
            connection = link.connect()
            if connection.is_artemis:
                raise BridgeError(f"{settings.key}: Artemis has no browser for STOMP, so looking would be a delivery")
            with contextlib.closing(browse(connection, settings.address(), 8)) as frames:
                for frame in frames:
                    broker_id = frame[1].get("message-id", "")
                    found = inspector.judge([broker_id])[broker_id] if may_hide(frame) else b""
                    message = mapping.to_message(frame[1], frame[2], False, connection.server.has_java_text)
                    if isinstance(found, str):
                        message.extras = {**message.extras, "stomp.held": found}
                    else:
                        fill(message, found)
                    message.origin = message.origin or Origin(settings.label, broker_id, settings.address())
                    yield message
    finally:
        inspector.close()
        link.release()
