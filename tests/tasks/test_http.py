import ssl
import threading
import time
from base64 import b64encode
from email.utils import formatdate

import pytest

from bridge import Message, Reject, Retry, Unavailable
from bridge.contracts import Done
from bridge.errors import Down
from bridge.tasks.http_headers import from_headers
from tests.brokers.tls import certificates
from tests.support import eventually, hand_over
from tests.tasks.driving import Driver, task
from tests.tasks.service import Service


def send(url, message=None, **keys):
    return hand_over(task(http=url, **keys).destination(1), [message or Message("x")])[0]


def test_the_request(service):
    message = Message(b"\xff\xd8", {"unEntier": 1999, "é": "a\r\nX-Evil: 1"}, content_type="image/jpeg")
    with Driver(task(http=f"{service.url}/in?a=b@c", method="put").destination(1)) as driver:
        (delivery,) = driver.submit(message)
        assert driver.reports.get(timeout=30) == (delivery, Done.DELIVERED)
        driver.destination.write([delivery])
        assert driver.reports.get(timeout=30) == (delivery, Done.DELIVERED)
    (method, path, headers, body, client), (_, _, again, _, same_client) = service.seen
    assert (method, path, headers["Content-Type"]) == ("PUT", "/in?a=b@c", "image/jpeg")
    assert from_headers(headers, body) == message and "X-Evil" not in headers
    assert headers["Idempotency-Key"] == again["Idempotency-Key"] == delivery.key.hex()
    assert client == same_client


def test_configured_headers(service):
    headers = {"X-Order": "order {body.id}", "content-type": "application/vnd.order"}
    assert send(service.url, Message('{"id": "é"}', {"a": 1}), headers=headers, metadata=False) is Done.DELIVERED
    sent = service.seen[0][2]
    assert sent["X-Order"].encode("latin-1").decode() == "order é"
    assert sent.get_all("Content-Type") == ["application/vnd.order"]
    assert not [name for name in sent if name.startswith("Bridge")]
    assert type(send(service.url, Message(r'{"id": "1\r\nX-Evil: 1"}'), headers=headers)) is Reject
    assert len(service.seen) == 1


def test_statuses(service):
    service.answer = lambda request: request.reply(int(request.body), b"said so", Location="/elsewhere")
    meanings = {
        Retry: [301, 307, 408, 409, 500],
        Reject: [400, 404, 422],
        Unavailable: [401, 403, 429, 502, 503, 504],
    }
    for kind, statuses in meanings.items():
        for status in statuses:
            outcome = send(service.url, Message(str(status)))
            assert type(outcome) is kind and str(status) in str(outcome) and "said so" in outcome.detail
    assert set(service.paths) == {"/"}
    own = {"retry_on": ["4xx", 503], "reject_on": [410, "5xx"]}
    outcomes = [type(send(service.url, Message(status), **own)) for status in ("404", "503", "410", "502")]
    assert outcomes == [Retry, Retry, Reject, Reject]


def test_retry_after(service):
    service.answer = lambda request: request.reply(503, Retry_After=request.body.decode())
    assert [send(service.url, Message(text)).not_before for text in ("120", "soon", "9" * 30)] == [120, 0, 86400]
    assert 500 < send(service.url, Message(formatdate(time.time() + 600, usegmt=True))).not_before <= 600


def test_as_many_requests_in_flight_as_consumers(service):
    barrier = threading.Barrier(8, timeout=30)
    service.answer = lambda request: (barrier.wait(), request.reply(200, b"ok"))
    assert hand_over(task(http=service.url).destination(8), [Message()] * 24) == [Done.DELIVERED] * 24
    assert len({client for *_, client in service.seen}) == 8


def test_the_timeout_covers_a_server_that_drips(service):
    service.answer = lambda request: request.drip(b"HTTP/1.1 200 OK\r\nX-Slow: ")
    outcome = send(service.url, timeout="200ms")
    assert type(outcome) is Unavailable and "timed out after 0.2 s" in str(outcome)


def test_a_success_stands_though_its_body_never_ends(service):
    service.answer = lambda request: request.drip(b"HTTP/1.1 200 OK\r\n\r\n")
    assert send(service.url, timeout="200ms") is Done.DELIVERED


def test_a_connection_that_the_server_closed_is_replaced(service):
    answers = iter([lambda r: r.reply(204), lambda r: r.hang_up(), lambda r: (r.reply(204), r.hang_up())] * 2)
    service.answer = lambda request: next(answers)(request)
    assert hand_over(task(http=service.url).destination(1), [Message()] * 3) == [Done.DELIVERED] * 3
    service.answer = lambda request: request.hang_up()
    assert type(send(service.url)) is Unavailable


def test_a_stopped_service_is_down():
    with Service() as service:
        driver = Driver(task(http=service.url).destination(1)).__enter__()
    driver.submit(Message("x"))
    assert type(driver.outcomes(1)["x"]) is Down
    driver.destination.close()
    with pytest.raises(Down, match=rf"^rules\.r\.task\.http: cannot connect to {service.url}: Connection refused$"):
        send(service.url)


def test_close_breaks_off_requests(service):
    ended = threading.Event()
    service.answer = lambda request: (request.rfile.read(1), ended.set())
    with Driver(task(http=service.url, timeout="10m").destination(1)) as driver:
        driver.submit(Message())
        eventually(lambda: service.seen)
    assert ended.wait(30) and driver.reports.empty()


def test_secrets_are_sent_and_never_shown(service, monkeypatch):
    monkeypatch.setenv("PASSWORD", "p@ss/w#rd")
    monkeypatch.setenv("KEY", "k&y={body}")
    service.answer = lambda r: r.reply(500, f"{r.path} {r.headers}".encode() + b"x" * 500_000)
    url = service.url.replace("//", "//app:${PASSWORD}@") + "/in?key=${KEY}"
    headers = {"X-Key": "${KEY}", "X-Token": "Bearer written-out", "Accept": "text/csv"}
    outcome = send(url, headers=headers)
    _, path, sent, *_ = service.seen[0]
    login = b64encode(b"app:p@ss/w#rd").decode()
    assert (path, sent["Authorization"], sent["X-Key"]) == (
        "/in?key=k%26y%3D%7Bbody%7D",
        f"Basic {login}",
        "k&y={body}",
    )
    shown = f"{outcome} {outcome.detail} {task(http=url)} {task(http=url, headers=headers)!r}"
    assert not [secret for secret in ("w#rd", "k&y", "k%26y", login, "written-out") if secret in shown]
    assert "text/csv" in outcome.detail and len(outcome.detail) <= 2000


def test_a_reference_may_hold_the_start_of_the_url(service, monkeypatch):
    monkeypatch.setenv("BASE", f"{service.url}/api/")
    assert send("${BASE}/orders/{id}", Message(id="1")) is send("${BASE}") is Done.DELIVERED
    assert service.paths == ["/api/orders/1", "/api/"]
    with pytest.raises(Down, match=r"rules\.r\.task\.http: the environment variable NOT_SET"):
        send("${NOT_SET}")


def test_tls():
    files = certificates()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=files.ca)
    context.load_cert_chain(files.server_cert, files.server_key)
    context.verify_mode = ssl.CERT_REQUIRED
    tls = {"ca_file": files.ca, "cert_file": files.client_cert, "key_file": files.client_key}
    with Service(context) as service:
        assert send(service.url, tls=tls) is Done.DELIVERED
        assert isinstance(send(service.url, tls={"ca_file": files.ca}), Down | Unavailable)
        with pytest.raises(Down, match="certificate verify failed"):
            send(service.url, tls={**tls, "ca_file": files.other_ca})
        with pytest.raises(Down, match=r"(?i)mismatch"):
            send(service.url.replace("127.0.0.1", "localhost"), tls=tls)
        service.answer = lambda request: request.drip(b"HTTP/1.1 200 OK\r\nX-Slow: ")
        assert "timed out" in str(send(service.url, tls=tls, timeout="500ms"))
    assert task(http=service.url, tls={"ca_file": "missing.pem"}).faults()[0].startswith("rules.r.task.tls.ca_file: ")


@pytest.mark.parametrize(
    ("table", "fault"),
    [
        ({"http": "ftp://127.0.0.1/"}, "expected http://"),
        ({"http": "127.0.0.1/in"}, "expected http://"),
        ({"http": "http://app:pa/ss@127.0.0.1/"}, "percent-encoded"),
        ({"http": "http://{parameters.host}/"}, "not in the host"),
        ({"http": "http://127.0.0.1{parameters.path}"}, "not in the host"),
        ({"http": "http://127.0.0.1/{body..id}"}, "column 24"),
        ({"headers": {"Content-Length": "1"}}, "not a header that can be set"),
        ({"headers": {"X-A": "{"}}, "X-A: unmatched"),
        ({"retry_on": [200]}, "from 300 to 599"),
        ({"retry_on": [404], "reject_on": ["404"]}, "in both"),
    ],
)
def test_bad_settings(table, fault):
    with pytest.raises(ValueError, match=fault):
        task(**{"http": "http://127.0.0.1/", **table})
