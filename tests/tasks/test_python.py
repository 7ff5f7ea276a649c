import os
import signal
import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import psutil
import pytest

from bridge import Message, Origin, Reject, Retry, Unavailable
from bridge.contracts import NOT_STARTED, Done
from bridge.errors import Crash, Down
from tests.support import eventually, hand_over
from tests.tasks.driving import Driver, is_gone, task

TASKS_PY = """
import os, re, signal, subprocess, sys, time
from pathlib import Path
from bridge import Reject, Retry, Unavailable

log = open("log", "a", buffering=1)

class NoStock(Reject):
    def __init__(self):
        Exception.__init__(self, "no stock")

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.005)

def handle(message):
    order = message.text()
    if order != "warm":
        log.write(order + "\\n")
    match order.split()[0]:
        case "retry": raise Retry("later", after=7)
        case "reject": raise NoStock()
        case "outage": raise Unavailable("ERP is down", after=3)
        case "bug": {}["key"]
        case "leak": raise ValueError(os.environ["TASK_SECRET"] + "\\n\\0\\x1b[2J")
        case "sys.exit": sys.exit(0)
        case "exit": os._exit(0)
        case "killed": os.kill(os.getpid(), signal.SIGKILL)
        case "memory": bytes(2**62)
        case "forks":
            if os.fork(): os._exit(3)
            time.sleep(100)
        case "wait": wait_for("go")
        case "meet":
            Path(order[-1]).touch()
            wait_for("a"), wait_for("b")
        case "hang":
            Path("pids.new").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '100']).pid}")
            os.rename("pids.new", "pids")
            re.match("(a*)*b", "a" * 100)
        case "show": print(repr(message), "NOTIFY_SOCKET" in os.environ, "pydantic" in sys.modules)

async def later(message):
    import asyncio
    await asyncio.sleep(0)
    handle(message)

def generator(message):
    yield

def no_arguments():
    pass
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tasks.py").write_text(TASKS_PY)
    return tmp_path


def pool(folder, consumers=1, function="handle", **keys):
    return task(folder, python=f"tasks:{function}", **keys).destination(consumers)


def warmed(driver):
    """Once it has seen how quick the task is, the pool sends large batches."""
    driver.submit(*[Message("warm")] * 300)
    driver.outcomes(300)
    return driver


def calls(folder):
    return (folder / "log").read_text().splitlines()


def pids(folder):
    eventually((folder / "pids").exists)
    return (folder / "pids").read_text().split()


@pytest.mark.parametrize("function", ["handle", "later"])
def test_outcomes(folder, function):
    orders = ["ok", "retry", "reject", "bug", "sys.exit", "outage"]
    ok, retry, reject, bug, leave, outage = hand_over(pool(folder, function=function), map(Message, orders))
    assert ok is Done.DELIVERED
    assert (type(retry), str(retry), retry.after) == (Retry, "later", 7)
    assert (type(reject), str(reject)) == (Reject, "no stock")
    assert (type(bug), str(bug)) == (Retry, "KeyError: 'key'") and "tasks.py" in bug.detail
    assert (type(leave), str(leave)) == (Retry, "SystemExit: 0")
    assert (type(outage), str(outage), outage.after) == (Unavailable, "ERP is down", 3)


def test_errors_are_one_line_without_secrets(folder, monkeypatch):
    from bridge.common.secrets import conceal

    monkeypatch.setenv("TASK_SECRET", conceal("hunter2-python"))
    (outcome,) = hand_over(pool(folder), [Message("leak")])
    assert str(outcome) == r"ValueError: *** \x00\x1b[2J"
    assert "hunter2" not in outcome.detail


def test_the_task_gets_the_whole_message_and_can_print(folder, capfd, monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", str(folder / "notify"))
    parameters = {"d": Decimal("1.10"), "t": datetime(2026, 1, 1, tzinfo=UTC), "b": b"\xff", "l": [2**70, "\udcff"]}
    message = Message("show", parameters, origin=Origin("AMQ", "1"), attempt=3)
    assert hand_over(pool(folder), [message]) == [Done.DELIVERED]
    assert capfd.readouterr().out == f"{message!r} False False\n"


@pytest.mark.parametrize(
    ("poison", "reason"),
    [
        ("exit", "exited with status 0"),
        ("killed", "killed by SIGKILL (out of memory?)"),
        ("memory", "ran out of memory"),
        ("forks", "exited with status 3"),
        ("hang", "timed out after 0.5 s"),
    ],
)
def test_a_crash_is_pinned_on_its_message(folder, poison, reason):
    orders = ["1", "retry", "2", poison, "3", "4"]
    with Driver(pool(folder, timeout="500ms")) as driver:
        warmed(driver).submit(*map(Message, orders))
        outcomes = driver.outcomes(6)
        assert list(outcomes) == calls(folder) == orders
        assert type(outcomes[poison]) is Crash and reason in str(outcomes[poison])
        assert [outcomes[order] for order in "1234"] == [Done.DELIVERED] * 4
        if poison == "hang":
            eventually(lambda: all(map(is_gone, pids(folder))))


def test_a_slow_message_does_not_hold_its_neighbours(folder):
    with Driver(pool(folder, consumers=2)) as driver:
        warmed(driver).submit(Message("first"), Message("wait"), *(Message(str(n)) for n in range(50)))
        assert set(driver.outcomes(51).values()) == {Done.DELIVERED}
        (folder / "go").touch()
        assert driver.outcomes(1) == {"wait": Done.DELIVERED}
    assert len(calls(folder)) == 52


def test_every_message_runs_once_whatever_is_withdrawn(folder, monkeypatch):
    monkeypatch.setattr("bridge.tasks.python_pool.AHEAD", 0.0005)
    orders = [f"{'retry' if n % 97 == 0 else 'ok'} {n}" for n in range(5000)]
    outcomes = hand_over(pool(folder, consumers=2), map(Message, orders))
    assert [outcome is Done.DELIVERED for outcome in outcomes] == [order.startswith("ok") for order in orders]
    assert sorted(calls(folder)) == sorted(orders)


def test_consumers_run_at_the_same_time(folder):
    assert hand_over(pool(folder, consumers=2), [Message("meet a"), Message("meet b")]) == [Done.DELIVERED] * 2


def test_nothing_overtakes_an_outage(folder):
    with Driver(pool(folder)) as driver:
        warmed(driver).submit(*map(Message, ["1", "outage", "2", "3"]))
        assert type(driver.outcomes(2)["outage"]) is Unavailable
        driver.destination.recall()
        assert list(driver.outcomes(2).items()) == [("2", NOT_STARTED), ("3", NOT_STARTED)]
    assert calls(folder) == ["1", "outage"]


def test_a_recall_reaches_into_a_batch(folder):
    with Driver(pool(folder)) as driver:
        warmed(driver).submit(*map(Message, ["wait", "2", "3"]))
        eventually(lambda: calls(folder))
        driver.destination.recall()
        assert driver.outcomes(2) == {"2": NOT_STARTED, "3": NOT_STARTED}
        (folder / "go").touch()
        assert driver.outcomes(1) == {"wait": Done.DELIVERED}


def test_a_process_that_died_while_idle_costs_no_message(folder):
    with Driver(pool(folder)) as driver:
        (worker,) = [child for child in psutil.Process().children() if "tasks:handle" in child.cmdline()]
        worker.kill()
        eventually(lambda: is_gone(worker.pid))
        driver.submit(Message("ok"))
        assert driver.outcomes(1) == {"ok": Done.DELIVERED}


def test_large_bodies(folder):
    messages = [Message(b"warm")] * 50 + [Message(b"ok" + b" " * 3_000_000)] * 3
    assert hand_over(pool(folder), messages) == [Done.DELIVERED] * 53


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("missing:handle", "No module named 'missing'"),
        ("tasks:missing", "has no attribute 'missing'"),
        ("tasks:generator", "it has a yield"),
        ("tasks:no_arguments", "takes one argument"),
        ("broken:handle", "ZeroDivisionError: division by zero (broken.py, line 2)"),
        ("dies:handle", "exited with status 4 while importing"),
    ],
)
def test_a_function_that_cannot_be_loaded(folder, capfd, target, cause):
    (folder / "broken.py").write_text("\n1 / 0")
    (folder / "dies.py").write_text("import os; os._exit(4)")
    with pytest.raises(Down) as raised:
        hand_over(task(folder, python=target).destination(2), [])
    (line,) = str(raised.value).splitlines()
    assert line.startswith(f"rules.r.task.python: cannot load {target}: ") and cause in line
    assert capfd.readouterr().err == ""


def test_faults(folder):
    assert task(folder, python="tasks:handle").faults() == []
    assert task(folder, python="tasks:missing").faults()[0].startswith("rules.r.task.python: ")
    for table in ({"python": "tasks.handle"}, {"python": "tasks.py:handle"}, {"python": "a:b", "timeout": "0s"}):
        with pytest.raises(ValueError, match=r"module:function|above zero"):
            task(**table)


def test_close_leaves_nothing_behind_and_it_opens_again(folder):
    before, descriptors = set(psutil.Process().children()), psutil.Process().num_fds()
    driver = Driver(pool(folder, consumers=2))
    with driver:
        driver.submit(Message("hang"))
        started = pids(folder)
    assert set(psutil.Process().children()) <= before
    assert psutil.Process().num_fds() <= descriptors
    eventually(lambda: all(map(is_gone, started)))
    with driver:
        driver.submit(Message("ok"))
        assert driver.outcomes(1) == {"ok": Done.DELIVERED}


def test_stop_signals_do_not_break_work_in_flight(folder):
    with Driver(pool(folder)) as driver:
        driver.submit(Message("wait"))
        eventually(lambda: calls(folder))
        (worker,) = [child for child in psutil.Process().children() if "tasks:handle" in child.cmdline()]
        assert os.getpgid(worker.pid) != os.getpgrp()
        for number in (signal.SIGINT, signal.SIGTERM):
            os.killpg(os.getpgid(worker.pid), number)
        (folder / "go").touch()
        assert driver.outcomes(1) == {"wait": Done.DELIVERED}


def test_children_die_with_a_killed_daemon(folder):
    code = f"""
from bridge import Message
from tests.support import hand_over
from tests.tasks.driving import task
hand_over(task({str(folder)!r}, python="tasks:handle").destination(1), [Message("hang")])
"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[2]) as daemon:
        try:
            started = pids(folder)
        finally:
            daemon.kill()
    eventually(lambda: all(map(is_gone, started)))
