"""The log's lines, as a process of its own writes them."""

import json
import re
import subprocess
import sys

import pytest

SCRIPT = """
import sys
from bridge.cli import logs
from bridge.common import log, secrets

class Unprintable:
    def __str__(self):
        raise ValueError(secret)

secret = secrets.conceal("hunter2-log")
logs.set_up(sys.argv[1], "info")
log.warning("first", count=1, reason=f"bad\\n{secret}", rules=["a", "b"])
log.info("lost", login=secret, value=Unprintable())
log.error("last")
"""


@pytest.mark.parametrize("form", ["text", "json"])
def test_lines_have_no_secrets_even_when_one_cannot_be_made(form):
    output = subprocess.run([sys.executable, "-c", SCRIPT, form], capture_output=True, text=True, check=True).stderr
    first, *report, last = output.splitlines()
    assert "hunter2" not in output and report[-1] == "ValueError: ***" and "last" in last
    if form == "text":
        assert re.fullmatch(r"[\d-]{10} [\d:]{8} warning first count=1 reason=bad\\n\*\*\* rules=a,b", first)
    else:
        fields = {"count": 1, "reason": "bad\n***", "rules": ["a", "b"]}
        assert json.loads(first) | {"time": ""} == {"time": "", "event": "first", "level": "warning", **fields}
