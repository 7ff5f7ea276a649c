"""The jmespath library, made to calculate with Decimal and to keep the digits of literals."""

import decimal
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import cache
from typing import Any

from bridge.common.display import plural
from bridge.expressions.numbers import EXACT, NUMBER, VerbatimDecimal, as_text, read_number
from bridge.message import Message

NAMES = Message.__struct_fields__
QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`(?:\\.|[^`\\])*`"""  # 'text', "name" or `JSON`

# In these kinds of node, only the first child sees the message. The later children see what the first one picked.
_CHAINS = {"subexpression", "index_expression", "pipe", "projection", "value_projection", "filter_projection"}


@cache
def interpreter() -> Any:
    """jmespath's interpreter, with functions that take Decimal as one more kind of number."""
    from jmespath import functions, visitor

    base: Any = functions.Functions
    signature: Any = functions.signature
    decimals = ["Decimal", VerbatimDecimal.__name__]

    class Functions(base):  # type: ignore[misc]
        def _get_allowed_pytypes(self, types: Any) -> Any:
            def widen(names: Any) -> Any:
                return [*names, *decimals] if "float" in names else names

            allowed, subtypes = super()._get_allowed_pytypes(types)
            return widen(allowed), [widen(names) for names in subtypes]

        def _convert_to_jmespath_type(self, name: str) -> Any:
            return "number" if name in decimals else super()._convert_to_jmespath_type(name)

        def call_function(self, name: str, arguments: list[Any]) -> Any:
            with decimal.localcontext(EXACT):
                return super().call_function(name, arguments)

        _func_type = signature({"types": []})(lambda self, value: self._convert_to_jmespath_type(type(value).__name__))
        _func_to_string = signature({"types": []})(lambda self, value: as_text(value))
        _func_to_number = signature({"types": []})(lambda self, value: _to_number(value))
        _func_avg = signature({"types": ["array-number"]})(lambda self, numbers: _average(numbers))

    return visitor.TreeInterpreter(visitor.Options(custom_functions=Functions()))


def _to_number(value: Any) -> int | Decimal | None:
    if isinstance(value, str) and NUMBER.fullmatch(text := value.strip()):
        return int(text) if text.lstrip("+-").isdigit() else read_number(str(Decimal(text)))
    return value if isinstance(value, int | Decimal) and not isinstance(value, bool) else None


def _average(numbers: list[Any]) -> Decimal | None:
    """The exact mean. One whose digits never end is rounded to 28, or to ten more than the sum has if that is more."""
    if not numbers:
        return None
    total = Decimal(sum(numbers))
    try:
        return EXACT.divide(total, len(numbers))
    except decimal.Inexact:
        digits = max(len(total.as_tuple().digits), total.adjusted() + 1)
        return decimal.Context(prec=max(28, digits + 10)).divide(total, len(numbers))


def parse(text: str) -> Any:
    """The syntax tree. Raises jmespath's ParseError, or ValueError for a call that would fail on every message."""
    import jmespath

    jmespath.compile(text or " ")  # so that an error has its place in the text as it was written
    literals: list[Any] = []

    def set_aside(token: re.Match[str]) -> str:
        """jmespath would read a fraction as a float, so it gets the literal's place in `literals` instead."""
        if token[0][0] != "`":
            return token[0]
        try:
            literals.append(json.loads(token[0][1:-1].replace("\\`", "`"), parse_float=read_number, parse_constant=str))
        except json.JSONDecodeError:  # jmespath takes it as text
            return token[0]
        return f"`{len(literals) - 1}`"

    return _prepare(jmespath.compile(re.sub(QUOTED, set_aside, text, flags=re.S)).parsed, literals)


def _prepare(node: Any, literals: list[Any]) -> Any:
    """A copy of the tree, which jmespath caches, with the literals put back."""
    if not isinstance(node, dict):
        return node
    node = {**node, "children": [_prepare(child, literals) for child in node["children"]]}
    if node["type"] == "literal" and type(node["value"]) is int:
        node["value"] = literals[node["value"]]
    elif node["type"] == "slice" and node["children"][2] == 0:
        raise ValueError("the step of a slice cannot be 0")
    elif node["type"] == "function_expression":
        known = interpreter()._functions.FUNCTION_TABLE.get(node["value"])
        if not known:
            raise ValueError(f"JMESPath has no function {node['value']}()")
        wanted, given = len(known["signature"]), len(node["children"])
        if given < wanted or (given > wanted and not known["signature"][-1].get("variadic")):
            raise ValueError(f"{node['value']}() takes {plural(wanted, 'argument')}, not {given}")
    return node


def names_in(node: Any) -> Iterator[str]:
    """The parts of the message that the expression reads."""
    kind = node["type"]
    if kind == "field":
        yield node["value"]
    elif kind in ("current", "identity"):
        yield from NAMES
    elif kind not in ("expref", "slice"):
        for child in node["children"][: 1 if kind in _CHAINS else None]:
            yield from names_in(child)
