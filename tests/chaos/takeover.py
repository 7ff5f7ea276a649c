"""Measures how long a standby takes to deliver a message sent just after the active instance was lost."""

import shlex
import signal
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from tests import site
from tests.brokers import ActiveMQ, Artemis, Kafka, Postgres, RabbitMQ
from tests.chaos.ledger import Flow
from tests.chaos.rig import PATIENCE, Rig

# In a process id namespace of its own, an instance looks as if it ran on another machine.
ELSEWHERE = "unshare --map-root-user --pid --fork --kill-child"
CASES = {
    "kill -9": ("", signal.SIGKILL),
    "kill -9, elsewhere": (ELSEWHERE, signal.SIGKILL),
    "SIGSTOP": ("", signal.SIGSTOP),
}


def measure(brokers, prefix, how):
    """Seconds, by flow."""
    flows = [Flow(source, "task", mode) for source in brokers for mode in ("failover", "keyed")]
    with tempfile.TemporaryDirectory() as folder, Rig(folder, brokers, flows) as rig:
        (active, standby), wrapper = rig.nodes, Path(folder, "wrapper")
        wrapper.write_text(f'#!/bin/sh\nexec {prefix} {shlex.quote(site.COMMAND)} "$@"')
        wrapper.chmod(0o700)
        with patch.object(site, "COMMAND", str(wrapper)):
            active.start()
        active.await_start()
        standby.start()
        rig.send_now(20)
        assert rig.settle() is None
        active.instance.signal(how)
        if how == signal.SIGKILL:
            active.instance.process.wait()  # or its process id would still answer
        began, found = time.monotonic(), {}
        rig.send_now(1)
        while len(found) < len(flows) and time.monotonic() < began + PATIENCE:
            found = dict.fromkeys(rig.ledger.accounts.keys() - rig.ledger.missing(), time.monotonic() - began) | found
            time.sleep(0.05)
        return {flow.name: found.get(flow.name, float("inf")) for flow in flows}


def main():
    with ExitStack() as stack:
        brokers = {kind.name: stack.enter_context(kind()) for kind in (Postgres, ActiveMQ, Artemis, RabbitMQ, Kafka)}
        for case, arguments in CASES.items():
            print(case, flush=True)
            for name, seconds in measure(brokers, *arguments).items():
                print(f"  {name:26}{seconds:6.1f} s", flush=True)


if __name__ == "__main__":
    main()
