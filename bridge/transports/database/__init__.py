"""Database queues: rows of bridge_messages, in the store or in another database."""

from bridge.contracts import Destination, Source
from bridge.transports.context import TransportContext
from bridge.transports.queue import Capabilities, Queue

__all__ = ["DatabaseQueue"]


class DatabaseQueue(Queue):
    capabilities = Capabilities(identity=True, order=True, exclusive=True, groups=True, backlog=True, wake=True)

    @property
    def has_receipts(self) -> bool:
        return True

    def source(self, context: TransportContext) -> Source:
        """Reads a queue outside the store. One in the store is read together with its rule's retries."""
        from bridge.transports.database.deliveries import ReadOptions
        from bridge.transports.database.ordered import StagingSource
        from bridge.transports.database.source import RowSource

        assert context.databases
        in_order, runs_code = context.exclusive, context.runs_code and not context.exclusive
        reading = ReadOptions(self.name, self.label, in_store=False, in_order=in_order, runs_code=runs_code)
        kind = StagingSource if in_order else RowSource
        return kind(context.databases.lease(self.url), reading, context.poll_every)

    def destination(self, context: TransportContext) -> Destination:
        from bridge.transports.database.destination import RowDestination

        assert context.databases
        return RowDestination(context.databases.at(self.url), self.name, context.databases.dedupe_window)

    def probe(self, context: TransportContext) -> int:
        from bridge.store import counts
        from bridge.store.upgrade import NoStore

        assert context.databases
        try:
            return counts.of_queue(context.databases.at(self.url), self.name).backlog
        except NoStore:
            return 0
