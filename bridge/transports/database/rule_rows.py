"""Builds what reads and writes the rows that the store keeps for one rule."""

from dataclasses import dataclass

from bridge.contracts import Source
from bridge.store.lease import Lease
from bridge.store.ordered import RuleQueues
from bridge.transports.database.deliveries import ReadOptions
from bridge.transports.database.grouping import Grouping
from bridge.transports.database.ordered import GroupSource, SingleGroupSource, StagingSource
from bridge.transports.database.retries import RetryRows
from bridge.transports.database.source import RowSource
from bridge.transports.database.stage import StagingDestination


@dataclass(frozen=True)
class RuleRows:
    """The fields from `label` on are those of `ReadOptions` and `RowSource`."""

    lease: Lease
    queues: RuleQueues
    label: str
    grouping: Grouping | None
    in_order: bool
    runs_code: bool
    shows_failure: bool
    poll_every: float
    max_age: float | None
    soon: float
    dedupe_window: float

    def to_deliver(self, *, staged_only: bool) -> tuple[list[Source], RetryRows]:
        """The sources and the retry store of the worker that delivers. Staged rows are older, so they come first."""
        names = (self.queues.staged,) if staged_only else (self.queues.staged, self.queues.queue)
        sources = [self._source(name) for name in names]
        return [*sources], RetryRows(sources[-1], self.dedupe_window)

    def _source(self, name: str) -> RowSource:
        reading = ReadOptions(
            name, self.label, in_order=self.in_order, runs_code=self.runs_code, shows_failure=self.shows_failure
        )
        common = self.lease, reading, self.poll_every, self.max_age, self.soon
        if not self.in_order:
            return RowSource(*common)
        return (GroupSource if self.grouping else SingleGroupSource)(
            *common, queues=self.queues, grouping=self.grouping
        )

    def to_stage(self) -> tuple[list[Source], RetryRows]:
        """The sources and the retry store of the worker that stages."""
        reading = ReadOptions(self.queues.queue, self.label, in_order=self.in_order)
        kind = StagingSource if self.in_order else RowSource
        source = kind(self.lease, reading, self.poll_every, self.max_age, self.soon)
        return [source], RetryRows(source, self.dedupe_window, hop=0)

    def stage(self, limit: int) -> StagingDestination:
        return StagingDestination(self.lease.database, self.queues.staged, self.dedupe_window, limit, self.grouping)

    def dead_letters(self, name: str, label: str) -> Source:
        return RowSource(self.lease, ReadOptions(name, label, dead=True), self.poll_every)
