from datetime import UTC, datetime

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bridge import Failure, Message, Origin
from bridge.common.values import dumps
from bridge.tasks.http_headers import from_headers, to_headers

texts = st.text(st.characters(), max_size=6) | st.sampled_from(["a", "A", "a_b", "a-b", " a", "$bytes", "1", "true"])
times = st.datetimes(timezones=st.just(UTC))
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts | st.binary(max_size=4) | times
anything = scalars | st.decimals(allow_nan=False) | st.lists(scalars, max_size=2)
messages = st.builds(
    Message,
    body=st.none() | st.binary(max_size=4),
    parameters=st.dictionaries(texts, anything, max_size=5),
    extras=st.dictionaries(texts, scalars, max_size=1),
    **dict.fromkeys(("id", "correlation_id", "group", "content_type", "content_encoding"), st.none() | texts),
    priority=st.none() | st.integers(-(2**63), 2**63 - 1),
    timestamp=st.none() | times,
    is_text=st.booleans(),
    hops=st.integers(0, 9),
    origin=st.none() | st.builds(Origin, st.text(max_size=4), st.none() | st.text(max_size=4)),
    failure=st.none() | st.builds(Failure, st.just("r"), st.text(max_size=4), st.just(1), times),
)


@settings(max_examples=200, derandomize=True)
@given(messages)
@example(Message(parameters={"long": " @ " * 5000, **{f"p{n}": "x" for n in range(200)}}))
def test_a_message_survives_the_hop(message):
    headers = to_headers(message)
    assert len(headers) < 90 and len({name.lower() for name in headers}) == len(headers)
    assert all(text.isascii() and text.isprintable() and len(text) <= 4000 for text in headers.values())
    arrived = from_headers([(name.lower(), text.strip()) for name, text in headers.items()], message.body or b"")
    assert arrived == message
    assert all(
        dumps(arrived.parameters[name]) == dumps(value) for name, value in message.parameters.items()
    )  # 1 == True


def test_any_receiver_can_read_the_plain_headers():
    headers = to_headers(Message("x", {"unEntier": 1999, "city": "Paris"}, group="g", origin=Origin("AMQ", "ID:1")))
    assert (headers["Bridge-Param-unEntier"], headers["Bridge-Param-city"]) == ("1999", "Paris")
    assert (headers["Bridge-Group"], headers["Bridge-Original-Unique-Id"]) == ("g", "ID:1")
    assert headers["Bridge-Parameters"] == '{"unEntier":1999}'


def test_what_curl_sends():
    headers = {
        **{"Authorization": "Bearer secret", "Cookie": "a=b", "X-Other": "1", "Content-Type": "application/json"},
        **{"Bridge-Param-client_type": "VIP", "bridge-param-city": "Liège".encode().decode("latin-1")},
        **{"Bridge-Parameters": '{"unEntier": 1999}', "Bridge-Priority": "9", "Bridge-Attempt": "5"},
        "Bridge-Expires-At": "2026-01-31T12:00:00Z",
    }
    assert from_headers(headers, b"{}") == Message(
        "{}",
        {"client_type": "VIP", "city": "Liège", "unEntier": 1999},
        content_type="application/json",
        priority=9,
        expires_at=datetime(2026, 1, 31, 12, tzinfo=UTC),
    )
    assert not from_headers({"Content-Type": "text/plain"}, b"\xff").is_text


@pytest.mark.parametrize(
    ("headers", "fault"),
    [
        ([("Bridge-Priority", "high")], "Bridge-Priority must be a whole number"),
        ([("Bridge-Timestamp", "2026-01-31T12:00:00")], "Bridge-Timestamp must be a time"),
        ([("Bridge-Parameters", "{")], "not JSON"),
        ([("Bridge-Parameters", "[" * 100_000)], "not JSON"),
        ([("Bridge-Parameters", "[]")], "JSON object"),
        ([("Bridge-Parameters", '{"$bytes": "AA=="}')], "JSON object"),
        ([("Bridge-Parameters", '{"a": %s}' % ("[" * 40 + "]" * 40))], "nested"),
        ([("Bridge-Meta", '{"attempt": 9}')], "cannot set 'attempt'"),
        ([("Bridge-Meta", '{"body": null}')], "cannot set 'body'"),
        ([("Bridge-Meta", '{"origin": 1}')], "origin"),
        ([("Bridge-Parm-a", "1")], "unknown header Bridge-Parm-a"),
        ([("Bridge-Param-a", "1"), ("Bridge-Param-A", "2")], "given twice"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_headers(headers, fault):
    with pytest.raises(ValueError, match=fault):
        from_headers(headers, b"x")
