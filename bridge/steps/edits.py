"""The steps that only compute: map, set, remove and drop_unless."""

from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from bridge.expressions import ExpressionField, Scope, Template, expanded_template
from bridge.filters import FilterField
from bridge.message import Message, validate
from bridge.steps.base import Edit, with_body, with_parameters


class Map(Edit):
    """Replaces the body."""

    map: ExpressionField = Field(description="JMESPath that gives the new JSON body")

    def apply(self, message: Message) -> Message:
        return with_body(message, self.map.required(message))


class Set(Edit):
    """Adds or replaces parameters."""

    set: dict[str, Any] = Field(
        min_length=1, description='Values by name. Text may hold {JMESPath}; "{JMESPath}" alone keeps the value\'s type'
    )

    @field_validator("set")
    @classmethod
    def _compile(cls, table: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        validate(Message(parameters=table))
        compiled = {}
        for name, value in table.items():
            try:
                compiled[name] = expanded_template(value, info) if isinstance(value, str) else value
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        return compiled

    def apply(self, message: Message) -> Message:
        scope: Scope = {}
        return with_parameters(message, {name: _value(value, message, scope) for name, value in self.set.items()})


def _value(value: Any, message: Message, scope: Scope) -> Any:
    if not isinstance(value, Template):
        return value
    return value.holes[0].required(message, scope) if value.texts == ["", ""] else value.render(message, scope=scope)


class Remove(Edit):
    """Takes parameters away."""

    remove: list[str] = Field(min_length=1, description="Names of parameters; one that is absent is no fault")

    def apply(self, message: Message) -> Message:
        return message.replace(parameters={k: v for k, v in message.parameters.items() if k not in self.remove})


class DropUnless(Edit):
    """Discards messages, and counts them as dropped."""

    drop_unless: FilterField = Field(description="A filter in JMS selector syntax that the message must match")

    def apply(self, message: Message) -> Message | None:
        return message if self.drop_unless.matches(message) else None
