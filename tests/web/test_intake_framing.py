"""A 204 from the intake, or a return from `post`, stands for the whole of the message that was sent."""

import gzip
import socket

import pytest

from bridge import Message
from bridge.contracts import NOT_STARTED, Destination, Done
from bridge.errors import DeliveryError
from bridge.operations.post import Poster, prepare
from bridge.transports.kit.writer import Writer
from tests.web.client import SECRETS


def exchange(served, id, headers, *parts):
    """Sends one request in these parts, the first with its head, and returns the status and the stored bodies."""
    lines = ["POST /queues/IN/messages HTTP/1.1", "Host: x", f"Authorization: Bearer {SECRETS['crm']}"]
    head = "\r\n".join([*lines, f"Bridge-Id: {id}", *headers, "", ""]).encode()
    with socket.create_connection(served.address, 30) as link, link.makefile("rb") as answer:
        link.sendall(head + parts[0])
        for part in parts[1:]:
            assert answer.readline().startswith(b"HTTP/1.1 100") and answer.readline() == b"\r\n"
            link.sendall(part)
        status = int(answer.readline().split()[1])
    assert served.post("IN").status == 204  # committed after whatever the request has led to
    return status, [message.body for message in served.site.peek("IN") if message.id == id]


H2C = ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"]
CHUNKED = b"2\r\nor\r\n3\r\nder\r\n0\r\n\r\n"


@pytest.mark.parametrize(
    ("headers", "parts"),
    [
        ([*H2C, "Content-Length: 5"], [b"order"]),  # as Java's HttpClient and `curl --http2` send it
        ([*H2C, "Content-Length: 5", "Expect: 100-continue"], [b"", b"order"]),
        ([*H2C, "Transfer-Encoding: chunked"], [CHUNKED]),
        (["Transfer-Encoding: Chunked"], [CHUNKED[:-2] + b"Bridge-Id: from-a-trailer\r\n\r\n"]),
        (["Content-Length: 5", "Connection: close"], [b"order\r\n"]),
    ],
)
def test_the_whole_body_arrives(served, name, headers, parts):
    assert exchange(served, name, headers, *parts) == (204, [b"order"])


@pytest.mark.parametrize(
    ("status", "headers", "body"),
    [
        (400, ["Content-Length: 10"], '{"a": "é"}'.encode()),  # characters were counted, and not bytes
        (400, ["Content-Length: 10", "Connection: close"], '{"a": "é"}'.encode()),
        (400, ["Transfer-Encoding: chunked"], b"2\r\norder\r\n0\r\n\r\n"),
        (411, ["Content-Type: application/json"], b""),  # its body would follow, with nothing to say so
        (501, ["Transfer-Encoding: gzip, chunked"], CHUNKED),
        (400, ["Content-Length: 5", "Content-Range: bytes 0-4/10"], b"order"),
        (400, ["Content-Length: 5", "Idempotency-Key: a", "Idempotency-Key: b"], b"order"),
    ],
)
def test_a_body_in_doubt_is_refused_and_not_stored(served, name, status, headers, body):
    assert exchange(served, name, headers, body) == (status, [])


def test_a_compressed_body_is_kept_as_it_came_and_read_as_declared(served, name):
    body = gzip.compress(b'{"qty": 1}')
    headers = {"Bridge-Id": name, "Content-Type": "application/json", "Content-Encoding": "gzip"}
    assert served.post("IN", body, headers=headers).status == 204
    (message,) = [message for message in served.site.peek("IN") if message.id == name]
    assert (message.body, message.json()) == (body, {"qty": 1})


def test_a_key_does_not_swallow_a_message_with_another_meaning(served, name):
    assert served.post("IN", key=name).status == 204
    for header in "Content-Encoding", "Bridge-Reply-To", "Bridge-Priority", "Bridge-Group-Seq":
        assert served.post("IN", headers={header: "1"}, key=name).status == 409, header
    assert served.post("IN", headers={"Bridge-Timestamp": "2026-01-31T12:00:00Z"}, key=name).status == 204


class Answering(Destination):
    def __init__(self, outcome):
        self.outcome = outcome

    def open(self, report):
        self.report = report

    def write(self, deliveries):
        self.report(deliveries, self.outcome)

    def close(self):
        pass


@pytest.mark.parametrize("outcome", [NOT_STARTED, None, "delivered"])
def test_only_done_confirms_a_post(outcome):
    poster, delivery = Poster(Writer(destination := Answering(outcome))), prepare(Message(b"x"))
    assert isinstance(poster.post_each([delivery])[delivery], DeliveryError)
    with pytest.raises(DeliveryError):
        poster.submit([delivery]).result(30)
    destination.outcome = Done.DELIVERED
    assert poster.post_each([delivery]) == {}
