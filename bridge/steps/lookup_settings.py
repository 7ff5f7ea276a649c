"""The keys of the lookup step, and their checks."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, ValidationInfo, field_validator, model_validator

from bridge.common import secrets
from bridge.common.settings import TEXT_SCHEMA, Size, as_written, folder_of, key_of, variable_in
from bridge.expressions import ExpressionField
from bridge.steps.base import SlowStep
from bridge.tasks.base import HOLE
from bridge.tasks.http_settings import HttpService, http_url
from bridge.tasks.http_url import HttpUrl
from bridge.transports import SQL_SCHEMES

_HTTP_ONLY = ("headers", "tls", "retry_on", "reject_on")
_WRITES = re.compile(r"\s*(insert|update|delete|merge|replace|create|alter|drop|truncate|call)\b", re.I)


def _url(value: Any, info: ValidationInfo) -> secrets.Secret:
    """Reads the URL as a database's if there is a `query`. Its scheme may be in a secret that is not yet readable."""
    if "query" not in info.data:  # `query` has a fault of its own, which is the one to report
        return secrets.Url(str(value))
    has_query, is_sql = bool(info.data.get("query")), str(value).partition("://")[0] in SQL_SCHEMES
    if is_sql and not has_query:
        raise ValueError("a lookup in a database needs a query")
    if not has_query:
        return http_url(value, info)
    if not (is_sql or secrets.REFERENCE.match(str(value))):
        raise ValueError("a lookup with a query needs a postgresql:// or sqlite:/// URL")
    return secrets.Url(as_written(value), folder_of(info), f"{key_of(info)}.lookup")


def _bound_names(query: str) -> set[str]:
    import sqlalchemy as sa  # slow to import, so only a config with a query pays for it

    return set(sa.text(query).compile().params)


class LookupSettings(HttpService, SlowStep):
    """A lookup with a `query` asks a database. Any other makes an HTTP GET."""

    query: str | None = Field(None, description="For a database: a SELECT of one row, with :name for each value")
    lookup: Annotated[secrets.Secret, PlainValidator(_url), TEXT_SCHEMA] = Field(
        description="An HTTP URL, whose path and query may hold {JMESPath}, or the URL of a database"
    )
    values: dict[str, ExpressionField] = Field({}, description="JMESPath for each :name in the query")
    into: str | None = Field(None, description="Where the record goes: body, body.NAME or parameters.NAME")
    require: ExpressionField | None = Field(None, description="JMESPath that must be true once the record is in place")
    max_size: Size = Field(2**20, description="A larger record makes the message a dead letter")

    @field_validator("query")
    @classmethod
    def _is_sql(cls, query: str) -> str:
        if not query.strip():
            raise ValueError("expected a SELECT")
        if unfilled := variable_in(query) or ((hole := HOLE.search(query)) and hole[0]):
            raise ValueError(f"{unfilled} is not filled in here; write :name, and give its expression in values")
        return query

    @field_validator("into")
    @classmethod
    def _is_a_place(cls, into: str) -> str:
        if not re.fullmatch(r"body(\.[\w$@-]+)*|parameters\.[\w$@.-]+", into):
            raise ValueError('expected "body", "body.NAME" or "parameters.NAME"')
        return into

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.require and not self.into:
            raise ValueError("require looks at the message with the record in it, so it needs into")
        if not self.query:
            if self.values:
                raise ValueError("values are for a query; a URL takes them as {JMESPath}")
            assert isinstance(self.lookup, HttpUrl)
            self.check_against(self.lookup)
            return self
        if misplaced := [name for name in _HTTP_ONLY if name in self.model_fields_set]:
            raise ValueError(f"{misplaced[0]} is for a lookup by HTTP")
        wanted = _bound_names(self.query)
        for name in sorted(wanted ^ {*self.values}):
            if name in wanted:
                raise ValueError(
                    f'the query has :{name}, so it needs values = {{ {name} = "body.{name}" }} or the like'
                )
            raise ValueError(f"values has {name}, but the query has no :{name} (write a cast as CAST(:{name} AS type))")
        return self

    def faults(self) -> list[str]:
        if verb := _WRITES.match(self.query or ""):
            return [f"{self.key}.query: a lookup only reads, so it cannot run {verb[1].upper()}"]
        return super().faults()
