import operator
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bridge import Message, Origin, Reject
from bridge.expressions.selectors import Filter

MESSAGE = Message(
    b"\xff",
    {
        **{"amount": "1999", "n": 7, "rate": 0.1, "price": Decimal("19.90"), "zip": "007", "vip": "TRUE", "ok": True},
        **{"name": "O'Hara_1", "a-b": "x", "raw": b"abc", "none": None, "list": [1], "type": "mine", "index": 1},
        **{"é": "ü", "day": "2026-03-01"},
    },
    id="m1",
    type="order",
    priority=4,
    timestamp=datetime(1970, 1, 1, 0, 0, 2, tzinfo=UTC),
    origin=Origin("AMQ", "ID:1"),
)


def truth(text, message=MESSAGE):
    return True if Filter(text).matches(message) else False if Filter(f"NOT ({text})").matches(message) else None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("amount > 100 and amount = 1999.0 AnD n = '7' AND amount > zip", True),
        ("zip = '7'", False),
        ("zip = 7 AND zip IN (7, -1) AND n IN ('7') AND n NOT IN (8)", True),
        (
            "rate * 3 = 0.3 AND price = 19.9 AND n / 2 = 3.5 AND -n + 1 * 2 = -5 AND n = 0x7 AND n = 7L AND n < 1e1",
            True,
        ),
        ("vip AND vip = TRUE AND ok = 'true' AND NOT ok = 1", True),
        ("name = 'O''Hara_1' AND \"a-b\" = 'x' AND raw = 'abc' AND é = 'ü' AND index = 1", True),
        (r"name LIKE 'O_H%\_1' ESCAPE '\' AND name NOT LIKE 'O.%' AND n LIKE '7'", True),
        ("n BETWEEN 7 AND 8 AND n NOT BETWEEN 1 AND 6 AND day >= '2026-01-01'", True),
        ("none IS NULL AND missing is null AND list IS NOT NULL AND body IS NOT NULL", True),
        ("name = 1 OR list = 1", False),
        ("name <> 1 AND name != 'x'", True),
        ("missing = 1", None),
        ("missing <> 1 OR missing IN ('a') OR missing LIKE '%' OR missing + 1 > 0 OR missing", None),
        ("missing = 1 OR n = 7", True),
        ("missing = 1 AND n = 8", False),
        ("type = 'mine' AND JMSType = 'order' AND id = 'm1' AND JMSPriority = priority AND JMSTimestamp = 2000", True),
        ("OriginalQueueName = 'AMQ' AND OriginalUniqueID = 'ID:1'", True),
        ("n = 7 OR n = 8 AND n = 9", True),
    ],
)
def test_truth(text, expected):
    assert truth(text) is expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name > 100", "is not a number"),
        ("list + 1 = 2", "is not a number"),
        ("n / (n - 7) > 1", "division by zero"),
        ("name", "neither true nor false"),
    ],
)
def test_a_filter_that_makes_no_sense_for_a_message_rejects_it(text, cause):
    with pytest.raises(Reject, match=cause):
        Filter(text).matches(MESSAGE)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("", "end at column 1"),
        ("a = ", "end at column 5"),
        ("a == 1", "column 4; equality"),
        ("a = 'x", "column 5; the text is not closed"),
        ("a = null", "column 5; write IS NULL"),
        ("body.id = 1", "column 5; a filter cannot see the body"),
        ("a = 1 b", "'b' at column 7"),
        ("a = 1 AND b + 1", "expected a condition at column 11"),
        ("a + 'x' = 1", "expected a number at column 5"),
        ('a IN ("x")', "column 7"),
        ("a LIKE 'x!' ESCAPE '!'", "escape character at column 8"),
        ("a LIKE 'x' ESCAPE ''", "one character at column 19"),
        ("JMSDeliveryMode = 'PERSISTENT'", "does not keep"),
        ("__import__('os')", "column 11"),
        ("NOT " * 5000 + "a", "nested deeper"),
        ("a" + " + 1" * 5000 + " > 0", "nested deeper"),
        ("a" * 100_001, "the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_syntax(text, fault):
    with pytest.raises(ValueError, match=fault):
        Filter(text)


def test_long_lists_and_patterns_that_would_backtrack():
    assert Filter(" OR ".join(f"n = {n}" for n in range(2000, 0, -1))).matches(MESSAGE)
    assert not Filter(f"a LIKE '{'%a' * 50}%b'").matches(Message(parameters={"a": "a" * 100_000}))


def like(pattern, text):
    if not pattern:
        return not text
    if pattern[0] == "%":
        return any(like(pattern[1:], text[skip:]) for skip in range(len(text) + 1))
    return bool(text) and pattern[0] in ("_", text[0]) and like(pattern[1:], text[1:])


@settings(max_examples=300)
@given(st.text("ab.%_", max_size=6), st.text("ab.\n", max_size=6))
def test_like_agrees_with_a_reference(pattern, text):
    assert truth(f"a LIKE '{pattern}'", Message(parameters={"a": text})) is like(pattern, text)


# The reference: pairs of (text, function of the parameters), with truth as 0, 1/2 and 1.
UNKNOWN = Fraction(1, 2)
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
COMPARISONS = {"=": operator.eq, "<>": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt}


def combine(table, null):
    def build(left, symbol, right):
        def evaluate(row):
            a, b = left[1](row), right[1](row)
            return null if a is None or b is None else table[symbol](a, b)

        return f"({left[0]} {symbol} {right[0]})", evaluate

    return lambda operands: st.builds(build, operands, st.sampled_from(list(table)), operands)


numbers = st.recursive(
    st.integers(-3, 3).map(lambda n: (str(n), lambda row: n))
    | st.sampled_from("abc").map(lambda name: (name, lambda row: Fraction(row[name]) if name in row else None)),
    combine(OPERATORS, None),
    max_leaves=3,
)
conditions = st.recursive(
    combine(COMPARISONS, UNKNOWN)(numbers)
    | numbers.map(lambda n: (f"{n[0]} IS NULL", lambda row: n[1](row) is None))
    | numbers.map(lambda n: (f"{n[0]} IN (1, 'x')", lambda row: UNKNOWN if n[1](row) is None else n[1](row) == 1)),
    lambda inner: (
        combine({"AND": min, "or": max}, None)(inner)
        | inner.map(lambda c: (f"(NOT {c[0]})", lambda row: 1 - c[1](row)))
    ),
    max_leaves=4,
)


@settings(max_examples=200)
@given(conditions, st.dictionaries(st.sampled_from("abc"), st.integers(-3, 3) | st.sampled_from([0.5, Decimal("1.0")])))
def test_conditions_agree_with_a_reference(condition, row):
    text, evaluate = condition
    assert truth(text, Message(parameters=row)) is {0: False, UNKNOWN: None, 1: True}[evaluate(row)]


@given(st.integers() | st.decimals(allow_nan=False, allow_infinity=False), st.sampled_from(list(COMPARISONS)))
def test_a_number_shown_as_text_compares_as_the_number(number, symbol):
    assert truth(f"a {symbol} 100", Message(parameters={"a": str(number)})) is COMPARISONS[symbol](number, 100)
