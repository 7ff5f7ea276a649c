"""Builds what reads and writes the rows that the store keeps for one rule."""

from dataclasses import dataclass, replace

from bridge.contracts import Source
from bridge.store.lease import Lease
from bridge.store.ordered import RuleQueues
from bridge.transports.database.options import ReadOptions
from bridge.transports.database.ordered import GroupSource, SingleGroupSource
from bridge.transports.database.retries import RetryRows
from bridge.transports.database.source import RowSource
from bridge.transports.database.stage import StagingDestination


@dataclass(frozen=True)
class RuleRows:
    lease: Lease
    options: ReadOptions
    staged: str  # the queue of the rule's staged rows
    dedupe_window: float

    def to_deliver(self, *, staged_only: bool) -> tuple[list[Source], RetryRows]:
        """The sources and the retry store of the worker that delivers. Staged rows are older, so they come first."""
        sources = [self._source(name) for name in (self.staged, self.options.queue)[: 1 if staged_only else 2]]
        return [*sources], RetryRows(sources[-1], self.dedupe_window)

    def _source(self, name: str) -> RowSource:
        options, grouping = replace(self.options, queue=name), self.options.grouping
        if not options.in_order:
            return RowSource(self.lease, options)
        queues = RuleQueues(self.options.queue, self.staged, grouping.tag if grouping else "")
        return (GroupSource if grouping else SingleGroupSource)(self.lease, options, queues)

    def to_stage(self) -> tuple[list[Source], RetryRows]:
        """The sources and the retry store of the worker that stages."""
        source = RowSource(self.lease, replace(self.options, runs_code=False, shows_failure=False))
        return [source], RetryRows(source, self.dedupe_window, hop=0)

    def stage(self, limit: int) -> StagingDestination:
        return StagingDestination(self.lease.database, self.staged, self.dedupe_window, limit, self.options.grouping)

    def dead_letters(self, name: str, label: str) -> Source:
        return RowSource(self.lease, ReadOptions(name, label, self.options.poll_every, dead=True))
