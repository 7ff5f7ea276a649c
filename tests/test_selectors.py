"""Filters beside a JMS broker's selectors, and the filters that `check` refuses since they would discard everything."""

import json
from decimal import Decimal
from enum import StrEnum

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bridge import Message, Origin, Reject
from bridge.expressions import Expression, Template, write_json
from bridge.expressions.selectors import Filter
from bridge.message import to_json
from tests.test_filters import truth

Tier = StrEnum("Tier", ["gold"])
LONG = "1" + "0" * 150
MESSAGE = Message(
    "order 7",
    {"n": 8, "s": "50%", "u": "a_b", "path": "a\\b", "big": int(LONG), "x-tries": 3, "tier": Tier.gold, "to": "a-b"},
    type="order.created",
    reply_to="/temp-queue/R",
    content_type="text/plain",
    origin=Origin("IN", "ID:1", "/queue/Q"),
)
HOLDING = [
    "JMSExpiration = 0 AND JMSTimestamp = 0 AND JMSXGroupSeq = 0 AND JMSXDeliveryCount = 1",
    "JMSPriority <= 4 AND JMSPriority = AMQPriority AND JMSPriority IS NOT NULL AND priority IS NULL",
    "JMSDestination = 'queue://Q' AND 'queue://Q' = JMSDestination AND JMSDestination = '/queue/Q'",
    "JMSDestination IN ('queue://Q', 'x') AND JMSDestination LIKE 'queue://%' AND JMSDestination <> 'topic://Q'",
    "NOT JMSDestination <> 'queue://Q' AND JMSReplyTo = 'temp-queue://R'",
    "n = 010 AND n = 010L AND -n = -010 AND n = 0X8l AND n = 08.0 AND n + 23 = 0x1F AND n = 8f AND 0 = 00",
    "s LIKE '50%%' ESCAPE '%' AND s LIKE '5%' ESCAPE '%' AND s LIKE '%0%%' ESCAPE '%' AND s NOT LIKE '5%%' ESCAPE '%'",
    "u LIKE 'a__b' ESCAPE '_' AND u LIKE '_%b' ESCAPE '!' AND s LIKE '5_0%' ESCAPE '_' OR u LIKE 'a___' ESCAPE '_'",
    r"path LIKE 'a\b' ESCAPE '\' AND path LIKE 'a\\b' ESCAPE '\' AND s LIKE '_0_%' ESCAPE '_'",
    "n % 3 = 2 AND -n % 3 = -2 AND n / 3 * 3 = n AND n--1 = 9",
    f"big + 1 > big AND big * big - 1 < {LONG}{LONG[1:]} AND -big - 1 < -big",
    "n = 8 -- eight\nAND /* and\nso */ s = '50%' -- the end",
    "body IS NOT NULL AND body LIKE 'order %' AND \"body\" IS NULL AND hops = 0 AND is_text",
    'type = "order.created" AND type <> "order.paid" AND "gold" = tier AND n <> "x-tries" AND "to" = "a-b"',
    "x-tries = 3 AND n-n = 0 AND \"content-type\" = 'text/plain' AND tier = 'gold'",
]


@pytest.mark.parametrize("text", HOLDING)
def test_selectors_that_hold(text):
    assert truth(text, MESSAGE) is True
    Filter(text).refuse_if_never_true()


def test_a_parameter_named_body_still_wins_and_a_tombstone_is_null():
    assert truth("body = 1", Message(b"x", {"body": 1}))
    assert truth("body IS NULL", Message(None))
    assert truth("body IS NOT NULL", Message(b"\xff"))


def test_rules_and_subscriptions_discard_nothing_that_a_broker_would_pass(site):
    selector = "JMSExpiration = 0 AND JMSPriority <= 4 AND JMSDestination = 'queue://IN' AND n = 010"
    site.configure(f"""
        [queues.IN]
        [topics.T]
        subscriptions.S = {{ filter = "{selector} AND s LIKE '5%' ESCAPE '%' AND body IS NOT NULL" }}
        [rules.r]
        from = "IN"
        to = "T"
        steps = [{{ drop_unless = "body IS NOT NULL" }}, {{ drop_unless = "{selector}" }}]
    """)
    site.post("IN", [Message(body, {"n": 8, "s": "50"}) for body in (b"\xff", None, b"")])
    site.drain()
    assert [message.body for message in site.peek("S")] == [b"\xff", b""]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("BODY IS NOT NULL", "write body"),
        ("parameters.n = 1", "without parameters. in front"),
        ('"body.id" = 1', "cannot see the body"),
        ("JMSCorrelationId = 'a'", "write JMSCorrelationID"),
        ("JMSExpires > 0", "write JMSExpiration"),
        ("JMSExpiration IS NULL OR JMSExpiration > 5", "write expires_at IS NULL"),
        ("JMSActiveMQBrokerInTime > 0", "does not keep"),
        ("x-region = 'EU'", "hyphen goes in double quotes"),
        ('day > "2026-01-01"', "single quotes"),
        ("n = 08", "must be octal"),
        ("a = '{body.a}'", "not filled in"),
        ("a IN ('1e99999999999999999999')", "out of range"),
        *(
            (text, "no message can match")
            for text in (
                "'kind' = 'VIP'",
                "'amount' > 100",
                "kind = 'a' AND n > 1 AND kind = 'b'",
                "n BETWEEN 10 AND 1",
                "n > 5 AND (n < 5 AND m = 1)",
                "a IS NULL AND a <> 'x'",
                "a IN ('x', 'y') AND a NOT IN ('y', 'x') OR b AND NOT b",
            )
        ),
    ],
)
def test_a_filter_that_can_only_be_a_mistake_is_refused(text, fault):
    with pytest.raises(ValueError, match=fault):
        Filter(text).refuse_if_never_true()


LITERALS = st.sampled_from(["1", "2", "1.5", "'1'", "'01'", "'a'", "'true'", "TRUE"])
TESTS = st.builds("a {} {}".format, st.sampled_from(["=", "<>"]), LITERALS) | st.sampled_from(
    ["a < 2", "a > 1", "a >= 2", "a > 'A'", "a IS NULL", "a", "a IN (1, 'a')", "a LIKE '%1'", "b = 1", "a + 1 = 2"]
)
FILTERS = st.recursive(
    TESTS,
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from(["AND", "OR", "AND NOT"]), inner),
    max_leaves=4,
)


@settings(max_examples=200)
@given(FILTERS)
def test_a_filter_that_some_message_matches_is_never_refused(text):
    compiled = Filter(text)

    def matches(value):
        try:
            return compiled.matches(Message(parameters={"a": value, "b": 1}))
        except Reject:
            return False

    if any(
        map(matches, [None, True, False, 0, 1, 2, 3, 1.2, 1.5, 1.7, "1", "01", "001", "a", "b", "true", "TRUE", []])
    ):
        compiled.refuse_if_never_true()


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("`0.12345678901234567890123`", "0.12345678901234567890123"),
        ("[`19.90`, `{\"a\": [1e400]}`, '`1.10`', `7`, `true`]", '[19.90,{"a":[1e400]},"`1.10`",7,true]'),
        ("body[?@ == `1.00000000000000000001`]", "[1.00000000000000000001]"),
        ("sum(body)", f"{LONG[:-1]}1.00000000000000000001"),
        ("abs(sum(body))", f"{LONG[:-1]}1.00000000000000000001"),
        ("avg(body)", f"5{LONG[2:]}.500000000000000000005"),
        ("avg(`[1, 1, 2]`)", "1." + "3" * 27),
        ("parameters.huge", "1E+400"),
    ],
    ids=range(8),
)
def test_expressions_round_no_number(text, written):
    message = Message(f"[{LONG}, 1.00000000000000000001]", {"huge": Decimal("1e400")})
    assert write_json(Expression(text).value(message)).decode() == written


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


AWKWARD = [nested(5000), 10**5000, "1e999999999", "9" * 5000, float("nan"), Decimal("sNaN"), ["\ud800"], {1: b"\xff"}]


@pytest.mark.parametrize("value", AWKWARD, ids=range(len(AWKWARD)))
def test_no_content_raises_past_its_message(value):
    message = Message("[" * 300 + "]" * 300, {"a": value, "b": nested(5000) if type(value) is list else 1})
    filters = ("a = b", "a > 1", "a + 1 > 0", "a LIKE '%x'", "a IN (1)", "a")
    holes = (
        "parameters.a",
        "abs(body)",
        "to_string(parameters)",
        "ceil(to_number(parameters.a))",
        "sum([parameters.a])",
    )
    for run in (*(Filter(text).matches for text in filters), *(Template(f"{{{text}}}").render for text in holes)):
        try:
            assert isinstance(run(message), bool | str)
        except Reject as error:
            assert len(str(error)) < 500


def test_awkward_bodies_become_dead_letters_and_hold_up_nothing(site):
    site.configure("""
        [queues.IN]
        [queues.OUT]
        [rules.r]
        from = "IN"
        to = "OUT"
        mode = "keyed"
        group_by = "body.key"
        steps = [{ set = { key = "{body.key}" } }, { drop_unless = "key + 1 > 0" }, { map = "{n: ceil(body.key)}" }]
    """)
    keys = ["[" * depth + "]" * depth for depth in (600, 900, 5000)] + ["9" * 5000, "1e99999", '"\\ud800"', '"1e99999"']
    messages = [Message(f'{{"key": {key}}}') for key in (*keys, "1.5")]
    samples = "".join(json.dumps(to_json(message)) + "\n" for message in messages)
    tried = site.cli("try", "r", "--jsonl", "-", "--json", stdin=samples, status=1).stdout.splitlines()
    assert [json.loads(line)["outcome"] for line in tried] == ["dead"] * len(keys) + ["delivered"]
    site.post("IN", messages)
    site.drain(status=None)
    assert [message.json() for message in site.peek("OUT")] == [{"n": 2}]
    assert len(site.json("dead", "list")) == len(keys)
