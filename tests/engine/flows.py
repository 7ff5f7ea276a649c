"""Pieces that many engine tests share."""

from contextlib import contextmanager

import sqlalchemy as sa

from bridge import Message

# Appends "n attempt pid" to the file `seen`, then runs the test's own lines.
TASK = """
import os, signal, time
from pathlib import Path
from bridge import Reject, Retry, Unavailable

def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.005)

def handle(message):
    n = message.parameters["n"]
    with open("seen", "a") as seen:
        seen.write(f"{n} {message.attempt} {os.getppid()}\\n")
"""


def numbered(count, start=0, **fields):
    return [Message(f"body {n}".encode(), {"n": n}, **fields) for n in range(start, start + count)]


def write_task(site, *lines):
    (site.folder / "tasks.py").write_text(TASK + "".join(f"    {line}\n" for line in lines))


def task_rule(site, *settings, queue="", task=""):
    """The rule `work`, from the queue IN to the task in tasks.py."""
    rule = f'[rules.work]\nfrom = "IN"\ntask = {{ python = "tasks:handle"{task} }}\n'
    site.configure(f"[queues.IN]\n{queue}\n{rule}" + "\n".join(settings))


def seen(site):
    """The `n` of each try, in order."""
    return [int(line.split()[0]) for line in site.lines("seen")]


def tries(site, n):
    return [int(line.split()[1]) for line in site.lines("seen") if int(line.split()[0]) == n]


@contextmanager
def plain_sql(url):
    """A transaction, as another program would open it."""
    engine = sa.create_engine(url.replace("postgresql://", "postgresql+psycopg://"), poolclass=sa.NullPool)
    with engine.begin() as connection:
        yield lambda statement, **values: connection.execute(sa.text(statement), values)
