"""A SQL lookup gives values as the database has them, also through a connection pooler."""

import pytest

from bridge import Message, Unavailable
from tests.steps.building import through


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
