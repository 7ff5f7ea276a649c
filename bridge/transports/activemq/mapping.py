"""A message as STOMP headers and a body, and back."""

import contextlib
import re
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from time import time
from typing import Any

from bridge.errors import Reject
from bridge.message import Message, Origin, from_millis, to_millis
from bridge.transports.activemq.frames import REPEAT, Frame, escape
from bridge.transports.activemq.settings import ActiveMQSettings
from bridge.transports.activemq.versions import BrokerVersion
from bridge.transports.kit import envelope
from bridge.transports.kit.headers import NO_FORM, HeaderRules

_TEXT_FIELDS = {
    "correlation_id": "correlation-id",
    "type": "type",
    "content_type": "content-type",
    "content_encoding": "content-encoding",
}
# Names that a broker obeys, drops or writes itself.
_TAKEN = frozenset(
    {
        *_TEXT_FIELDS.values(),
        *("reply-to", "priority", "timestamp", "expires", "persistent", "redelivered", "message-id"),
        *("destination", "destination-type", "original-destination", "subscription", "ack", "browser"),
        *("receipt", "transaction", "content-length", "transformation", "amq-msg-type"),
        *("scheduledJobId", "amqMessageId", "ingress-timestamp"),
    }
)
_TAKEN_PREFIXES = ("JMS", "AMQ_", "_AMQ", "__AMQ", "__HDR_")
_JMS_BOOKKEEPING = ("__AMQ_CID", "__HDR_")  # what Artemis adds to a message from a JMS client
_MANGLED = re.compile("[\0\ud800-\udfff\U00010000-\U0010ffff]")
_REPLY_TO = re.compile(r"/(queue|topic)/[\w.-]+|/remote-temp-(queue|topic)/ID:[\w.:-]+:\d{1,9}|[\w.:-]+")
_CLASSIC_DESTINATION = re.compile(r"/(queue|topic)/([\w.-]+)")
_ARTEMIS_DESTINATION = re.compile(r"(queue|topic)://([\w.-]+)")
_BEYOND_JAVA_CHAR = re.compile(rb"[\xf0-\xf4]")  # In UTF-8, the first byte of a character beyond U+FFFF.
_JAVA_ARRAY = re.compile(r"\[B@[0-9a-f]{1,8}")  # What Artemis shows in place of a property's bytes.
_AMQP_FIELDS = {"JMS_AMQP_ContentType": "content_type", "JMS_AMQP_ContentEncoding": "content_encoding"}
_PRIORITIES = {str(priority): priority for priority in range(10)}
_MILLIS = range(10**11, 253402300800000)  # A number from before 1973 is some producer's own property.
_MAX_HEADERS = 990  # Classic hangs up beyond 1,000.
_ARTEMIS_LARGE = 100 * 2**10  # Artemis's default minLargeMessageSize
_ARTEMIS_RECORD = 490 * 2**10  # Artemis's default journal buffer


def _is_native_name(name: str) -> bool:
    if name in _TAKEN or name.startswith(_TAKEN_PREFIXES):
        return False
    return 0 < len(name) <= 255 and name.isprintable() and name == escape(name) and not _MANGLED.search(name)


def is_native(text: str) -> bool:
    """Does it come back unchanged, and fit Classic's header line of 10 KiB however it is encoded?"""
    return len(text) <= 3000 and ("\0" not in text if text.isascii() else not _MANGLED.search(text))


_RULES: HeaderRules[str] = HeaderRules(
    _is_native_name, lambda value: value if isinstance(value, str) and is_native(value) else NO_FORM, max_count=800
)


def _is_sendable_text(body: bytes, java_text: bool) -> bool:
    if b"\0" in body or (java_text and _BEYOND_JAVA_CHAR.search(body)):
        return False
    try:
        return body.isascii() or bool(body.decode())
    except UnicodeDecodeError:
        return False


def to_headers(message: Message, artemis: bool, java_text: bool = False) -> dict[str, str]:
    """The headers, not escaped yet. Raises Reject for a message that the broker would not keep."""
    headers = {"persistent": "true"}
    fields = _put_fields(message, headers, artemis)
    body = message.body
    if body is None or not (message.is_text and _is_sendable_text(body, java_text)):
        headers["content-length"] = str(len(body or b""))  # This makes it a BytesMessage.
        if message.is_text:
            fields.append("is_text")
        if body is None:
            fields.append("body")
    parameters, kinds, hidden = _RULES.place(message.parameters)
    headers |= parameters
    headers |= envelope.seal(message, fields, kinds, hidden)
    if artemis:
        _check_artemis_limits(headers, len(body or b""))
    elif len(headers) > _MAX_HEADERS:
        raise Reject(f"its parameters need {len(headers):,} headers; ActiveMQ takes {_MAX_HEADERS}")
    return headers


def _check_artemis_limits(headers: dict[str, str], body_size: int) -> None:
    """Artemis refuses these without a reason, just as it does when it is full. It keeps two bytes a character."""
    size = 2 * (sum(map(len, headers)) + sum(map(len, headers.values()))) + 9 * len(headers) + 400
    is_large = body_size * (1 if "content-length" in headers else 2) > _ARTEMIS_LARGE - 100
    limit = _ARTEMIS_LARGE if is_large else _ARTEMIS_RECORD - 2 * body_size
    if size >= limit:
        raise Reject(f"its headers take {size:,} bytes on Artemis; beside this body the limit is {limit:,}")


def _put_fields(message: Message, headers: dict[str, str], artemis: bool) -> list[str]:
    """Returns the names of the fields that the headers will not bring back."""
    is_copy = message.origin is not None
    fields = ["id"] if is_copy or message.id is not None else []
    for field, header in _TEXT_FIELDS.items():
        if (text := getattr(message, field)) is not None:
            if is_native(text):
                headers[header] = text
            else:
                fields.append(field)
    if message.reply_to is not None:
        if (reply_to := _reply_to(message.reply_to, message.origin, artemis)) is not None:
            headers["reply-to"] = reply_to
        if reply_to != message.reply_to:
            fields.append("reply_to")
    if message.priority is not None:
        headers["priority"] = str(min(max(message.priority, 0), 9))
    if is_copy if message.priority is None else not 0 <= message.priority <= 9:
        fields.append("priority")
    if message.timestamp is None:
        if is_copy:
            fields.append("timestamp")
    elif artemis or not _put_time(headers, "timestamp", message.timestamp):  # Artemis sets its own.
        fields.append("timestamp")
    if message.expires_at is not None:
        if to_millis(message.expires_at) <= time() * 1000:  # The broker would confirm it and then throw it away.
            raise Reject(f"it expired at {message.expires_at.isoformat()}")
        if not _put_time(headers, "expires", message.expires_at):
            fields.append("expires_at")
    if message.group is not None:
        fields.append("group")
        if message.group and is_native(message.group):
            headers["JMSXGroupID"] = message.group
    if message.group_seq is not None:
        fields.append("group_seq")
        if "JMSXGroupID" in headers and not artemis and abs(message.group_seq) < 2**31:
            headers["JMSXGroupSeq"] = str(message.group_seq)
    if message.extras:
        fields.append("extras")
    return fields


def _reply_to(text: str, origin: Origin | None, artemis: bool) -> str | None:
    """The header from which this broker's JMS consumers get the right JMSReplyTo. Each broker has its own spelling."""
    if not is_native(text):
        return None
    if found := _ARTEMIS_DESTINATION.fullmatch(text):
        return text if artemis else f"/{found[1]}/{found[2]}"
    # STOMP clients of an Artemis with prefixes use Classic's spelling too, and expect it back.
    is_from_classic = origin and (origin.id or "").startswith("ID:") and (origin.destination or "").startswith("/")
    if artemis and is_from_classic and (found := _CLASSIC_DESTINATION.fullmatch(text)):
        return f"{found[1]}://{found[2]}"
    return text if _REPLY_TO.fullmatch(text) else None


def _put_time(headers: dict[str, str], name: str, moment: datetime) -> bool:
    """Returns whether the header has the time exactly."""
    millis = to_millis(moment)
    if millis not in _MILLIS:
        return False
    headers[name] = str(millis)
    return from_millis(millis) == moment and not moment.utcoffset()


def to_lines(headers: dict[str, str]) -> bytes:
    # Escaped in one go: no name has anything to escape, and no value has a NUL.
    texts = escape("\0".join(headers.values())).split("\0")
    return ("\n".join(map(":".join, zip(headers, texts, strict=True))) + "\n").encode()


@lru_cache(256)
def _time(text: str) -> datetime | None:
    millis = int(text) if text.isdecimal() and len(text) < 16 else 0
    return from_millis(millis) if millis in _MILLIS else None


def has_length(headers: dict[str, str], body: bytes) -> bool:
    """True if the frame states its length. A producer's property can be named content-length too."""
    return headers.get("content-length") == str(len(body))


def is_artemis_text(headers: dict[str, str]) -> bool:
    """Artemis gives a length for text as well, but as the last header."""
    return "content-length" not in headers or next(reversed(headers)) == "content-length"


def is_from_jms(headers: dict[str, str]) -> bool:
    """True if a JMS client sent the message, which only Artemis shows."""
    return any(name.startswith(_JMS_BOOKKEEPING) for name in headers)


def _from_java_text(body: bytes) -> bytes:
    """Java writes NUL in two bytes, and a character beyond U+FFFF as two surrogates of three bytes each."""
    if b"\xed" in body or b"\xc0" in body:
        with contextlib.suppress(UnicodeError):
            text = body.replace(b"\xc0\x80", b"\0").decode(errors="surrogatepass")
            return text.encode("utf-16-be", "surrogatepass").decode("utf-16-be").encode()
    return body


def artemis_id(headers: dict[str, str]) -> str:
    """The broker's number for the message, without the consumer's id that comes before it."""
    return headers["message-id"].rpartition(",")[2]


def decoder(settings: ActiveMQSettings, broker: BrokerVersion) -> Callable[[Frame], Message]:
    """The function gives each message an origin, and uses up the frame's headers."""
    artemis, java_text, label = broker.is_artemis, broker.has_java_text, settings.label
    address = settings.address(artemis and settings.topic is None)

    def decode(frame: Frame) -> Message:
        name = artemis_id(frame.headers) if artemis else frame.headers.get("message-id", "")
        message = to_message(frame.headers, frame.body, artemis, java_text)
        if message.origin is None:
            message.origin = Origin(label, name, address)
        return message

    return decode


def set_json_body(message: Message, body: bytes) -> None:
    """For a JMS Map, whose body is not that of its frame. An empty body leaves the message as it is."""
    if body:
        message.body, message.is_text, message.content_type = body, True, "application/json"


def to_message(headers: dict[str, Any], body: bytes, artemis: bool, java_text: bool = False) -> Message:
    """Uses up `headers`. On Classic a JMS property can replace a header: what makes no sense stays a parameter."""
    pop = headers.pop
    is_text = artemis and is_artemis_text(headers)
    if has_length(headers, body):
        del headers["content-length"]
    else:
        is_text = True
        if java_text:
            body = _from_java_text(body)
    message = Message(
        body,
        headers,
        pop("message-id", None),
        pop("correlation-id", None),
        pop("reply-to", None),
        pop("type", None),
        pop("content-type", None),
        pop("content-encoding", None),
        is_text=is_text,
    )
    if (priority := _PRIORITIES.get(headers.get("priority", ""))) is not None:
        message.priority = priority
        del headers["priority"]
    if (text := pop("timestamp", "0")) != "0":
        message.timestamp = _time(text)
        if message.timestamp is None:
            headers["timestamp"] = text
    if (text := pop("expires", "0")) != "0":
        message.expires_at = _time(text)
        if message.expires_at is None:
            headers["expires"] = text
    if (text := pop("persistent", "true")) not in ("true", "false"):
        headers["persistent"] = text
    if (text := pop("destination", "/"))[:1] != "/" and not artemis:
        headers["destination"] = text
    pop("subscription", None)
    pop("redelivered", None)
    if artemis:
        _read_artemis(message)
    else:
        pop("ack", None)
        if "transformation" in headers and headers["transformation"].startswith("jms-"):
            del headers["transformation"]
    if envelope.META in headers:
        message = envelope.unseal(message)
        if body:
            message.body = body  # A relay may have put an old envelope on a new body.
    return message


def _read_artemis(message: Message) -> None:
    headers = message.parameters
    message.id = message.id and message.id.rpartition(",")[2]
    if headers.pop(REPEAT + "ack", None) is None:  # The broker's header follows a property of that name.
        headers.pop("ack", None)
    message.group = headers.pop("_AMQ_GROUP_ID", None)
    if re.fullmatch(r"-?\d{1,10}", sequence := headers.pop("_AMQ_GROUP_SEQUENCE", "0")) and sequence != "0":
        message.group_seq = int(sequence)
    headers.pop("destination-type", None)
    headers.pop(REPEAT + "destination-type", None)
    headers.pop("_AMQ_LARGE_SIZE", None)
    if not is_from_jms(headers):  # Artemis stores these two from a STOMP producer's frame.
        headers.pop("receipt", None)
        headers.pop("transaction", None)
    for name in [name for name in headers if name.startswith((REPEAT, "_AMQ", "JMS_AMQP_C", *_JMS_BOOKKEEPING))]:
        if name.startswith(REPEAT):
            headers.setdefault(name[1:], headers.pop(name))
        elif name in _AMQP_FIELDS:
            if getattr(message, _AMQP_FIELDS[name]) is None:
                setattr(message, _AMQP_FIELDS[name], headers.pop(name))
        # The broker's own bytes, such as a duplicate id, show as an address in its memory. That can differ at each
        # delivery, which would keep a receipt from matching.
        elif name.startswith(_JMS_BOOKKEEPING) or _JAVA_ARRAY.fullmatch(headers[name]):
            del headers[name]
