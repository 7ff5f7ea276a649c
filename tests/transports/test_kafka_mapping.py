"""Kafka's settings and header mapping, without a broker."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta, timezone

import pytest
from confluent_kafka import Message as Record
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from bridge.common import values
from bridge.common.secrets import redact
from bridge.config import load
from bridge.contracts import Fetch
from bridge.errors import ConfigError
from bridge.message import Failure, Message, Origin, from_json, to_json
from bridge.transports.kafka import KafkaQueue
from bridge.transports.kafka.mapping import RecordDecoder, encode, record_of
from bridge.transports.kafka.settings import Sasl
from tests.support import make_queue

URL = "kafka://127.0.0.1:9092"

texts = st.text(st.characters(exclude_categories=()), max_size=8) | st.sampled_from(
    ["\0", "😀", "\udcff", "\udcc3\udca9"]
)
ours = st.sampled_from(["bridge_meta", "bridge_meta_1", "bridge_id", "bridge_timestamp", "OriginalUniqueID"])
usual = st.sampled_from(["content-type", "contentType", "content-encoding"])
times = st.datetimes(
    datetime(2, 1, 1), datetime(9998, 1, 1), timezones=st.sampled_from([UTC, timezone(timedelta(hours=5.5))])
)
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False),
    st.decimals(allow_nan=False),
    st.binary(max_size=8),
    texts,
    times,
)
anything = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3))
short = st.sampled_from("ab")
messages = st.builds(
    Message,
    body=st.none() | st.binary(),
    parameters=st.dictionaries(texts | ours | usual | short, anything, max_size=5),
    **dict.fromkeys(
        ("id", "correlation_id", "reply_to", "type", "content_type", "content_encoding", "group"), st.none() | texts
    ),
    **dict.fromkeys(("priority", "group_seq"), st.none() | st.integers(0, 255)),
    **dict.fromkeys(("timestamp", "expires_at"), st.none() | times),
    is_text=st.booleans(),
    extras=st.fixed_dictionaries({}, optional={"amqp.app_id": texts, "kafka.headers": st.lists(short) | anything}),
    hops=st.integers(0, 9),
    origin=st.builds(Origin, texts, st.none() | texts, st.none() | texts),
    failure=st.none() | st.builds(Failure, st.text(), st.text(), st.integers(1, 9), times),
)
foreign_headers = st.lists(
    st.tuples(st.sampled_from(["a", "b", "", "é", "a-b"]) | usual, st.none() | st.binary(max_size=4)), max_size=8
)


def exact(message):
    """Tells 1 from 1.0 and True, as == does not."""
    return message, {name: values.dumps(value) for name, value in message.parameters.items()}


def read(key=None, headers=(), body=b"", millis=1500, label="Q", topic="t", offset=7, at_once=False):
    headers = [(name, value.encode() if isinstance(value, str) else value) for name, value in headers]
    record = Record(topic, 3, offset, key, body, headers, timestamp=(1, millis))
    return RecordDecoder(label, "cluster", topic, at_once).deliveries([record])[0]


def users(headers):
    return [(name, value) for name, value in headers if not name.startswith(("bridge_", "Original"))]


@given(messages)
def test_any_message_survives(message):
    assert exact(read(*encode(message), message.body).message) == exact(message)


@given(st.none() | st.binary(max_size=4), foreign_headers)
def test_foreign_key_and_headers_come_out_as_they_went_in(key, headers):
    first = from_json(to_json(read(key, headers).message))
    second = read(*encode(first)).message
    assert second == first
    for message in (first, second):
        assert (encode(message)[0], users(encode(message)[1])) == (key, headers)


def as_sent(delivery):
    value, key, headers = record_of(delivery)
    headers = headers.items() if isinstance(headers, dict) else headers
    return value, key, [(name, each.encode() if isinstance(each, str) else each) for name, each in headers]


header_values = st.none() | st.binary(max_size=4) | st.sampled_from([b"text/xml", b"2030-01-01T00:00:00Z"])
ordinary_headers = st.dictionaries(st.sampled_from(["a", "b", "", "é", "a-b"]), header_values).map(dict.items)


@settings(max_examples=1000)
@given(
    st.fixed_dictionaries(
        {
            "key": st.none() | st.binary(max_size=4),
            "headers": st.one_of(
                ordinary_headers,
                foreign_headers,
                st.lists(st.tuples(short | ours | usual, header_values), max_size=3),
            ),
            "body": st.none() | st.binary(max_size=4),
            "millis": st.integers(0, 2**42) | st.sampled_from([-1, 2**62]),
            "label": st.sampled_from(["Q", "Q", "Q", "", "é", "a\tb", "Q" * 300]),
            "topic": st.sampled_from(["t", "t", "t" * 220, "t" * 249]),
            "offset": st.integers(0, 2**63 - 1),
        }
    ),
    st.integers(0, 2),
)
def test_a_copy_is_the_same_whether_or_not_the_record_was_decoded(record, hops):
    untouched, decoded = read(**record), read(**record)
    untouched.fetch = decoded.fetch = Fetch(hops=hops)
    assert decoded.message.origin
    assert as_sent(untouched) == as_sent(decoded)
    assert exact(read(**record, at_once=True).decoded) == exact(read(**record).message)


def test_a_continuation_without_its_envelope_hides_no_content_header():
    headers = [("bridge_meta_1", None), ("content-encoding", b"gzip")]
    assert exact(read(None, headers, at_once=True).decoded) == exact(read(None, headers).message)


def test_copying_an_ordinary_record_does_not_decode_it():
    delivery = read(b"key", [("a", b"1"), ("b", None)])
    assert users(as_sent(delivery)[2]) == [("a", b"1"), ("b", None)]
    assert delivery.decoded is None


def test_a_record_with_hops_or_an_expiry_is_decoded_at_once():
    message = Message(hops=3, expires_at=datetime(2001, 1, 1, tzinfo=UTC), origin=Origin("FIRST"))
    assert read(*encode(message)).decoded == message


def test_a_foreign_record():
    delivery = read(b"\xff", [("a", b"1"), ("null", None), ("a", b"\xfe")])
    assert delivery.identity == "kafka:cluster:t:3:7:1500"
    assert delivery.message == Message(
        parameters={"a": ["1", b"\xfe"], "null": None},
        group="\udcff",
        timestamp=datetime(1970, 1, 1, 0, 0, 1, 500_000, UTC),
        extras={"kafka.headers": ["a", "null", "a"]},
        origin=Origin("Q", "t:3:7", "t"),
    )


@pytest.mark.parametrize("millis", [-1, 2**62])
def test_a_record_with_no_usable_time(millis):
    assert read(millis=millis).message.timestamp is None


def test_plain_consumers_can_read_parameters_and_common_fields():
    message = Message(parameters={"n": 1999, "s": "é", "b": b"raw"}, correlation_id="c", content_type="text/xml")
    headers = dict(encode(message)[1])
    del headers["bridge_meta"]
    assert headers == {
        "n": b"1999",
        "s": "é".encode(),
        "b": b"raw",
        "bridge_correlation_id": b"c",
        "bridge_content_type": b"text/xml",
        "content-type": b"text/xml",
    }


@pytest.mark.parametrize(
    "header",
    [("content-type", b"text/xml"), ("Content-Type", b"text/xml"), ("contentType", b'"text/xml"')],
    ids=["CloudEvents", "Camel", "Spring"],
)
def test_the_usual_header_gives_the_content_type_and_follows_a_step_that_changes_it(header):
    message = read(None, [header, ("content-encoding", b"gzip")]).message
    assert (message.content_type, message.content_encoding) == ("text/xml", "gzip")
    assert users(encode(message)[1]) == [header, ("content-encoding", b"gzip")]
    mapped = message.replace(content_type="application/json", content_encoding=None)
    assert users(encode(mapped)[1]) == [(header[0], header[1].replace(b"text/xml", b"application/json"))]
    assert read(*encode(mapped)).message == mapped


def test_a_relay_that_keeps_our_headers_and_states_another_type_is_believed():
    headers = encode(Message(content_type="text/xml"))[1]
    assert read(None, [*headers[:-1], ("content-type", b"text/csv")]).message.content_type == "text/csv"


def test_records_that_the_first_release_wrote_read_whole():
    meta = ("bridge_meta", b'{"v":1,"hops":1,"fields":{"content_encoding":"gzip"}}')
    both = read(None, [("content-type", b"text/xml"), ("bridge_content_type", b"text/csv"), meta]).message
    assert (both.content_type, both.content_encoding, both.hops) == ("text/csv", "gzip", 1)
    assert both.parameters == {"content-type": "text/xml"}
    assert read(None, [("content-type", b"text/xml"), meta]).message.content_type == "text/xml"


def test_headers_that_only_look_like_ours_are_kept():
    headers = [("bridge_meta", b"{"), ("bridge_timestamp", b"noon"), ("bridge_id", None)]
    assert read(None, headers).message.parameters == {"bridge_meta": "{", "bridge_timestamp": "noon", "bridge_id": None}


def test_settings_do_not_import_the_driver():
    code = "import sys, bridge.transports.kafka; sys.exit('confluent_kafka' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_key_is_described():
    fields = {**KafkaQueue.model_fields, **Sasl.model_fields}
    assert {name for name, field in fields.items() if not field.description} == {"label", "key"}
    assert "options" in KafkaQueue.model_json_schema()["properties"]


@pytest.mark.parametrize(
    "options",
    [
        {"acks": 1},
        {"request.required.acks": 0},
        {"topic": {"acks": 0}},
        {"default.topic.config": {"acks": 0}},
        {"enable": {"auto": {"commit": True}}},
        {"auto.commit.enable": True},
        {"enable.idempotence": False},
        {"test.mock.num.brokers": 1},
        {"metadata.broker.list": "127.0.0.1"},
        {"enable.ssl.certificate.verification": False},
    ],
    ids=str,
)
def test_options_that_break_a_promise_are_refused(options):
    with pytest.raises(ValidationError, match="cannot be set: "):
        make_queue(URL, "t", options=options)


@pytest.mark.parametrize(
    ("url", "topic", "keys", "fault"),
    [
        (URL, "^orders.*", {}, "is no topic name"),
        (URL + "/orders", "t", {}, "queues.Q.url: expected kafka://host:port"),
        ("kafka://app:hunter22@127.0.0.1", "t", {}, "queues.Q.sasl: a login needs its mechanism"),
        (URL, "t", {"options": {"lingr.ms": 1}}, 'queues.Q.options: No such configuration property: "lingr.ms"'),
        (URL, "t", {"options": {"compression.type": "rar"}}, 'Invalid value "rar"'),
    ],
)
def test_faults(url, topic, keys, fault, capfd):
    (found,) = make_queue(url, topic, **keys).faults("destination")
    assert fault in found
    assert capfd.readouterr() == ("", "")


def test_a_password_goes_in_clear_only_on_the_users_word(site):
    table = f'[rules.r]\ntask = "dump"\n[rules.r.from]\nurl = "{URL}"\nname = "t"\n'
    table += 'sasl = { mechanism = "PLAIN", username = "app", password = "hunter22" }\n'
    site.configure(table)
    assert "PLAIN would send the password in clear" in site.cli("check", status=2).stderr
    sasl = {"mechanism": "PLAIN", "username": "app", "password": "hunter22"}
    with pytest.raises(ConfigError, match="in clear"):
        make_queue(URL, "t", sasl=sasl).properties()  # a queue that no rule names can still be posted to
    for tls, protocol in (("false", "sasl_plaintext"), ("{}", "sasl_ssl")):
        site.configure(f"{table}tls = {tls}\n")
        assert load(site.path).rules["r"].source.properties()["security.protocol"] == protocol


def test_option_values_may_be_secrets(monkeypatch):
    queue = make_queue(URL, "t", options={"client.rack": "${KAFKA_RACK}", "compression": {"type": "zstd"}})
    assert queue.faults("source") == []
    with pytest.raises(ConfigError, match=r"queues\.Q\.options\.client\.rack: .* KAFKA_RACK"):
        queue.properties()
    monkeypatch.setenv("KAFKA_RACK", "rack-seven")
    assert queue.properties().items() >= {"client.rack": "rack-seven", "compression.type": "zstd"}.items()
    assert redact("rack-seven zstd") == "*** zstd"


def test_place_and_default_group_ignore_names_in_the_config():
    one = make_queue("kafka://a:9092,b", "t")
    renamed = make_queue("kafka://b:9092,a", "t", label="OTHER", key="queues.OTHER")
    own_group = make_queue("kafka://a,b", "t", consumer_group="g")
    assert one.group == renamed.group != make_queue(URL, "u").group
    assert one.place("source") == renamed.place("source") != own_group.place("source")
    assert one.place("destination") == own_group.place("destination")
