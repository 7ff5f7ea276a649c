"""The mapping and the frame reader, without a broker. pika's own codec is the reference."""

import struct
import subprocess
import sys
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pika
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pika import frame, spec
from pydantic import ValidationError

from bridge.errors import Reject
from bridge.message import Failure, Message, Origin
from bridge.transports.rabbitmq import RabbitMQQueue, mapping
from bridge.transports.rabbitmq.frames import BatchingConnection, add_content
from bridge.transports.rabbitmq.properties import HEADER_START
from tests.support import make_queue

awkward = ["", "CC", "BCC", "x-death", "x-delivery-count", "bridge_meta", "OriginalUniqueID", "amq.rabbitmq.reply-to"]
texts = st.text(max_size=8) | st.sampled_from([*awkward, "a\0b", "é" * 128, "😀", "\udcff", "\udcc3\udca9", "\ud800"])
zones = st.sampled_from([UTC, timezone(timedelta(hours=2))])
times = st.datetimes(timezones=zones)
times |= times.map(lambda time: time.replace(microsecond=0))
future = st.datetimes(datetime(2100, 1, 1), timezones=zones) | st.integers(1, 3000).map(
    lambda days: datetime.now(UTC) + timedelta(days)
)
scalars = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.binary(max_size=8), texts, times, st.datetimes()),
    *(st.decimals(allow_nan=False), st.decimals(-99, 99, places=2)),
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3), max_leaves=5
)
extra_names = ["amqp.app_id", "amqp.user_id", "amqp.cluster_id", "amqp.timestamp", "amqp.types", "kafka.headers"]
messages = st.builds(
    Message,
    body=st.none() | st.binary(),
    parameters=st.dictionaries(texts, values, max_size=5),
    **dict.fromkeys(
        ["id", "correlation_id", "reply_to", "type", "content_type", "content_encoding", "group"], st.none() | texts
    ),
    priority=st.none() | st.integers(-1, 300),
    timestamp=st.none() | times,
    expires_at=st.none() | future,
    group_seq=st.none() | st.integers(),
    is_text=st.booleans(),
    extras=st.dictionaries(st.sampled_from(extra_names), values, max_size=2),
    hops=st.integers(0, 3),
    origin=st.none() | st.builds(Origin, texts, st.none() | texts, st.none() | texts),
    failure=st.none() | st.builds(Failure, texts, texts, st.integers(0, 9), times),
)


def exact(value):
    """For comparing: tells 1 from True and 1.0, and one zone from another, and takes NaN as equal to itself."""
    if isinstance(value, Message):
        return [exact(getattr(value, name)) for name in value.__struct_fields__]
    if isinstance(value, dict):
        return {name: exact(item) for name, item in value.items()}
    if isinstance(value, list):
        return [exact(item) for item in value]
    return value if isinstance(value, Failure) else value.isoformat() if isinstance(value, datetime) else repr(value)


def stamped(message, name):
    return message.replace(origin=message.origin or Origin("Q", message.id, name))


def received(properties, body=b"", exchange=""):
    method = frame.Method(1, spec.Basic.Deliver("tag", 7, False, exchange, "key")).marshal()[7:-1]
    return mapping.decode((method, bytes(HEADER_START) + properties, body), "Q", "name")


def with_table(table):
    return struct.pack(">HI", spec.BasicProperties.FLAG_HEADERS, len(table)) + table


def as_pika_reads(message):
    return pika.BasicProperties().decode(mapping.encode(message))


@settings(max_examples=300)
@given(messages)
def test_any_message_survives_the_mapping(message):
    tag, back, error = received(mapping.encode(message), message.body or b"")
    assert (tag, error) == (7, None)
    assert exact(back) == exact(stamped(message, "name"))
    assert not {"CC", "BCC", "x-death"} & set(as_pika_reads(message).headers or ())


def test_values_are_native_where_they_can_be_and_readable_otherwise():
    time = datetime(2030, 1, 2, tzinfo=UTC)
    native = {"s": "é", "i": 1999, "l": 2**40, "f": 0.1, "t": True, "x": b"\0", "n": None, "d": Decimal("1.50")}
    native |= {"at": time, "nested": [{"a": [1]}]}
    message = Message(parameters=native | {"huge": 2**70}, timestamp=time.replace(microsecond=5), priority=300)
    read = as_pika_reads(message.replace(extras={"amqp.app_id": "shop", "amqp.user_id": "ann"}))
    assert read.headers.pop("bridge_meta").isascii()
    assert read.headers == native | {"huge": str(2**70)}
    assert (read.timestamp, read.priority, read.delivery_mode) == (time.timestamp(), 255, 2)
    assert (read.app_id, read.user_id) == ("shop", None)


def test_a_name_that_is_not_utf_8_keeps_a_value_that_needs_the_envelope():
    message = Message(parameters={"\udcff": 2**70, "a\udcfe": 1})
    assert received(mapping.encode(message))[1].parameters == message.parameters


def test_numbers_keep_their_width():
    table = b"\1al" + struct.pack(">q", 5) + b"\1bs\0\7\1cf" + struct.pack(">f", 1.1)
    message = received(with_table(table))[1]
    assert type(message.parameters["a"]) is int
    assert table in mapping.encode(message)
    changed = message.replace(parameters={"a": "text now", "b": 2**20})
    assert received(mapping.encode(changed))[1] == changed


def test_expiry_is_a_moment_not_a_span():
    before = datetime.now(UTC)
    message = received(b"".join(pika.BasicProperties(expiration="60000").encode()))[1]
    assert before <= message.expires_at - timedelta(seconds=60) <= datetime.now(UTC)
    later = message.replace(expires_at=message.expires_at - timedelta(seconds=20))
    assert 0 < int(as_pika_reads(later).expiration) <= 40000
    with pytest.raises(Reject, match="expired at"):
        mapping.encode(message.replace(expires_at=before))


def test_the_route_of_a_first_entry_is_kept():
    message = received(b"\0\0", exchange="orders")[1]
    assert message.extras == {"amqp.exchange": "orders", "amqp.routing_key": "key"}
    assert received(mapping.encode(message), exchange="other")[1] == message


@given(st.binary(max_size=30) | st.lists(st.sampled_from([b"\1a", b"\0\0\0\2", *map(str.encode, "SAFIDTxVt")])))
def test_any_header_bytes_give_a_message(table):
    table = b"".join(table) if isinstance(table, list) else table
    _, message, error = received(with_table(table), b"body")
    assert message.body == b"body"
    assert message.extras.get("amqp.raw_headers") == (table if error else None)


class Offline(BatchingConnection):
    def _adapter_connect_stream(self):
        self._opened = True

    def _process_frame(self, other):
        self.receivers[1]([other.method.delivery_tag])


@given(st.lists(st.tuples(st.sampled_from([1, 2]), st.none() | st.binary(max_size=20)), max_size=6), st.data())
def test_frames_are_read_however_the_stream_is_cut(sent, data):
    stream, expected, seen = b"", [], []
    for tag, (channel, body) in enumerate(sent):
        if body is None:
            stream += frame.Method(1, spec.Basic.Ack(tag)).marshal()
            expected.append((1, tag))
            continue
        frames = [frame.Method(channel, spec.Basic.Deliver("c", tag, False, "", "")).marshal()]
        add_content(frames, channel, b"\0\0", body, 8)
        stream += b"".join(frames)
        expected.append((channel, (frames[0][7:-1], struct.pack(">HHQH", 60, 0, len(body), 0), body)))
    connection = Offline()
    for channel in 1, 2:
        connection.receivers[channel] = lambda arrived, on=channel: seen.extend((on, item) for item in arrived)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    for start, end in zip([0, *cuts], [*cuts, len(stream)], strict=True):
        connection._on_data_available(stream[start:end])
    connection.ioloop.close()
    assert seen == expected


def test_settings_need_no_driver_and_describe_themselves():
    code = "import sys, bridge.transports.rabbitmq; sys.exit('pika' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert {name for name, field in RabbitMQQueue.model_fields.items() if not field.description} == {"label", "key"}


@pytest.mark.parametrize(
    ("url", "keys", "fault"),
    [
        ("amqp://h", {"tls": {}}, "not amqps"),
        ("amqp://h", {"binding_keys": ["a"]}, "needs an exchange"),
        ("amqp://h", {"exchange": "x", "routing_key": "{type}"}, "give binding_keys"),
    ],
)
def test_faults(url, keys, fault):
    (line,) = make_queue(url, "q", **keys).faults("source")
    assert line.startswith("queues.Q: ") and fault in line


@pytest.mark.parametrize("keys", [{"routing_key": "{a..}"}, {"heartbeat": "0"}, {"exchange": "é" * 128}])
def test_bad_values(keys):
    with pytest.raises(ValidationError, match=next(iter(keys))):
        make_queue("amqp://h", "q", **keys)


def test_braces_in_a_variable_are_no_template(monkeypatch):
    monkeypatch.setenv("SITE", "{eu}")
    fixed, templated = (make_queue("amqp://h", "q", routing_key=key) for key in ("${SITE}.a", "${SITE}.{type}"))
    assert (fixed.is_templated, fixed.route) == (False, "{eu}.a")
    assert templated.is_templated and templated.routing_key.render(Message(type="order")) == "{eu}.order"


def test_places():
    assert make_queue("amqp://a:b@h:5672/%2F", "q").place("source") == make_queue("amqp://h", "q").place("destination")
    assert make_queue("amqp://h/other", "q").place("source") != make_queue("amqp://h", "q").place("source")
    bound = make_queue("amqp://h", "q", exchange="x")
    assert bound.place("source") != bound.place("destination")
