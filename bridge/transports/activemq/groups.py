"""Finds a `group_by` that can never have a value, because STOMP does not show what it reads as a parameter."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

_GROUP = 'Classic hides the JMS group from STOMP, so have the producer copy it to a property; on Artemis write "group"'
_FIELDS = {
    "correlation_id": ("JMSCorrelationID", "correlation-id"),
    "type": ("JMSType", "type"),
    "reply_to": ("JMSReplyTo", "reply-to"),
    "id": ("JMSMessageID", "message-id"),
    "priority": ("JMSPriority",),
    "timestamp": ("JMSTimestamp",),
    "expires_at": ("JMSExpiration",),
    "content_type": ("content-type",),
    "content_encoding": ("content-encoding",),
    "origin.destination": ("JMSDestination",),
}
# Classic shows a JMS property named priority, timestamp, expires or destination, so those names are not listed.
_ADVICE = {
    **dict.fromkeys(("JMSXGroupID", "JMSXGroupSeq", "_AMQ_GROUP_ID", "_AMQ_GROUP_SEQUENCE"), _GROUP),
    **{name: f'write "{field}"' for field, names in _FIELDS.items() for name in names},
    **dict.fromkeys(
        ("JMSXDeliveryCount", "JMSRedelivered", "JMSDeliveryMode", "redelivered", "subscription", "__AMQ_CID"),
        "group by a property that the producer sets",
    ),
}


def fault(expression: str) -> str | None:
    """None for an expression that also reads something else, as `parameters.type || type` does."""
    import jmespath

    fields = list(_fields(jmespath.compile(expression).parsed))
    hidden = [name for parent, name in pairwise(fields) if parent == "parameters" and name in _ADVICE]
    if not hidden or len(fields) > 2 * len(hidden):
        return None
    return f"ActiveMQ never shows {hidden[0]} as a parameter, so all messages would be one group; {_ADVICE[hidden[0]]}"


def _fields(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if node["type"] == "field":
            yield node["value"]
        for child in node["children"]:
            yield from _fields(child)
