"""A SQL lookup gives values as the database has them, also through a connection pooler."""

from contextlib import closing

import pytest

from bridge import Message, Unavailable
from bridge.common.secrets import Url
from bridge.contracts import Done
from bridge.store.postgres import connect
from tests.brokers.postgres import PgBouncer
from tests.steps.building import steps, through
from tests.store.tools import running
from tests.support import hand_over


def record(url, columns):
    return through(Message("{}"), {"lookup": url, "query": f"SELECT {columns}", "into": "body"}).text()


def test_no_value_is_rounded(postgres):
    exact = "12345678901234567890.123456789"
    columns = f"""
        {exact} AS n, CAST('{{"n": {exact}, "m": 1.10}}' AS json) AS j, ARRAY[CAST('{exact}' AS jsonb)] AS b,
        CAST(0.1 AS float8) + CAST(0.2 AS float8) AS f, ARRAY[1.50, 'NaN'] AS a, INTERVAL '1 month' AS i
    """
    assert record(postgres.database() + "?options=-c%20extra_float_digits%3D0", columns) == (
        f'{{"n":{exact},"j":{{"n":{exact},"m":1.10}},"b":[{exact}],"f":0.30000000000000004,"a":[1.50,null],"i":"P1M"}}'
    )


def test_two_columns_of_one_name_are_not_merged(postgres):
    with pytest.raises(Unavailable, match="two columns are named id"):
        record(postgres.database(), "1 AS id, 2 AS id")


def test_lookups_through_pgbouncer_leave_its_sessions_as_they_were(postgres):
    with running(PgBouncer(postgres)) as pooler:
        url = pooler.via(postgres.database())
        table = {"lookup": url, "query": "SELECT :n + 1 AS n", "values": {"n": "body"}, "into": "body"}
        (step,) = steps(table)
        messages = [Message(str(number)) for number in range(60)]
        assert hand_over(step.pool(4), messages) == [Done.DELIVERED] * 60
        assert through(Message("41"), table).json() == {"n": 42}
        state = """
            SELECT current_setting('statement_timeout'), current_setting('intervalstyle'),
                   current_setting('transaction_read_only'), (SELECT count(*) FROM pg_prepared_statements)
        """
        for _ in range(pooler.pool_size):
            with closing(connect(Url(url), 20)) as other:
                assert other.execute(state).fetchone() == ("0", "postgres", "off", 0)
