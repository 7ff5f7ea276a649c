"""The headers in which Kafka's usual producers and consumers state a body's type and encoding.

CloudEvents and Debezium use `content-type`, Camel passes on `Content-Type`, and Spring uses `contentType`, whose value
some versions put in JSON quotes. Such a header fills the message's field and stays a parameter, so a copy has it as it
came. A field that no parameter states is written after the envelope, which tells it from a parameter on the way back.
"""

from typing import Any

from bridge.common import values
from bridge.message import Message
from bridge.transports.kit.envelope import META

Headers = list[tuple[str, Any]]

_NAMES = {  # the first name of each is the one that we write, and the one that counts if a record has several
    "content_type": ("content-type", "Content-Type", "contentType"),
    "content_encoding": ("content-encoding", "Content-Encoding", "contentEncoding"),
}
_FIELD_OF = {name: field for field, names in _NAMES.items() for name in names}
NAMES = frozenset(_FIELD_OF)
# This key is in `extras` if a header gave the encoding. If the field is empty later, a step has inflated the body.
ENCODED = "kafka.encoded"


def _stated(value: Any) -> str | None:
    """What a header says. Of a repeated one, Kafka's clients take the last."""
    if isinstance(value, list) and value:
        value = value[-1]
    if not isinstance(value, str):
        return None
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] == '"' else value


def _stating(parameters: dict[str, Any], field: str) -> list[str]:
    return [name for name in _NAMES[field] if _stated(parameters.get(name))]


def fill(message: Message) -> None:
    """Sets the fields that the message's parameters state, unless they are set."""
    for field in _NAMES:
        if getattr(message, field) is None and (names := _stating(message.parameters, field)):
            setattr(message, field, _stated(message.parameters[names[0]]))
            if field == "content_encoding":
                message.extras[ENCODED] = True


def headers_for(message: Message) -> tuple[Headers, dict[str, Any]]:
    """The headers to write after the envelope, and the parameters to hide because they are no longer true."""
    headers: Headers = []
    outdated: dict[str, Any] = {}
    for field, usual in _NAMES.items():
        value, names = getattr(message, field), _stating(message.parameters, field)
        if names and _stated(message.parameters[names[0]]) == value:
            continue
        if value is None and not (field == "content_encoding" and ENCODED in message.extras):
            continue
        if value and not names:
            names = [usual[0]]
        outdated |= {name: message.parameters[name] for name in names if name in message.parameters}
        if value and values.is_unicode(value):
            for name in names:
                is_quoted = str(message.parameters.get(name)).startswith('"')
                headers.append((name, (f'"{value}"' if is_quoted else value).encode()))
    return headers, outdated


def split(headers: Headers) -> tuple[Headers, dict[str, str]]:
    """Takes off the headers that follow an envelope and state a field."""
    end = len(headers)
    while end and headers[end - 1][0] in NAMES:
        end -= 1
    if not (end and headers[end - 1][0].startswith(META) and META in dict(headers)):
        return headers, {}
    try:
        stated = {name: value.decode() for name, value in headers[end:] if value}
    except UnicodeDecodeError:
        return headers, {}
    return (headers[:end], stated) if len(stated) == len(headers) - end else (headers, {})


def overrule(message: Message, stated: dict[str, str]) -> None:
    """Lets the headers from `split` win, since a program that relays our envelope may have changed the body."""
    for name, value in stated.items():
        if getattr(message, _FIELD_OF[name]) not in (value, _stated(value)):
            setattr(message, _FIELD_OF[name], _stated(value))
            message.parameters[name] = value
