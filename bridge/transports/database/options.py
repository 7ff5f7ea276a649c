"""Which rows a source reads, and for what kind of rule."""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from bridge.common import values
from bridge.errors import Reject
from bridge.message import Message
from bridge.store import rows


class Grouping:
    """Gives the staged rows of a keyed rule their ordering keys. Without `pick`, the group is the message's own.

    Each key starts with a tag that names the `group_by` it came from, so the rows of an earlier config stand out.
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


@dataclass(frozen=True)
class ReadOptions:
    queue: str
    label: str  # for `Origin.queue`
    poll_every: float = 1.0
    dead: bool = False  # read the queue's dead letters
    in_store: bool = True
    in_order: bool = False  # the rule relies on the order of claims
    grouping: Grouping | None = None  # it does so only within each group
    runs_code: bool = False  # a message can crash the rule
    shows_failure: bool = False  # a task is told why the last try failed; a copy stays as it was
    max_age: float | None = None  # older rows are left for the sweep that expires them
    soon: float = 0.0  # a row that is due within this many seconds counts as work left
