"""The STOMP destination and a scripted server, for answers that a real broker does not give on demand."""

import re
import socket
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from bridge.contracts import NOT_STARTED, Done
from bridge.errors import Down, Reject, Unavailable, Unconfirmed
from bridge.message import Message
from tests.support import hand_over, make_queue
from tests.transports.test_activemq import CONTEXT, numbered

SILENCE = object()


@contextmanager
def scripted(answer, seconds_a_read=0):
    """Yields a URL, and the numbers of the committed messages.

    `answer(command, number)` gives an error's text, SILENCE, or None for success. As on Classic, a SEND without a
    receipt cannot be refused by itself, so only those with one are asked about.
    """
    committed, transactions = [], {}

    def handle(command, headers):
        pending = transactions.setdefault(headers.get("transaction"), [])
        number = int(headers["n"]) if command == "SEND" else None
        error = answer(command, number) if "receipt" in headers else None
        if command == "SEND" and not error:
            pending.append(number)
        elif command in ("COMMIT", "ABORT"):
            committed.extend(pending if command == "COMMIT" and not error else ())
            pending.clear()
        if "receipt" not in headers or error is SILENCE:
            return ""
        return (f"ERROR\nmessage:{error}" if error else "RECEIPT") + f"\nreceipt-id:{headers['receipt']}\n\n\0\n"

    def serve():
        with server.accept()[0] as peer, suppress(OSError):
            peer.recv(4096)
            peer.sendall(b"CONNECTED\nversion:1.2\nserver:ActiveMQ/6\n\n\0\n")
            stream = bytearray()
            while data := peer.recv(2**18):
                time.sleep(seconds_a_read)  # This is the slow network.
                stream += data
                while b"\0" in data and (end := stream.find(b"\0")) >= 0:
                    head = stream[: stream.find(b"\n\n")].decode().lstrip()
                    del stream[: end + 1]
                    peer.sendall(handle(head.partition("\n")[0], dict(re.findall(r"\n(.*?):(.*)", head))).encode())

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield f"stomp://127.0.0.1:{server.getsockname()[1]}", committed


def send(address, messages, **keys):
    return hand_over(make_queue(address, "a", **keys).destination(CONTEXT), messages)


def test_order_holds_when_a_batch_had_to_wait_for_space():
    refusals = {499: "send completed while waiting for space"}
    with scripted(lambda command, number: refusals.pop(number, None)) as (address, committed):
        assert set(send(address, numbered(1500))) == {Done.DELIVERED}
    assert committed == list(range(1500)) and not refusals


def test_the_messages_around_one_that_is_too_large_arrive_in_order():
    with scripted(lambda command, number: "it is too large" if number == 499 else None) as (address, committed):
        outcomes = send(address, numbered(1500))
    assert isinstance(outcomes.pop(499), Reject) and set(outcomes) == {Done.DELIVERED}
    assert committed == [number for number in range(1500) if number != 499]


def test_nothing_passes_a_message_that_is_refused_for_an_unknown_reason():
    with scripted(lambda command, number: "no" if number == 499 else None) as (address, committed):
        outcomes = send(address, numbered(500))
    assert isinstance(outcomes.pop(), Unavailable) and set(outcomes) <= {NOT_STARTED, Done.DELIVERED}
    assert committed == [number for number, outcome in enumerate(outcomes) if outcome is Done.DELIVERED]


@pytest.mark.parametrize(("error", "reason"), [("no", "the commit failed: no"), (SILENCE, "confirmed nothing for 2 s")])
def test_only_the_batch_whose_commit_is_in_doubt_is_unconfirmed(error, reason):
    with scripted(lambda command, number: error if command == "COMMIT" else None) as (address, _):
        outcomes = send(address, numbered(1500), send_timeout="2s")
    assert [type(outcome) for outcome in outcomes] == [Unconfirmed] * 500 + [Down] * 1000
    assert all(reason in str(outcome) for outcome in outcomes)


def test_a_slow_upload_is_no_outage():
    with scripted(lambda command, number: None, seconds_a_read=0.015) as (address, committed):
        assert send(address, [Message(b"x" * 2**26, {"n": 0})], send_timeout="2s") == [Done.DELIVERED]
    assert committed == [0]
