"""One JMESPath expression over a message."""

from decimal import Inexact
from typing import Annotated, Any, Self

from pydantic import PlainValidator

from bridge.common.body import UnreadableBody
from bridge.common.settings import TEXT_SCHEMA, variable_in
from bridge.errors import Reject
from bridge.expressions.interpreter import NAMES as NAMES
from bridge.expressions.interpreter import interpreter, names_in, parse
from bridge.expressions.numbers import as_json, read_json
from bridge.message import Message, encoding_of

Scope = dict[str, Any]  # a cache of one message's fields as JSON, so that expressions parse its body once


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


class CompiledText:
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


def refuse_variables(value: Any) -> None:
    """Raises ValueError for a ${VARIABLE}. Expressions and filters do not fill one in, so it would never match."""
    if isinstance(value, str) and (variable := variable_in(value)):
        raise ValueError(f"{variable} is not filled in here; put it in a parameter with a set step, and name that")


class Expression(CompiledText):
    def __init__(self, text: str, offset: int = 0) -> None:
        """Raises ValueError. `offset` is where the text starts in a longer one, for the column."""
        from jmespath.exceptions import ParseError

        super().__init__(text)
        try:
            self._tree = parse(text)
            self.names = tuple(dict.fromkeys(names_in(self._tree)))
        except ParseError as error:
            at = min(error.lex_position, len(text))
            found = repr(text[at : at + 20]) if text[at:].strip() else "end"
            hint = "; a number is written in backticks, as `1`" if error.token_type == "NUMBER" else ""
            raise ValueError(f"not JMESPath: unexpected {found} at column {offset + at + 1}{hint}") from None
        except RecursionError:
            raise ValueError("the expression is nested too deeply") from None
        except ArithmeticError:
            raise ValueError("a number in the expression is out of range") from None
        for name in self.names:
            if name not in NAMES:
                raise ValueError(
                    f"a message has no {name!r}; write body.{name}, parameters.{name} or the text '{name}'"
                )
        self._visit = interpreter().visit

    def value(self, message: Message, scope: Scope | None = None) -> Any:
        """A JSON value, with Decimal for fractions; None if what it names is missing. Raises Reject."""
        if scope is None:
            scope = {}
        try:
            for name in self.names:
                if name not in scope:
                    scope[name] = json_body(message) if name == "body" else as_json(getattr(message, name))
            return self._visit(self._tree, scope)
        except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
            raise Reject(f"cannot evaluate {self.text:.100}: {_cause(error)}") from None

    def required(self, message: Message, scope: Scope | None = None) -> Any:
        value = self.value(message, scope)
        if value is None:
            raise Reject(f"{self.text:.100} is missing or null")
        return value

    def holds(self, message: Message) -> bool:
        """JMESPath's truth: null, false and what is empty are false; 0 is true."""
        value = self.value(message)
        return not (value is None or value is False or value in ("", [], {}))


def _cause(error: Exception) -> str:
    """A short text for the error. That of a type error has the whole value, which may be too large to print."""
    from jmespath.exceptions import JMESPathTypeError

    if isinstance(error, JMESPathTypeError):
        return f"{error.function_name}() takes {' or '.join(error.expected_types)}, not {error.actual_type}"
    return "the exact result has too many digits" if isinstance(error, Inexact) else f"{error!s:.200}"


def _from_config(value: Any) -> Expression:
    refuse_variables(value)
    return Expression.from_config(value)


ExpressionField = Annotated[Expression, PlainValidator(_from_config), TEXT_SCHEMA]
