"""The HTTP intake against a plain endpoint, and the console's pages with 1,000,000 rows."""

import html
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psycopg

from bench.race import cpu_seconds
from bench.rows import US, Figure, at_least, at_most, row
from tests.brokers.base import free_port
from tests.support import eventually
from tests.web.client import SECRETS, Served, tokens
from tests.web.filling import STATES, fill

PLAIN = "plain Starlette, a commit for each request"
KEYED = "queue-bridge, with Idempotency-Key"
SCRIPT = f"""
wrk.method, wrk.body = "POST", string.rep("x", 1024)
wrk.headers["Authorization"], wrk.headers["Content-Type"] = "Bearer {SECRETS["crm"]}", "application/octet-stream"
"""
WITH_KEYS = """
local n = 0
function request() n = n + 1; wrk.headers["Idempotency-Key"] = "key-" .. n; return wrk.format() end
"""


def _plain(lab, site):
    port = free_port()
    program = lab.spawn(sys.executable, Path(__file__).parent / "programs/plain_intake.py", site.store_url, str(port))
    eventually(lambda: "running on" in program.log(), 60, program.log)
    return f"http://127.0.0.1:{port}", program.pid


def _ours(lab, site):
    served = Served(site)
    return served.url, served.instance.pid


@row("intake", "HTTP intake to PostgreSQL: 64 connections, 1 KiB", "postgres", [at_least(US, 2, PLAIN)])
def intake(lab):
    if not shutil.which("wrk"):
        yield Figure(US, None, "wrk is not installed")
        return
    for _ in lab.rounds():
        for label, start, more in ((PLAIN, _plain, ""), (US, _ours, ""), (KEYED, _ours, WITH_KEYS)):
            with lab.scope():
                site = lab.site(f"[queues.IN]\n[server]\n{tokens('IN')}")
                site.write("post.lua", SCRIPT + more)
                url, pid = start(lab, site)
                options = ["-t1", "-c64", f"-d{lab.size(8, least=3)}s", "--timeout=30s", f"-s{site.folder}/post.lua"]
                before = cpu_seconds(pid)
                with lab.profile(pid):
                    report = subprocess.check_output(["wrk", *options, f"{url}/queues/IN/messages"], text=True)
                cpu, answered = cpu_seconds(pid) - before, int(re.search(r"(\d+) requests in", report)[1])
                assert "Non-2xx" not in report and "Socket errors" not in report, report
                with psycopg.connect(site.store_url) as connection:
                    assert connection.execute("SELECT count(*) FROM bridge_messages").fetchone()[0] >= answered
                rate = float(re.search(r"Requests/sec:\s*([\d.]+)", report)[1])
                yield Figure(label, rate, "msg/s", cpu / answered * 1e6)


CONFIG = f'[queues.BIG]\n[queues.SMALL]\n[rules.r]\nfrom = "BIG"\ntask = "dump"\n[server]\n{tokens("BIG")}'


def _addresses(tab, count):
    here = f"messages?queue=BIG&tab={tab}"
    yield from ("", "reports", "instances", "alerts", "activity", f"messages?tab={tab}", f"{here}&after={count - 99}")
    yield from (f"messages?queue={queue}&tab={other}" for queue in ("BIG", "SMALL") for other in STATES)
    yield from (f"{here}&q={text}" for text in (f"order-{count}", f"ID:host-{count}", f"cart-{count}", "418", "none"))
    yield f"message?queue=BIG&row=row-{count}"
    yield f"confirm?queue=BIG&tab={tab}&do=delete&until={2**42}"
    if tab != "backlog":
        yield from (f"{here}&rule=r&cause=HTTP+{code}+from+the+ERP+for+order+%23" for code in (418, 502))


def _timed(visitor, address):
    """Milliseconds until the page is there, and until a count or a search that it left open is complete too."""
    started = time.perf_counter()
    page = visitor.page(address)
    shown = time.perf_counter()
    while following := re.search(r'data-next="([^"]*)"', page):
        page = visitor.page(html.unescape(following[1]))
    return (shown - started) * 1000, (time.perf_counter() - started) * 1000


def _pages(lab, store):
    count = lab.size(1_000_000)
    for tab in STATES:
        with lab.scope():
            site = lab.site(CONFIG, store())
            site.cli("schema", "upgrade")
            fill(site, tab, count)
            for _ in lab.rounds():
                served = Served(site)  # a new one, and no daemon, so nothing has been counted beforehand
                visitor = served.sign_in()
                times = {address: _timed(visitor, address) for address in _addresses(tab, count)}
                served.instance.stop()
                yield Figure(f"{tab}: slowest page", max(shown for shown, _ in times.values()), "ms")
                yield Figure(f"{tab}: slowest complete search or count", max(done for _, done in times.values()), "ms")


QUICK = [at_most(f"{tab}: slowest page", 300) for tab in STATES]


@row("pages-pg", "The console with 1,000,000 rows in PostgreSQL", "postgres", QUICK)
def pages_postgres(lab):
    yield from _pages(lab, lab.database)


@row("pages-sqlite", "The console with 1,000,000 rows in SQLite", targets=QUICK)
def pages_sqlite(lab):
    yield from _pages(lab, lambda: f"sqlite:///{lab.folder()}/bridge.db")
