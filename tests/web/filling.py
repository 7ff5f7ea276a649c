"""Many rows in one state, put straight into a store."""

import contextlib
import sqlite3

import psycopg

STATES = {"backlog": "ready", "retrying": "retry", "dead": "dead"}
# Five large groups of errors, and a rare one at the very end.
FILL = """
WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {count})
INSERT INTO bridge_messages (queue, state, message_id, correlation_id, origin_id, body, parameters, {columns})
SELECT '{queue}', '{state}', 'order-' || n, 'cart-' || n, 'ID:host-' || n, '{{"note": "{padding}"}}', '{{"n": 1}}',
{values} FROM s
"""
CAUSE = "'HTTP ' || CASE WHEN n = {count} THEN 418 ELSE 500 + n % 5 END || ' from the ERP for order '"


def fill(site, tab, count):
    """Call it once the store is set up."""
    cause = CAUSE.format(count=count)
    failed = {"rule": "'r'", "cause": f"{cause} || '#'", "error": f"{cause} || n", "attempts": "3", "failed_at": "1"}
    more = {"backlog": {"attempts": "0"}, "retrying": failed | {"due_at": str(2**42)}, "dead": failed}[tab]
    terms = {"state": STATES[tab], "columns": ", ".join(more), "values": ", ".join(more.values()), "padding": "x" * 200}
    is_sqlite = site.store_url.startswith("sqlite")
    connection = sqlite3.connect(site.store_url[10:]) if is_sqlite else psycopg.connect(site.store_url, autocommit=True)
    with contextlib.closing(connection):
        for queue, rows in (("BIG", count), ("SMALL", 10)):
            connection.execute(FILL.format(queue=queue, count=rows, **terms))
        connection.commit()
        if not is_sqlite:
            connection.execute("VACUUM ANALYZE bridge_messages")  # as autovacuum soon would
