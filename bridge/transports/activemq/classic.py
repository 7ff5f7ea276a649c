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
from bridge.message import Message
from bridge.transports.activemq import mapping
from bridge.transports.activemq.connection import ConnectionHolder, StompConnection, as_outage, private_connection
from bridge.transports.activemq.frames import Frame, StompError, StompRefusal, StompTimeout
from bridge.transports.activemq.settings import ActiveMQSettings
from bridge.transports.context import TransportContext

TRANSFORM = {"transformation": "jms-xml"}  # The broker's JSON loses types, and merges entries.
_OBJECT = "a JMS ObjectMessage, which STOMP cannot show"
_MAYBE_STREAM = 'it shows no body, but may be a JMS StreamMessage; if none is ever sent, set empty_messages = "deliver"'
_STOMP_PRODUCER = re.compile(r"ID:.+:-1:1:\d+")  # A JMS session's number is never -1.
_SELECTOR_LENGTH = 4000
_INSPECTION_TIME = 2.0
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
    headers, body = frame.headers, frame.body
    if mapping.has_length(headers, body):
        return False
    if body:
        return transformed and headers.get("transformation") != TRANSFORM["transformation"]
    return "transformation" in headers or not _STOMP_PRODUCER.fullmatch(headers.get("message-id", ""))


def content_of(frame: Frame, settings: ActiveMQSettings) -> bytes | str:
    """The body to deliver, or why the message must be held. The frame's subscription must have asked for TRANSFORM."""
    headers, body = frame.headers, frame.body
    if headers.get("transformation") == "jms-map-xml":
        try:
            return _map_as_json(body)
        except (ElementTree.ParseError, ValueError, KeyError, TypeError, RecursionError):
            return "a JMS MapMessage with a value that the broker cannot show unchanged, such as an emoji"
    if body:
        return _OBJECT
    if settings.empty_messages == "deliver" or _STOMP_PRODUCER.fullmatch(headers.get("message-id", "")):
        return b""
    return _MAYBE_STREAM


def _map_as_json(xml: bytes) -> bytes:
    if "\ufffd".encode() in xml:  # The broker writes this for a character beyond U+FFFF.
        raise ValueError("a character was lost")
    # XStream writes references to characters that XML forbids. We escape those, and `_value` restores them.
    escaped = re.sub(r"&#x([0-9a-f]+);", r"\\\1;", xml.decode().replace("\\", "&#x5c;"))
    return values.dumps(_value(ElementTree.fromstring(escaped))).encode()


def _value(element: ElementTree.Element) -> Any:
    if element.attrib:
        raise ValueError("a reference to another value")
    if element.tag == "map":
        return {_value(name): _value(value) for name, value in element}
    if element.tag == "list":
        return [_value(item) for item in element]
    return _XML_TYPES[element.tag](re.sub(r"\\(\w+);", lambda code: chr(int(code[1], 16)), element.text or ""))


def browse(
    connection: StompConnection, address: str, prefetch: int, headers: dict[str, str] | None = None
) -> Generator[Frame, None, None]:
    """The queue's messages, including those that a consumer has got but not yet acknowledged."""
    with connection.mailbox() as (name, mailbox):
        options = {"browser": "true", "activemq.prefetchSize": str(prefetch), "receipt": name, **(headers or {})}
        connection.subscribe(address, name, "client", options)
        try:
            while True:
                frame = mailbox.get()
                if frame.command == "MESSAGE":
                    if "ack" not in frame.headers:  # This marks the end; a property could imitate `browser:end`.
                        return
                    connection.ack(frame.headers["ack"])  # On a browser, this only asks for the next.
                    yield frame
        finally:
            connection.abandoned += mailbox.clear()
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


def may_use_temporary_queues(settings: ActiveMQSettings) -> bool:
    with private_connection(settings) as connection:
        try:
            await_dispatched(connection, TEMPORARY_QUEUE)
        except StompTimeout:
            raise
        except StompError:
            return False
    return True


def may_be_in_network(connection: StompConnection, settings: ActiveMQSettings) -> bool:
    """False only if the broker lists its connections, and none of them belongs to a network connector."""
    with connection.lock:
        if connection.in_network is None or monotonic() - connection.in_network[0] > _NETWORK_KNOWN_FOR:
            clients = _clients(connection, settings)
            connection.in_network = monotonic(), not clients or any(map(_NETWORK_CLIENT.search, clients))
        return connection.in_network[1]


def _clients(beside: StompConnection, settings: ActiveMQSettings) -> list[bytes]:
    """A new subscriber of the advisory topic gets a message for each connection. Empty if the broker does not tell."""
    frames: list[Frame] = []
    with private_connection(settings, beside) as connection:
        name = connection.new_name()
        connection.handlers[name] = frames.extend
        connection.subscribe(_CONNECTIONS, name, "auto")  # With a receipt, the broker would start to send later.
        try:
            await_dispatched(connection, settings.address())
        except StompError:
            return []
    return [frame.body for frame in frames if b'"clientId"' in frame.body]


class BodyInspector:
    """Browses messages that show no body on a connection apart, because the broker hangs up on most ObjectMessages."""

    def __init__(self, settings: ActiveMQSettings, context: TransportContext, beside: ConnectionHolder) -> None:
        self._settings = settings
        self._holder = ConnectionHolder(settings, context, "inspect", beside)
        self._singly = False  # The broker has just hung up, and the cause is found by asking for one at a time.

    def contents(self, ids: list[str]) -> dict[str, bytes | str]:
        """What `content_of` says of the first of these, and of as many after it as there is time for."""
        found: dict[str, bytes | str] = {}
        deadline = monotonic() + _INSPECTION_TIME
        while (ids := [each for each in ids if each not in found]) and (not found or monotonic() < deadline):
            connection = self._holder.connect()
            with connection.lock:
                if not connection.wire.fault:
                    count = 1 if self._singly else max(1, _SELECTOR_LENGTH // (max(map(len, ids)) + 3))
                    self._browse(connection, ids[:count], found)
        return found

    def _browse(self, connection: StompConnection, ids: list[str], found: dict[str, bytes | str]) -> None:
        missing, self._singly = "it shows no body, and the broker does not find it by its id", False
        try:
            for frame in browse(connection, self._settings.address(), len(ids) + 1, with_ids(ids) | TRANSFORM):
                found[frame.headers["message-id"]] = content_of(frame, self._settings)
        except (StompRefusal, StompTimeout):
            raise
        except StompError:
            missing, self._singly = _OBJECT, True
            if len(ids) > 1:
                return
        found |= {each: missing for each in ids if each not in found}

    def close(self) -> None:
        self._holder.release()


def peek(settings: ActiveMQSettings, context: TransportContext) -> Iterator[Message]:
    if settings.topic is not None:
        raise BridgeError(f"{settings.key}: a topic cannot be browsed, and reading it would use up a delivery")
    holder = ConnectionHolder(settings, context, "consume")
    with as_outage(settings, "source"), contextlib.ExitStack() as stack:
        stack.callback(holder.release)
        stack.callback((inspector := BodyInspector(settings, context, holder)).close)
        connection = holder.connect()
        if connection.is_artemis:
            raise BridgeError(f"{settings.key}: Artemis has no browser for STOMP, so looking would be a delivery")
        decode = mapping.decoder(settings, connection.broker)
        for frame in stack.enter_context(contextlib.closing(browse(connection, settings.address(), 8))):
            name = frame.headers.get("message-id", "")
            content = inspector.contents([name])[name] if may_hide(frame) else b""
            message = decode(frame)
            if isinstance(content, str):
                message.extras = {**message.extras, "stomp.held": content}
            else:
                mapping.set_json_body(message, content)
            yield message
