"""No content of a row, and no text of an error, keeps a failure from being recorded."""

import json
import math

import pytest

from bridge import Message
from bridge.store import rows
from bridge.store.failures import FailedAttempt, read_history
from tests.engine.flows import plain_sql, seen, task_rule, write_task
from tests.store.tools import insert, invoke, sql


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


def test_a_row_with_any_content_becomes_a_dead_letter(each_site, store_url):
    write_task(each_site, "if n == 1: raise Reject('\\0 \\udcff € ' * 10000)", "if n == 2: raise Retry(after=1e30)")
    task_rule(each_site)
    invoke(each_site, "schema", "upgrade")
    odd = [
        *(("parameters", nested(depth)) for depth in (600, 100_000)),
        ("parameters", '{"n": {"$map": [[[], 1]]}}'),
        *(("properties", f'{{"extras": {nested(depth)}}}') for depth in (600, 100_000)),
        ("properties", f'{{"type": "$", "extras": {nested(100_000)}}}'),
        ("properties", "[]"),
    ]
    with plain_sql(store_url) as execute:
        for column, text in odd:
            execute(f"INSERT INTO bridge_messages (queue, {column}) VALUES ('IN', :text)", text=text)
        execute("""INSERT INTO bridge_messages (queue, parameters, history) VALUES ('IN', '{"n": 1}', '[7')""")
        execute(f"""INSERT INTO bridge_messages (queue, parameters, due_at) VALUES ('IN', '{{"n": 4}}', {1 - 2**63})""")
    insert(store_url, 2, 3)
    each_site.drain(status=None)
    assert sorted(seen(each_site)) == [1, 2, 3, 4]
    states = sql(store_url, "SELECT state FROM bridge_messages ORDER BY id")
    assert states == [("dead",)] * (len(odd) + 1) + [("retry",)]
    letters = [json.loads(line) for line in invoke(each_site, "dead", "list", "--json")[1].splitlines()]
    assert [letter["parameters"] for letter in letters[:-1]] == [{f"unreadable_{name}": text} for name, text in odd]


def test_a_failed_message_with_no_stored_form_keeps_all_that_it_can():
    deep = "core"
    for _ in range(5000):
        deep = {"a": [deep]}
    message, error = rows.decode(rows.encode_failed("Q", Message(b"body", {"deep": deep}, id="one")))
    assert (message.body, message.id, error) == (b"body", "one", None)
    assert message.parameters["unreadable_parameters"].startswith("{'deep': " + "{'a': [" * 5000 + "'core'")


@pytest.mark.parametrize("wait", [math.inf, math.nan, -1.0, 1e300])
def test_any_wait_fits_its_column(wait):
    assert 0 <= (FailedAttempt("rule", "error", wait).columns()["wait"] or 0) < 2**62


@pytest.mark.parametrize("history", ["{", "7", "[7]", "[{}]", "[" * 100_000, "\udcff", b"\xff"], ids=range(7))
def test_a_history_that_cannot_be_read_starts_again(history):
    assert [each["error"] for each in read_history(FailedAttempt("rule", "no").columns(None, history)["history"])] == [
        "no"
    ]
