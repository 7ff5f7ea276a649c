"""The scenarios in config/, with short times and a kill -9 in the middle."""

import json
import time
from collections import Counter
from itertools import pairwise

import pytest

from bridge import Message
from tests.support import eventually
from tests.tasks.service import Service


@pytest.fixture
def forwarding(each_site, example, service, closed_port):
    """`service` is the pager; the service to forward to is stopped."""

    def configure(expire_after):
        times = {'"1d"': '"1s"', '"2d"': f'"{expire_after}"', '"1m"': '"100ms"', '"60m"': '"400ms"'}
        urls = {"${SERVICE_URL}": f"http://127.0.0.1:{closed_port}/in", "${PAGER_URL}": service.url}
        each_site.configure(example("store-and-forward.toml", times | urls))
        each_site.post("OUTBOX", [Message(f"<n>{n}</n>", content_type="application/xml") for n in range(20)])
        return each_site

    return configure


def pages(pager):
    return list(dict.fromkeys((alert["alert"], alert["status"]) for alert in map(json.loads, pager.bodies)))


def test_everything_arrives_if_the_service_returns_in_time(forwarding, service, closed_port):
    site = forwarding("1h")
    first = site.start()
    site.until("forward", state="outage")
    first.kill()
    site.start()
    eventually(lambda: ("overdue", "raised") in pages(service))
    with Service(port=closed_port) as returned:
        site.until("forward", delivered=20, backlog=0, dead=0)
    assert returned.bodies == [f"<n>{n}</n>".encode() for n in range(20)]
    assert {headers["Content-Type"] for _, _, headers, _, _ in returned.seen} == {"application/xml"}
    eventually(lambda: pages(service) == [("overdue", "raised"), ("overdue", "cleared")])


def test_messages_expire_if_the_service_stays_away(forwarding, service):
    site = forwarding("6s")
    first = site.start()
    eventually(lambda: pages(service))
    first.kill()
    site.start()
    site.until("forward", dead=20, backlog=0)
    assert {dead["failure"]["error"] for dead in site.json("dead", "list")} == {"expired: not delivered within 6s"}
    eventually(lambda: set(pages(service)) == {("overdue", "raised"), ("overdue", "cleared"), ("dead", "raised")})


def test_a_service_that_is_unavailable_is_tried_less_and_less_often(site, example, service):
    times = []
    service.answer = lambda request: (times.append(time.monotonic()), request.reply(503))
    changes = {'"1m"': '"100ms"', '"60m"': '"400ms"', "${SERVICE_URL}": service.url, "${PAGER_URL}": service.url}
    site.configure(example("store-and-forward.toml", changes))
    site.post("OUTBOX", [Message("x")])
    site.start()
    eventually(lambda: len(times) > 5)
    waits = [after - before for before, after in pairwise(times)]
    assert all(wait >= least for wait, least in zip(waits, [0.1, 0.2, 0.4, 0.4, 0.4], strict=False))


def test_events_wait_for_their_records_or_fall_out(each_site, example, service):
    site, asked = each_site, Counter()

    def answer(request):
        if request.path == "/fallout":
            return request.reply(204)
        customer = int(request.path.rpartition("/")[2])
        asked[customer] += 1
        # Known from the first, second or third morning on, or never.
        known = customer % 4 < 3 and asked[customer] > customer % 4
        request.reply(200, b'{"name": "Ada"}') if known else request.reply(404)

    service.answer = answer
    changes = {"0 6 * * *": "* * * * * *", "${CRM_URL}": service.url, "${FALLOUT_URL}": f"{service.url}/fallout"}
    site.configure(example("wait-for-data.toml", changes))
    site.post("EVENTS", [*(Message(json.dumps({"id": n}), {"from": "shop"}) for n in range(40)), Message("not JSON")])
    first = site.start()
    eventually(lambda: asked[3] > 1)
    first.kill()
    site.start()
    site.until("enrich", backlog=0, retrying=0, dead=0)
    site.until("fallout", backlog=0, retrying=0, dead=0)
    enriched = sorted((message.json() for message in site.peek("ENRICHED")), key=lambda body: body["id"])
    assert enriched == [{"id": n, "customer": {"name": "Ada"}} for n in range(40) if n % 4 < 3]
    fallen = {body: headers for _, path, headers, body, _ in service.seen if path == "/fallout"}
    assert fallen.keys() == {b"not JSON", *(json.dumps({"id": n}).encode() for n in range(3, 40, 4))}
    failures = {body: json.loads(headers["Bridge-Meta"])["failure"] for body, headers in fallen.items()}
    assert failures.pop(b"not JSON")["attempts"] == 1
    assert {(failure["attempts"], "not there yet" in failure["error"]) for failure in failures.values()} == {(4, True)}
    assert fallen[b'{"id": 3}']["Bridge-Param-from"] == "shop"


def test_marketing_does_not_notice_that_the_erp_is_down(each_site, store_url, example, service, closed_port):
    site = each_site
    urls = {
        "${STORE_URL}": store_url,
        "${ERP_URL}": f"http://127.0.0.1:{closed_port}/",
        "${MARKETING_URL}": service.url,
    }
    site.configure(example("customer-updates.toml", urls))
    instances = {name: site.start("--instance", name) for name in "ab"}
    update = '{"AccountId": 90071992547409%03d, "DisplayName": "Ada", "CreditLimit": 19.90, "Segment": "%s"}'
    canonical = [b'{"id":90071992547409%03d,"name":"Ada","credit":19.90}' % n for n in range(100)]
    site.post("CRM", [Message(update % (n, "VIP" if n % 5 == 0 else "STANDARD")) for n in range(100)])
    site.until("marketing", delivered=20)
    assert sorted(service.bodies) == canonical[::5]
    site.until("erp", state="outage", backlog=100, instances={"a": "outage", "b": "standby"})
    instances["a"].kill()
    with Service(port=closed_port) as erp:
        site.until("erp", backlog=0, instances={"b": "idle"})
    assert erp.bodies == canonical
