"""Logs and what tasks print never stop a rule, and never cost a message an attempt."""

import os
import subprocess

import pytest

from bridge import Message
from tests.site import COMMAND
from tests.support import eventually

TASKS_PY = """
import sys
from bridge import Reject

def handle(message):
    print(message.text(), "x" * 200_000)
    print(message.text(), "y" * 200_000, file=sys.stderr)
    if message.text() == "bad":
        raise Reject("refused")
"""


@pytest.fixture
def noisy(site):
    site.write("tasks.py", TASKS_PY)
    site.configure("""
        [queues.PYTHON]
        [queues.SHELL]
        [rules.python]
        from = "PYTHON"
        task = { python = "tasks:handle" }
        [rules.shell]
        from = "SHELL"
        task = { command = ["sh", "-c", "grep -q bad && exit 65; seq 30000"] }
    """)
    for queue in ("PYTHON", "SHELL"):
        site.post(queue, [Message(body) for body in ("good", "bad", *["good"] * 30)])
    return site


def start(site, descriptor):
    process = subprocess.Popen([COMMAND, "run"], stdout=descriptor, stderr=descriptor, env=site.env, cwd=site.folder)
    os.close(descriptor)
    return process


def await_all_done(site):
    eventually(lambda: not (site.peek("PYTHON") or site.peek("SHELL")), 90, "both queues to be empty")


@pytest.mark.parametrize("trouble", ["gone", "full", "stuck"])
def test_rules_go_on_whatever_becomes_of_the_output(noisy, trouble):
    reader, writer = os.pipe()
    if trouble == "full":
        os.close(writer)
        writer = os.open("/dev/full", os.O_WRONLY)
    with os.fdopen(reader, "rb") as output:
        if trouble == "gone":
            output.close()
        process = start(noisy, writer)
        try:
            await_all_done(noisy)
            if trouble == "stuck":
                assert any(b"output was dropped" in line for line in output)
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert [(row["body"], row["failure"]["attempts"]) for row in noisy.json("dead", "list")] == [("bad", 1)] * 2
    assert noisy.json("retries", "list") == []


def test_a_reader_that_keeps_reading_misses_nothing(noisy):
    done = noisy.drain("--rule", "shell", status=3)
    assert done.stdout.split() == [str(number) for number in range(1, 30001)] * 31


def test_standard_output_is_masked_where_it_is_the_log(site):
    site.env["TOKEN"] = "hunter2-output"
    site.configure("""
        [queues.IN]
        [rules.shell]
        from = "IN"
        task = { command = ["sh", "-c", "echo got $TOKEN"], env = { TOKEN = "${TOKEN}" } }
    """)
    for redirection, printed in (("2>&1", "got ***\n"), ("2>/dev/null", "got hunter2-output\n")):
        site.post("IN", [Message("x")])
        command = ["sh", "-c", f'"$0" run --drain {redirection}', COMMAND]
        done = subprocess.run(command, env=site.env, cwd=site.folder, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0 and printed in done.stdout
