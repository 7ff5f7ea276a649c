import json

from bridge import Message
from tests.engine.flows import plain_sql

TOPIC = """
[queues.IN]
[topics.ORDERS]
subscriptions.BIG = { filter = "amount > 100" }
subscriptions.EACH = { filter = "amount / items >= 1" }
[rules.publish]
from = "IN"
to = "ORDERS"
steps = [{ drop_unless = "test IS NULL" }, { map = "{id: body.id}" }, { remove = ["secret"] }]
"""
SAMPLES = [
    {"body": {"id": 1}, "parameters": {"amount": "1999", "items": 1, "secret": "x"}},
    {"body": {"id": 2}, "parameters": {"amount": 500, "items": 0}},
    {"body": {"id": 3}, "parameters": {"amount": 0, "items": 1}},
    {"body": {"id": 4}, "parameters": {"test": True}},
    {"body": "not JSON"},
]


def test_each_subscription_gets_what_its_filter_matches(each_site):
    site = each_site
    site.configure(TOPIC)
    site.cli("post", "IN", "--jsonl", "-", stdin="\n".join(map(json.dumps, SAMPLES)))
    site.drain(status=3)
    assert [message.json()["id"] for message in site.peek("BIG")] == [1, 2]
    assert [message.parameters for message in site.peek("EACH")] == [{"amount": "1999", "items": 1}]
    dead = {row["queue"]: row for row in site.json("dead", "list")}
    assert dead.keys() == {"IN", "EACH"}
    assert dead["IN"]["body"] == "not JSON" and "the filter of EACH failed" in dead["EACH"]["failure"]["error"]
    assert (site.row("ORDERS", "topic")["unmatched"], site.row("publish")["dropped"]) == (1, 1)


def test_try_shows_the_same_and_sends_nothing(site):
    site.configure(TOPIC)
    site.write("samples.jsonl", "\n".join(map(json.dumps, SAMPLES)))
    output = site.cli("try", "publish", "--jsonl", "samples.jsonl", "--json", status=1).stdout
    results = [json.loads(line) for line in output.splitlines()]
    assert [(result["outcome"], result["to"]) for result in results] == [
        ("delivered", ["BIG", "EACH"]),
        ("delivered", ["BIG"]),
        ("unmatched", []),
        ("dropped", []),
        ("dead", []),
    ]
    assert results[0]["message"]["body"] == '{"id":1}' and "filter of EACH" in results[1]["error"]
    assert "message 1: would go to BIG, EACH" in site.cli("try", "publish", "--jsonl", "samples.jsonl", status=1).stdout
    assert not (site.folder / "bridge.db").exists()


def test_a_row_inserted_under_a_topics_name_is_fanned_out(each_site, store_url):
    each_site.configure(TOPIC)
    each_site.post("ORDERS", [Message(b"posted", {"amount": 200, "items": 1})])
    with plain_sql(store_url) as sql:
        statement = "INSERT INTO bridge_messages (queue, body, parameters) VALUES ('ORDERS', 'inserted', :parameters)"
        sql(statement, parameters='{"amount": 200, "items": 1}')
    each_site.drain()
    for subscription in ("BIG", "EACH"):
        assert [message.body for message in each_site.peek(subscription)] == [b"posted", b"inserted"]


def test_fan_out_is_one_transaction(postgres_site):
    site = postgres_site
    site.configure(TOPIC)
    site.cli("schema", "upgrade")
    with plain_sql(site.store_url) as sql:
        sql("ALTER TABLE bridge_messages ADD CHECK (queue <> 'EACH')")
    site.cli("post", "ORDERS", "-p", "amount:=200", "-p", "items:=1", status=1)
    assert site.peek("BIG") == []


def test_check_refuses_text_in_double_quotes(site):
    site.configure("""topics.T.subscriptions.VIP = { filter = 'client_type = "VIP"' }""")
    assert "single quotes" in site.cli("check", status=2).stderr
