import gzip
import zlib
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge import BridgeError, Message, Reject
from bridge.common.body import MAX_BODY, BodyTooLarge, UnreadableBody, declared
from bridge.common.display import describe_message
from bridge.message import from_json, validate
from bridge.operations.rows import edited
from tests.steps.building import through

TEXT = '{"name":"Zoë","price":19.90}'
UTF8 = TEXT.encode()
JSON = "application/json"
FORMS = [
    (gzip.compress(UTF8), JSON, "gzip"),
    (gzip.compress(UTF8[:9]) + gzip.compress(UTF8[9:]), None, "X-GZIP"),
    (zlib.compress(UTF8), JSON, "deflate"),
    (zlib.compress(UTF8, wbits=-15), JSON, "deflate"),
    (gzip.compress(zlib.compress(UTF8)), JSON, "deflate, gzip"),
    (gzip.compress(TEXT.encode("latin-1")), JSON, "gzip:ISO-8859-1"),
    (TEXT.encode("latin-1"), f'{JSON}; Charset="ISO-8859-1"', None),
    (TEXT.encode("cp1252"), JSON, "windows-1252"),
    (TEXT.encode("utf-16"), f"{JSON};charset=utf-16", None),
    (TEXT.encode("utf-16-le"), f"{JSON};charset=utf-16", None),
    (TEXT.encode("utf-16-be"), f"{JSON};charset=utf-16", None),
    (TEXT.encode("utf-16"), None, None),
    (TEXT.encode("utf-32"), None, None),
    (TEXT.encode("utf-8-sig"), JSON, "identity"),
    (UTF8, f"{JSON}; charset=us-ascii", "binary"),
]


@pytest.mark.parametrize(("body", "content_type", "encoding"), FORMS, ids=range(len(FORMS)))
def test_a_body_is_read_as_declared(body, content_type, encoding):
    message = Message(body, content_type=content_type, content_encoding=encoding)
    assert (message.text(), message.json()["name"]) == (TEXT, "Zoë")
    assert '{\\"name\\":' in describe_message(message)
    assert through(message, {"map": "body"}) == Message(TEXT, content_type=JSON)
    assert through(message, {"set": {"name": "{body.name}"}}) == message.replace(parameters={"name": "Zoë"})
    assert message.replace(body="é").text() == edited(message, "é", {}).text() == "é"
    assert edited(message, body, {}) == message


def test_a_rule_maps_declared_bodies_and_passes_tombstones(site):
    site.configure("""
        [queues.IN]
        [queues.OUT]
        [rules.r]
        from = "IN"
        to = "OUT"
        steps = [{ set = { op = "{body.op || 'd'}" } }, { map = "{who: body.name}" }]
    """)
    messages = [Message(body, content_type=kind, content_encoding=encoding) for body, kind, encoding in FORMS]
    site.post("IN", [*messages, Message({"name": "Zoë", "op": "u"}), Message(None, group="k")])
    site.drain()
    *mapped, tombstone = site.peek("OUT")
    assert {(m.body.decode(), m.content_type, m.content_encoding) for m in mapped} == {('{"who":"Zoë"}', JSON, None)}
    assert [m.parameters["op"] for m in mapped] == ["d"] * len(FORMS) + ["u"]
    assert (tombstone.body, tombstone.group, tombstone.parameters) == (None, "k", {"op": "d"})


def test_a_map_that_does_not_read_the_body_gives_one_to_a_message_without():
    assert through(Message(None, {"n": 1}), {"map": "parameters"}).json() == {"n": 1}


def test_a_map_leaves_no_header_that_describes_the_old_body():
    headers = {"contentType": '"text/json"', "content-encoding": "gzip", "Content-Type": "set/before"}
    message = Message(gzip.compress(UTF8), headers, content_type="text/json", content_encoding="gzip")
    assert through(message, {"map": "body"}).parameters == {"contentType": f'"{JSON}"', "Content-Type": "set/before"}


def test_text_is_utf8_whichever_charset_its_producer_named():
    assert Message("é", content_type="text/xml; charset=ISO-8859-1").text() == "é"


@pytest.mark.parametrize(
    ("body", "content_type", "encoding", "cause"),
    [
        (UTF8, JSON, "gzip", "is not gzip"),
        (gzip.compress(UTF8)[:-5], JSON, "gzip", "is not gzip"),
        (zlib.compress(UTF8)[:-5], JSON, "deflate", "cut short"),
        (zlib.compress(UTF8) + b"more", JSON, "deflate", "bytes follow"),
        (UTF8, JSON, "br", "reads gzip and deflate"),
        (UTF8, JSON, "gzip," * 5, "more than 4"),
        (UTF8, f"{JSON}; charset=punycode", None, "which is unknown"),
        (UTF8, f"{JSON}; charset=hex", None, "which is unknown"),
        (b"\xff\xfe{", JSON, None, "not UTF-16-LE text"),
    ],
    ids=range(9),
)
def test_a_body_that_is_not_as_declared_is_rejected_with_the_cause(body, content_type, encoding, cause):
    with pytest.raises(Reject, match=cause):
        through(Message(body, content_type=content_type, content_encoding=encoding), {"map": "body"})


def test_decompressing_stops_at_the_limit():
    bomb = Message(gzip.compress(bytes(2**20)) * (MAX_BODY // 2**20 + 1), content_encoding="gzip")
    with pytest.raises(Reject, match="more than the limit of 100 MiB"):
        through(bomb, {"map": "body"})
    assert "starts" in describe_message(bomb)
    assert declared(None, "deflate").text(zlib.compress(b"abc"), 3) == "abc"
    with pytest.raises(BodyTooLarge):
        declared(None, "deflate").text(zlib.compress(b"abcd"), 3)


@given(
    st.binary(max_size=12) | st.binary(max_size=6).map(gzip.compress),
    st.sampled_from(["utf-16", "utf-32", "utf-7", "shift_jis", "iso2022_jp", "idna", "\0", "\udcff", ""]),
    st.sampled_from([None, "gzip", "deflate", "gzip,gzip", "\udcff"]),
)
def test_any_bytes_give_text_or_the_readers_own_error(body, charset, encoding):
    reader = declared(f"text/plain; charset={charset}", encoding)
    try:
        assert reader.text(body).startswith(reader.start(body, 100))
    except UnreadableBody as error:
        assert str(error).startswith("the body ")


@pytest.mark.parametrize("content", [{"qty": 1}, [1, None], 7, 0.5, True, {"price": Decimal("19.90")}])
def test_a_json_value_as_the_body_is_what_jsonl_gives(content):
    assert Message(content) == from_json({"body": content}) == Message(b"old").replace(body=content)
    assert Message(content).content_type == JSON


def test_other_things_that_are_given_as_a_body(site):
    assert Message({"qty": 1}).json() == {"qty": 1}
    assert Message({"price": Decimal("19.90")}).body == b'{"price":19.90}'
    assert Message({}, content_type="application/ld+json").content_type == "application/ld+json"
    assert Message(bytearray(b"a")) == Message(memoryview(b"a")) == Message(b"a")
    assert Message(None).json() is None
    assert edited(Message(gzip.compress(b"a"), content_encoding="gzip"), b"b", {}) == Message(b"b")
    for content in ({"x": float("nan")}, [Decimal("Infinity")], {"x": object()}):
        with pytest.raises(ValueError, match="cannot be written as JSON"):
            Message(content)
    site.configure("[queues.Q]")
    with pytest.raises(BridgeError, match="body must be bytes"):
        site.post("Q", [Message(object())])


@pytest.mark.parametrize("fields", [{"priority": 10**5000}, {"parameters": {"n": [10**5000]}}], ids=["field", "value"])
def test_an_integer_that_cannot_be_stored_is_refused(fields):
    with pytest.raises(ValueError, match="4,000 digits"):
        validate(Message(**fields))
