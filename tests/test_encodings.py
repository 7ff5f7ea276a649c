"""Our own formats give back what they were given."""

import json
import math
from datetime import UTC, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge import Failure, Message, Origin
from bridge.common import values
from bridge.common.display import json_line
from bridge.contracts import Delivery
from bridge.message import from_json, to_json
from bridge.store import rows
from bridge.transports.kit import envelope

texts = st.text(st.characters(), max_size=8) | st.sampled_from(["$bytes", "$map", "\0", '"$', "k" * 300, "\udcff"])
times = st.datetimes(timezones=st.sampled_from([UTC, timezone(timedelta(hours=-5))]))
scalars = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), texts, st.binary(max_size=8),
    st.decimals(allow_nan=False), times, st.datetimes(),
)  # fmt: skip
anything = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3))
tables = st.dictionaries(texts, anything, max_size=3)
messages = st.builds(
    Message,
    body=st.none() | st.binary(max_size=20),
    parameters=tables,
    extras=st.just({}) | tables,
    is_text=st.booleans(),
    hops=st.integers(0, 64),
    origin=st.none() | st.builds(Origin, texts, st.none() | texts, st.none() | texts),
    failure=st.none() | st.builds(Failure, texts, texts, st.integers(0, 9), times),
    **dict.fromkeys(("id", "correlation_id", "reply_to", "type", "content_type", "group"), st.none() | texts),
    **dict.fromkeys(("timestamp", "expires_at"), st.none() | times),
    **dict.fromkeys(("priority", "group_seq"), st.none() | st.integers(0, 255)),
)


@given(anything)
def test_a_value_keeps_its_type_in_json_and_in_text(value):
    assert repr(values.loads(values.dumps(value))) == repr(values.from_text(*values.to_text(value)))
    assert values.loads(values.dumps(value)) == value
    assert type(values.loads(values.dumps(value))) is type(value)


def test_only_what_json_lacks_is_tagged():
    assert (
        values.dumps({"n": 1999, "s": "é", "f": 1.0, "b": b"\0"}) == '{"n":1999,"s":"é","f":1.0,"b":{"$bytes":"AA=="}}'
    )
    assert math.isnan(values.loads(values.dumps(math.nan)))


@given(messages)
def test_the_json_form_is_complete(message):
    assert from_json(json.loads(json.dumps(to_json(message)))) == message


@given(messages | st.builds(Message, st.text(st.characters(codec="ascii"))))
def test_a_json_line_is_printable_ascii(message):
    line = json_line(to_json(message))
    assert line.isascii() and line.isprintable() and from_json(json.loads(line)) == message


@given(messages)
def test_a_row_holds_any_message_in_text_that_a_database_takes(message):
    row = rows.encode("Q", message)
    assert rows.decode(row) == (message, None)
    assert all(rows.storable(column) == column for column in row[1:] if column)


@given(messages)
def test_the_envelope_is_short_ascii_and_restores_everything(message):
    fields = set(Message.__struct_fields__) - {"body", "parameters", "origin", "failure", "hops", "attempt"}
    headers = envelope.seal(message, fields, hidden=message.parameters)
    assert all(text.isascii() and len(text) <= envelope.CHUNK for text in headers.values())
    assert envelope.unseal(Message(message.body, headers)) == message


@pytest.mark.parametrize("meta", ["", "[]", '{"v":2,"hops":0}', '{"v":1,"hops":0,"fields":{"priority":"x"}}', 7])
def test_an_envelope_that_makes_no_sense_stays_a_parameter(meta):
    assert envelope.unseal(Message(b"", {"bridge_meta": meta})).parameters == {"bridge_meta": meta}


@given(messages, messages)
def test_one_identity_never_merges_different_content(first, second):
    same = (first.body, first.parameters) == (second.body, second.parameters)
    assert same or Delivery(first, identity="1").key != Delivery(second, identity="1").key
    reordered = first.replace(parameters=dict(reversed(first.parameters.items())))
    assert Delivery(first, identity="1").key != Delivery(first, identity="2").key
    if all(map(values.is_unicode, first.parameters)):
        assert Delivery(first, identity="1").key == Delivery(reordered, identity="1").key
