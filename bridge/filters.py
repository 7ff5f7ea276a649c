"""JMS selectors, compiled to closures over a message's parameters and fields. docs/steps.md has the rules."""

import operator
import re
from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, NamedTuple

from pydantic import PlainValidator

from bridge import values
from bridge.contracts import Reject
from bridge.expressions import ARITHMETIC, NUMBER, Compiled
from bridge.message import Message, to_millis
from bridge.settings import TEXT_SCHEMA

MAX_LENGTH = 100_000
MAX_DEPTH = 100

_GRAMMAR = r"""
?start: any_of
?any_of: all_of ("OR"i all_of)*
?all_of: negation ("AND"i negation)*
?negation: test | NOT negation -> negate
?test: sum
    | sum COMPARE sum -> compare
    | sum [NOT] "BETWEEN"i sum "AND"i sum -> between
    | sum [NOT] "IN"i "(" signed ("," signed)* ")" -> among
    | sum [NOT] "LIKE"i TEXT ["ESCAPE"i TEXT] -> like
    | sum "IS"i [NOT] "NULL"i -> is_null
?sum: product | sum SIGN product -> calculate
?product: signed | product TIMES signed -> calculate
?signed: atom | SIGN signed -> sign
?atom: NUMBER -> number | TEXT -> text | (TRUE | FALSE) -> boolean | (NAME | QUOTED) -> name | "(" any_of ")"

NOT: "NOT"i
TRUE: "TRUE"i
FALSE: "FALSE"i
COMPARE: /<>|!=|<=|>=|[=<>]/
SIGN: /[+-]/
TIMES: /[*\/]/
NUMBER: /0x[0-9a-f]+l?|([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]{1,4})?[lfd]?/i
TEXT: /'([^']|'')*'/
QUOTED: /"([^"]|"")*"/
NAME: /(?!\d)[\w$]+/
%ignore /\s+/
"""

Evaluate = Callable[[Message], Any]  # None is NULL, and the third truth value

_JMS_FIELDS = {
    "JMSMessageID": "id",
    "JMSCorrelationID": "correlation_id",
    "JMSReplyTo": "reply_to",
    "JMSType": "type",
    "JMSPriority": "priority",
    "JMSTimestamp": "timestamp",
    "JMSExpiration": "expires_at",
    "JMSXGroupID": "group",
    "JMSXGroupSeq": "group_seq",
    "JMSXDeliveryCount": "attempt",
}
_OWN_FIELDS = {*_JMS_FIELDS.values(), "content_type", "content_encoding"}
_FIELDS: dict[str, Evaluate] = {
    **{name: operator.attrgetter(field) for name, field in _JMS_FIELDS.items()},
    "OriginalQueueName": lambda message: message.origin and message.origin.queue,
    "OriginalUniqueID": lambda message: message.origin and message.origin.id,
    "JMSDestination": lambda message: message.origin and message.origin.destination,
}
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OPERATIONS = {"+": ARITHMETIC.add, "-": ARITHMETIC.subtract, "*": ARITHMETIC.multiply, "/": ARITHMETIC.divide}
_TRUTHS = {"true": True, "false": False}
_READY = frozenset({str, int, bool, type(None)})
_HINTS = {
    "NULL": "write IS NULL or IS NOT NULL",
    "=": "equality is a single =",
    "'": "the text is not closed",
    ".": "a filter cannot see the body, and a parameter's name with a dot goes in double quotes",
}


def _comparable(value: Any) -> Any:
    if isinstance(value, float):
        return Decimal(repr(value))
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return to_millis(value) if isinstance(value, datetime) and value.tzinfo else value


def _number(value: Any) -> int | Decimal | None:
    if type(value) is str:
        return Decimal(value) if NUMBER.fullmatch(value) else None
    return value if type(value) is int or isinstance(value, Decimal) else None


def _needs_number(value: Any) -> int | Decimal:
    number = _number(value)
    if number is None:
        raise ValueError(f"{value!r:.40} is not a number")
    return number


def _truth(value: Any) -> bool | None:
    return value if type(value) is bool else _TRUTHS.get(value.lower()) if type(value) is str else None


def _equal(left: Any, right: Any) -> bool:
    if type(left) is type(right):
        return bool(left == right)
    if type(left) is bool or type(right) is bool:
        return _truth(left) is _truth(right)
    number = _number(left)
    return number is not None and number == _number(right)


def _order(holds: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    def compare(left: Any, right: Any) -> bool:
        if type(left) is str and type(right) is str and not (NUMBER.fullmatch(left) and NUMBER.fullmatch(right)):
            return holds(left, right)
        return holds(_needs_number(left), _needs_number(right))

    return compare


def _like(pattern: str, escape: str | None) -> Callable[[str], Any]:
    """Each stretch between two % takes its first match and keeps it, so nothing backtracks."""
    stretches = [""]
    characters = iter(pattern)
    for character in characters:
        if character == escape:
            if not (escaped := next(characters, "")):
                raise ValueError("the pattern ends with its escape character")
            stretches[-1] += re.escape(escaped)
        elif character == "%":
            stretches.append("")
        else:
            stretches[-1] += "." if character == "_" else re.escape(character)
    first, *rest = stretches
    middle = "".join(f"(?>.*?{stretch})" for stretch in rest[:-1])
    return re.compile(first + middle + (f".*{rest[-1]}" if rest else ""), re.S).fullmatch


class _Node(NamedTuple):
    evaluate: Evaluate
    kind: str  # "condition", "number", "text", or "name" when only a message can tell
    at: int
    depth: int = 0
    literal: Any = None
    looks_like_text: bool = False  # a name in double quotes that needs none


def _fault(problem: str, at: int) -> ValueError:
    return ValueError(f"{problem} at column {at + 1}")


def _literal(value: Any, kind: str, at: int) -> _Node:
    return _Node(lambda message: value, kind, at, literal=value)


def _over(evaluate: Evaluate, kind: str, *operands: _Node) -> _Node:
    depth = 1 + max(operand.depth for operand in operands)
    if depth > MAX_DEPTH:
        raise _fault(f"nested deeper than {MAX_DEPTH} levels", operands[-1].at)
    return _Node(evaluate, kind, operands[0].at, depth)


def _binary(operation: Callable[[Any, Any], Any], kind: str, left: _Node, right: _Node) -> _Node:
    first, second = left.evaluate, right.evaluate

    def evaluate(message: Message) -> Any:
        a, b = first(message), second(message)
        return None if a is None or b is None else operation(a, b)

    return _over(evaluate, kind, left, right)


def _unary(operation: Callable[[Any], Any], kind: str, operand: _Node) -> _Node:
    inner = operand.evaluate
    return _over(lambda message: None if (value := inner(message)) is None else operation(value), kind, operand)


def _needs_truth(value: Any) -> bool:
    truth = _truth(value)
    if truth is None:
        raise ValueError(f"{value!r:.40} is neither true nor false")
    return truth


def _condition(node: _Node) -> _Node:
    if node.kind not in ("condition", "name"):
        raise _fault("expected a condition", node.at)
    return node if node.kind == "condition" else _unary(_needs_truth, "condition", node)


def _negated(negation: Any, node: _Node) -> _Node:
    return _unary(operator.not_, "condition", _condition(node)) if negation else node


def _junction(decisive: bool, nodes: list[_Node]) -> _Node:
    tests = [_condition(node).evaluate for node in nodes]

    def evaluate(message: Message) -> bool | None:
        result: bool | None = not decisive
        for test in tests:
            truth = test(message)
            if truth is None:
                result = None
            elif bool(truth) is decisive:
                return decisive
        return result

    return _over(evaluate, "condition", *nodes)


def _comparison(symbol: str, left: _Node, right: _Node) -> _Node:
    if right.looks_like_text and left.kind == "name":  # it would be NULL, and a topic would discard every message
        raise _fault("text takes 'single quotes'; double quotes make a name, which needs none here", right.at)
    if symbol not in _ORDERS:
        return _negated(symbol != "=", _binary(_equal, "condition", left, right))
    for node in (left, right):
        if node.kind == "condition":
            raise _fault("expected a number or text", node.at)
    return _binary(_order(_ORDERS[symbol]), "condition", left, right)


def _calculation(symbol: str, left: _Node, right: _Node) -> _Node:
    for node in (left, right):
        if node.kind not in ("number", "name"):
            raise _fault("expected a number", node.at)
    operation = _OPERATIONS[symbol]
    return _binary(lambda a, b: operation(_needs_number(a), _needs_number(b)), "number", left, right)


def _unquote(token: str) -> str:
    return token[1:-1].replace(token[0] * 2, token[0])


class _Compiler:
    """One method for each rule of the grammar; the parser calls it with the rule's compiled parts."""

    def any_of(self, parts: list[Any]) -> _Node:
        return _junction(True, parts)

    def all_of(self, parts: list[Any]) -> _Node:
        return _junction(False, parts)

    def negate(self, parts: list[Any]) -> _Node:
        return _negated(*parts)

    def compare(self, parts: list[Any]) -> _Node:
        left, symbol, right = parts
        return _comparison(symbol.value, left, right)

    def between(self, parts: list[Any]) -> _Node:
        node, negation, low, high = parts
        return _negated(negation, _junction(False, [_comparison(">=", node, low), _comparison("<=", node, high)]))

    def among(self, parts: list[Any]) -> _Node:
        node, negation, *choices = parts
        for choice in choices:
            if choice.kind == "condition" or choice.literal is None:
                raise _fault("expected 'text' or a number", choice.at)
        texts = {choice.literal for choice in choices if choice.kind == "text"}
        numbers = {choice.literal for choice in choices if choice.kind == "number"}
        all_numbers = numbers | {_number(text) for text in texts} - {None}
        truths = {_truth(text) for text in texts}

        def contains(value: Any) -> bool:
            if type(value) is str:
                return value in texts or (bool(numbers) and _number(value) in numbers)
            return value in truths if type(value) is bool else _number(value) in all_numbers

        return _negated(negation, _unary(contains, "condition", node))

    def like(self, parts: list[Any]) -> _Node:
        node, negation, pattern, escape = parts
        if escape and len(_unquote(escape)) != 1:
            raise _fault("expected one character", escape.start_pos)
        try:
            matches = _like(_unquote(pattern), escape and _unquote(escape))
        except ValueError as error:
            raise _fault(str(error), pattern.start_pos) from None
        return _negated(negation, _unary(lambda value: bool(matches(values.to_text(value)[0])), "condition", node))

    def is_null(self, parts: list[Any]) -> _Node:
        node, negation = parts
        inner = node.evaluate
        return _negated(negation, _over(lambda message: inner(message) is None, "condition", node))

    def calculate(self, parts: list[Any]) -> _Node:
        left, symbol, right = parts
        return _calculation(symbol.value, left, right)

    def sign(self, parts: list[Any]) -> _Node:
        symbol, node = parts
        if node.kind == "number" and node.literal is not None:
            return _literal(node.literal.copy_negate() if symbol == "-" else node.literal, "number", symbol.start_pos)
        return _calculation(symbol.value, _literal(0, "number", symbol.start_pos), node)

    def number(self, parts: list[Any]) -> _Node:
        text = parts[0].lower()
        number = Decimal(int(text.rstrip("l"), 16) if text.startswith("0x") else text.rstrip("lfd"))
        return _literal(number, "number", parts[0].start_pos)

    def text(self, parts: list[Any]) -> _Node:
        return _literal(_unquote(parts[0]), "text", parts[0].start_pos)

    def boolean(self, parts: list[Any]) -> _Node:
        return _literal(parts[0].type == "TRUE", "condition", parts[0].start_pos)

    def name(self, parts: list[Any]) -> _Node:
        (token,) = parts
        name = _unquote(token) if token.type == "QUOTED" else token.value
        if name in ("JMSDeliveryMode", "JMSRedelivered"):  # always NULL would quietly match nothing
            raise _fault(f"the bridge does not keep {name}", token.start_pos)
        field, own = _FIELDS.get(name), name in _OWN_FIELDS

        def evaluate(message: Message) -> Any:
            value = field(message) if field else None
            if value is None:
                value = message.parameters.get(name, getattr(message, name) if own else None)
            return value if type(value) in _READY else _comparable(value)

        return _Node(evaluate, "name", token.start_pos, looks_like_text=token.type == "QUOTED" and name.isidentifier())


@cache
def _parser() -> Any:
    from lark import Lark

    return Lark(_GRAMMAR, parser="lalr", lexer="basic", transformer=_Compiler())


class Filter(Compiled):
    def __init__(self, text: str) -> None:
        """Raises ValueError, with the column."""
        from lark import UnexpectedInput

        super().__init__(text)
        if len(text) > MAX_LENGTH:
            raise ValueError(f"the filter has {len(text):,} characters; the limit is {MAX_LENGTH:,}")
        try:
            self._evaluate = _condition(_parser().parse(text)).evaluate
        except UnexpectedInput as error:
            found = str(getattr(error, "token", getattr(error, "char", "")))
            at = (error.pos_in_stream or 0) if found else len(text)
            problem = f"unexpected {found!r:.40}" if found else "unexpected end"
            hint = _HINTS.get(found.upper())
            raise ValueError(f"{_fault(problem, at)}{f'; {hint}' if hint else ''}") from None

    def matches(self, message: Message) -> bool:
        """Unknown counts as false. Raises Reject if the filter makes no sense for this message."""
        try:
            return self._evaluate(message) is True
        except (ValueError, TypeError) as error:
            cause = str(error)
        except ArithmeticError as error:
            cause = "division by zero" if isinstance(error, ZeroDivisionError) else "a number is undefined or too large"
        raise Reject(f"the filter {self.text:.100} failed: {cause}")


FilterField = Annotated[Filter, PlainValidator(Filter.from_config), TEXT_SCHEMA]
