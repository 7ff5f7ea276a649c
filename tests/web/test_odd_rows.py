"""Values out of range, as a producer's own SQL or a foreign envelope can bring them, in every place that shows them."""

import gzip
import json
import sqlite3
from contextlib import closing

import pytest

from bridge import Message
from bridge.transports.kit import envelope
from tests.site import Site
from tests.web.client import Served, addresses, tokens

MICROSECONDS = 1_798_900_000_000_000
EARLIEST, LATEST = "0001-01-01T00:00:00+14:00", "9999-12-31T23:59:59-12:00"
COLUMNS = [
    {"due_at": MICROSECONDS},
    {"due_at": 2**63 - 1, "created_at": -(2**63)},
    {"due_at": 253_402_300_799_999, "created_at": 1.5, "failed_at": 2**63 - 1},
    {"failed_at": "yesterday", "attempts": "many", "error": b"\xff", "detail": b"\xff", "rule": b"\xff"},
    {"history": "not JSON"},
    {"history": json.dumps([{"attempt": "one", "at": at, "kind": 0, "error": 1} for at in (5, EARLIEST)])},
    {"properties": json.dumps({"timestamp": EARLIEST, "expires_at": LATEST, "priority": 10**30, "hops": -1})},
    {"properties": json.dumps({"type": "\ud800", "extras": {"a": {"$float": "nan"}}})},
    {"properties": json.dumps({"type": {"$text": "7aCA"}, "id": {"$text": "7aCA"}})},
    {"parameters": '{"a": ' + "[" * 400 + "]" * 400 + "}"},
    {"parameters": '{"a": ' + "[" * 99 + "]" * 99 + "}"},
    {"parameters": '{"a": ' + "[" * 5000 + "]" * 5000 + "}"},
    {"parameters": '{"a": ' + "9" * 5000 + ', "b": 1e999}'},
    {"parameters": '{"$map": [[{"$text": "7aCA"}, {"$decimal": "sNaN"}], ["t", {"$datetime": "0001-01-01"}]]}'},
    {"body": "[" * 5000, "content_type": "text/plain; charset=utf-16", "properties": '{"content_encoding": "gzip"}'},
]


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("odd"))
    rule = '[rules.r]\nfrom = "Q"\ntask = "dump"\nsteps = [{ set = { a = "{to_string(parameters)}" } }]'
    site.configure(f"[queues.Q]\n[queues.ZIPPED]\n{rule}\n[server]\n{tokens('Q')}")
    site.post("Q", [Message("x")] * 3 * len(COLUMNS))
    site.post("ZIPPED", [Message(gzip.compress('{"a":"Zoë"}'.encode("utf-16")), content_encoding="gzip")])
    with closing(sqlite3.connect(site.folder / "bridge.db")) as database, database:
        rows = [(state, columns) for state in ("ready", "retry", "dead") for columns in COLUMNS]
        for row, (state, columns) in enumerate(rows, 1):
            columns = {"state": state, "rule": "r", "error": "no", "cause": "no", "failed_at": 1} | columns
            changes = ", ".join(f"{name} = ?" for name in columns)
            database.execute(f"UPDATE bridge_messages SET {changes} WHERE id = ?", [*columns.values(), row])
    yield Served(site)
    site.close()


def test_the_commands_show_every_row(odd):
    site = odd.site
    assert f"due {MICROSECONDS} (not a time in milliseconds since 1970)" in site.cli("peek", "Q", "--limit", 0).stdout
    assert site.cli("retries", "list").stdout.count("row-") == len(COLUMNS)
    assert site.cli("dead", "show").stdout.count("in Q, dead") == len(COLUMNS)
    site.cli("dead", "summary", "--json")
    site.cli("status", status=None)
    listed = site.cli("dead", "list", "--json").stdout
    tried = site.cli("try", "r", "--jsonl", "-", stdin=listed.splitlines()[8] + "\n", status=None)
    assert tried.stdout.startswith("message 1: ")


def test_the_api_and_the_console_show_every_row(odd):
    assert len(odd.api("/queues/Q/messages?limit=100")["messages"]) == 2 * len(COLUMNS)
    assert len(odd.api("/dead")["messages"]) == len(odd.api("/retries")["messages"]) == len(COLUMNS)
    assert odd.api("/dead/summary")["groups"] and odd.api("/status")["rows"]
    visitor = odd.sign_in()
    visitor.page("")
    for tab in ("backlog", "retrying", "dead"):
        links = set(addresses(visitor.page(f"messages?queue=Q&tab={tab}"), "message"))
        assert len(links) == len(COLUMNS)
        for link in links:
            for edit in addresses(visitor.page(link), "edit"):
                visitor.page(edit)


def test_the_console_reads_a_body_as_declared(odd):
    visitor = odd.sign_in()
    listing = visitor.page("messages?queue=ZIPPED")
    assert "Zoë" in listing and "Zoë" in visitor.page(addresses(listing, "message")[0])


@pytest.mark.parametrize(
    "meta",
    [
        {"hops": -(10**9)},
        {"fields": {"attempt": 10**30}},
        {"fields": {"extras": {"$map": [[1, 2]]}}},
        {"hidden": {"$map": [[1, 2]]}},
        {"hidden": {"a": json.loads("[" * 300 + "]" * 300)}},
    ],
)
def test_an_envelope_out_of_range_stays_a_parameter(meta):
    message = Message(parameters={envelope.META: json.dumps({"v": 1, "hops": 1} | meta)})
    assert envelope.unseal(message) == message
