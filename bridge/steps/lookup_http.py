"""A lookup by HTTP GET."""

from typing import Any

from bridge.common.body import BodyTooLarge, UnreadableBody
from bridge.contracts import Report
from bridge.errors import Retry, Unavailable
from bridge.expressions import Scope, read_json
from bridge.message import Message
from bridge.steps.lookup_pool import LookupPool
from bridge.tasks.http_client import HttpClient
from bridge.tasks.http_response import HttpResponse
from bridge.tasks.http_url import HttpUrl


class HttpLookup(LookupPool):
    _client: HttpClient | None = None

    def open(self, report: Report) -> None:
        assert isinstance(self.step.lookup, HttpUrl)
        self._client = HttpClient(self.step, self.step.lookup)
        super().open(report)

    def close(self) -> None:
        super().close()
        if self._client:
            self._client.close()

    def fetch(self, message: Message, scope: Scope) -> Any:
        assert self._client
        step, url = self.step, self.step.lookup
        accept = {"Accept": "application/json" if step.into else "application/json, */*;q=0.5"}
        response = self._client.request("GET", message, accept, None, scope, record_limit=step.max_size)
        # A 202 says that the service has only begun on the request, so its body is not the record.
        if response.status == 202 or (response.status == 404 and "404" not in step.reject_on):
            raise Retry(
                f"not there yet: {url} answered {response.status}",
                not_before=response.retry_after(),
                detail=response.excerpt(),
            )
        if not response.is_success:
            raise self._client.error_for(response)
        if response.fault:
            raise Unavailable(f"{url.key}: the answer from {url} broke off: {response.fault}")
        record = self._record(response) if step.into else _holds_something(response) or None
        if record is None:
            raise Retry(f"not there yet: {url} answered {response.status} with no record")
        return record

    def _record(self, response: HttpResponse) -> Any:
        limit = self.step.max_size
        if len(response.body) > limit:
            raise self.too_large()
        try:
            return read_json(response.encoding().utf8(bytes(response.body), limit).strip() or b"null")
        except BodyTooLarge:
            raise self.too_large() from None
        except ValueError as error:
            raise Retry(f"the answer from {self.step.lookup} is not JSON: {error}", detail=response.excerpt()) from None


def _holds_something(response: HttpResponse) -> bool:
    """Whether the answer has a record at all. A lookup without `into` accepts any format and size."""
    try:
        return response.encoding().start(bytes(response.body), 1024).strip() not in ("", "null")
    except UnreadableBody:
        return True
