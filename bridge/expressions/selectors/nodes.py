"""The compiled parts of a filter, and how they combine under SQL's logic of true, false and unknown."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from bridge.expressions.selectors.names import Evaluate
from bridge.expressions.selectors.operators import needs_truth
from bridge.message import Message

MAX_DEPTH = 100

Kind = Literal["condition", "number", "text", "name"]  # a name has whichever type the message gives it


class SelectorNode(NamedTuple):
    evaluate: Evaluate
    kind: Kind
    at: int  # where it starts in the filter's text
    depth: int = 0
    operator: str = ""
    operands: tuple["SelectorNode", ...] = ()
    literal: Any = None
    name: str = ""
    is_quoted: bool = False


def fault(problem: str, at: int) -> ValueError:
    return ValueError(f"{problem} at column {at + 1}")


def literal(value: Any, kind: Kind, at: int) -> SelectorNode:
    return SelectorNode(lambda message: value, kind, at, literal=value)


def operation_node(symbol: str, evaluate: Evaluate, kind: Kind, *operands: SelectorNode) -> SelectorNode:
    """A node above its operands. Raises ValueError if that nests the filter too deeply."""
    depth = 1 + max(operand.depth for operand in operands)
    if depth > MAX_DEPTH:
        raise fault(f"nested deeper than {MAX_DEPTH} levels", operands[-1].at)
    return SelectorNode(evaluate, kind, operands[0].at, depth, symbol, operands)


def binary(
    symbol: str, operation: Callable[[Any, Any], Any], kind: Kind, left: SelectorNode, right: SelectorNode
) -> SelectorNode:
    first, second = left.evaluate, right.evaluate

    def evaluate(message: Message) -> Any:
        a, b = first(message), second(message)
        return None if a is None or b is None else operation(a, b)

    return operation_node(symbol, evaluate, kind, left, right)


def predicate(
    symbol: str, holds: Callable[[Any], bool], operand: SelectorNode, *literals: SelectorNode
) -> SelectorNode:
    """A test of one value, which is unknown if that value is NULL. `literals` are those that `holds` compares with."""
    inner = operand.evaluate

    def evaluate(message: Message) -> bool | None:
        return None if (value := inner(message)) is None else holds(value)

    return operation_node(symbol, evaluate, "condition", operand, *literals)


def condition(node: SelectorNode) -> SelectorNode:
    if node.kind not in ("condition", "name"):
        raise fault("expected a condition", node.at)
    return node if node.kind == "condition" else predicate("IS TRUE", needs_truth, node)


def negated(negation: object, node: SelectorNode) -> SelectorNode:
    return predicate("NOT", operator.not_, condition(node)) if negation else node


def junction(symbol: Literal["AND", "OR"], nodes: Sequence[SelectorNode]) -> SelectorNode:
    conditions = [condition(node) for node in nodes]
    tests, decisive = [node.evaluate for node in conditions], symbol == "OR"

    def evaluate(message: Message) -> bool | None:
        result: bool | None = not decisive
        for test in tests:
            truth = test(message)
            if truth is None:
                result = None
            elif bool(truth) is decisive:
                return decisive
        return result

    return operation_node(symbol, evaluate, "condition", *conditions)
