"""PostgreSQL as it is found in production: behind a pooler, with a standby, with limits, in an old encoding."""

import os
import random
import sqlite3
from contextlib import closing, suppress

import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge import Message
from bridge.common.secrets import Url
from bridge.errors import Down, Reject
from bridge.store import charset
from bridge.store.database import Database
from bridge.store.dialect import driver_of
from bridge.store.postgres import connect
from tests.brokers.postgres import PgBouncer, Postgres, Standby
from tests.brokers.proxy import Proxy
from tests.engine.flows import numbered, seen, task_rule, write_task
from tests.store.tools import COPY, insert, invoke, running, sql, until_seen
from tests.support import eventually


@pytest.fixture(scope="module")
def primary():
    with running(Postgres(max_prepared_transactions=5, fsync="off")) as server:
        yield server


def test_a_pooler_in_transaction_mode_works_and_keeps_none_of_our_settings(site, postgres):
    direct = postgres.database()
    sql(direct, f"ALTER DATABASE {direct.rpartition('/')[2]} SET synchronous_commit = off")
    with running(PgBouncer(postgres)) as pooler:
        url = site.store_url = pooler.via(direct)
        write_task(site, "if n == 3 and message.attempt == 1: raise Retry(after=0.05)")
        task_rule(site, 'loop_delay = "1h"', COPY.replace('to = "B"', 'to = "IN"'))
        site.post("A", numbered(30))
        sql(
            direct,
            "CREATE TABLE settings (commit text); CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
            "INSERT INTO settings VALUES (current_setting('synchronous_commit')); RETURN NULL; END $$; "
            "CREATE TRIGGER note AFTER UPDATE OR DELETE ON bridge_messages EXECUTE FUNCTION note()",
        )
        instance = site.start()
        until_seen(site, [*range(30), 3])
        for n in range(30, 40):  # psycopg would prepare each statement at its sixth use
            insert(url, n)
            until_seen(site, [*range(n + 1), 3])
        site.until("work", delivered=40)
        assert instance.stop() == 0 and "outage" not in instance.log
        assert sql(direct, "SELECT DISTINCT commit FROM settings") == [("on",)]
        left = (
            "SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'client_encoding' "
            "AND setting <> '' "
            "UNION ALL SELECT name FROM pg_prepared_statements UNION ALL SELECT pg_listening_channels() "
            "UNION ALL SELECT nullif(current_setting('application_name'), '')"
        )
        with psycopg.connect(url) as one, psycopg.connect(url) as other:  # each holds one of the two in the pool
            assert [client.execute(left).fetchall() for client in (one, other)] == [[(None,)]] * 2


def test_a_direct_connection_listens_and_prepares(postgres):
    with closing(Database(Url(postgres.database()))) as database, database.connect() as connection:
        driver = driver_of(connection)
        assert driver.gets_notices and driver.prepare_threshold and driver.begin == "BEGIN"


def test_a_producer_may_use_two_phase_commit(site, primary):
    url = site.store_url = primary.database()
    write_task(site)
    task_rule(site, 'loop_delay = "1h"')
    site.start()
    site.until("work", state="idle")
    with psycopg.connect(url) as producer:
        producer.tpc_begin("order-1")
        producer.execute("""INSERT INTO bridge_messages (queue, parameters) VALUES ('IN', '{"n": 1}')""")
        producer.tpc_prepare()
        insert(url, 2)
        until_seen(site, [2])
        producer.tpc_commit()
    until_seen(site, [1, 2])


def test_an_address_that_moves_to_a_standby_and_back_recovers(site, primary):
    direct = primary.database()
    with Proxy(primary.port) as address:
        url = site.store_url = direct.replace(f":{primary.port}/", f":{address.port}/")
        write_task(site)
        task_rule(site)
        instance = site.start()
        sql(direct, "ALTER TABLE bridge_receipts SET UNLOGGED")
        with running(Standby(primary)) as standby:
            eventually(lambda: sql(direct, "SELECT 1 FROM pg_stat_replication"))
            status, output = invoke(site, "check", "--connect")
            assert status == 0
            for risk in "fsync is off", "the server has an asynchronous standby", "bridge_receipts is unlogged":
                assert f"warning: store.url: {risk}" in output

            address.target = standby.port
            address.cut()
            instance.logged("read-only")
            with closing(connect(Url(url), 20)) as lookup:
                assert lookup.execute("SELECT pg_is_in_recovery()").fetchone() == (True,)
            with running(PgBouncer(address)) as pooler, closing(Database(Url(pooler.via(url)))) as pooled:
                with pytest.raises(Down, match="read-only"):
                    pooled.prepare()
                address.target = primary.port  # connections to the standby stay open
                insert(direct, 1)
                until_seen(site, [1])
                address.cut()
                site.until("work", state="idle")
                assert eventually(lambda: is_writable(pooled))
        instance.kill()


def is_writable(database):
    with suppress(Down):
        return database.prepare()


def test_a_pooled_connection_that_has_become_read_only_is_dropped(postgres):
    with closing(Database(Url(postgres.database()))) as database:
        with database.connect() as connection:
            connection.exec_driver_sql("SET default_transaction_read_only = on")
        with database.write() as connection:
            assert connection.exec_driver_sql("INSERT INTO bridge_messages (queue) VALUES ('Q')").rowcount == 1


def test_a_stop_of_writes_before_wraparound_is_an_outage(site):
    with running(Postgres(wal_level="logical", fsync="off")) as server:
        site.configure(COPY.replace("[queues.B]", f'[queues.B]\nurl = "{server.url}"'))
        site.post("B", numbered(1))
        site.post("A", numbered(50))
        # A forgotten slot is the usual reason why vacuum cannot freeze old rows.
        sql(server.url, "SELECT 1 FROM pg_create_logical_replication_slot('forgotten', 'pgoutput')")
        server.stop()
        xid = 2**31 - 2**19  # closer to the end than any version allows, and at the start of a page
        server.tool("pg_resetwal", "-x", xid, "-D", "data")
        first, last = (server.folder / f"data/pg_xact/{number:04X}" for number in (0, xid // 2**20))
        last.write_bytes(bytes(2**18))
        os.chown(last, first.stat().st_uid, first.stat().st_gid)
        server.start()
        site.start()
        row = site.until("copy", state="outage")
        assert "wraparound" in row["reason"] and (row["dead"], row["retrying"]) == (0, 0)


@pytest.mark.parametrize(
    ("statement", "blamed"),
    [
        ("SELECT CAST('x' AS integer)", Reject),
        ("INSERT INTO bridge_messages (queue) VALUES (NULL)", Reject),
        ("DO $$ BEGIN RAISE EXCEPTION 'no' USING ERRCODE = 'U0001'; END $$", Reject),
        ("SELECT CAST(repeat('[', 1000000) AS jsonb)", Reject),
        *(
            (
                "INSERT INTO bridge_messages (queue, group_key) "
                f"SELECT 'Q', string_agg(md5(CAST(n AS text)), '') FROM generate_series(1, {count}) n",
                Reject,
            )
            for count in (100, 1000)
        ),
        ("INSERT INTO bridge_messages (id, queue) VALUES (7, 'Q'), (7, 'Q')", Down),
        ("INSERT INTO unmade VALUES (1)", Down),
        ("SELECT nextval('short'), nextval('short'), nextval('short')", Down),
        *(
            (f"DO $$ BEGIN RAISE EXCEPTION 'no' USING ERRCODE = '{state}'; END $$", Down)
            for state in ("25006", "40P01", "42501", "53100", "54000", "55P03", "57014", "58030", "XX001")
        ),
    ],
)
def test_who_is_blamed_for_an_error_of_postgres(shared, statement, blamed):
    with pytest.raises(blamed), shared.write() as connection:
        connection.exec_driver_sql(statement)


@pytest.fixture(scope="module")
def shared(postgres):
    url = postgres.database()
    sql(url, "CREATE TABLE unmade (n integer) PARTITION BY RANGE (n); CREATE SEQUENCE short MAXVALUE 2")
    with closing(Database(Url(url))) as database:
        yield database


def test_who_is_blamed_for_an_error_of_sqlite(tmp_path):
    with closing(Database(Url(f"sqlite:///{tmp_path}/a.db"))) as database:
        with database.write() as connection:
            driver_of(connection).setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 10**6)
            connection.exec_driver_sql("PRAGMA max_page_count = 1")
        for values, blamed in {
            "NULL, ''": Reject,
            "'Q', zeroblob(2000000)": Reject,
            "'Q', json('{')": Reject,
            "'Q', zeroblob(900000)": Down,  # the disk is full
            "'Q', missing": Down,
        }.items():
            with pytest.raises(blamed), database.write() as connection:
                connection.exec_driver_sql(f"INSERT INTO bridge_messages (queue, body) VALUES ({values})")


def test_a_huge_row_under_short_timeouts_holds_up_no_other(postgres_site):
    site, url = postgres_site, postgres_site.store_url
    site.configure(COPY)
    site.post("A", [Message(random.Random(1).randbytes(90 * 2**20)), *numbered(20)])
    limits = sql(url, "SELECT name FROM pg_settings WHERE name ~ '^(statement|lock|transaction)_timeout$'")
    sql(url, "; ".join(f"ALTER DATABASE {url.rpartition('/')[2]} SET {name} = '250ms'" for (name,) in limits))
    assert "outage" not in site.drain().stderr
    with closing(Database(Url(url))) as database, database.connect() as connection:
        connection.exec_driver_sql("SELECT pg_sleep(0.3)")  # a quick machine could move the row within the limit
    unlimited = url + "?options=" + "%20".join(f"--{name}%3D0" for (name,) in limits)
    arrived = sql(unlimited, "SELECT queue, count(*), max(length(body)) FROM bridge_messages GROUP BY 1")
    assert arrived == [("B", 21, 90 * 2**20)]


def test_our_own_deadline_is_for_silence_and_not_for_a_long_answer(postgres):
    with closing(connect(Url(postgres.url), 1)) as connection:
        slow = "SELECT repeat('x', 100000), pg_sleep(0.05) FROM generate_series(1, 30)"
        assert len(connection.execute(slow).fetchall()) == 30
        with pytest.raises(psycopg.OperationalError, match="no answer for 1 s"):
            connection.execute("SELECT pg_sleep(5)")


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
def test_a_database_in_another_encoding_holds_any_text(site, postgres, encoding):
    url = site.store_url = postgres.database(encoding)
    write_task(site, "if n == 0: raise Reject('5 € ' + message.parameters['é€'])")
    task_rule(site, 'mode = "failover"')
    text = "é € 😀 \x1a0020ac"
    site.post("IN", [Message(b"", {"n": 0, "é€": text}, id=text, group=text, type=text), *numbered(1, start=1)])
    producer = r"""INSERT INTO bridge_messages (queue, parameters, message_id) VALUES ('IN', '{"n": 2}', E'\xe9')"""
    sql(url, producer)  # in SQL_ASCII, that byte is no text at all
    assert "outage" not in site.drain(status=None).stderr and seen(site) == [0, 1, 2]
    [dead] = site.json("dead", "list", text)
    assert (dead["id"], dead["group"], dead["type"], dead["parameters"]["é€"]) == (text,) * 4
    assert dead["failure"]["error"].startswith("5 € é € 😀 ")


@given(
    st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from("\x1a0af¥‾")),
    st.sampled_from(["iso8859-1", "cp1252", "euc_jp", "euc_kr", "utf-8"]),
)
def test_any_text_comes_back_from_any_encoding(text, codec):
    assert charset.decode(charset.encode(text, codec), codec) == text
