"""No part of the daemon dies alone."""

import subprocess
import sys

import pytest

from tests.site import COMMAND

BREAK = """
import sys
from bridge.cli import main
from {module} import {kind}

def fail(*arguments):
    raise SystemExit("broken on purpose")

{kind}.{method} = fail
main(["run"])
"""


@pytest.mark.parametrize(
    "target",
    ["bridge.store.lease:Lease._run", "bridge.daemon.heartbeat:Heartbeat.run", "bridge.engine.worker:Worker._run"],
)
def test_a_thread_that_dies_ends_the_daemon_with_an_error(site, target):
    module, kind, method = target.replace(":", ".").rsplit(".", 2)
    site.configure('[queues.IN]\n[rules.show]\nfrom = "IN"\ntask = "dump"')
    program = BREAK.format(module=module, kind=kind, method=method)
    done = subprocess.run([sys.executable, "-c", program], cwd=site.folder, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "has died: SystemExit: broken on purpose" in done.stderr


def test_an_instance_name_that_is_not_utf8_is_refused(site):
    site.configure("[queues.IN]")
    done = subprocess.run([COMMAND, "run", b"--instance=\xff"], cwd=site.folder, capture_output=True, timeout=60)
    assert done.returncode == 2 and b"cannot be a name" in done.stderr and b"Traceback" not in done.stderr
