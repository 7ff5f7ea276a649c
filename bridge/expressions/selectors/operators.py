"""The comparisons, arithmetic and patterns of filters, on values that are not NULL."""

import operator
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

from bridge.expressions.numbers import MAX_EXPONENT, NUMBER

Number = int | Decimal | Fraction

ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_TRUTHS = {"true": True, "false": False}
_ARITHMETIC: dict[str, Callable[[Fraction, Fraction], Fraction]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": lambda a, b: a - b * int(a / b),  # as in Java, the remainder has the sign of the left side
}


def as_number(value: Any) -> Number | None:
    if type(value) is str:
        return Decimal(value) if NUMBER.fullmatch(value) else None
    return value if type(value) is int or isinstance(value, Decimal | Fraction) else None


def _needs_number(value: Any) -> Number:
    number = as_number(value)
    if number is None:
        raise ValueError(f"{value!r:.40} is not a number")
    return number


def as_truth(value: Any) -> bool | None:
    return value if type(value) is bool else _TRUTHS.get(value.lower()) if type(value) is str else None


def needs_truth(value: Any) -> bool:
    truth = as_truth(value)
    if truth is None:
        raise ValueError(f"{value!r:.40} is neither true nor false")
    return truth


def equal(left: Any, right: Any) -> bool:
    if type(left) is type(right):
        return bool(left == right)
    if type(left) is bool or type(right) is bool:
        return as_truth(left) is as_truth(right)
    number = as_number(left)
    return number is not None and number == as_number(right)


def order(symbol: str) -> Callable[[Any, Any], bool]:
    holds = ORDERS[symbol]

    def compare(left: Any, right: Any) -> bool:
        if type(left) is str and type(right) is str and not (NUMBER.fullmatch(left) and NUMBER.fullmatch(right)):
            return bool(holds(left, right))
        return bool(holds(_needs_number(left), _needs_number(right)))

    return compare


def arithmetic(symbol: str) -> Callable[[Any, Any], Fraction]:
    """In fractions, so that nothing is rounded: 1 / 3 * 3 is 1."""
    operation = _ARITHMETIC[symbol]
    return lambda left, right: operation(_fraction(left), _fraction(right))


def _fraction(value: Any) -> Fraction:
    number = _needs_number(value)
    if isinstance(number, Decimal) and max(abs(number.adjusted()), len(str(number))) > MAX_EXPONENT:
        raise OverflowError  # as a fraction, 1e999999999 would fill the memory
    return Fraction(number)


def membership(choices: list[Any]) -> Callable[[Any], bool]:
    """The test for IN. It agrees with `equal`, in a time that does not grow with the list."""
    texts = {choice for choice in choices if type(choice) is str}
    numbers = set(choices) - texts
    all_numbers = numbers | {as_number(text) for text in texts} - {None}
    truths = {as_truth(text) for text in texts}

    def contains(value: Any) -> bool:
        if type(value) is str:
            return value in texts or (bool(numbers) and as_number(value) in numbers)
        return value in truths if type(value) is bool else as_number(value) in all_numbers

    return contains


def like(pattern: str, escape: str | None) -> Callable[[str], Any]:
    """The test for LIKE. Each stretch between two % takes its first match and keeps it, so nothing backtracks.

    As on ActiveMQ, the escape character escapes only %, _ and itself, and has its usual meaning anywhere else.
    """
    stretches, at = [""], 0
    while at < len(pattern):
        character, following = pattern[at], pattern[at + 1 : at + 2]
        if character == escape and following in ("%", "_", escape):
            stretches[-1] += re.escape(following)
            at += 1
        elif character == "%":
            stretches.append("")
        elif character == "_":
            stretches[-1] += "."
        elif character == escape and not following:
            raise ValueError("the pattern ends with its escape character")
        else:
            stretches[-1] += re.escape(character)
        at += 1
    first, *rest = stretches
    middle = "".join(f"(?>.*?{stretch})" for stretch in rest[:-1])
    return re.compile(first + middle + (f".*{rest[-1]}" if rest else ""), re.S).fullmatch
