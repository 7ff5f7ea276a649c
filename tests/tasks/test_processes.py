"""Only a task's own worker can say how a message has fared, whatever the task starts or hands back."""

import signal
import sys

import pytest

from bridge import Message, Reject, Retry, Unavailable
from bridge.contracts import Done
from bridge.errors import Crash, Down
from tests.steps.building import steps, unsplit
from tests.support import hand_over
from tests.tasks.driving import Driver, task
from tests.tasks.test_command import shell

TASKS_PY = """
import asyncio, multiprocessing, os, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from bridge import Reject, Retry

def fork(end, status):
    if not (pid := os.fork()):
        return end()
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == status

def lazy():
    yield

async def refuse():
    raise Reject("refused")

async def forget_to_await():
    return refuse()

async def in_a_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(refuse())

def handle(message):
    match message.text():
        case "copy exits": fork(lambda: sys.exit(0), 0)
        case "copy exits with 7": fork(lambda: sys.exit(7), 7)
        case "copy returns": fork(lambda: None, 0)
        case "copy raises": fork(lambda: 1 / 0, 1)
        case "copy stays": os.fork() or time.sleep(100)
        case "pool":
            with multiprocessing.get_context("fork").Pool(2) as pool:
                assert pool.map(abs, [-1, -2]) == [1, 2]
        case "thread": threading.Thread(target=time.sleep, args=(100,)).start()
        case "closes stdout": sys.stdout.close()
        case "detaches": os.fork() and os._exit(0)
        case "generator": return lazy()
        case "not awaited": return forget_to_await()
        case "group": return in_a_group()
        case "future": return ThreadPoolExecutor().submit(int, "x")
        case "returns an error": return Retry("later", not_before=9)
        case _: raise ValueError("always")
    return message
"""
HARMLESS = ["copy exits", "copy exits with 7", "copy returns", "copy raises", "copy stays", "pool", "thread"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tasks.py").write_text(TASKS_PY)
    return tmp_path


def test_failing_messages_stay_after_a_task_has_forked(site):
    site.write("tasks.py", TASKS_PY)
    site.configure("""
        [queues.IN]
        [rules.work]
        from = "IN"
        task = { python = "tasks:handle" }
        retry = { attempts = 1 }
    """)
    failing = [f"fails {number}" for number in range(6)]
    site.post("IN", [Message(body) for body in ("copy exits", *failing)])
    site.drain(status=3)
    assert sorted(row["body"] for row in site.json("dead", "list")) == failing


def test_what_a_task_starts_changes_no_outcome(folder):
    bodies = [body for harmless in (*HARMLESS, "closes stdout") for body in (harmless, "fails")]
    outcomes = hand_over(task(folder, python="tasks:handle").destination(1), map(Message, bodies))
    assert outcomes[::2] == [Done.DELIVERED] * 8
    assert [str(outcome) for outcome in outcomes[1::2]] == ["ValueError: always"] * 8


def test_what_a_step_starts_changes_no_result(folder):
    with unsplit(steps({"python": "tasks:handle"}, folder=folder)) as apply:
        for body in HARMLESS:
            assert apply(Message(body)) == Message(body)
            with pytest.raises(Retry, match="always"):
                apply(Message("fails"))


def test_work_that_was_only_handed_back_is_not_done(folder):
    wanted = {"detaches": Crash, "not awaited": Reject, "group": Reject, "future": Retry, "returns an error": Retry}
    wanted["generator"] = Unavailable
    with Driver(task(folder, python="tasks:handle").destination(1)) as driver:
        driver.submit(*map(Message, wanted))
        outcomes = driver.outcomes(len(wanted))
    assert {body: type(outcome) for body, outcome in outcomes.items()} == wanted
    assert (outcomes["returns an error"].after, outcomes["returns an error"].not_before) == (None, 9)


def test_a_fork_during_the_import_makes_no_second_worker(folder):
    (folder / "forking.py").write_text("import os\nfrom tasks import handle\nos.fork()\n")
    outcomes = hand_over(task(folder, python="forking:handle").destination(1), [Message("fails")] * 6)
    assert [str(outcome) for outcome in outcomes] == ["ValueError: always"] * 6


def test_the_commands_own_status_decides_whatever_it_leaves_unread_or_running(tmp_path):
    large = Message(bytes(2_000_000))
    failed, passed = (shell(tmp_path, f"sleep 100 & exit {status}", large)[0] for status in (1, 0))
    assert (type(failed), passed) == (Retry, Done.DELIVERED)


def test_a_program_that_a_script_cannot_find_spends_no_attempt(tmp_path):
    assert type(shell(tmp_path, "./not-deployed")[0]) is Unavailable


def test_a_command_is_not_run_where_its_status_would_be_lost(tmp_path):
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with pytest.raises(Down, match="SIGCHLD"):
            shell(tmp_path, "exit 1")
    finally:
        signal.signal(signal.SIGCHLD, before)


@pytest.mark.parametrize("fault", [lambda: None, lambda: sys.exit(0)], ids=["forgets", "exits"])
def test_a_fault_of_our_own_leaves_no_message_without_an_outcome(monkeypatch, fault):
    destination = task(command=["true"]).destination(1)
    monkeypatch.setattr(destination, "deliver", lambda batch, consumer: fault())
    assert [type(outcome) for outcome in hand_over(destination, [Message(), Message()])] == [Retry, Retry]
