"""The two kinds of step: those that only compute, and those that wait for something."""

from abc import abstractmethod
from decimal import Decimal
from typing import Any

from bridge.errors import Reject
from bridge.expressions import write_json
from bridge.message import MAX_BODY, Message, validate
from bridge.tasks.base import Action
from bridge.transports.kit.blocking import BlockingDestination

_JSON = "application/json"
_DECLARING = {"content-type", "Content-Type", "contentType", "content-encoding", "Content-Encoding", "contentEncoding"}


class Step(Action):
    """Never changes the message that it is given."""


class Edit(Step):
    """Quick enough to run on whichever thread has the message."""

    @abstractmethod
    def apply(self, message: Message) -> Message | list[Message]:
        """Returns the message to pass on, or the children that it splits into; none drop it. Raises Reject."""


class SlowStep(Step):
    """Waits for a process or a server, and so runs on threads of its own."""

    @abstractmethod
    def pool(self, consumers: int) -> BlockingDestination:
        """Does no I/O. The pool replaces `Delivery.message`, or sets `Delivery.children`, and reports DELIVERED."""


def with_body(message: Message, content: Any) -> Message:
    try:
        body = write_json(content)
    except (ValueError, RecursionError) as error:
        raise Reject(f"the new body cannot be written as JSON: {error}") from None
    if len(body) > MAX_BODY:
        raise Reject(f"the new body has {len(body):,} bytes; the limit is {MAX_BODY >> 20} MiB")
    parameters = _redeclared(message) if message.content_type or message.content_encoding else message.parameters
    return message.replace(body=body, parameters=parameters, content_type=_JSON, content_encoding=None, is_text=True)


def _redeclared(message: Message) -> dict[str, Any]:
    """The parameters, made true of a new JSON body.

    Kafka's producers state the type and encoding in headers. Those stay parameters, and reach every destination.
    """
    parameters = dict(message.parameters)
    for name in parameters.keys() & _DECLARING:
        stated = str(parameters[name]).strip('"')  # Spring puts it in JSON quotes
        if stated == message.content_encoding:
            del parameters[name]
        elif stated == message.content_type:
            parameters[name] = str(parameters[name]).replace(stated, _JSON)
    return parameters


def with_parameters(message: Message, added: dict[str, Any]) -> Message:
    try:
        parameters = message.parameters | _plain(added)
        validate(Message(parameters=parameters))
    except (ValueError, RecursionError) as error:
        raise Reject(str(error)) from None
    return message.replace(parameters=parameters)


def _plain(value: Any) -> Any:
    """A copy that shares nothing with the config, and in which a number is a Decimal and no subclass of it."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return Decimal(value) if isinstance(value, Decimal) else value
