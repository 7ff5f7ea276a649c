import json

import pytest
import sqlalchemy as sa

from bridge import Message, Reject, Retry, Unavailable
from bridge.common.secrets import Url
from bridge.errors import Down
from bridge.store import dialects
from tests.steps.building import steps, through, unsplit

EVENT = Message('{"id": 17, "amount": 1.10}')


def by_http(service, message=EVENT, path="/customers/{body.id}", **keys):
    return through(message, {"lookup": service.url + path, "into": "body.customer", **keys})


def test_the_record_goes_where_into_says(service):
    service.answer = lambda request: request.reply(200, b'{"limit": 2.50}')
    assert by_http(service).text() == '{"id":17,"amount":1.10,"customer":{"limit":2.50}}'
    assert by_http(service, into="body.a.b").json()["a"] == {"b": {"limit": 2.5}}
    assert by_http(service, into="body").text() == '{"limit":2.50}'
    enriched = by_http(service, into="parameters.c", require="parameters.c.limit > body.amount")
    assert (enriched.body, enriched.parameters) == (EVENT.body, {"c": {"limit": 2.5}})
    assert service.seen[0][:2] == ("GET", "/customers/17")


@pytest.mark.parametrize(
    ("status", "body", "kind", "reason"),
    [
        (404, b"", Retry, "^not there yet"),
        (204, b"", Retry, "^not there yet"),
        (200, b'{"state": "new"}', Retry, "^not there yet: body.customer.state == 'ready' is not true"),
        (200, b"<html>", Retry, "is not JSON"),
        (302, b"{}", Retry, "302"),
        (400, b"{}", Reject, "400"),
        (200, b"1" * 2000, Reject, "over max_size"),
        (503, b"{}", Unavailable, "503"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_answers_without_a_record(service, status, body, kind, reason):
    service.answer = lambda request: request.reply(status, body)
    with pytest.raises(kind, match=reason):
        by_http(service, require="body.customer.state == 'ready'", max_size=1000)


@pytest.mark.parametrize(
    "answer",
    [
        lambda request: request.drip(b"HTTP/1.1 200 OK\r\n\r\n12"),
        lambda request: (request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n12"), request.hang_up()),
    ],
)
def test_half_an_answer_is_no_record(service, answer):
    service.answer = answer
    with pytest.raises(Unavailable, match="broke off"):
        by_http(service, timeout="200ms")


def test_values_are_escaped(service):
    service.answer = lambda request: request.reply(200, b"{}")
    by_http(service, Message(json.dumps({"id": "a/b?c#d @é%2e\r\n", "q": "../&x="})), "/c/{body.id}?q={body.q}")
    assert service.paths == ["/c/a%2Fb%3Fc%23d%20%40%C3%A9%252e%0D%0A?q=..%2F%26x%3D"]


@pytest.mark.parametrize("body", [*(json.dumps({"id": id}) for id in ("..", ".", "", "../x", "..;", None)), "[]", "x"])
def test_a_message_that_can_never_be_looked_up_is_rejected_unasked(service, body):
    with pytest.raises(Reject):
        by_http(service, Message(body))
    assert not service.seen


@pytest.fixture
def crm(store_url):
    """A lookup's keys for a database with a table of customers, and a way to run SQL there."""
    engine = dialects.for_url(Url(store_url)).create_engine()

    def run(statement):
        with engine.begin() as connection:
            connection.execute(sa.text(statement))

    run("CREATE TABLE customers (id integer, name text, credit numeric(10, 2), since date)")
    run("INSERT INTO customers VALUES (1, 'twin', 0, NULL), (2, 'twin', 0, NULL)")
    yield {"lookup": store_url, "into": "body.customer", "values": {"id": "body.id"}}, run
    engine.dispose()


def test_a_row_that_comes_later(crm):
    keys, run = crm
    query = "SELECT name, credit, since FROM customers WHERE id = :id"
    with unsplit(steps({**keys, "query": query})) as apply:
        with pytest.raises(Retry, match=r"^not there yet: no row"):
            apply(EVENT)
        run("INSERT INTO customers VALUES (17, 'Ann', 12.25, '2026-01-31')")
        for message in (EVENT, Message('{"id": "17"}'), Message('{"id": 17.0}')):
            assert apply(message).json()["customer"] == {"name": "Ann", "credit": 12.25, "since": "2026-01-31"}
        with pytest.raises(Retry, match="no row"):
            apply(Message('{"id": 99999999999999999999999}'))


def test_values_are_bound_and_rows_must_be_single(crm):
    keys, _ = crm
    with unsplit(steps({**keys, "query": "SELECT id FROM customers WHERE name = :id AND name LIKE 'tw%'"})) as apply:
        with pytest.raises(Retry, match="no row"):
            apply(Message("""{"id": "x' OR '1' = '1"}"""))
        with pytest.raises(Reject, match="more than one row"):
            apply(Message('{"id": "twin"}'))


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("SELECT * FROM missing WHERE id = :id", "missing"),
        ("DELETE FROM customers WHERE id < :id RETURNING id", "readonly|DELETE"),
        ("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n WHERE i = :id", "time"),
    ],
)
def test_a_query_that_fails_is_no_fault_of_the_message(crm, query, cause):
    with pytest.raises(Unavailable, match=rf"^rules\.r\.steps\[0\]\.query: .*({cause})"):
        through(EVENT, {**crm[0], "query": query, "timeout": "300ms"})


def test_a_value_that_postgresql_refuses(postgres):
    table = {"lookup": postgres.database(), "query": "SELECT 1 WHERE 1 = :id", "values": {"id": "body"}}
    with unsplit(steps(table)) as apply:
        for body in ('"abc"', r'"\u0000"'):
            with pytest.raises(Reject, match="refused a value"):
                apply(Message(body))
        assert apply(Message("1")) == Message("1")


def test_a_database_that_is_not_there(tmp_path, postgres):
    for url in ("sqlite:///missing.db", f"{postgres.database()}_missing"):
        with pytest.raises(Down, match=r"^rules\.r\.steps\[0\]\.lookup: .*does not exist"):
            through(EVENT, {"lookup": url, "query": "SELECT 1"}, folder=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("table", "fault"),
    [
        ({"lookup": "sqlite:///a.db"}, "needs a query"),
        ({"query": "SELECT 1"}, "needs a postgresql://"),
        ({"lookup": "sqlite:///a.db", "query": "SELECT :id"}, "the query has :id"),
        ({"lookup": "sqlite:///a.db", "query": "SELECT 1", "values": {"id": "id"}}, "the query has no :id"),
        ({"lookup": "sqlite:///a.db", "query": "SELECT 1", "headers": {}}, "headers is for a lookup by HTTP"),
        ({"into": "customer"}, "body.NAME"),
        ({"require": "body.a"}, "needs into"),
    ],
)
def test_bad_settings(table, fault):
    with pytest.raises(ValueError, match=fault):
        steps({"lookup": "http://127.0.0.1/", **table})
