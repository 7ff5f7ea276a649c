"""Finds filters that no message can match, such as `kind = 'a' AND kind = 'b'`.

A condition that only compares one name with literals changes its result only at those literals. So it is tried with
each literal, a value between each two, and a few others. Anything more involved is assumed to be able to match.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import pairwise
from typing import Any

from bridge.expressions.numbers import EXACT
from bridge.expressions.selectors.names import ADDRESSES, JMS_FIELDS
from bridge.expressions.selectors.nodes import SelectorNode
from bridge.expressions.selectors.operators import ORDERS, as_number
from bridge.message import Message

MAX_LITERALS = 200  # the work grows with their square
_SIMPLE = {"", "AND", "OR", "NOT", "=", "IN", "IS NULL", "IS TRUE", *ORDERS}


def is_never_true(node: SelectorNode) -> bool:
    if node.operator == "OR":
        return all(map(is_never_true, node.operands))
    by_name: dict[str, list[SelectorNode]] = {}
    for part in _conjuncts(node):
        if (name := _only_name(part)) is not None:
            by_name.setdefault(name, []).append(part)
        elif part.operator == "OR" and is_never_true(part):
            return True
    return not all(_can_hold(name, parts) for name, parts in by_name.items())


def _conjuncts(node: SelectorNode) -> list[SelectorNode]:
    return [part for operand in node.operands for part in _conjuncts(operand)] if node.operator == "AND" else [node]


def _walk(node: SelectorNode) -> Iterator[SelectorNode]:
    yield node
    for operand in node.operands:
        yield from _walk(operand)


def _only_name(condition: SelectorNode) -> str | None:
    """The one name that the condition compares with literals, "" if it has no name, or None if it does more."""
    nodes = list(_walk(condition))
    names = {node.name for node in nodes if node.kind == "name"}
    if not names:
        return ""
    orders_text = any(node.operator in ORDERS and "text" in (side.kind for side in node.operands) for node in nodes)
    if len(names) > 1 or orders_text or any(node.operator not in _SIMPLE for node in nodes):
        return None
    name = names.pop()
    # A trial sets a parameter of that name, and for these names the filter would read something else.
    return None if name in ("", "body", *ADDRESSES) or JMS_FIELDS.get(name) == "attempt" else name


def _can_hold(name: str, conditions: Sequence[SelectorNode]) -> bool:
    literals = [node.literal for part in conditions for node in _walk(part) if node.kind in ("text", "number")]
    if len(literals) > MAX_LITERALS:
        return True
    try:
        trials = _trial_values(literals)
    except ArithmeticError:
        return True
    for value in trials:
        message = Message(parameters={name: value})
        with suppress(ValueError, ArithmeticError):
            if all(part.evaluate(message) is True for part in conditions):
                return True
    return False


def _trial_values(literals: list[Any]) -> list[Any]:
    numbers = sorted({Decimal(0), *(number for number in map(as_number, literals) if isinstance(number, Decimal))})
    bounds = [EXACT.subtract(numbers[0], 2), *numbers, EXACT.add(numbers[-1], 2)]
    between = [EXACT.divide(EXACT.add(low, high), 2) for low, high in pairwise(bounds)]
    # The text "7.0e0" equals the number 7 but not the text '7'; "tRuE" does likewise for TRUE and 'true'.
    respelt = [f"{number:f}e00" for number in numbers]
    return [None, True, False, "tRuE", "fAlSe", "\0", *literals, *numbers, *between, *respelt]
