"""Database queues: rows of bridge_messages, in the store or in another database."""

from bridge.contracts import Destination, Source
from bridge.transports.context import TransportContext
from bridge.transports.queue import Capabilities, Queue


class DatabaseQueue(Queue):
    capabilities = Capabilities(identity=True, order=True, exclusive=True, groups=True, backlog=True, wake=True)

    @property
    def has_receipts(self) -> bool:
        return True

    def source(self, context: TransportContext) -> Source:
        """Reads a queue outside the store. One in the store is read together with its rule's retries."""
        from bridge.transports.database.options import ReadOptions
        from bridge.transports.database.source import RowSource

        assert context.databases
        ordered, runs_code, poll = context.exclusive, context.runs_code and not context.exclusive, context.poll_every
        options = ReadOptions(self.name, self.label, poll, in_store=False, in_order=ordered, runs_code=runs_code)
        return RowSource(context.databases.lease(self.url), options)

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
