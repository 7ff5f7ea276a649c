"""What a member knows of one partition while it is assigned. No I/O."""

import re
from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace

from bridge.common import log
from bridge.store import enqueue
from bridge.store.enqueue import BLOCK
from bridge.store.positions import Position, Reader
from bridge.transports.kafka.cluster import OffsetRange
from bridge.transports.kafka.resume import reset

# When a new leader has cut a log short, librdkafka gives the offset of the cut only in the text of its error.
_CUT_AT = re.compile(r"truncation detected .*broker end offset is (\d+)")
_PLACES = [place.to_bytes(2) for place in range(BLOCK)]  # the end of a record's key, by its place in its block


class RecordRun:
    """Records that were read together from one partition. It is the handle of each of them."""

    def __init__(self, partition: "Partition", offsets: list[int]) -> None:
        self.partition, self.template = partition, partition.template
        self.offsets = deque(offsets)  # those that the partition's position has not passed yet
        self.unsettled = set(offsets)


class Partition:
    """Each assignment makes a new one, so that a late acknowledgement for an earlier one is never committed."""

    def __init__(self, reader: Reader, number: int, position: Position, stored: Position | None) -> None:
        self.reader, self.number = reader, number
        self.runs: deque[RecordRun] = deque()  # from the oldest that has an unsettled record
        self.template = position  # the positions behind the next records are this one, with other offsets
        self.next_offset = position.offset  # where reading goes on
        self.out_of_range: str | None = None  # why Kafka cannot give that offset
        self.committed: Position | None = None
        self.stored = stored if stored and stored.revision >= position.revision else None  # or it is out of date
        self._short_end: int | None = None  # the end of a log that is shorter than `next_offset`
        self._settled = position, position.offset  # a template and an offset

    def take(self, offsets: list[int], leader_epoch: int | None) -> tuple[RecordRun, list[bytes]]:
        """The handle and the keys of the next records, whose offsets must be in one block of receipts."""
        self.template = replace(self.template, leader_epoch=-1 if leader_epoch is None else leader_epoch, gap_from=0)
        self.next_offset, self._short_end = offsets[-1] + 1, None
        self.runs.append(run := RecordRun(self, offsets))
        # A record that takes the offset of one that a new leader has cut off has a higher leader epoch.
        name = f"{[*self.reader, self.number, self.template.reset_at, leader_epoch, offsets[0] // BLOCK]}"
        block_key = enqueue.block_key(name)
        return run, [block_key + _PLACES[offset % BLOCK] for offset in offsets]

    def reach_end(self, offset: int) -> None:
        """Passes over transaction markers, aborted records and what compaction has removed."""
        if offset > self.next_offset:
            self._move(offset, replace(self.template, gap_from=self.template.gap_from or self.next_offset))

    def _move(self, offset: int, template: Position) -> None:
        """Goes on from this offset. The position follows once the records that were taken before are settled."""
        self.template, self.next_offset, self._short_end = template, offset, None
        self.runs.append(run := RecordRun(self, [offset - 1]))
        self.settle(run, [offset - 1])

    def fit_into(self, bounds: OffsetRange) -> None:
        """Keeps the next assignment within the log: librdkafka refuses to seek once a fetch has failed outside it."""
        if self.out_of_range or self.next_offset < bounds.start:
            self._come_back_in_range(bounds)
        else:
            self._short_end = bounds.end if self.next_offset > bounds.end and self.template.leader_epoch >= 0 else None

    def _come_back_in_range(self, bounds: OffsetRange) -> None:
        """Goes on from the nearest offset that skips nothing of what the partition holds."""
        cause, self.out_of_range = self.out_of_range or "", None
        asked, self._short_end = self._short_end is not None, None
        fields = {"topic": self.reader.topic, "partition": self.number, "offset": self.next_offset}
        if (skipped := bounds.start - self.next_offset) > 0:
            log.error("Kafka deleted records before they were read", **fields, records=skipped)
            self._move(bounds.start, replace(self.template, skipped=self.template.skipped + skipped, leader_epoch=-1))
        elif (
            self.next_offset > bounds.end
            and "truncation" not in cause
            and self.template.leader_epoch >= 0
            and not asked
        ):
            self._short_end = bounds.end
        elif self.next_offset > bounds.end or "truncation" in cause:
            cut = _CUT_AT.search(cause)
            offset = max(bounds.start, min(self.next_offset, int(cut[1]))) if cut else bounds.start
            if cut and offset >= self.template.gap_from > 0:  # the leader changed within the gap, and no record is lost
                return self._move(offset, self.template)
            log.warning("Kafka has lost the end of a partition, so reading goes back", **fields, to=offset)
            self._move(offset, reset(offset, self.template))

    def settle(self, run: RecordRun, offsets: Iterable[int]) -> None:
        run.unsettled.difference_update(offsets)
        while self.runs and not self.runs[0].unsettled:
            done = self.runs.popleft()
            self._settled = done.template, done.offsets[-1] + 1
        if self.runs:
            oldest = self.runs[0]
            while oldest.offsets[0] not in oldest.unsettled:
                self._settled = oldest.template, oldest.offsets.popleft() + 1

    def position(self) -> Position:
        """How far the records are settled without a gap."""
        template, offset = self._settled
        saved = self.stored or template
        return replace(template, offset=offset, revision=saved.revision, store=saved.store)

    @property
    def assign_at(self) -> int:
        """A fetch past the log's end would fail before librdkafka has found out, by a seek, where the log was cut."""
        return self.next_offset if self._short_end is None else self._short_end

    @property
    def has_saved_skips(self) -> bool:
        """Does the store know of all records that were deleted unread?"""
        return self.template.skipped <= (self.stored.skipped if self.stored else 0)

    @property
    def is_saved(self) -> bool:
        return self.stored is not None and self.stored.rank >= self.position().rank
