"""How a keyed rule groups its staged rows."""

from collections.abc import Callable
from hashlib import sha256
from typing import Any

from bridge.common import values
from bridge.errors import Reject
from bridge.message import Message
from bridge.store import rows


class Grouping:
    """Each key starts with a tag that names the `group_by` it came from, so rows of an earlier config stand out.

    Without `pick`, the group is the message's own.
    """

    def __init__(self, group_by: str = "", pick: Callable[[Message], Any] | None = None) -> None:
        self.tag = f"{sha256(ascii(group_by).encode()).hexdigest()[:8]}:"
        self._pick = pick

    def key(self, message: Message) -> str:
        """Raises Reject if the group cannot be picked."""
        group = self._pick(message) if self._pick else message.group
        # 7 and "7" are one group, since a hop through STOMP turns one into the other.
        return self.tag + rows.order_key("" if group is None else values.to_text(group)[0])

    def key_of_row(self, row: Any) -> str:
        """A row that was accepted under another config and has no group under this one joins those without."""
        try:
            return self.key(rows.decode(row)[0])
        except (Reject, ValueError, RecursionError):
            return self.tag
