"""The steps that only compute: map, set, remove and drop_unless."""

from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from bridge.common.settings import message_hole, variable_in
from bridge.expressions import ExpressionField, Scope, Template, expanded_template
from bridge.expressions.selectors import FilterField
from bridge.message import Message, validate
from bridge.steps.base import Edit, with_body, with_parameters


class Map(Edit):
    """Replaces the body."""

    map: ExpressionField = Field(description="JMESPath that gives the new JSON body")

    def apply(self, message: Message) -> Message:
        if message.body is None and "body" in self.map.names:  # a tombstone must still delete its key downstream
            return message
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
                _check_name(name)
                _check_literal(value if isinstance(value, list | dict) else None)
                compiled[name] = expanded_template(value, info) if isinstance(value, str) else value
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        return compiled

    def apply(self, message: Message) -> Message:
        scope: Scope = {}
        return with_parameters(message, {name: _value(value, message, scope) for name, value in self.set.items()})


def _check_name(name: str) -> None:
    if name.startswith(("body.", "parameters.")):
        raise ValueError("expected a parameter's name, without parameters. in front; only map changes the body")
    if placeholder := variable_in(name) or message_hole(name):
        raise ValueError(f"{placeholder} is not filled in inside a name")


def _check_literal(value: Any) -> None:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _check_literal(item)
    elif isinstance(value, str) and (placeholder := variable_in(value) or message_hole(value)):
        raise ValueError(
            f'{placeholder} is not filled in inside a list or table; build it in one hole, as in "{{[body.a, body.b]}}"'
        )


def _value(value: Any, message: Message, scope: Scope) -> Any:
    if not isinstance(value, Template):
        return value
    return value.holes[0].required(message, scope) if value.texts == ["", ""] else value.render(message, scope=scope)


class Remove(Edit):
    """Takes parameters away."""

    remove: list[str] = Field(min_length=1, description="Names of parameters; one that is absent is no fault")

    @field_validator("remove")
    @classmethod
    def _are_names(cls, names: list[str]) -> list[str]:
        for name in names:
            _check_name(name)
            if "*" in name:
                raise ValueError(f"{name!r:.60} is no pattern here; list each name")
        return names

    def apply(self, message: Message) -> Message:
        return message.replace(parameters={k: v for k, v in message.parameters.items() if k not in self.remove})


class DropUnless(Edit):
    """Discards messages, and counts them as dropped."""

    drop_unless: FilterField = Field(description="A filter in JMS selector syntax that the message must match")

    def apply(self, message: Message) -> Message | list[Message]:
        return message if self.drop_unless.matches(message) else []
