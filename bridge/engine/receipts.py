"""Ends the receipts of the store's copies of messages, once their source can no longer deliver those again."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter

from bridge.contracts import Delivery, Fetch
from bridge.engine.source import SourceConnection
from bridge.engine.window import Window
from bridge.errors import BridgeError

THROUGH_AFTER = 30.0  # seconds; by then a source has noticed if its connection was dead when it acknowledged
LOOK_EVERY = 1.0
PIECE = 1000  # receipts in one statement
MAX_PENDING = 100_000  # acknowledgements; the receipts of older ones are left to expire

_receipt_of, _sequence_of = attrgetter("receipt"), attrgetter("sequence")


@dataclass(slots=True)
class _Acknowledged:
    source: SourceConnection
    fetch: Fetch  # of the latest of the messages
    sequence: int  # likewise
    since: float
    receipts: bytes  # 16 bytes each


class ReceiptCleanup:
    """Such a receipt keeps a message from being stored twice when a crash loses its acknowledgement.

    After that it could only swallow a later message of the same identity. Ending one too early can cost a second
    copy but never a message, and one that cannot be ended expires by itself.
    """

    def __init__(self, window: Window, end: Callable[[Sequence[bytes]], None]) -> None:
        self._window = window
        self._end = end
        self._pending: deque[_Acknowledged] = deque(maxlen=MAX_PENDING)
        self._look_at = 0.0

    def note_acknowledged(self, source: SourceConnection, deliveries: Sequence[Delivery]) -> None:
        if receipts := b"".join(filter(None, map(_receipt_of, deliveries))):
            last = max(deliveries, key=_sequence_of)
            self._pending.append(_Acknowledged(source, last.fetch, last.sequence, time.monotonic(), receipts))

    def end_due(self) -> None:
        """Ends the receipts whose source has stayed connected for long enough since it was told."""
        if not self._pending or (now := time.monotonic()) < self._look_at:
            return
        self._look_at, oldest = now + LOOK_EVERY, self._window.oldest()
        for entry in self._pending:
            if not _is_sent(entry, oldest):
                entry.since = now
        self.end([entry for entry in self._pending if now - max(entry.since, entry.source.opened_at) > THROUGH_AFTER])

    def through_at_close(self) -> list[_Acknowledged]:
        """The acknowledgements that closing the sources in good order will see through."""
        oldest = self._window.oldest() if self._pending else {}
        return [e for e in self._pending if _is_sent(e, oldest) and e.fetch.connection == e.source.closings]

    def end(self, entries: list[_Acknowledged], within: float = 0.5) -> None:
        """Works for about `within` seconds. What is left over, or meets a store outage, stays pending."""
        deadline = time.monotonic() + within
        piece: list[_Acknowledged] = []
        keys: list[bytes] = []
        with suppress(BridgeError):
            for entry in entries:
                piece.append(entry)
                keys += [entry.receipts[at : at + 16] for at in range(0, len(entry.receipts), 16)]
                if len(keys) >= PIECE or entry is entries[-1]:
                    self._end(keys)
                    for ended in piece:
                        ended.receipts = b""
                    piece, keys = [], []
                    if time.monotonic() > deadline:
                        break
        if entries:
            self._pending = deque((entry for entry in self._pending if entry.receipts), MAX_PENDING)


def _is_sent(entry: _Acknowledged, oldest: dict[int, int]) -> bool:
    """A source with cumulative acknowledgements holds one back until all before it are settled."""
    is_first = entry.sequence < oldest.get(entry.fetch.source, entry.sequence + 1)
    return entry.source.is_open and not entry.source.fault and is_first
