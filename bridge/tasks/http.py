"""The settings of a request to an HTTP service, and the http task."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, ValidationInfo, WithJsonSchema, field_validator, model_validator

from bridge import secrets
from bridge.contracts import ConfigError, Destination, Reject, Retry, Setback, Unavailable
from bridge.settings import TEXT_SCHEMA, Tls, as_written, folder_of, key_of
from bridge.tasks.base import Action, NamedValues, Task, Timeout
from bridge.tasks.http_url import HttpUrl, with_references

# A refused login is an outage too: no message is to blame, and none should spend its attempts on it.
_OUTAGES = {401, 403, 407, 429, 502, 503, 504}
_PASSING = {408, 409, 423, 425}
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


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
            if not _TOKEN.fullmatch(name) or name.lower() in ("content-length", "transfer-encoding"):
                raise ValueError(f"{name!r} is not a header that can be set")
            try:
                with_references(value.template)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        return headers

    @model_validator(mode="after")
    def _one_meaning_each(self) -> Self:
        if both := sorted({*self.retry_on} & {*self.reject_on}):
            raise ValueError(f"{both[0]} is in both retry_on and reject_on")
        return self

    def setback(self, status: int) -> type[Setback]:
        """What a status other than 2xx means."""
        for name in (str(status), f"{status // 100}xx"):
            if name in self.retry_on or name in self.reject_on:
                return Retry if name in self.retry_on else Reject
        if status in _OUTAGES:
            return Unavailable
        return Reject if 400 <= status < 500 and status not in _PASSING else Retry

    def faults(self) -> list[str]:
        try:
            if self.tls:
                self.tls.context(self.key)
        except ConfigError as error:
            return [str(error)]
        return []


class HttpTask(HttpService, Task):
    """Sends each message to an HTTP service."""

    http: Annotated[HttpUrl, PlainValidator(http_url), TEXT_SCHEMA] = Field(
        description="The URL; its path and query may hold {JMESPath}"
    )
    method: Literal["POST", "PUT", "PATCH", "DELETE", "GET"] = Field("POST", description="GET sends no body")
    metadata: bool = Field(True, description="Send the parameters and fields as Bridge-* headers")

    @field_validator("method", mode="before")
    @classmethod
    def _in_capitals(cls, method: Any) -> Any:
        return method.upper() if isinstance(method, str) else method

    def destination(self, consumers: int) -> Destination:
        from bridge.tasks.http_client import HttpPool

        return HttpPool(self, consumers)

    def __str__(self) -> str:
        return f"{self.method} {self.http}"
