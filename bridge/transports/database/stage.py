"""Writes the messages that a rule takes into the store before it works on them."""

import time
from collections.abc import Callable
from typing import Any

from bridge import values
from bridge.contracts import WINDOW, Delivery
from bridge.message import Message
from bridge.store import counts, rows
from bridge.store.database import Database
from bridge.transports.database.destination import RowDestination


class Stage(RowDestination):
    """Where a rule's intake puts messages that need the store's order or clocks. Takes none while it holds `limit`."""

    def __init__(
        self, database: Database, queue: str, keep: float, limit: int, group_by: Callable[[Message], Any] | None
    ) -> None:
        super().__init__(database, queue, keep)
        self.limit = limit
        self.group_by = group_by
        self._counted = limit  # so that the first look counts
        self._added = self._added_at_count = 0
        self._count_at = 0.0

    def encode(self, message: Message) -> Any:
        group = self.group_by(message) if self.group_by else None
        # 7 and "7" are one group, since a hop through STOMP turns one into the other.
        order = rows.order_key("" if group is None else values.to_text(group)[0]) if self.group_by else None
        return rows.encode(self.queue, message, order)

    def write(self, batch: list[Delivery]) -> list[bool]:
        new = super().write(batch)
        self._added += sum(new)  # after the commit: a count in between may see them twice, but cannot miss them
        return new

    def window(self) -> int:
        if self._room() <= 0 and (started := time.monotonic()) > self._count_at:
            self._added_at_count = self._added
            self._counted = counts.live_up_to(self.database, self.queue, self.limit)
            self._count_at = started + 20 * (time.monotonic() - started)
        return max(0, min(WINDOW, self._room()))

    def _room(self) -> int:
        return self.limit - self._counted - (self._added - self._added_at_count)
