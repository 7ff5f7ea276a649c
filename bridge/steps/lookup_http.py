"""A lookup by HTTP GET."""

from typing import Any

from bridge.contracts import Report, Retry, Unavailable
from bridge.expressions import Scope, read_json
from bridge.message import Message
from bridge.steps.lookup import LookupPool
from bridge.tasks.http_client import Client, excerpt
from bridge.tasks.http_url import HttpUrl


class HttpLookup(LookupPool):
    _client: Client | None = None

    def open(self, report: Report) -> None:
        assert isinstance(self.step.lookup, HttpUrl)
        self._client = Client(self.step, self.step.lookup)
        super().open(report)

    def close(self) -> None:
        super().close()
        if self._client:
            self._client.close()

    def fetch(self, message: Message, scope: Scope) -> Any:
        assert self._client
        step, url = self.step, self.step.lookup
        response = self._client.request("GET", message, {"Accept": "application/json"}, None, step.max_size, scope)
        if response.status == 404 and "404" not in step.reject_on:
            raise Retry(f"not there yet: {url} answered 404", detail=excerpt(response))
        if not 200 <= response.status < 300:
            raise self._client.setback(response)
        if response.cut:
            raise Unavailable(f"{url.key}: the answer from {url} broke off: {response.cut}")
        if len(response.body) > step.max_size:
            raise self.too_large()
        try:
            record = read_json(response.body or b"null")
        except ValueError as error:
            raise Retry(f"the answer from {url} is not JSON: {error}", detail=excerpt(response)) from None
        if record is None:
            raise Retry(f"not there yet: {url} answered {response.status} with no record")
        return record
