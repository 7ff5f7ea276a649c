"""The units, and the daemon's side of their protocols. No systemd runs them here."""

import os
import re
import subprocess
import sys
import threading
import time

import pytest

from bridge import Message
from bridge.config import load
from bridge.daemon import instance as engine
from bridge.engine.worker import Worker
from tests.brokers import Proxy
from tests.production.tools import ROOT, tool
from tests.site import COMMAND
from tests.support import eventually

UNITS = ["queue-bridge.service", "queue-bridge@.service", "queue-bridge-server.service"]
COPY = '[queues.A]\n[queues.B]\n[rules.copy]\nfrom = "A"\nto = "B"\n'


def analyze(folder, unit, *arguments, extra=""):
    text = (ROOT / "config" / unit).read_text().replace("/opt/queue-bridge/bin/queue-bridge", COMMAND)
    (folder / unit).write_text(text + extra)
    return subprocess.run([tool("systemd-analyze"), *arguments, folder / unit], capture_output=True, text=True)


def setting(unit, key):
    return re.search(f"^{key}=(.*)", (ROOT / "config" / unit).read_text(), re.M)[1]


@pytest.mark.parametrize("unit", UNITS)
def test_a_unit_is_valid_and_hardened(tmp_path, unit):
    verified = analyze(tmp_path, unit, "verify", "--recursive-errors=no")
    assert verified.returncode == 0, verified.stderr
    report = analyze(tmp_path, unit, "security", "--offline=true").stdout
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", report)[1]) <= 2.0


def test_verify_notices_a_misspelt_key(tmp_path):
    assert analyze(tmp_path, UNITS[0], "verify", "--recursive-errors=no", extra="WantedBi=x\n").returncode


def test_the_stop_timeout_covers_the_daemons_own_limit(site):
    site.configure("")
    limit = load(site.path).daemon.stop_timeout + engine.CLOSE_WITHIN + engine.SIGN_OFF_WITHIN + engine.EXIT_WITHIN
    assert all(int(setting(unit, "TimeoutStopSec")) > limit for unit in UNITS)


def test_a_bad_config_ends_with_the_status_that_prevents_a_restart(site, manager):
    site.configure('[queues.A]\nurl = "amqp://app:${MISSING}@127.0.0.1:1"\n[rules.r]\nfrom = "A"\ntask = "dump"')
    assert "MISSING is not set" in site.cli("run", status=int(setting(UNITS[0], "RestartPreventExitStatus"))).stderr
    assert not manager.count("READY=1")


def test_readiness_status_watchdog_and_stopping(site, manager):
    site.configure(COPY + '[queues.C]\n[rules.env]\nfrom = "C"\ntask = { command = ["sh", "-c", "env > env"] }')
    site.post("C", [Message()])
    instance = site.start(wait=False)
    manager.heard("READY=1")
    manager.heard("STATUS=2 idle")
    manager.heard("WATCHDOG=1", manager.count("WATCHDOG=1") + 1)
    site.until("env", delivered=1)
    assert "NOTIFY_SOCKET" not in (site.folder / "env").read_text()
    assert instance.stop() == 0
    manager.heard("STOPPING=1")


def test_an_outage_is_ready_and_feeds_the_watchdog(site, manager):
    with Proxy(1) as gone:
        url = f"amqp://app:hunter22@127.0.0.1:{gone.port}"
        site.configure(COPY.replace("[queues.B]", f'[queues.B]\nurl = "{url}"'))
        site.start(wait=False)
        manager.heard("READY=1")
        manager.heard("STATUS=1 outage; copy: ")
        manager.heard("WATCHDOG=1", manager.count("WATCHDOG=1") + 2)
    assert not manager.count("hunter22")


def test_a_stuck_worker_starves_the_watchdog(site, manager, monkeypatch):
    site.configure(COPY)
    monkeypatch.setenv("NOTIFY_SOCKET", site.env["NOTIFY_SOCKET"])
    monkeypatch.setattr(engine, "DEAD_AFTER", 0.2)
    freed, ticks = threading.Event(), []
    monkeypatch.setattr(Worker, "_turn", lambda worker: not freed.wait())
    daemon = engine.Daemon(lambda: load(site.path))
    daemon.on_tick = lambda: ticks.append((time.monotonic(), manager.count("WATCHDOG=1")))
    thread = threading.Thread(target=daemon.run)
    thread.start()
    try:
        eventually(lambda: len(ticks) >= 4)
        assert ticks[3][1] == ticks[1][1]
    finally:
        freed.set()
        daemon.stop()
        thread.join()


def test_lines_for_the_journal_carry_priorities(site):
    site.configure('[queues.A]\n[rules.r]\nfrom = "A"\ntask = { command = ["sh", "-c", "exit 65"] }')
    site.post("A", [Message()])
    with (site.folder / "journal").open("w") as journal:
        stream = os.fstat(journal.fileno())
        env = site.env | {"JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}"}
        subprocess.run([COMMAND, "run", "--drain"], cwd=site.folder, env=env, stderr=journal, timeout=60)
        site.configure("nonsense = 1")
        subprocess.run([COMMAND, "run"], cwd=site.folder, env=env, stderr=journal, timeout=60)
    lines = site.lines("journal")
    assert lines[0].startswith("<6>started ")
    assert any(line.startswith("<3>alert raised") for line in lines)
    assert lines[-1].startswith("<3>error: nonsense: unknown key")


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="changes the owners of files")
def test_roots_commands_leave_the_store_to_the_service(site):
    (site.folder / "etc").mkdir()
    for program, snippet in ("systemd-sysusers", "sysusers"), ("systemd-tmpfiles", "tmpfiles"):
        create = ["--create"] if snippet == "tmpfiles" else []
        command = [tool(program), f"--root={site.folder}", *create, ROOT / f"config/queue-bridge.{snippet}"]
        subprocess.run(command, check=True, capture_output=True)
    user = int(re.search(r"^queue-bridge:x:(\d+)", (site.folder / "etc/passwd").read_text(), re.M)[1])
    site.path = site.folder / setting(UNITS[0], "Environment").rpartition("=/")[2]
    site.configure(COPY)
    assert site.row("copy")["state"] == "stopped"
    with site.api() as bridge:
        bridge.post("A", Message("hello"))
        state = {path.name: path.stat().st_uid for path in (site.folder / "var/lib/queue-bridge").iterdir()}
    assert state == {"bridge.db": user, "bridge.db-wal": user, "bridge.db-shm": user}
    assert {path.name for path in site.path.parent.iterdir()} == {"bridge.toml", "bridge.db", "secrets"}


def test_one_spelling_of_a_secret_serves_the_shell_and_the_unit(site, postgres):
    site.store_url = postgres.database().replace(postgres.password, "${file:secrets/db}")
    site.configure(COPY)
    for folder in "secrets", "credentials":
        (site.folder / folder).mkdir()
    site.write("secrets/db", postgres.password + "\n")
    site.post("A", [Message()])
    name = setting(UNITS[0], "LoadCredential").partition(":")[0]
    (site.folder / "secrets/db").rename(site.folder / f"credentials/{name}_db")  # out of the service's reach
    assert "secrets/db: No such file" in site.drain(status=2).stderr
    site.env["CREDENTIALS_DIRECTORY"] = str(site.folder / "credentials")
    assert len(site.json("peek", "A")) == 1
