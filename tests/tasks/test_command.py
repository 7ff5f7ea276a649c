import json
import sys

import pytest

from bridge import Message, Origin, Reject, Retry, Unavailable
from bridge.common.secrets import redact
from bridge.contracts import Done
from bridge.errors import Crash, Down
from tests.support import eventually, hand_over
from tests.tasks.driving import Driver, is_gone, task


def shell(folder, script, *messages, consumers=1, **keys):
    destination = task(folder, command=["sh", "-c", script], **keys).destination(consumers)
    return hand_over(destination, messages or [Message()])


def test_body_and_metadata(tmp_path, monkeypatch):
    for name in ("NOTIFY_SOCKET", "BRIDGE_GROUP", "BRIDGE_PARAM_old"):
        monkeypatch.setenv(name, "inherited")
    parameters = {
        **{"unEntier": 1999, "text": "$(touch x); é\n", "x.y": True, "a_b": "exact", "a-b": "clashes"},
        **{"nul": "a\0", "huge": "x" * 500_000, "PATH": "/nowhere"},
    }
    message = Message(bytes(range(256)) * 2000, parameters, correlation_id="c", origin=Origin("AMQ", "ID:1"))
    program = """
import json, os, sys
open("body", "wb").write(sys.stdin.buffer.read())
json.dump([dict(os.environ), json.load(open(os.environ["BRIDGE_METADATA"])), sys.argv[1:]], open("seen", "w"))
"""
    destination = task(tmp_path, command=[sys.executable, "-c", program, "a b", "$HOME"]).destination(1)
    assert hand_over(destination, [message]) == [Done.DELIVERED]
    env, metadata, arguments = json.loads((tmp_path / "seen").read_text())
    assert (tmp_path / "body").read_bytes() == message.body
    assert arguments == ["a b", "$HOME"]
    assert {name[13:]: value for name, value in env.items() if name.startswith("BRIDGE_PARAM_")} == {
        **{"unEntier": "1999", "text": "$(touch x); é\n", "x_y": "true", "a_b": "exact", "PATH": "/nowhere"}
    }
    assert (env["BRIDGE_OMITTED"], env["BRIDGE_CORRELATION_ID"], env["BRIDGE_ATTEMPT"]) == ("3", "c", "1")
    assert (env["BRIDGE_ORIGINAL_QUEUE_NAME"], env["BRIDGE_ORIGINAL_UNIQUE_ID"]) == ("AMQ", "ID:1")
    assert not env.keys() & {"NOTIFY_SOCKET", "BRIDGE_GROUP"}
    assert metadata["parameters"] == parameters


def test_many_large_parameters_still_start(tmp_path):
    message = Message(parameters={f"p{n}": "x" * 8000 for n in range(1000)})
    assert shell(tmp_path, 'test "$BRIDGE_OMITTED" -gt 900', message) == [Done.DELIVERED]


def test_exit_status_is_the_outcome(tmp_path):
    script = 'read status; echo first >&2; echo "because $status" >&2; exit $status'
    ok, *others = shell(tmp_path, script, *map(Message, ["0", "1", "75", "65", "69"]))
    assert ok is Done.DELIVERED
    assert [type(outcome) for outcome in others] == [Retry, Retry, Reject, Unavailable]
    assert (str(others[2]), others[2].detail) == ("sh exited with status 65: because 65", "first\nbecause 65")


def test_secrets_reach_the_command_but_not_its_error(tmp_path):
    (tmp_path / "token").write_text("hunter2-command\n")
    env = {"TOKEN": "${file:token}", "MODE": "ordinary"}
    (outcome,) = shell(tmp_path, 'echo "$TOKEN $MODE" | tee seen >&2; exit 1', env=env)
    assert (tmp_path / "seen").read_text() == "hunter2-command ordinary\n"
    assert outcome.detail == "*** ordinary" == redact("hunter2-command ordinary")
    with pytest.raises(Down, match=r"rules\.r\.task\.env\.TOKEN: the environment variable NOT_SET"):
        shell(tmp_path, "true", env={"TOKEN": "${NOT_SET}"})


def test_only_the_end_of_a_chatty_command_is_kept(tmp_path):
    (outcome,) = shell(tmp_path, "yes | head -c 20000000 >&2; echo last >&2; exit 1")
    assert outcome.detail.endswith("y\nlast") and len(outcome.detail) <= 8192


@pytest.mark.parametrize(("end", "reason"), [("wait", "timed out after 0.5 s"), ("kill -9 $$", "killed by SIGKILL")])
def test_a_crash_takes_what_the_command_started_along(tmp_path, end, reason):
    script = f"grep -q ok && exit; sleep 100 & echo $! > pid; {end}"
    with Driver(task(tmp_path, command=["sh", "-c", script], timeout="500ms").destination(1)) as driver:
        driver.submit(Message("bad"), Message("ok"))
        outcomes = driver.outcomes(2)
        assert type(outcomes["bad"]) is Crash and reason in str(outcomes["bad"])
        assert outcomes["ok"] is Done.DELIVERED
        eventually(lambda: is_gone((tmp_path / "pid").read_text()))


def test_a_background_process_neither_delays_the_outcome_nor_outlives_the_rule(tmp_path):
    assert shell(tmp_path, "sleep 100 & echo $! > pid") == [Done.DELIVERED]
    eventually(lambda: is_gone((tmp_path / "pid").read_text()))


def test_programs_are_found_from_the_config_folder(tmp_path):
    command = task(tmp_path, command=["./load.sh"])
    assert command.faults() == [f"rules.r.task.command: no executable program ./load.sh in {tmp_path}"]
    with pytest.raises(Down, match="no executable program"):
        hand_over(command.destination(1), [])
    (tmp_path / "load.sh").write_text("exit 0\n")
    (tmp_path / "load.sh").chmod(0o755)
    (outcome,) = hand_over(command.destination(1), [Message()])
    assert type(outcome) is Down and "Exec format error" in str(outcome)
    (tmp_path / "load.sh").write_text("#!/bin/sh\n")
    assert hand_over(command.destination(1), [Message()]) == [Done.DELIVERED]


@pytest.mark.parametrize("command", ["echo hello", [], [""]])
def test_a_command_is_a_list(command):
    with pytest.raises(ValueError, match="expected a list"):
        task(command=command)
