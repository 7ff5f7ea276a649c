"""The settings of requests to an HTTP service, which the http task and lookups share."""

import re
from itertools import combinations
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, ValidationInfo, WithJsonSchema, field_validator, model_validator

from bridge.common import secrets
from bridge.common.settings import TEXT_SCHEMA, Tls, as_written, folder_of, key_of
from bridge.errors import ConfigError, DeliveryError, Reject, Retry, Unavailable
from bridge.tasks.base import Action, NamedValues, Task, Timeout
from bridge.tasks.http_url import HttpUrl, with_references

# No message is to blame for a refused login, for a service that is full, or for the wrong method or
# protocol, so none should spend its attempts on them.
_OUTAGES = {401, 403, 405, 407, 421, 426, 429, 502, 503, 504, 505, 507, 511}
_TRANSIENT = {408, 409, 423, 425}
# Web frameworks answer with these when they have acted on a request, but also to send a stranger to a login page.
SEE_ELSEWHERE = {302, 303}
NOT_IN_HEADERS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_FRAMING = ("content-length", "transfer-encoding", "upgrade")


def _status(value: Any) -> str:
    if not re.fullmatch(r"[345](\d\d|xx)", str(value)):
        raise ValueError('expected a status from 300 to 599, or a class such as "4xx"')
    return str(value)


def http_url(value: Any, info: ValidationInfo) -> secrets.Secret:
    if not isinstance(value, str):
        raise ValueError("expected a URL in quotes")
    url = HttpUrl(as_written(value).strip(), folder_of(info), f"{key_of(info)}.{info.field_name}")
    url.check()
    return url


Status = Annotated[str, PlainValidator(_status), WithJsonSchema({"type": ["integer", "string"]})]


class HttpService(Action):
    headers: NamedValues = Field({}, description="More headers; values may hold ${VAR}, ${file:PATH} and {JMESPath}")
    timeout: Timeout = Field(30.0, description="Limit for one whole request, from connecting to the last byte")
    tls: Tls | None = Field(None, description="Certificates for an https URL")
    retry_on: list[Status] = Field([], description='Statuses that spend an attempt, such as [404, "5xx"]')
    reject_on: list[Status] = Field([], description="Statuses that make a dead letter at once")

    @field_validator("headers")
    @classmethod
    def _are_headers(cls, headers: dict[str, Any]) -> dict[str, Any]:
        for name, value in headers.items():
            if not _TOKEN.fullmatch(name) or name.lower() in _FRAMING:
                raise ValueError(f"{name!r} is not a header that can be set")
            if sum(other.lower() == name.lower() for other in headers) > 1:
                raise ValueError(f"{name} is given twice; HTTP ignores the case of a header's name")
            try:
                template = with_references(value.template)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            if NOT_IN_HEADERS.search("".join(template.texts)):
                raise ValueError(f"{name}: the value has a line break or another control character")
            if name.lower() == "idempotency-key" and template.is_fixed:
                raise ValueError(f'{name}: with one key for all, the service keeps one message; write "{{body.id}}"')
        return headers

    @model_validator(mode="after")
    def _one_meaning_each(self) -> Self:
        for (first, some), (second, others) in combinations(self.status_lists().items(), 2):
            if both := sorted({*some} & {*others}):
                raise ValueError(f"{both[0]} is in both {first} and {second}")
        return self

    def check_against(self, url: HttpUrl) -> None:
        """Raises ValueError for a key that this URL makes pointless."""
        server = url.written_server()
        if self.tls and server.lower().startswith("http://"):
            raise ValueError("tls needs an https:// URL; with http://, everything would go in clear")
        if "@" in secrets.mask(server) and "authorization" in map(str.lower, self.headers):
            raise ValueError("the URL has a login and headers has Authorization; only one can be sent")

    def status_lists(self) -> dict[str, list[str]]:
        return {"retry_on": self.retry_on, "reject_on": self.reject_on}

    def listed_in(self, status: int) -> str | None:
        """Returns the config key that lists this status, or else the one that lists its class, such as 4xx."""
        lists = self.status_lists()
        return next((key for name in (str(status), f"{status // 100}xx") for key in lists if name in lists[key]), None)

    def error_class(self, status: int) -> type[DeliveryError]:
        """Returns the class of error that a status other than 2xx stands for."""
        if key := self.listed_in(status):
            return Retry if key == "retry_on" else Reject
        if status in _OUTAGES:
            return Unavailable
        return Reject if 400 <= status < 500 and status not in _TRANSIENT else Retry

    def faults(self) -> list[str]:
        try:
            if self.tls:
                self.tls.context(self.key)
        except ConfigError as error:
            return [str(error)]
        return []


class HttpTaskSettings(HttpService, Task):
    """The keys of the http task, and what they make of each status."""

    http: Annotated[HttpUrl, PlainValidator(http_url), TEXT_SCHEMA] = Field(
        description="The URL; its path and query may hold {JMESPath}"
    )
    method: Literal["POST", "PUT", "PATCH", "DELETE", "GET"] = Field("POST", description="GET sends no body")
    metadata: bool = Field(True, description="Send the parameters and fields as Bridge-* headers")
    done_on: list[Status] = Field([], description="Statuses that count as delivered beside 2xx, such as [303, 409]")

    @field_validator("method", mode="before")
    @classmethod
    def _in_capitals(cls, method: Any) -> Any:
        return method.upper() if isinstance(method, str) else method

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        self.check_against(self.http)
        if classes := sorted({"4xx", "5xx"} & {*self.done_on}):
            raise ValueError(f"{classes[0]} in done_on would discard every message during an outage; list the statuses")
        return self

    def status_lists(self) -> dict[str, list[str]]:
        return super().status_lists() | {"done_on": self.done_on}

    def is_done(self, status: int) -> bool:
        return 200 <= status < 300 or self.listed_in(status) == "done_on"

    def error_class(self, status: int) -> type[DeliveryError]:
        if status in SEE_ELSEWHERE and self.method != "GET" and not self.listed_in(status):
            return Reject  # another try might repeat the order
        return super().error_class(status)

    def __str__(self) -> str:
        return f"{self.method} {self.http}"
