"""Asks Artemis questions through its management address, which takes the `manage` permission."""

import contextlib
import json
from typing import Any

import msgspec

from bridge.transports.activemq.connection import FrameHandler, Mailbox, StompConnection
from bridge.transports.activemq.frames import Frame, StompError, StompRefusal

_REPLIES = "queue-bridge.replies"
RIGHTS = f"the manage permission, and the right to create and use the address {_REPLIES}"


class Management:
    """A subscription to the broker's answers. `ask` waits for one; if there is a `handler`, that gets them instead."""

    def __init__(self, connection: StompConnection, handler: FrameHandler | None = None) -> None:
        self._connection, self._name, self._mailbox = connection, connection.new_name(), Mailbox(connection.wire)
        self._asked = 0
        # Every bridge on the broker uses the same address for answers, so a selector picks out ours.
        headers = {"id": self._name, "destination": _REPLIES, "subscription-type": "MULTICAST", "ack": "auto"}
        try:
            connection.ask("SUBSCRIBE", headers | {"selector": f"JMSCorrelationID LIKE '{self._name}.%'"})
        except StompError as error:
            # Artemis names no receipt when it refuses a SUBSCRIBE, so only its error code tells that from a lost link.
            raise (StompRefusal(str(error)) if str(error).startswith("AMQ") else error) from None
        connection.handlers[self._name] = handler or self._mailbox.put

    def ask(self, resource: str, name: str, arguments: list[Any] | None = None) -> Any:
        """Raises StompError, or ValueError as `answer_in` does. The broker hangs up on a login that may not manage."""
        self.send(resource, name, arguments)
        while not self.is_answer(frame := self._mailbox.get()):
            pass
        return answer_in(frame)

    def send(self, resource: str, name: str, arguments: list[Any] | None = None) -> None:
        """Reads the attribute `name`, or, given arguments, calls the operation `name`. Does not wait."""
        self._asked += 1
        kind, body = ("_AMQ_Attribute", "") if arguments is None else ("_AMQ_OperationName", json.dumps(arguments))
        headers = {"destination": "activemq.management", "_AMQ_ResourceName": resource, kind: name}
        headers |= {"reply-to": _REPLIES, "correlation-id": f"{self._name}.{self._asked}", "receipt": self._name}
        self._connection.send_frame("SEND", headers, body)  # It has no content-length, so the broker reads it as text.

    def is_answer(self, frame: Frame) -> bool:
        """True if the frame answers the latest question."""
        return frame.headers.get("correlation-id") == f"{self._name}.{self._asked}"

    def close(self) -> None:
        del self._connection.handlers[self._name]
        self._connection.unsubscribe(self._name)


def answer_in(frame: Frame) -> Any:
    """Raises ValueError if the broker has no such resource, or the answer makes no sense."""
    # A null answer has no body; before 2.38 it has one of zeros.
    (answer,) = msgspec.json.decode(frame.body.strip(b"\0") or b"[null]", type=list[Any])
    if frame.headers.get("_AMQ_OperationSucceeded") == "false":
        if "AMQ229032" in str(answer):  # A broker can require a right for each operation, beside `manage`.
            raise StompRefusal(str(answer)[:300])
        raise ValueError(str(answer)[:300])
    return answer


def managing(connection: StompConnection) -> contextlib.closing[Management]:
    return contextlib.closing(Management(connection))
