"""What a member knows of one partition while it is assigned. No I/O."""

import re

import msgspec
from msgspec.structs import replace

from bridge.common import log
from bridge.store import enqueue
from bridge.store.enqueue import BLOCK
from bridge.store.positions import Position, Reader
from bridge.transports.kafka.cluster import OffsetRange
from bridge.transports.kafka.resume import reset
from bridge.transports.kit.acks import CumulativeAcks

# librdkafka tells only in words where a log that was cut short parts from what was read.
_CUT_AT = re.compile(r"truncation detected .*broker end offset is (\d+)")


class Mark(msgspec.Struct, eq=False):
    """The handle of a record. It is compared by identity, since offsets come round again when a log is cut short."""

    partition: "Partition"
    offset: int  # the position once this record, and all before it, is settled
    base: Position  # that position's other fields


class Partition:
    """Each assignment makes a new one, so nothing commits what late acknowledgements settle in an earlier one."""

    def __init__(self, reader: Reader, number: int, position: Position, stored: Position | None) -> None:
        self.reader, self.number = reader, number
        self.open: CumulativeAcks[Mark] = CumulativeAcks()
        self.base = position  # of the next mark
        self.taken = position.offset  # the next offset to take
        self.out_of_range: str | None = None  # why Kafka cannot give that offset
        self.committed: Position | None = None
        self.stored = stored if stored and stored.revision >= position.revision else None  # or it is out of date
        self._short_end: int | None = None  # the end of a log that is shorter than `taken`
        self._settled = Mark(self, position.offset, position)
        self._block, self._block_key = -1, b""
        self._leader_epoch: int | None = None

    def take(self, offset: int, leader_epoch: int | None) -> tuple[Mark, bytes]:
        """The handle and the key of the next record."""
        block, place = divmod(offset, BLOCK)
        if block != self._block or leader_epoch != self._leader_epoch:
            self.base = replace(self.base, leader_epoch=-1 if leader_epoch is None else leader_epoch, gap_from=0)
            self._short_end = None
            # A record that takes the offset of one that a new leader has cut off has a higher leader epoch.
            name = f"{[*self.reader, self.number, self.base.reset_at, leader_epoch, block]}"
            self._block, self._leader_epoch, self._block_key = block, leader_epoch, enqueue.block_key(name)
        self.taken = offset + 1
        mark = Mark(self, offset + 1, self.base)
        self.open.add((mark,))
        return mark, self._block_key + place.to_bytes(2)

    def reach_end(self, offset: int) -> None:
        """Passes over transaction markers, aborted records and what compaction has removed."""
        if offset > self.taken:
            self._move(offset, replace(self.base, gap_from=self.base.gap_from or self.taken))

    def _move(self, offset: int, base: Position) -> None:
        """Goes on from this offset. The position follows once the records that were taken before are settled."""
        self.base, self._block, self._short_end = base, -1, None
        self.taken = offset
        marks = [Mark(self, offset, self.base)]
        self.open.add(marks)
        self.settle(marks)

    def fit_into(self, held: OffsetRange) -> None:
        """Keeps the next assignment within the log: librdkafka refuses to seek once a fetch has failed outside it."""
        if self.out_of_range or self.taken < held.start:
            self._come_back_in_range(held)
        else:
            self._short_end = held.end if self.taken > held.end and self.base.leader_epoch >= 0 else None

    def _come_back_in_range(self, held: OffsetRange) -> None:
        """Goes on from the nearest offset that skips nothing of what the partition holds."""
        cause, self.out_of_range = self.out_of_range or "", None
        asked, self._short_end = self._short_end is not None, None
        fields = {"topic": self.reader.topic, "partition": self.number, "offset": self.taken}
        if (skipped := held.start - self.taken) > 0:
            log.error("Kafka deleted records before they were read", **fields, records=skipped)
            self._move(held.start, replace(self.base, skipped=self.base.skipped + skipped, leader_epoch=-1))
        elif self.taken > held.end and "truncation" not in cause and self.base.leader_epoch >= 0 and not asked:
            self._short_end = held.end
        elif self.taken > held.end or "truncation" in cause:
            cut = _CUT_AT.search(cause)
            offset = max(held.start, min(self.taken, int(cut[1]))) if cut else held.start
            if cut and offset >= self.base.gap_from > 0:  # the leader changed within the gap, and no record is lost
                return self._move(offset, self.base)
            log.warning("Kafka has lost the end of a partition, so reading goes back", **fields, to=offset)
            self._move(offset, reset(offset, self.base))

    def settle(self, marks: list[Mark]) -> None:
        self._settled = self.open.settle(marks) or self._settled

    def position(self) -> Position:
        """How far the records are settled without a gap."""
        mark = self._settled
        saved = self.stored or mark.base
        return replace(mark.base, offset=mark.offset, revision=saved.revision, store=saved.store)

    @property
    def assign_at(self) -> int:
        """A fetch past the log's end would fail before librdkafka has found out, by a seek, where the log was cut."""
        return self.taken if self._short_end is None else self._short_end

    @property
    def has_saved_skips(self) -> bool:
        """Does the store know of all records that were deleted unread?"""
        return self.base.skipped <= (self.stored.skipped if self.stored else 0)

    @property
    def is_saved(self) -> bool:
        return self.stored is not None and self.stored.rank >= self.position().rank
