import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from bridge import Message
from bridge.web.api import ROUTES
from tests.support import eventually
from tests.web.conftest import delivered, rejected


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.path)
def test_each_route_needs_its_role(served, route):
    method, path = "POST" if "POST" in route.methods else "GET", "/api" + re.sub(r"\{.*?\}", "work", route.path)
    refused = {None: 401, "wrong": 401, "crm": 403} | ({"viewer": 403} if method == "POST" else {})
    assert {token: served.request(method, path, token).status for token in refused} == refused


def test_two_edits_at_once_deliver_one_version(served, fail, name):
    (letter,) = fail(Message('{"qty":-1}', {"n": 1}, name))

    def replay(quantity):
        terms = {"ids": [letter["row"]], "edit": {"body": f'{{"qty":{quantity}}}'}}
        return served.request("POST", "/api/dead/replay", "ops", json=terms).status

    with ThreadPoolExecutor(2) as threads:
        statuses = list(threads.map(replay, (1, 2)))
    assert sorted(statuses) == [200, 404]
    assert delivered(served, name) == [f"{name} b'{{\"qty\":{statuses.index(200) + 1}}}' {{'n': 1}}"]
    assert {"who": "ops", "action": "edit and replay"}.items() <= served.api("/actions")["actions"][0].items()


@pytest.mark.parametrize("rate", ["100/s", "100", 100])
def test_a_rate_may_be_a_bare_number(served, fail, name, rate):
    (letter,) = fail(rejected(name, "too fast"))
    assert "not a rate" in served.api("/dead/replay", {"ids": [letter["row"]], "rate": 0}, 400)["error"]
    assert served.api("/dead/replay", {"ids": [letter["row"]], "rate": rate, "edit": {"parameters": {}}})["count"] == 1
    assert delivered(served, name)


def test_dead_letters_are_listed_grouped_and_deleted(served, fail):
    fail(*(rejected(f"paged-{n}", f"paged order {n}00 is unknown", bytes(70_000 * (n == 4))) for n in range(1, 5)))
    first = served.api("/dead?error=PAGED&limit=3")
    second = served.api(f"/dead?error=PAGED&limit=3&after={first['next']}")
    assert [item["id"] for item in first["messages"] + second["messages"]] == [f"paged-{n}" for n in range(1, 5)]
    assert second["next"] is None and second["messages"][0]["body_omitted"]
    assert len(served.api("/dead/paged-4")["body"]) == 70_000
    assert sum(group["count"] for group in served.api("/dead/summary?error=paged&rules=work")["groups"]) == 4
    for terms in ({}, {"error": ""}, {"ids": []}, {"all": True, "eror": "paged"}, {"queues": ["NOWHERE"]}, []):
        assert served.api("/dead/delete", terms, 400)["error"]
    assert served.api("/dead/delete", {"error": "paged", "dry_run": True})["count"] == 4
    assert served.api("/dead/delete", {"error": "paged", "limit": 3}) == {"count": 3}
    assert [item["id"] for item in served.api("/dead?error=paged")["messages"]] == ["paged-4"]


def test_retries_pauses_and_the_backlog(served, fail, name):
    fail(*(Message(b"", {"fail_first": True}, f"{name}-{n}") for n in range(2)), path="/retries")
    assert served.api("/retries/reject", {"ids": [f"{name}-0"]}) == {"count": 1}
    assert served.api(f"/dead/{name}-0")["failure"]["error"].startswith("rejected by ops")
    assert served.api("/rules/work/pause", {})["rules"] == ["work"]
    try:
        assert served.api("/status")["rows"][0]["reason"] == "paused by ops"
        assert served.api("/retries/now", {"search": f"{name}-1"}) == {"count": 1}
        served.post("WORK", b"unwanted", headers={"Bridge-Id": name})
        assert served.api(f"/queues/WORK/messages/{name}")["body"] == "unwanted"
        assert served.api("/queues/WORK/delete", {"ids": [name]}) == {"count": 1}
    finally:
        served.api("/rules/work/resume", {})
    assert delivered(served, f"{name}-1")
    assert eventually(lambda: served.api("/reports?rules=work")["reports"])


def test_metrics_have_all_that_the_example_alerts_use(served, fail, name):
    served.post("WORK")
    fail(rejected(name, "for the metrics"))

    def scrape():
        families = list(text_string_to_metric_families(served.request("GET", "/metrics", "viewer").data.decode()))
        found = {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}
        return found["bridge_rule_delivery_seconds_count", "work"] and found["bridge_queue_dead", "WORK"] and found

    found = eventually(scrape)
    assert found["bridge_rule_messages_total", "delivered", "work"] >= 1
    assert found["bridge_intake_requests_total", "204", "WORK"] >= 1
    assert sum(value for key, value in found.items() if key[0] == "bridge_rule_state") == 1
    rules = (Path(__file__).parents[2] / "config/prometheus-alerts.yml").read_text()
    assert set(re.findall(r"\bbridge_\w+", rules)) <= {key[0] for key in found}
    assert [served.request("GET", "/metrics", token).status for token in (None, "crm")] == [401, 403]
