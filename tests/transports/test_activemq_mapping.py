"""The STOMP frame reader and header mapping, with no broker."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bridge.errors import Reject
from bridge.message import Failure, Message, Origin
from bridge.transports.activemq import mapping
from bridge.transports.activemq.frames import StompError, StompParser
from tests.support import make_queue

MARK = "bridge-0123456789abcdef"
URL = "stomp://broker"

awkward = st.sampled_from(
    [
        *("", " ", " a ", "a:b", "a\\cb", "a\nb", "a\r", "\0", "é日本", "😀", "\udc80", "x" * 3001, "日" * 3000),
        *("a_b", "a-b", "content-length", "receipt", "transaction", "destination", "ack", "expires", "priority"),
        *("type", "JMSXGroupID", "JMSDeliveryMode", "AMQ_SCHEDULED_DELAY", "_AMQ_DUPL_ID", "transformation"),
        *("bridge_meta", "OriginalUniqueID", "/queue/a", "/queue/a,b", "/temp-queue/a", "/remote-temp-queue/x"),
    ]
)
texts = awkward | st.text(max_size=8)
times = st.datetimes(timezones=st.just(UTC)) | st.just(datetime(2030, 1, 2, 3, 4, 5, 6000, UTC))
future = st.datetimes(datetime(2200, 1, 1), timezones=st.just(UTC)) | st.just(datetime(2200, 1, 1, tzinfo=UTC))
scalars = st.one_of(
    texts,
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.binary(max_size=8),
    st.decimals(allow_nan=False),
    times,
)
anything = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=3)
copies = st.builds(
    Message,
    body=st.none() | st.binary(max_size=20) | st.text(max_size=20).map(str.encode),
    is_text=st.booleans(),
    parameters=st.dictionaries(texts, anything, max_size=5),
    **dict.fromkeys(
        ("id", "correlation_id", "reply_to", "type", "content_type", "content_encoding", "group"), st.none() | texts
    ),
    priority=st.none() | st.integers(-1, 255),
    group_seq=st.none() | st.integers(),
    timestamp=st.none() | times,
    expires_at=st.none() | future,
    extras=st.dictionaries(st.just("amqp.app_id"), scalars),
    hops=st.integers(0, 9),
    origin=st.builds(Origin, texts, st.none() | texts, st.none() | texts),
    failure=st.none() | st.builds(Failure, texts, texts, st.integers(1, 9), times),
)


def frame(body, *lines):
    return "\n".join(["MESSAGE", *lines, f"subscription:{MARK}-1", "", ""]).encode() + body + b"\0\n"


def read(stream, step):
    reader = StompParser(MARK)
    return [found for at in range(0, len(stream), step) for found in reader.feed(stream[at : at + step])]


@settings(max_examples=150)
@given(copies)
def test_a_copy_survives_the_mapping(message):
    broker = {"message-id": "ID:1", "priority": "4", "timestamp": "1800000000000", "expires": "0", "ack": "a"}
    headers = broker | mapping.to_headers(message, artemis=False)
    headers.pop("JMSXGroupID", None), headers.pop("JMSXGroupSeq", None)
    stream = frame(message.body or b"", mapping.to_lines(headers).decode()[:-1])
    (found,) = read(stream, len(stream))
    assert mapping.to_message(found.headers, found.body, artemis=False) == message


pieces = st.lists(st.sampled_from([b"a", b"\0", b"\n", b"MESSAGE\n", b"x:y\n\n"]), max_size=6).map(b"".join)
lengths = st.none() | st.just("true") | st.integers(0, 300).map(str) | st.sampled_from(["-1", "many", "9" * 30])


@settings(max_examples=300)
@given(st.lists(st.tuples(pieces, lengths, st.integers(0, 2)), max_size=5), st.integers(1, 200))
def test_no_frame_swallows_another_whatever_length_it_claims(specs, step):
    stream, bodies = b"", []
    for body, length, heartbeats in specs:
        if length != "true":  # text; only in these two ways can a piece of it look like a whole frame
            body = body.replace(b"\0\n", b"\0a\n") if length is None else body.replace(b"\0", b"")
        claim = [] if length is None else [f"content-length:{len(body) if length == 'true' else length}"]
        stream += frame(body, *claim) + b"\n" * heartbeats
        bodies.append(body)
    frames = read(stream + f"RECEIPT\nreceipt-id:{MARK}-2\n\n\0\n".encode(), step)
    assert [found.body for found in frames] == [*bodies, b""]


def test_text_that_quotes_a_frame_stays_one_message():
    quoted = b"log:\0\nMESSAGE\nsubscription:other\n\nhello\0\n end"
    assert [found.body for found in read(frame(quoted) + frame(b"next"), 1000)] == [quoted, b"next"]


def test_a_large_body_is_parsed_once():
    reader, looks = StompParser(MARK), []
    split = reader._split
    reader._split = lambda data, frames: looks.append(len(data)) or split(data, frames)
    body = b"\0\n" * 2**21
    stream = frame(body, f"content-length:{len(body)}")
    frames = [found for at in range(0, len(stream), 2**14) for found in reader.feed(stream[at : at + 2**14])]
    assert [found.body for found in frames] == [body]
    assert sum(looks) < 2 * len(body)


def test_another_protocol_is_named_as_such():
    with pytest.raises(StompError, match="not STOMP"):
        StompParser(MARK).feed(b"\0\0\1\x60\1ActiveMQ")


def test_reserved_characters_are_escaped_once():
    headers = mapping.to_headers(Message("x", {"a": "ID:a:1", "b": "C:\\new\\conf", "c": "é日本", "d": "1\n2"}), False)
    expected = "persistent:true\na:ID\\ca\\c1\nb:C\\c\\\\new\\\\conf\nc:é日本\nd:1\\n2\n"
    assert mapping.to_lines(headers) == expected.encode()


def test_a_property_that_hides_a_header_stays_a_parameter():
    hiding = {"priority": "high", "expires": "3600", "timestamp": "2030-01-01", "destination": "Paris"}
    assert mapping.to_message(dict(hiding), b"x", False) == Message("x", hiding)


def test_an_expired_message_is_not_sent():
    with pytest.raises(Reject, match="expired at"):
        mapping.to_headers(Message(expires_at=datetime.now(UTC) - timedelta(seconds=1)), False)


@pytest.mark.parametrize(
    ("name", "keys", "fault"),
    [
        ("a,b", {}, "one destination"),
        ("a.>", {}, "one destination"),
        ("/topic/news", {}, "write topic = 'news'"),
        ("", {"topic": "news"}, "durable subscription"),
        ("a", {"subscription": "s"}, "need a topic"),
        ("a", {"tls": {}}, "stomp+ssl://"),
    ],
)
def test_faults(name, keys, fault):
    (found,) = make_queue(URL, name, **keys).faults("source")
    assert fault in found


def test_places():
    assert make_queue(URL, "/queue/a").place("source") == make_queue(URL, "a").place("destination")
    first, second = (make_queue(URL, "a", topic="a", subscription=name) for name in "12")
    assert first.faults("source") == []
    assert first.place("source") != second.place("source")
    assert first.place("destination") == second.place("destination") != make_queue(URL, "a").place("destination")


def test_settings_do_not_load_the_driver():
    code = "import sys, bridge.transports.activemq; sys.exit('stomp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
