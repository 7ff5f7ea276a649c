"""Unusual answers of an HTTP server: each must count for its own request, and for no other."""

import gzip
import json
import queue
import random
import ssl
import threading
import time
from email.utils import formatdate
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bridge import Message, Reject, Retry, Unavailable
from bridge.contracts import Done
from bridge.tasks.http_headers import from_headers
from bridge.tasks.http_response import HttpResponse
from tests.brokers.tls import certificates
from tests.steps.building import steps, through, unsplit
from tests.support import hand_over
from tests.tasks.driving import Driver, task
from tests.tasks.service import Request, Service
from tests.tasks.test_http import send

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
HINTS = b"HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n"
SUCCESSES = {
    "early hints": HINTS + OK,
    "many interim answers": b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 102 Processing\r\n\r\n" + HINTS + OK,
    "an unknown interim answer": b"HTTP/1.1 199 Soon\r\n\r\n" + OK,
    "an interim answer in HTTP/1.0": b"HTTP/1.0 100 Continue\r\n\r\n" + OK,
    "two answers": OK + OK,
    "a length that is too small": OK + b"ay",
    "a length that is too large": OK[:-1],
    "a length given twice": b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nContent-Length: 2\r\n\r\nok",
    "204 with a length": b"HTTP/1.1 204 No Content\r\nContent-Length: 38\r\n\r\n",
    "204 with a body": b"HTTP/1.1 204 No Content\r\nContent-Length: 2\r\n\r\nok",
    "HTTP/1.0": b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nok",
    "bare line feeds": b"HTTP/1.1 200\nContent-Length: 0\n\n",
    "chunks and a trailer": b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\nX-Sum: 1\r\n\r\n",
    "broken chunks": b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nnonsense\r\n",
}


def answer_first_with(service, raw):
    """The message "first" gets these bytes. The body of any other is the status that it gets."""
    service.answer = lambda r: r.wfile.write(raw) if r.body == b"first" else r.reply(int(r.body))


def kinds(outcomes):
    return [outcome if isinstance(outcome, Done) else type(outcome) for outcome in outcomes]


def test_refused_orders_stay_after_early_hints_and_a_303_is_posted_once(site, service):
    def answer(request):
        if request.body == b"first":
            request.wfile.write(HINTS)
        request.reply(200 if request.body == b"first" else int(request.body), Location="/orders/1", Retry_After=0)

    service.answer = answer
    site.configure(f"""
        [queues.IN]
        [queues.FORMS]
        [rules.orders]
        from = "IN"
        task = {{ http = "{service.url}/orders" }}
        retry = {{ delay = "1h" }}
        [rules.forms]
        from = "FORMS"
        task = {{ http = "{service.url}/forms", done_on = [303] }}
    """)
    site.post("IN", [Message(body) for body in ("first", "500", "201", "303")])
    site.post("FORMS", [Message("303")])
    site.drain(status=3)
    assert sorted(service.bodies) == [b"201", b"303", b"303", b"500", b"first"]
    (dead,), (retry,) = ([row["failure"] for row in site.json(kind, "list")] for kind in ("dead", "retries"))
    assert "answered 303" in dead["error"] and "may have taken" in dead["error"] and dead["rule"] == "orders"
    assert "answered 500" in retry["error"] and retry["attempts"] == 1


@pytest.mark.parametrize("name", SUCCESSES)
def test_an_odd_success_counts_for_its_own_request(service, name):
    answer_first_with(service, SUCCESSES[name])
    outcomes = hand_over(task(http=service.url).destination(1), map(Message, ["500", "200", "first", "500", "200"]))
    assert kinds(outcomes) == [Retry, Done.DELIVERED, Done.DELIVERED, Retry, Done.DELIVERED]
    assert len(service.seen) == 5 + (name == "two answers")  # either may be a stray one, so it is asked again


@pytest.mark.parametrize(
    ("raw", "kind"),
    [
        (b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n" + OK, Retry),
        (b"HTTP/1.1 101 Switching Protocols\r\n\r\n" + OK, Retry),
        (b"HTTP/1.1 304 Not Modified\r\nContent-Length: 40\r\n\r\n" + OK, Retry),
        (HINTS, Unavailable),
        (b"220 mail ready\r\n", Unavailable),
        (b"HTTP/1.1 200 OK\r\nX-Large: " + b"x" * 2**21, Unavailable),
    ],
    ids=["101", "101 alone", "304", "only hints", "no HTTP", "endless head"],
)
def test_what_is_no_success(service, raw, kind):
    answer_first_with(service, raw)
    with Driver(task(http=service.url, timeout="500ms" if raw is HINTS else "30s").destination(1)) as driver:
        for body, wanted in (("first", kind), ("422", Reject)):
            driver.submit(Message(body))
            assert type(driver.outcomes(1)[body]) is wanted
            driver.destination.recall()


def test_an_answer_that_comes_while_idle_is_nobodys(service):
    delivered, written = threading.Event(), threading.Event()

    def answer(request):
        request.reply(int(request.body))
        if request.body == b"200" and delivered.wait(30):
            request.wfile.write(OK)
            written.set()

    service.answer = answer
    with Driver(task(http=service.url).destination(1)) as driver:
        driver.submit(Message("200"))
        assert driver.outcomes(1) == {"200": Done.DELIVERED}
        delivered.set()
        assert written.wait(30)
        driver.submit(Message("201"), Message("202"), Message("500"))
        assert kinds(driver.outcomes(3).values()) == [Done.DELIVERED, Done.DELIVERED, Retry]
    assert len({client for *_, client in service.seen}) == 4  # such a server gets a connection for each request


@pytest.mark.parametrize("stray", [OK, SUCCESSES["chunks and a trailer"]], ids=["with a length", "in chunks"])
def test_a_stray_answer_ahead_of_the_real_one_confirms_nothing(service, stray):
    refusal = b"HTTP/1.1 500 No\r\nContent-Length: 0\r\n\r\n"
    answers = iter([OK, stray + refusal, refusal])
    service.answer = lambda request: request.wfile.write(next(answers))
    assert kinds(hand_over(task(http=service.url).destination(1), [Message("a"), Message("b")])) == [
        Done.DELIVERED,
        Retry,
    ]


def test_a_body_that_the_server_left_unread_does_not_fail_the_next_message(service, monkeypatch):
    monkeypatch.setattr(Request, "do_POST", lambda request: request.reply(200))
    outcomes = hand_over(task(http=service.url).destination(1), [Message('{"id":1}'), Message('{"id": 2}')] * 2)
    assert outcomes == [Done.DELIVERED] * 4


@pytest.mark.parametrize(
    ("status", "then", "kind"),
    [(413, "wait", Reject), (413, "close", Reject), (200, "close", Retry), (200, "read", Done.DELIVERED)],
)
def test_an_answer_before_the_body_is_read(service, monkeypatch, status, then, kind):
    size, read = 30_000_000, []

    def answer_early(request):
        request.reply(status)
        request.hang_up()
        if then == "read":
            read.append(len(request.rfile.read(size)))
        elif then == "wait":
            service.stopped.wait(60)

    monkeypatch.setattr(Request, "do_POST", answer_early)
    started = time.monotonic()
    outcome = send(service.url, Message(bytes(size)), timeout="50s")
    assert kinds([outcome]) == [kind] and time.monotonic() - started < 40
    assert kind is not Retry or "before it had the whole message" in str(outcome)


def test_an_early_success_that_announces_a_close_still_gets_the_whole_body(service, monkeypatch):
    size, read = 30_000_000, queue.SimpleQueue()

    def answer_early(request):
        request.reply(200, Connection="close")
        read.put(len(request.rfile.read(size)))

    monkeypatch.setattr(Request, "do_POST", answer_early)
    assert send(service.url, Message(bytes(size))) is Done.DELIVERED
    assert read.get(timeout=30) == size


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from([raw for raw in SUCCESSES.values() if b"204" not in raw]), st.lists(st.integers(0, 150)))
def test_the_status_does_not_depend_on_how_the_bytes_arrive(raw, cuts):
    response, edges = HttpResponse(limit=100), sorted({0, *cuts, 1000})
    for start, end in pairwise(edges):
        response.feed(raw[start:end])
    assert response.status == 200 and b"ok".startswith(response.body)


def test_redirects_and_statuses_that_no_message_has_caused(service):
    service.answer = lambda request: request.reply(int(request.path[1:]), Location="/elsewhere")
    for status in (405, 421, 426, 505, 507, 511):
        assert type(send(f"{service.url}/{status}")) is Unavailable
    for status in (302, 303):
        outcome = send(f"{service.url}/{status}")
        assert type(outcome) is Reject and f"done_on = [{status}]" in str(outcome)
        assert type(send(f"{service.url}/{status}", retry_on=["3xx"])) is Retry
    assert send(f"{service.url}/409", done_on=[409], retry_on=["4xx"]) is Done.DELIVERED
    assert type(send(f"{service.url}/307", done_on=["3xx"], reject_on=[307])) is Reject


def test_retry_after_is_only_a_lower_bound(service):
    service.answer = lambda request: request.reply(500, Retry_After=request.body.decode())
    past = formatdate(time.time() - 600, usegmt=True)
    for text in ("0", "-5", "", "nan", "²", past, "Fri, 31 Dec 99999 23:59:59 GMT"):
        outcome = send(service.url, Message(text))
        assert (type(outcome), outcome.after, outcome.not_before) == (Retry, None, 0)
    assert send(service.url, Message("9" * 5000)).not_before == 86400


def test_a_date_in_retry_after_is_read_by_the_servers_clock(service):
    head = "HTTP/1.1 503 Busy\r\nDate: Mon, 01 Jan 2001 00:00:00 GMT\r\nRetry-After: Mon, 01 Jan 2001 00:02:00 GMT\r\n"
    answer_first_with(service, head.encode() + b"Content-Length: 0\r\n\r\n")
    assert send(service.url, Message("first")).not_before == 120


@pytest.mark.parametrize(
    ("message", "content_type", "content_encoding"),
    [
        (Message("é", content_type="text/csv"), "text/csv; charset=utf-8", None),
        (Message("é", content_type="text/xml; charset=ISO-8859-1"), "text/xml; charset=utf-8", None),
        (Message("é", content_type="application/json"), "application/json", None),
        (Message(b"{}", content_type="application/json", content_encoding="UTF-8"), "application/json", None),
        (Message(b"\xe9", content_type="text/plain", content_encoding="latin1"), "text/plain; charset=latin1", None),
        (Message(b"\xe9", content_type="text/plain;charset=latin1"), "text/plain;charset=latin1", None),
        (Message(b"\x80", content_encoding="binary"), "application/octet-stream", None),
        (Message(b"\x1f", content_type="text/xml", content_encoding="gzip:UTF-8"), "text/xml; charset=utf-8", "gzip"),
        (Message(b"\x1f", content_type="image/png", content_encoding="br"), "image/png", "br"),
        (Message(b"\x1f", content_type="image/png", content_encoding="aes128gcm"), "image/png", "aes128gcm"),
    ],
)
def test_the_content_headers_mean_what_http_takes_them_to_mean(service, message, content_type, content_encoding):
    assert send(service.url, message) is Done.DELIVERED
    _, _, headers, body, _ = service.seen[0]
    assert (headers["Content-Type"], headers["Content-Encoding"]) == (content_type, content_encoding)
    assert from_headers(headers, body) == message


def test_a_get_describes_no_body(service):
    send(service.url, Message(b"\x1f", content_encoding="gzip"), method="GET")
    assert not [name for name in service.seen[0][2] if name.startswith("Content-")]


def test_a_failure_goes_out_only_from_a_rule_that_reads_dead_letters(site, service):
    service.answer = lambda request: request.reply(500 if request.path == "/orders" else 200)
    site.configure(f"""
        [queues.IN]
        [rules.orders]
        from = "IN"
        task = {{ http = "{service.url}/orders" }}
        retry = {{ attempts = 2, delay = "10ms" }}
        [rules.tell]
        from = {{ dead = "IN" }}
        task = {{ http = "{service.url}/dead" }}
    """)
    site.post("IN", [Message("x")])
    site.drain(status=None)
    failures = [(path, from_headers(headers, body).failure) for _, path, headers, body, _ in service.seen]
    assert failures[:2] == [("/orders", None)] * 2
    assert failures[2][0] == "/dead" and "answered 500" in failures[2][1].error


def look_up(service, **keys):
    return through(Message("{}"), {"lookup": service.url, **keys})


def test_each_lookup_gets_its_own_record_after_early_hints(service):
    def answer(request):
        if request.path == "/alice":
            request.wfile.write(HINTS)
        request.reply(200, json.dumps(request.path).encode())

    service.answer = answer
    with unsplit(steps({"lookup": service.url + "/{id}", "into": "body"})) as apply:
        assert [apply(Message(id=name)).json() for name in ("alice", "bob", "eve")] == ["/alice", "/bob", "/eve"]


@pytest.mark.parametrize("into", [{}, {"into": "body"}])
@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: 2\r\n\r\n1234",
        b"Content-Length: 9\r\n\r\n12",
        b"Transfer-Encoding: chunked\r\n\r\n2\r\n12\r\n",
    ],
)
def test_part_of_a_record_is_no_record(service, rest, into):
    service.answer = lambda request: (request.wfile.write(b"HTTP/1.1 200 OK\r\n" + rest), request.hang_up())
    with pytest.raises(Unavailable, match="broke off"):
        look_up(service, **into)


def test_a_lookup_that_only_waits_takes_a_record_in_any_format(service):
    for body in (b"<customer id='17'/>", b"\xff\xd8", b"1" * 2**21):
        service.answer = lambda request, body=body: request.reply(200, body, Content_Type="application/xml")
        assert look_up(service) == Message("{}")
    assert "*/*" in service.seen[0][2]["Accept"]
    for status, body in ((200, b" null\n"), (200, b"\n"), (202, b'{"job": 1}')):
        service.answer = lambda request, answer=(status, body): request.reply(*answer)
        with pytest.raises(Retry, match="not there yet"):
            look_up(service)


def test_a_record_is_read_as_declared(service):
    for charset in ("utf-8", "latin1", "utf-16"):
        body = gzip.compress('{"city": "Liège"}'.encode(charset))
        headers = {"Content_Type": f"application/json; charset={charset}", "Content_Encoding": "gzip"}
        service.answer = lambda request, body=body, headers=headers: request.reply(200, body, **headers)
        assert look_up(service, into="body").json() == {"city": "Liège"}
    service.answer = lambda request: request.reply(200, gzip.compress(bytes(2**21)), Content_Encoding="gzip")
    with pytest.raises(Reject, match="over max_size"):
        look_up(service, into="body")
    service.answer = lambda request: request.reply(400, gzip.compress(b"no such field"), Content_Encoding="gzip")
    with pytest.raises(Reject) as raised:
        look_up(service)
    assert "no such field" in raised.value.detail


def test_a_tombstone_passes_a_lookup_into_its_body(service):
    assert through(Message(None), {"lookup": service.url + "/{body.id}", "into": "body.customer"}) == Message(None)


def test_large_bodies_and_kept_connections_with_tls():
    files = certificates()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(files.server_cert, files.server_key)
    large = random.Random(1).randbytes(8_000_000)
    with Service(context) as service:
        service.answer = lambda request: (request.wfile.write(HINTS), request.reply(200, large[:50_000]))
        destination = task(http=service.url, tls={"ca_file": files.ca}).destination(1)
        assert hand_over(destination, [Message(large)] * 2) == [Done.DELIVERED] * 2
    assert service.bodies == [large] * 2 and len({client for *_, client in service.seen}) == 1
