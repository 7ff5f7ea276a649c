"""What is past a limit gets one line, posts nothing, and needs little memory."""

import json
import resource
import subprocess
import sys

import pytest

from bridge import BridgeError, Message
from bridge.operations import jsonl
from tests.site import COMMAND

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
MiB = 2**20


def capped(site, *command, stdin=b""):
    site.configure("[queues.A]")

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (768 * MiB, 768 * MiB))

    done = subprocess.run(command, cwd=site.folder, input=stdin, capture_output=True, preexec_fn=cap, timeout=60)
    assert b"Traceback" not in done.stderr and len(done.stderr) < 500, done.stderr[-2000:]
    assert not (site.folder / "bridge.db").exists()
    return done


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--file", "/dev/zero"], "the body is over the limit of 100 MiB"),
        (["--jsonl", "/dev/zero"], "line 1: longer than the limit of 200 MiB"),
        ([f"-pn{n}=1" for n in range(1001)], "1,001 parameters; the limit is 1,000"),
        (["-p", "deep:=" + "[" * 50_000 + "]" * 50_000], "nested too deeply"),
        (["-c", "/dev/zero", "--body", "x"], "/dev/zero: not UTF-8 text"),
    ],
    ids=["file", "jsonl", "count", "nesting", "config"],
)
def test_post(site, arguments, cause):
    done = capped(site, COMMAND, "post", "A", *arguments)
    assert done.returncode == 2 and cause in done.stderr.decode()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (lambda: b'{"body": "%s"}' % (b"x" * (100 * MiB + 1)), "the limit is 100 MiB"),
        (lambda: b'{"parameters": {"n": [%s{}]}}' % (b"{}," * (20 * MiB)), "over the limit of 4 MiB"),
        (lambda: b'{"parameters": {"n": %s}}' % (b"[" * MiB + b"]" * MiB), "nested too deeply"),
    ],
    ids=["body", "parameters", "nesting"],
)
def test_a_piped_line(site, line, cause):
    done = capped(site, COMMAND, "post", "A", "--jsonl", "-", stdin=b'{"body": "good"}\n' + line())
    assert done.returncode == 2 and "line 2: " in done.stderr.decode() and cause in done.stderr.decode()


def test_the_api(site):
    script = """if True:
        from bridge import Bridge, BridgeError, Message
        deep, circle = [], []
        circle += [circle, circle]
        for _ in range(100_000):
            deep = [deep]
        many = {str(n): n for n in range(10**6)}
        with Bridge.from_file() as bridge:
            for message in Message(bytes(300 * 2**20)), *(Message(b"", p) for p in (many, {"a": deep}, {"a": circle})):
                try:
                    bridge.post_many("A", [message])
                except BridgeError as error:
                    print(error)
    """
    assert capped(site, sys.executable, "-c", script).stdout.decode().splitlines() == [
        "the body has 314,572,800 bytes; the limit is 100 MiB",
        "1,000,000 parameters; the limit is 1,000",
        *["parameter 'a': nested deeper than the limit of 32 levels"] * 2,
    ]


def test_what_is_just_within_the_limits_passes(site):
    site.configure("[queues.A]")
    deep = json.loads("[" * 32 + "]" * 32)
    parameters = {"deep": deep} | {f"n{n}": n for n in range(999)}
    body = "[" + "{}, 1.10, " * MiB + "0]"
    site.post("A", [jsonl.parse(f'{{"parameters": {json.dumps(parameters)}, "body": {body}}}'.encode())])
    assert [(message.parameters, message.text()) for message in site.peek("A")] == [(parameters, body)]
    with pytest.raises(BridgeError, match="limit of 32 levels"):
        site.post("A", [Message(b"", {"deep": [deep]})])
