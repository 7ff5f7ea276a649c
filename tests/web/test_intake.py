import socket
import threading
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal
from itertools import count

import psutil
import psycopg
import pytest
import urllib3

from bridge import Message
from bridge.errors import Down
from bridge.operations.post import prepare
from bridge.operations.receipts import Receipts
from bridge.tasks.http_headers import to_headers
from bridge.transports.database.destination import Conflict
from tests.brokers import Proxy
from tests.support import eventually
from tests.web.client import SECRETS, Served, addresses, tokens

CONFIG = f"[queues.IN]\n[server]\n{tokens('IN')}"


def with_id(served, queue, id):
    return [message for message in served.site.peek(queue) if message.id == id]


def test_a_message_arrives_as_the_http_task_sends_it_and_without_credentials(served, name):
    parameters = {"uneChaine": "é\n日本", "n": 1999, "price": Decimal("1.10"), "plain": "text"}
    sent = Message(bytes(range(256)) * 1000, parameters, name, "c1", content_type="image/jpeg", priority=4)
    headers = to_headers(sent) | {"Cookie": "session=sesame", "X-Api-Key": "sesame"}
    assert served.post("IN", sent.body, headers=headers).status == 204
    assert with_id(served, "IN", name) == [sent]
    stored = b"".join(path.read_bytes() for path in served.site.folder.glob("bridge.db*"))
    assert b"sesame" not in stored and SECRETS["crm"].encode() not in stored


def test_a_topic_fans_out_once_for_a_key(served, name):
    for _ in range(2):
        assert served.post("NEWS", headers={"Bridge-Id": name, "Bridge-Param-tier": "basic"}, key=name).status == 204
    assert [len(with_id(served, queue, name)) for queue in ("ALL", "VIP")] == [1, 0]


def test_a_secret_may_be_a_basic_password_at_the_intake_only(served):
    def basic(token):
        return {"Authorization": "Basic " + b64encode(f"anyone:{SECRETS[token]}".encode()).decode()}

    assert served.post("IN", token=None, headers=basic("crm")).status == 204
    assert served.request("GET", "/api/status", headers=basic("ops")).status == 401


@pytest.mark.parametrize(
    ("status", "reason", "queue", "options"),
    [
        (401, "send a token", "IN", {"token": None}),
        (401, "unknown token", "NOWHERE", {"token": "wrong"}),
        (403, "crm may not post to CLOSED", "CLOSED", {}),
        (403, "ops may not post to IN", "IN", {"token": "ops"}),
        (404, "no queue or topic is named", "NO%0A%1BWHERE", {}),
        (400, "Bridge-Parameters is not JSON", "IN", {"headers": {"Bridge-Parameters": "{"}}),
        (400, "Idempotency-Key", "IN", {"key": "k" * 501}),
    ],
)
def test_a_refusal_is_one_line(served, status, reason, queue, options):
    answer = served.post(queue, **options)
    assert answer.status == status and reason in answer.data.decode()
    assert answer.data.decode()[:-1].isprintable()


def test_keys_under_concurrent_resends(each_site):
    each_site.configure(CONFIG)
    served = Served(each_site)
    assert served.post("IN", b"first", key="taken").status == 204
    posts = [(f"m{n % 10}", f"k{n % 10}", "crm") for n in range(60)]
    posts[30:30] = [("other", "taken", "crm"), ("first", "taken", "crm"), ("another sender's", "taken", "erp")]
    with ThreadPoolExecutor(16) as threads:
        statuses = list(
            threads.map(lambda post: served.post("IN", post[0].encode(), post[2], key=post[1]).status, posts)
        )
    assert statuses == [204] * 30 + [409] + [204] * 32
    assert sorted(m.text() for m in each_site.peek("IN")) == [
        "another sender's",
        "first",
        *(f"m{n}" for n in range(10)),
    ]


def test_kill_under_load_loses_nothing_that_got_a_204(each_site):
    each_site.configure(CONFIG)
    served, numbers, accepted = Served(each_site), count(), []

    def send():
        with suppress(urllib3.exceptions.HTTPError):
            for number in numbers:
                if served.post("IN", str(number).encode()).status == 204:
                    accepted.append(number)

    senders = [threading.Thread(target=send) for _ in range(32)]
    for sender in senders:
        sender.start()
    try:
        eventually(lambda: len(accepted) > 600)
    finally:
        served.instance.kill()
    for sender in senders:
        sender.join()
    stored = [int(message.body) for message in each_site.peek("IN")]
    assert set(accepted) <= set(stored) and len(set(stored)) == len(stored)
    if each_site.store_url.startswith("postgres"):
        with psycopg.connect(each_site.store_url) as connection:
            commits = connection.execute("SELECT count(DISTINCT xmin::text) FROM bridge_messages").fetchone()[0]
        assert commits < len(stored)


def test_a_silent_store_gives_503_and_then_recovers(site, postgres):
    with Proxy(postgres.port) as proxy:
        site.store_url = postgres.database().replace(f":{postgres.port}/", f":{proxy.port}/")
        site.configure(CONFIG + 'timeout = "1s"\n')
        served = Served(site)
        eventually(lambda: served.post("IN", b"before", key="0").status == 204)
        proxy.stall()
        answer = served.post("IN", b"during", key="1")
        assert (answer.status, answer.headers["Retry-After"]) == (503, "5")
        assert [served.request("GET", path).status for path in ("/healthz", "/readyz")] == [200, 503]
        proxy.resume()
        proxy.cut()
        eventually(lambda: served.post("IN", b"during", key="1").status == 204)
        eventually(lambda: served.request("GET", "/readyz").status == 200)
        assert [message.body for message in site.peek("IN")] == [b"before", b"during"]


def test_oversized_and_stalled_uploads_are_cut_off_and_not_held_in_memory(site):
    site.configure(CONFIG + 'timeout = "2s"\nmax_body = "30MB"\n')
    served = Served(site)
    process = psutil.Process(served.instance.pid)
    before = process.memory_info().rss
    head = f"POST /queues/IN/messages HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {SECRETS['crm']}\r\n".encode()

    def begin(*parts):
        link = socket.create_connection(served.address, 30)
        with suppress(ConnectionError):
            for part in parts:
                link.sendall(part)
        return link

    def rest(link):
        with link, link.makefile("rb") as file, suppress(ConnectionError):
            return file.read()
        return b""

    megabyte = bytes(10**6)
    stalled = [begin(head, b"Content-Length: 30000000\r\n\r\n", *[megabyte] * 25) for _ in range(4)]
    assert process.memory_info().rss - before < 25 * 10**6
    declared = begin(head, b"Content-Length: 30000001\r\n\r\n")
    chunked = begin(head, b"Transfer-Encoding: chunked\r\n\r\n", *[b"f4240\r\n" + megabyte + b"\r\n"] * 40)
    silent, half_a_head, endless_head = begin(), begin(head), begin(head, b"X: ", b"x" * 10**6)
    assert all(rest(link).startswith(b"HTTP/1.1 408") for link in stalled)
    assert all(rest(link).startswith(b"HTTP/1.1 413") for link in (declared, chunked))
    assert rest(silent) == rest(half_a_head) == b""
    assert rest(endless_head)[:12] in (b"HTTP/1.1 400", b"")
    assert site.peek("IN") == []
    assert served.post("IN").status == 204


def test_a_key_for_a_broker_gets_its_receipt_only_after_the_confirmation(site):
    site.configure("")
    sent = []

    def confirm(deliveries):
        sent.extend(delivery.message.text() for delivery in deliveries)
        return {}

    def post(send, *pairs):
        deliveries = [prepare(Message(body), key) for body, key in pairs]
        failures = receipts.once(deliveries, send)
        return [failures.get(delivery) and type(failures[delivery]) for delivery in deliveries]

    with site.api() as bridge:
        receipts = Receipts(bridge.context.writing, "broker Q", 60)
        assert post(lambda deliveries: dict.fromkeys(deliveries, Down()), ("a", "1"), ("a", "1")) == [Down, Down]
        assert post(confirm, ("a", "1"), ("a", "1"), ("b", "1"), ("c", None)) == [None, None, Conflict, None]
        assert post(confirm, ("a", "1"), ("b", "1"), ("c", None)) == [None, Conflict, None]
    assert sent == ["a", "c", "c"]


def test_a_queue_on_a_broker(site, rabbitmq, name):
    site.configure(
        f'[queues.IN]\nurl = "{rabbitmq.url}"\nname = "{name}"\nqueue_type = "classic"\n[server]\n{tokens("IN")}'
    )
    served = Served(site)
    statuses = [served.post("IN", body, headers={"Bridge-Id": "a1"}, key="k").status for body in (b"a", b"a", b"b")]
    assert statuses == [204, 204, 409]
    assert [item["body"] for item in served.api("/queues/IN/messages")["messages"]] == ["a"]
    visitor = served.sign_in()
    assert "a1" not in visitor.page("messages?queue=IN").replace(visitor.csrf, "")
    (address,) = addresses(visitor.page("messages?queue=IN&source=1&q=a1"), "message")
    assert visitor.request("GET", addresses(visitor.page(address), "body")[0]).data == b"a"
    eventually(lambda: b'bridge_queue_backlog{queue="IN"} ' in served.request("GET", "/metrics", "viewer").data)
