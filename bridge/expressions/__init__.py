"""JMESPath over a message, alone or as {holes} in a template. docs/steps.md has the rules."""

from bridge.expressions.expression import NAMES, CompiledText, Expression, ExpressionField, Scope, json_body
from bridge.expressions.numbers import as_text, read_json, write_json
from bridge.expressions.template import Template, TemplateField, double_braces, expanded_template

__all__ = [
    "NAMES",
    "CompiledText",
    "Expression",
    "ExpressionField",
    "Scope",
    "Template",
    "TemplateField",
    "as_text",
    "double_braces",
    "expanded_template",
    "json_body",
    "read_json",
    "write_json",
]
