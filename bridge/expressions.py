"""JMESPath over a message, alone or as holes in a text. Numbers keep their digits. docs/steps.md has the rules."""

import decimal
import math
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, Self

import msgspec
from pydantic import PlainValidator, ValidationInfo

from bridge import secrets, values
from bridge.body import UnreadableBody
from bridge.contracts import Reject
from bridge.display import plural
from bridge.message import Message, encoding_of
from bridge.settings import TEXT_SCHEMA, as_written, folder_of

NAMES = Message.__struct_fields__
NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
ARITHMETIC = decimal.Context(prec=100)
MAX_EXPONENT = 4000  # ceil(1e999999999) would fill the memory

Scope = dict[str, Any]  # the parts of one message read so far, for expressions that share them

# Nodes that hand the message to their first child only; the others see what that child picked.
_CHAINS = {"subexpression", "index_expression", "pipe", "projection", "value_projection", "filter_projection"}
_HOLE_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`(?:\\.|[^`\\])*`|[{}]""", re.S)
_BRACE = re.compile(r"\{\{|\}\}|[{}]")


class _Written(Decimal):
    """A number that Decimal would spell differently, such as 0.00000001."""

    text: str

    def __str__(self) -> str:
        return self.text


def _number(text: str) -> Decimal:
    number = Decimal(text)
    if abs(number.adjusted()) > MAX_EXPONENT:
        raise ValueError(f"the number {text:.40} is out of range")
    if str(number) != text:
        number = _Written(text)
        number.text = text
    return number


def _encodable(value: Any) -> Any:
    return msgspec.Raw(value.text) if isinstance(value, _Written) else str(value)


_decode = msgspec.json.Decoder(float_hook=_number).decode
write_json = msgspec.json.Encoder(decimal_format="number", enc_hook=_encodable).encode


def read_json(data: bytes) -> Any:
    """Fractions come as Decimal, which `write_json` gives back as written. Raises ValueError."""
    try:
        return _decode(data.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, ArithmeticError) as error:
        raise ValueError(str(error).removeprefix("JSON is malformed: ")) from None
    except RecursionError:
        raise ValueError("nested too deeply") from None


def json_body(message: Message) -> Any:
    """The body's JSON value, which is None for a tombstone. Raises Reject."""
    if message.body is None:
        return None
    try:
        return read_json(encoding_of(message).utf8(message.body))
    except UnreadableBody as error:
        raise Reject(str(error)) from None
    except ValueError as error:
        raise Reject(f"the body is not JSON: {error if message.body else 'it is empty'}") from None


def as_text(value: Any) -> str:
    """Text as it is; any other value as JSON."""
    return value if isinstance(value, str) else write_json(value).decode()


def _as_json(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {name: item if type(item) is str else _as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, msgspec.Struct):
        return _as_json(msgspec.structs.asdict(value))
    if isinstance(value, float | Decimal) and math.isfinite(value):
        return _number(str(value))
    return values.to_text(value)[0]


@cache
def _interpreter() -> Any:
    """jmespath's, with Decimal as one more kind of number."""
    from jmespath import functions, visitor

    base: Any = functions.Functions
    signature: Any = functions.signature
    decimals = ["Decimal", _Written.__name__]

    class Functions(base):  # type: ignore[misc]
        def _get_allowed_pytypes(self, types: Any) -> Any:
            def widen(names: Any) -> Any:
                return [*names, *decimals] if "float" in names else names

            allowed, subtypes = super()._get_allowed_pytypes(types)
            return widen(allowed), [widen(names) for names in subtypes]

        def _convert_to_jmespath_type(self, name: str) -> Any:
            return "number" if name in decimals else super()._convert_to_jmespath_type(name)

        def call_function(self, name: str, arguments: list[Any]) -> Any:
            with decimal.localcontext(ARITHMETIC):
                return super().call_function(name, arguments)

        _func_type = signature({"types": []})(lambda self, value: self._convert_to_jmespath_type(type(value).__name__))
        _func_to_string = signature({"types": []})(lambda self, value: as_text(value))
        _func_to_number = signature({"types": []})(lambda self, value: _to_number(value))
        _func_avg = signature({"types": ["array-number"]})(lambda self, numbers: _average(numbers))

    return visitor.TreeInterpreter(visitor.Options(custom_functions=Functions()))


def _to_number(value: Any) -> int | Decimal | None:
    if isinstance(value, str) and NUMBER.fullmatch(text := value.strip()):
        return int(text) if text.lstrip("+-").isdigit() else _number(str(Decimal(text)))
    return value if isinstance(value, int | Decimal) and not isinstance(value, bool) else None


def _average(numbers: list[Any]) -> Decimal | None:
    return decimal.Context(prec=28).divide(sum(numbers), len(numbers)) if numbers else None


def _prepare(node: Any) -> Any:
    """A copy of the syntax tree with exact numbers. Refuses calls that would fail on every message."""
    if not isinstance(node, dict):
        return node
    node = {**node, "children": [_prepare(child) for child in node["children"]]}
    if node["type"] == "literal":
        node["value"] = _as_json(node["value"])
    elif node["type"] == "function_expression":
        known = _interpreter()._functions.FUNCTION_TABLE.get(node["value"])
        if not known:
            raise ValueError(f"JMESPath has no function {node['value']}()")
        wanted, given = len(known["signature"]), len(node["children"])
        if given < wanted or (given > wanted and not known["signature"][-1].get("variadic")):
            raise ValueError(f"{node['value']}() takes {plural(wanted, 'argument')}, not {given}")
    return node


def _names(node: Any) -> Iterator[str]:
    """The parts of the message that the expression reads."""
    kind = node["type"]
    if kind == "field":
        yield node["value"]
    elif kind in ("current", "identity"):
        yield from NAMES
    elif kind not in ("expref", "slice"):
        for child in node["children"][: 1 if kind in _CHAINS else None]:
            yield from _names(child)


class Compiled:
    """Config text in compiled form. Equal when the text is, so that a reload can tell what changed."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and other.text == self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.text!r})"

    @classmethod
    def from_config(cls, value: Any) -> Self:
        if not isinstance(value, str | cls):
            raise ValueError("expected text in quotes")
        return cls(value) if isinstance(value, str) else value


class Expression(Compiled):
    def __init__(self, text: str, offset: int = 0) -> None:
        """Raises ValueError. `offset` is where the text starts in a longer one, for the column."""
        import jmespath
        from jmespath.exceptions import ParseError

        super().__init__(text)
        try:
            self._tree = _prepare(jmespath.compile(text or " ").parsed)
            self._names = tuple(dict.fromkeys(_names(self._tree)))
        except ParseError as error:
            at = min(error.lex_position, len(text))
            found = repr(text[at : at + 20]) if text[at:].strip() else "end"
            hint = "; a number is written in backticks, as `1`" if error.token_type == "NUMBER" else ""
            raise ValueError(f"not JMESPath: unexpected {found} at column {offset + at + 1}{hint}") from None
        except RecursionError:
            raise ValueError("the expression is nested too deeply") from None
        for name in self._names:
            if name not in NAMES:
                raise ValueError(
                    f"a message has no {name!r}; write body.{name}, parameters.{name} or the text '{name}'"
                )
        self._visit = _interpreter().visit

    def value(self, message: Message, scope: Scope | None = None) -> Any:
        """A JSON value, with Decimal for fractions; None if what it names is missing. Raises Reject."""
        if scope is None:
            scope = {}
        try:
            for name in self._names:
                if name not in scope:
                    scope[name] = json_body(message) if name == "body" else _as_json(getattr(message, name))
            return self._visit(self._tree, scope)
        except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
            raise Reject(f"cannot evaluate {self.text:.100}: {error!s:.200}") from None

    def required(self, message: Message, scope: Scope | None = None) -> Any:
        value = self.value(message, scope)
        if value is None:
            raise Reject(f"{self.text:.100} is missing or null")
        return value

    def holds(self, message: Message) -> bool:
        """JMESPath's truth: null, false and what is empty are false; 0 is true."""
        value = self.value(message)
        return not (value is None or value is False or value in ("", [], {}))


class Template(Compiled):
    """Text with {JMESPath} holes. {{ and }} stand for braces."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.texts = [""]  # one more than the holes, which lie between them
        self.holes: list[Expression] = []
        at = 0
        while brace := _BRACE.search(text, at):
            self.texts[-1] += text[at : brace.start()]
            at = brace.end()
            if len(brace[0]) == 2:
                self.texts[-1] += brace[0][0]
                continue
            end = self._hole_end(brace.start())
            self.holes.append(Expression(text[at:end], at))
            self.texts.append("")
            at = end + 1
        self.texts[-1] += text[at:]
        self.is_fixed = not self.holes

    def _hole_end(self, start: int) -> int:
        depth = 0
        for token in _HOLE_TOKEN.finditer(self.text, start):
            depth += {"{": 1, "}": -1}.get(token[0], 0)
            if depth == 0:
                return token.start()
            if depth < 0:
                break
        brace = self.text[start]
        raise ValueError(f"unmatched {brace} at column {start + 1}; write {brace * 2} for the character itself")

    def fill(self, message: Message, scope: Scope | None = None) -> list[str]:
        """The text of each hole. Raises Reject."""
        scope = {} if scope is None else scope
        try:
            return [as_text(hole.required(message, scope)) for hole in self.holes]
        except (UnicodeError, RecursionError) as error:
            raise Reject(f"a value cannot be written as text: {error}") from None

    def render(self, message: Message, escape: Callable[[str], str] | None = None, scope: Scope | None = None) -> str:
        """`escape` is applied to each value from the message. Raises Reject."""
        text = self.texts[0]
        if self.holes:
            for value, after in zip(self.fill(message, scope), self.texts[1:], strict=True):
                text += (escape(value) if escape else value) + after
        return text


def double_braces(text: str) -> str:
    """So that a Template finds no hole in it."""
    return text.replace("{", "{{").replace("}", "}}")


def expanded_template(value: Any, info: ValidationInfo) -> Template:
    """${VAR} is filled in at once, and what it holds is never a hole."""

    def fill(reference: re.Match[str]) -> str:
        return double_braces(secrets.expand(reference[0], folder_of(info)))

    return Template.from_config(secrets.REFERENCE.sub(fill, as_written(value)) if isinstance(value, str) else value)


ExpressionField = Annotated[Expression, PlainValidator(Expression.from_config), TEXT_SCHEMA]
TemplateField = Annotated[Template, PlainValidator(expanded_template), TEXT_SCHEMA]
