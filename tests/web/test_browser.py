"""The console in headless Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from bridge import Message
from tests.web.client import SECRETS
from tests.web.conftest import delivered, rejected

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on the PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def page(browser, served):
    with browser.new_context(base_url=served.url) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(served.url) or faults.append(request.url))
        yield page
        assert not faults


def test_an_operator_finds_a_dead_letter_edits_it_and_sees_it_delivered(served, fail, page, name):
    fail(Message('\n{"qty":-1}\n', {"unEntier": 1999}, name, f"cart-{name}"), rejected(f"other-{name}", "no"))
    page.goto("/")
    page.get_by_label("Token").fill(SECRETS["ops"])
    page.keyboard.press("Enter")
    page.locator("#rules [data-label=Dead] a").click()
    expect(page.get_by_role("link", name="the quantity is negative")).to_be_visible()
    page.keyboard.press("/")
    page.keyboard.type(f"cart-{name}\n")
    expect(page.locator("a.id")).to_have_text([name])
    page.locator("a.id").click()
    expect(page.locator("#body")).to_contain_text('"qty": -1')
    page.get_by_role("link", name="Edit and replay").click()
    box = page.get_by_label("Body", exact=True)
    box.fill(box.input_value().replace("-1", "1"))
    page.get_by_role("button", name="Save and replay").click()
    expect(page.get_by_role("status")).to_have_text(f"Edited and replayed {name}.")
    assert delivered(served, name) == [rf"""{name} b'\n{{"qty":1}}\n' {{'unEntier': 1999}}"""]
    expect(page.get_by_role("link", name=name, exact=True)).to_have_count(0)

    page.get_by_label(f"Select other-{name}").check()
    page.get_by_role("button", name="Delete", exact=True).click()
    expect(page.get_by_role("heading", name="Delete 1 dead letter?")).to_be_visible()
    assert served.api(f"/dead/other-{name}")
    page.get_by_role("button", name="Delete 1 dead letter").click()
    expect(page.get_by_role("status")).to_have_text("Deleted 1 dead letter.")
    page.get_by_role("link", name="Activity").click()
    expect(page.locator("tbody th").nth(1)).to_have_text("Edit and replay")


def test_the_overview_keeps_itself_fresh_on_a_phone_and_says_when_it_cannot(served, page):
    page.set_viewport_size({"width": 375, "height": 700})
    page.clock.install()
    page.goto(f"/login#{SECRETS['ops']}")
    page.get_by_role("button", name="Pause work").focus()
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    served.api("/rules/work/pause", {})
    try:
        page.clock.fast_forward(3000)
        expect(page.get_by_role("button", name="Resume work")).to_be_focused()
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_contain_text("Resumed work.")
    finally:
        served.api("/rules/work/resume", {})
    page.context.set_offline(True)
    page.clock.fast_forward(3000)
    expect(page.get_by_role("alert")).to_contain_text("may be out of date")
