import time
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge import Message
from bridge.config import load
from bridge.operations import rows
from bridge.store import browse
from bridge.web.access import SESSION_LASTS, Access
from bridge.web.console import actions, bodies, flows, messages, pages
from tests.support import eventually
from tests.web.client import SECRETS, addresses
from tests.web.conftest import delivered, rejected
from tests.web.filling import fill

HOSTILE = "<img src=x onerror=alert(1)>\"'</textarea>\x1b[2J\u202e\x00"
DEAD = "messages?queue=WORK&tab=dead"


def test_no_page_is_open_without_a_session_and_no_action_to_a_viewer(served):
    viewer = served.sign_in("viewer")
    for route in (*pages.ROUTES, *messages.ROUTES, *actions.ROUTES):
        method = "POST" if "POST" in route.methods else "GET"
        assert served.request(method, route.path).headers["location"].startswith("login")
        if route in actions.ROUTES:
            path = route.path[1:]
            answer = viewer.send(path, {"csrf": viewer.csrf}) if method == "POST" else viewer.request("GET", path)
            assert answer.status == 403
    assert 'action="pause"' not in viewer.page("?wait=1")
    assert [viewer.send("login", {"token": token}).status for token in ("wrong", SECRETS["crm"])] == [401, 403]


def test_cookies_and_forged_forms(served):
    visitor, other = served.sign_in(), served.sign_in()
    cookie = visitor.welcome.headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and SECRETS["ops"] not in cookie
    order = {"rule": "work", "do": "pause"}
    assert visitor.send("pause", order).status == 403
    assert visitor.send("pause", order | {"csrf": other.csrf}).status == 403
    assert visitor.send("pause", order | {"csrf": visitor.csrf}, {"Sec-Fetch-Site": "same-site"}).status == 403
    assert visitor.request("POST", "api/rules/work/pause").status == 401
    assert served.site.row("work")["state"] != "paused"
    assert other.send("login?next=//elsewhere.example", {"token": SECRETS["ops"]}).headers["location"] == "."
    assert "Sign in" in visitor.submit("logout") and visitor.request("GET", "").status == 303


def test_a_session_runs_out_and_cannot_be_prolonged(served, monkeypatch):
    access = Access(load(served.site.path).server)
    session = access.by_secret(SECRETS["viewer"]).new_session()
    assert access.by_session(session).role == "viewer"
    assert [access.by_session(forged) for forged in ("9" + session, "", "é.é.é")] == [None] * 3
    later = time.time() + SESSION_LASTS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert access.by_session(session) is None


def test_markup_and_control_characters_stay_text_on_every_page(served, fail):
    message = Message(HOSTILE, {"error": HOSTILE, HOSTILE: HOSTILE}, HOSTILE, HOSTILE, content_type="text/html")
    (letter,) = fail(message)
    served.site.post("<b>odd</b> & queue", [message])
    visitor, seen = served.sign_in(), set()
    waiting = [
        "?wait=1",
        "reports",
        "instances?wait=1",
        "alerts",
        "activity",
        "messages",
        "messages?tab=dead",
        f"{DEAD}&q=%3Cimg%00",
    ]
    waiting += [f"edit?row={letter['row']}", "messages?queue=%3Cimg+src=x%1B"]
    while waiting:
        seen.add(address := waiting.pop())
        answer = visitor.request("GET", address)
        page = answer.data.decode()
        assert answer.status in (200, 303, 400), address
        assert "<img src=x" not in page and "<b>odd" not in page and not set(page) & set("\x1b\u202e\x00"), address
        links = [answer.headers["location"]] if answer.status == 303 else addresses(page, "messages?")
        waiting += {link for link in links if link not in seen and link not in waiting and len(seen) < 60}
    assert r"&lt;img src=x onerror=alert(1)&gt;" in visitor.page(f"message?row={letter['row']}")
    download = visitor.request("GET", f"body?row={letter['row']}")
    assert (download.data, download.headers["content-type"]) == (message.body, "application/octet-stream")
    assert b"\x1b" not in served.request("GET", "/api/dead", "ops").data
    group = next(found for found in addresses(visitor.page(DEAD), "act") if "onerror" in found)
    assert "Deleted 1 dead letter" in visitor.submit(addresses(visitor.submit(group, do="delete all"), "confirm")[0])
    assert "<img src=x" not in visitor.page("activity")


def test_a_body_of_50_mb_makes_a_small_page(served, name):
    assert served.post("IN", b"[" * 50_000_000, headers={"Bridge-Id": name}).status == 204
    visitor = served.sign_in()
    (address,) = addresses(visitor.page(f"messages?queue=IN&q={name}"), "message")
    for view in ("json", "text", "hex"):
        page = visitor.page(f"{address}&view={view}")
        assert len(page) < 300_000 and "of 50.0 MB" in page
    assert len(visitor.request("GET", addresses(page, "body")[0]).data) == 50_000_000
    served.api("/queues/IN/delete", {"ids": [name]})


def test_deleting_all_that_match_asks_first_and_spares_what_fails_later(served, fail, name):
    fail(*(rejected(f"{name}-{n}", f"{name} is broken") for n in range(3)), rejected(name + "-other", "another error"))
    visitor = served.sign_in()
    question = visitor.submit(addresses(visitor.page(f"{DEAD}&q={name}+is"), "act")[0], do="delete all")
    address = addresses(question, "confirm")[0]
    eventually(lambda: "Delete 3 dead letters?" in visitor.page(address))
    fail(rejected(f"{name}-late", f"{name} is broken"))
    assert "Deleted 3 dead letters." in visitor.submit(address)
    left = [item["id"] for item in served.api("/dead?limit=1000")["messages"] if item["id"].startswith(name)]
    assert left == [f"{name}-other", f"{name}-late"]


def test_an_edit_of_a_version_that_is_gone_is_refused(served, fail, name):
    (letter,) = fail(Message('{"qty":-1}', id=name))
    visitor = served.sign_in()
    (form,) = addresses(visitor.page(f"edit?row={letter['row']}"), "edit")
    kept = visitor.submit(form, body="my work", parameters="{")
    assert "The parameters cannot be read" in kept and "my work" in kept
    assert "Edited and replayed" in visitor.submit(form, body='{"qty":-2}', parameters="{}")
    eventually(lambda: served.api(f"/dead?ids={name}")["messages"])
    assert "your edit was not used" in visitor.submit(form, body='{"qty":3}', parameters="{}")
    (form,) = addresses(visitor.page(f"edit?row={letter['row']}"), "edit")
    visitor.request("POST", form, fields={"csrf": visitor.csrf, "parameters": '{"n": 1}', "file": ("new", b"\xff\x00")})
    assert delivered(served, name) == [rf"{name} b'\xff\x00' {{'n': 1}}"]


@given(st.text(st.sampled_from("a é\n\r\t\x00<&\u202e\ufeff"), max_size=8))
def test_a_body_that_can_be_edited_comes_back_from_a_browser_unchanged(text):
    shown = bodies.editable_body(Message(text), len(text.encode()))
    if shown is not None:
        assert bodies.edited_body(Message(text), shown.replace("\n", "\r\n")) is None
    else:
        assert set(text) & set("\r\x00\u202e\ufeff")


def test_a_search_in_windows_says_where_it_stopped_and_misses_nothing(each_site, monkeypatch):
    monkeypatch.setattr(browse, "WINDOW", 8)
    each_site.configure("[queues.A]\n[queues.B]")
    for queue in "ABA":
        each_site.post(queue, [Message(id="wanted" if n % 20 == 19 else str(n)) for n in range(40)])
    with each_site.api() as bridge:
        found, after, sizes = [], 0, []
        while after is not None:
            page, after = rows.page(
                bridge.context.store, browse.Selection("backlog", search="wanted", after=after), 5, 0
            )
            found += [item.row for item in page]
            sizes.append(len(page))
    assert found == [f"row-{n}" for n in range(20, 121, 20)]
    assert sizes[0] == 0 and max(sizes) == 1


@pytest.mark.parametrize("closing", ["", '[rules.back]\nfrom = "C"\nto = "A"\nsteps = [{ drop_unless = "n = 1" }]'])
def test_the_picture_has_a_place_for_everything(site, closing):
    site.configure(
        "[queues.A]\n[queues.ALONE]\n[queues.D]\n[topics.T]\nsubscriptions = { B = {}, C = {} }\n"
        '[rules.one]\nfrom = "A"\nto = "T"\n[rules.two]\nfrom = "B"\nto = "D"\n'
        '[rules.fallout]\nfrom = { dead = "two" }\nto = "D"\n' + closing
    )
    picture = flows.draw(load(site.path))
    places = {node.name: place for node, place in picture.places.items()}
    assert len(places) == 9 + bool(closing) and len(picture.edges) == 8 + 2 * bool(closing)
    assert all(one != other for one, other in combinations(places.values(), 2))
    assert places["B"][0] < places["two"][0] < places["fallout"][0] < places["D"][0]
    assert all(x + flows.WIDTH <= picture.width and y + flows.HEIGHT <= picture.height for x, y in places.values())


def test_finding_a_dead_letter_does_not_read_the_others(site):
    site.store_url = f"sqlite:///{site.folder}/bridge.db"
    site.configure("[queues.BIG]")
    site.cli("schema", "upgrade")
    fill(site, "dead", 5000)
    with site.api() as bridge:
        store, steps = bridge.context.store, []
        with store.connect() as connection:
            connection.connection.set_progress_handler(lambda: steps.append(1), 1)
        ids = ({"search": text} for text in ("order-5000", "cart-5000", "ID:host-5000", "row-5000"))
        for terms in (*ids, {"rule": "r", "cause": "HTTP 418 from the ERP for order #"}):
            steps.clear()
            assert browse.page(store, browse.Selection("dead", ["BIG"], **terms), 50) == ([5000], None)
            assert 0 < len(steps) < 1000, terms
