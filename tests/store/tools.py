"""What the tests of the store share."""

import os
from contextlib import contextmanager

import pytest

from tests.brokers import Missing
from tests.engine.flows import seen
from tests.production.test_store import COPY, invoke, sql
from tests.support import eventually

__all__ = ["COPY", "insert", "invoke", "running", "sql", "tables", "until_seen"]


@contextmanager
def running(server):
    try:
        server.start()
    except Missing as reason:
        server.close()
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(reason))
    with server:
        yield server


def insert(url, *numbers, queue="IN"):
    """As a producer does, with no id."""
    rows = ", ".join(f"""('{queue}', '{{"n": {n}}}')""" for n in numbers)
    sql(url, f"INSERT INTO bridge_messages (queue, parameters) VALUES {rows}")


def tables(url):
    if url.startswith("sqlite"):
        names = sql(url, "SELECT name FROM sqlite_master WHERE type = 'table'")
    else:
        names = sql(url, "SELECT tablename FROM pg_tables")
    return {name for (name,) in names if name.startswith("bridge_")}


def until_seen(site, numbers, timeout=40):
    """Waits until the task of `flows.write_task` has run for these numbers, in any order."""
    eventually(
        lambda: sorted(seen(site)) == sorted(numbers),
        timeout,
        lambda: f"{numbers} in {seen(site)}\n" + "".join(instance.log for instance in site.instances),
    )
