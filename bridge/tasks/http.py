"""The http task."""

from bridge.contracts import Destination
from bridge.tasks.http_settings import HttpTaskSettings


class HttpTask(HttpTaskSettings):
    """Sends each message to an HTTP service."""

    def destination(self, consumers: int) -> Destination:
        from bridge.tasks.http_client import HttpDestination

        return HttpDestination(self, consumers)
