"""Parses the text of a filter into nodes, and refuses what can only be a mistake."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cache
from typing import Any

from bridge.common import values
from bridge.common.settings import message_hole
from bridge.expressions.selectors import names, operators
from bridge.expressions.selectors.nodes import (
    SelectorNode,
    binary,
    condition,
    fault,
    junction,
    literal,
    negated,
    operation_node,
    predicate,
)
from bridge.message import Message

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
TIMES: /[*\/%]/
NUMBER: /0x[0-9a-f]+l?|([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]{1,4})?[lfd]?/i
TEXT: /'([^']|'')*'/
QUOTED: /"([^"]|"")*"/
NAME: /(?!\d)[\w$]+/
COMMENT.2: /--[^\n]*\n|--\s[^\n]*|\/\*[\s\S]*?\*\//
%ignore /\s+/
%ignore COMMENT
"""
_HINTS = {
    "NULL": "write IS NULL or IS NOT NULL",
    "=": "equality is a single =",
    "'": "the text is not closed",
    ".": "a filter cannot see the body's JSON (copy the value to a parameter with a set step), and names a parameter "
    "without parameters. in front, in double quotes if the name has a dot",
}
_JMS_ADDRESS = re.compile(r"://|^(temp-)?(queue|topic)[:%]")
_QUOTES = "text takes 'single quotes'; double quotes make a name"


def compile_filter(text: str) -> SelectorNode:
    """Raises ValueError, with the column."""
    from lark import UnexpectedInput

    try:
        return condition(_parser().parse(text))
    except UnexpectedInput as error:
        found = str(getattr(error, "token", getattr(error, "char", "")))
        at = (error.pos_in_stream or 0) if found else len(text)
        problem = f"unexpected {found!r:.40}" if found else "unexpected end"
        hint = _HINTS.get(found.upper())
        raise ValueError(f"{fault(problem, at)}{f'; {hint}' if hint else ''}") from None
    except ArithmeticError:
        raise ValueError("a number in the filter is out of range") from None


@cache
def _parser() -> Any:
    from lark import Lark

    return Lark(_GRAMMAR, parser="lalr", lexer="basic", transformer=_Compiler())


def _unquote(token: str) -> str:
    return token[1:-1].replace(token[0] * 2, token[0])


def _name_or_text(node: SelectorNode) -> SelectorNode:
    """In `type = "order.created"` the quotes may hold a name or a text, and only the message can tell which."""
    read, text = node.evaluate, node.name
    return node._replace(evaluate=lambda message: text if (value := read(message)) is None else value, operator="TEXT")


def _compare_with_literals(
    node: SelectorNode, literals: Sequence[SelectorNode], test: Callable[[SelectorNode], SelectorNode]
) -> SelectorNode:
    """Builds a test of the node against literals. An address matches as it is, or as JMS spells it: queue://Q."""
    texts = [other.literal for other in literals if other.kind == "text"]
    if node.name and node.kind == "number" and any(operators.as_number(text) is None for text in texts):
        raise fault("a difference is compared with text (a name with a hyphen goes in double quotes)", node.at)
    if node.name not in names.ADDRESSES or not any(map(_JMS_ADDRESS.search, texts)):
        return test(node)
    read = node.evaluate
    return junction("OR", [test(node), test(node._replace(evaluate=lambda message: names.jms_address(read(message))))])


def _equality(left: SelectorNode, right: SelectorNode) -> SelectorNode:
    if left.kind == right.kind == "name":
        if right.is_quoted:
            right = _name_or_text(right)
        elif left.is_quoted and left.name.isidentifier():
            left = _name_or_text(left)
    node, other = (right, left) if left.kind == "text" else (left, right)
    return _compare_with_literals(node, [other], lambda side: binary("=", operators.equal, "condition", side, other))


def _comparison(symbol: str, left: SelectorNode, right: SelectorNode) -> SelectorNode:
    if right.is_quoted and left.kind == "name":
        if right.name.isidentifier():
            raise fault(f"{_QUOTES}, which needs none here", right.at)
        if symbol in operators.ORDERS and not re.match(r"[^\W\d]", right.name):  # a date or a number
            raise fault(_QUOTES, right.at)
    if symbol not in operators.ORDERS:
        return negated(symbol != "=", _equality(left, right))
    for node in (left, right):
        if node.kind == "condition":
            raise fault("expected a number or text", node.at)
    return binary(symbol, operators.order(symbol), "condition", left, right)


def _calculation(symbol: str, left: SelectorNode, right: SelectorNode) -> SelectorNode:
    for node in (left, right):
        if node.kind not in ("number", "name"):
            raise fault("expected a number", node.at)
    return binary(symbol, operators.arithmetic(symbol), "number", left, right)


def _name_or_difference(name: str, difference: SelectorNode) -> SelectorNode:
    """`x-retries` is the parameter of that name if the message has one, and otherwise a subtraction, as in JMS."""
    read, subtract = names.reader(name), difference.evaluate

    def evaluate(message: Message) -> Any:
        return subtract(message) if (value := read(message)) is None else value

    return difference._replace(evaluate=evaluate, name=name)


class _Compiler:
    """One method for each rule of the grammar; the parser calls it with the rule's compiled parts."""

    def any_of(self, parts: list[Any]) -> SelectorNode:
        return junction("OR", parts)

    def all_of(self, parts: list[Any]) -> SelectorNode:
        return junction("AND", parts)

    def negate(self, parts: list[Any]) -> SelectorNode:
        return negated(*parts)

    def compare(self, parts: list[Any]) -> SelectorNode:
        left, symbol, right = parts
        return _comparison(symbol.value, left, right)

    def between(self, parts: list[Any]) -> SelectorNode:
        node, negation, low, high = parts
        return negated(negation, junction("AND", [_comparison(">=", node, low), _comparison("<=", node, high)]))

    def among(self, parts: list[Any]) -> SelectorNode:
        node, negation, *choices = parts
        for choice in choices:
            if choice.kind == "condition" or choice.literal is None:
                raise fault("expected 'text' or a number", choice.at)
        contains = operators.membership([choice.literal for choice in choices])
        return negated(
            negation, _compare_with_literals(node, choices, lambda side: predicate("IN", contains, side, *choices))
        )

    def like(self, parts: list[Any]) -> SelectorNode:
        node, negation, token, escape = parts
        if escape and len(_unquote(escape)) != 1:
            raise fault("expected one character", escape.start_pos)
        pattern = self.text([token])
        try:
            matches = operators.like(pattern.literal, escape and _unquote(escape))
        except ValueError as error:
            raise fault(str(error), pattern.at) from None

        def holds(value: Any) -> bool:
            return bool(matches(str(value) if node.kind == "number" else values.to_text(value)[0]))

        return negated(negation, _compare_with_literals(node, [pattern], lambda side: predicate("LIKE", holds, side)))

    def is_null(self, parts: list[Any]) -> SelectorNode:
        node, negation = parts
        if node.name in names.JMS_DEFAULTS and not negation:
            default, field = names.JMS_DEFAULTS[node.name], names.JMS_FIELDS[node.name]
            raise fault(f"{node.name} is never NULL but {default} when unset (write {field} IS NULL)", node.at)
        read = names.body_reader(as_text=False) if node.name == "body" and not node.is_quoted else node.evaluate
        return negated(negation, operation_node("IS NULL", lambda message: read(message) is None, "condition", node))

    def calculate(self, parts: list[Any]) -> SelectorNode:
        left, symbol, right = parts
        result = _calculation(symbol.value, left, right)
        is_unspaced = left.at + len(left.name) == symbol.start_pos == right.at - 1
        if symbol == "-" and left.name and right.name and is_unspaced:
            return _name_or_difference(f"{left.name}-{right.name}", result)
        return result

    def sign(self, parts: list[Any]) -> SelectorNode:
        symbol, node = parts
        if node.kind == "number" and node.literal is not None:
            return literal(node.literal.copy_negate() if symbol == "-" else node.literal, "number", symbol.start_pos)
        return _calculation(symbol.value, literal(0, "number", symbol.start_pos), node)

    def number(self, parts: list[Any]) -> SelectorNode:
        """JMS takes its numbers from Java, where 0x10 is sixteen and 010 is eight."""
        text, at = parts[0].lower().removesuffix("l"), parts[0].start_pos
        if text.startswith("0x"):
            return literal(Decimal(int(text, 16)), "number", at)
        if not re.fullmatch(r"0[0-9]+", text):
            return literal(Decimal(text.rstrip("fd")), "number", at)
        if re.search("[89]", text):
            raise fault(f"{text:.40} starts with 0, so it must be octal (leave the 0 out, or write '{text:.40}')", at)
        return literal(Decimal(int(text, 8)), "number", at)

    def text(self, parts: list[Any]) -> SelectorNode:
        text, at = _unquote(parts[0]), parts[0].start_pos
        if hole := message_hole(text):
            raise fault(f"{hole} is not filled in inside a filter", at)
        return literal(text, "text", at)

    def boolean(self, parts: list[Any]) -> SelectorNode:
        return literal(parts[0].type == "TRUE", "condition", parts[0].start_pos)

    def name(self, parts: list[Any]) -> SelectorNode:
        (token,) = parts
        is_quoted = token.type == "QUOTED"
        name = _unquote(token) if is_quoted else token.value
        if problem := names.problem_with(name, is_quoted=is_quoted):
            raise fault(problem, token.start_pos)
        read = names.body_reader(as_text=True) if name == "body" and not is_quoted else names.reader(name)
        return SelectorNode(read, "name", token.start_pos, name=name, is_quoted=is_quoted)
