"""A message as HTTP headers and back, for the http task and the intake. docs/tasks.md states the format."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from bridge.common import values
from bridge.common.body import declared, without_charset
from bridge.message import Message, field_from_json, field_to_json, validate
from bridge.transports.kit.envelope import CHUNK, ascii_json, is_plain

PARAMETER = "Bridge-Param-"
PARAMETERS = "Bridge-Parameters"
META = "Bridge-Meta"
MAX_SHOWN = 50  # servers commonly refuse a request with over 100 headers

FIELDS = {
    "content_type": "Content-Type",
    "content_encoding": "Content-Encoding",
    "id": "Bridge-Id",
    "correlation_id": "Bridge-Correlation-Id",
    "reply_to": "Bridge-Reply-To",
    "type": "Bridge-Type",
    "group": "Bridge-Group",
    "group_seq": "Bridge-Group-Seq",
    "priority": "Bridge-Priority",
    "timestamp": "Bridge-Timestamp",
    "expires_at": "Bridge-Expires-At",
}
_ORIGIN_QUEUE, _ORIGIN_ID, _ATTEMPT = "Bridge-Original-Queue-Name", "Bridge-Original-Unique-Id", "Bridge-Attempt"
_ONLY_SENT = {header.lower() for header in (_ORIGIN_QUEUE, _ORIGIN_ID, _ATTEMPT)}
_IN_META = {*FIELDS, "is_text", "hops", "origin", "failure", "extras"}
_SHOWABLE = re.compile(r"[A-Za-z0-9_.-]{1,100}")
_UNHARMED = re.compile(r"[a-z0-9-]+")  # HTTP forgets case, and proxies drop names with other characters
_NO_CODING = ("identity", "binary", "7bit", "8bit")
_TEXTUAL = re.compile(r"text/|[^;]*[/+](json|xml)\s*(;|$)", re.I)


def _fits(text: str) -> bool:
    return is_plain(text) and text == text.strip()


def content_headers(message: Message) -> dict[str, str]:
    """Content-Type and Content-Encoding, such that an HTTP server reads the body as its producer meant it."""
    content_type = message.content_type
    if not (content_type and _fits(content_type)):
        content_type = "text/plain; charset=utf-8" if message.is_text else "application/octet-stream"
    codings, charset = _split_encoding(message.content_encoding)
    if message.is_text and not codings and not (message.body or b"").isascii():
        # The bytes of a text are UTF-8, whatever its type says. With no charset, many servers assume Latin-1.
        content_type, charset = _with_charset(without_charset(content_type) or content_type, "utf-8"), None
    if charset and without_charset(content_type) == content_type:
        content_type = _with_charset(content_type, charset)
    return {"Content-Type": content_type} | ({"Content-Encoding": codings} if codings else {})


def _with_charset(content_type: str, charset: str) -> str:
    is_implied = charset in ("utf-8", "utf8") and (not _TEXTUAL.match(content_type) or "json" in content_type.lower())
    return content_type if is_implied else f"{content_type}; charset={charset}"


def _split_encoding(content_encoding: str | None) -> tuple[str, str | None]:
    """The content codings, and the charset that AMQP clients put in the same field. HTTP servers refuse it there."""
    if not (content_encoding and _fits(content_encoding)):
        return "", None
    codings, charset = [], None
    for word in re.findall(r"[^\s,:;]+", content_encoding.lower()):
        if word in _NO_CODING:
            continue
        if declared(None, word) == declared(f"text/plain; charset={word}", None):  # the bridge reads it as a charset
            charset = word
        else:
            codings.append("deflate" if word == "zlib" else word)
    return ", ".join(codings), charset


def to_headers(message: Message) -> dict[str, str]:
    """Returns the message's fields and parameters as headers in printable ASCII.

    A value that a plain header would not give back exactly goes into one of the two JSON headers.
    """
    headers = content_headers(message)
    meta: dict[str, Any] = {"is_text": message.is_text, "hops": message.hops}
    for name, header in FIELDS.items():
        value = getattr(message, name)
        text = None if value is None else values.to_text(value)[0]
        if text and _fits(text) and header.startswith("Bridge-"):
            headers[header] = text
        if headers.get(header) != text:
            meta[name] = field_to_json(value)
    for name in ("origin", "failure", "extras"):
        if value := getattr(message, name):
            meta[name] = field_to_json(value)
    if message.body is None:
        meta["body"] = None
    headers[_ATTEMPT] = str(message.attempt)
    if origin := message.origin:
        for header, text in ((_ORIGIN_QUEUE, origin.queue), (_ORIGIN_ID, origin.id)):
            if text and _fits(text):
                headers[header] = text

    exact, shown = {}, 0
    uses = Counter(name.lower() for name in message.parameters)
    for name, value in message.parameters.items():
        text = values.to_text(value)[0]
        if shown < MAX_SHOWN and uses[name.lower()] == 1 and _SHOWABLE.fullmatch(name) and text and _fits(text):
            headers[PARAMETER + name] = text
            shown += 1
            if isinstance(value, str) and _UNHARMED.fullmatch(name):
                continue
        exact[name] = value
    if exact:
        headers |= _in_parts(PARAMETERS, values.tag(exact))
    return headers | _in_parts(META, meta)


def _in_parts(header: str, table: Any) -> dict[str, str]:
    text = ascii_json(table)
    if len(text) > CHUNK:  # a space at the edge of a part would be trimmed
        text = text.replace(" ", r"\u0020").replace("@", r"\u0040")
    return {f"{header}-{at // CHUNK}" if at else header: text[at : at + CHUNK] for at in range(0, len(text), CHUNK)}


def _take_table(found: dict[str, tuple[str, str]], header: str) -> dict[str, Any]:
    parts: list[str] = []
    while part := found.pop(f"{header}-{len(parts)}".lower() if parts else header.lower(), None):
        parts.append(part[1])
    try:
        table = json.loads("".join(parts)) if parts else {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{header} is not JSON: {error}") from None
    if not isinstance(table, dict):
        raise ValueError(f'{header} must be a JSON object, such as {{"name": 1}}')
    return table


def _ours(headers: Iterable[tuple[str, str]]) -> dict[str, tuple[str, str]]:
    """Picks the headers that describe a message. Maps each lower-case name to the name as given and the value."""
    found = {}
    for name, text in headers:
        lower = name.lower()
        if lower in ("content-type", "content-encoding") or (lower.startswith("bridge-") and lower not in _ONLY_SENT):
            if lower in found:
                raise ValueError(f"the header {name:.100} is given twice")
            with suppress(UnicodeError):  # servers read headers as Latin-1, but curl sends UTF-8
                text = text.encode("latin-1").decode()
            found[lower] = name, text.strip(" \t")
    return found


def _field(name: str, text: str) -> Any:
    try:
        return field_from_json(name, int(text) if name in ("priority", "group_seq") else text)
    except ValueError:
        kind = "a whole number" if name in ("priority", "group_seq") else "a time such as 2026-01-31T12:00:00Z"
        raise ValueError(f"{FIELDS[name]} must be {kind}") from None


def from_headers(headers: Mapping[str, str] | Iterable[tuple[str, str]], body: bytes) -> Message:
    """Reads Content-Type, Content-Encoding and Bridge-* only. Raises ValueError, with one line for the sender."""
    found = _ours(headers.items() if hasattr(headers, "items") else headers)
    message = Message(body)
    for name, header in FIELDS.items():
        if given := found.pop(header.lower(), None):
            setattr(message, name, _field(name, given[1]))
    meta, tagged = _take_table(found, META), _take_table(found, PARAMETERS)
    try:
        exact = values.untag(tagged)
        if not (isinstance(exact, dict) and all(isinstance(name, str) for name in exact)):
            raise ValueError(f"{PARAMETERS} must be a JSON object of names and values")
        for name, value in meta.items():
            if name == "body" and value is None and not body:
                message.body = None
            elif name in _IN_META:
                setattr(message, name, field_from_json(name, value))
            else:
                raise ValueError(f"{META} cannot set {name!r:.60}")
    except RecursionError:
        raise ValueError("a JSON header is nested too deeply") from None
    is_utf8 = declared(message.content_type, message.content_encoding).is_plain
    if "is_text" not in meta and _TEXTUAL.match(message.content_type or "") and is_utf8:
        message.is_text = body.isascii() or values.is_unicode(body.decode(errors="surrogateescape"))

    replaced = {name.lower() for name in exact}
    for lower, (name, text) in found.items():
        if not lower.startswith(PARAMETER.lower()) or lower == PARAMETER.lower():
            raise ValueError(f"unknown header {name:.100}; a parameter is sent as {PARAMETER}NAME")
        if (parameter := lower[len(PARAMETER) :]) not in replaced:
            message.parameters[parameter] = text
    message.parameters.update(exact)
    validate(message)
    return message
