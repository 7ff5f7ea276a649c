"""The lookup step: fetches a record from another system, or makes the message wait until it is there."""

from bridge.steps.lookup_settings import LookupSettings
from bridge.tasks.http_url import HttpUrl
from bridge.transports.kit.blocking import BlockingDestination


class Lookup(LookupSettings):
    """Fetches a record by HTTP GET or by SQL."""

    def pool(self, consumers: int) -> BlockingDestination:
        if isinstance(self.lookup, HttpUrl):
            from bridge.steps.lookup_http import HttpLookup

            return HttpLookup(self, consumers)
        from bridge.steps.lookup_sql import SqlLookup

        return SqlLookup(self, consumers)
