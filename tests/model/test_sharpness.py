"""Puts a mended fault back into a copy of the package, and requires the model test to find it."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SEEDS = 24
# For each fault: what the model must report, then each file with a piece of its text and what replaces that.
FAULTS = {
    "interim answer": (
        r"promise 1: .* is lost|promise 4: .* attempts",
        ("tasks/http_response.py", "status == 101 or status >= 200", "status != 100"),
        ("tasks/http_client.py", "unasked = connection.unasked()", "unasked = None"),
        ("tasks/http_client.py", "and (response.is_success or not body)", ""),
    ),
    "retry at once": (
        r"retry: .* before its delay",
        ("tasks/http_client.py", "not_before=response.retry_after()", "after=response.retry_after()"),
    ),
    "another config's rows": (
        r"promise 1: .* service of a stranger",
        ("registry/registration.py", "(is_running(reader) or profile.queue in index.filled)", "False"),
    ),
    "rows left behind": (
        r"promise 5: .* still waits",
        ("registry/registration.py", "in_use or queue not in index.filled or former.profile.in_store", "True"),
    ),
    "new subscription": (
        r"promise 1: events-.* is lost",
        ("transports/database/topic.py", "= self.other_routes(connection)", "= ()"),
    ),
    "restored claim": (
        r"promise 5: .* still waits",
        ("store/lease.py", '"last": self.renewed_at', '"last": 0'),
        ("transports/database/source.py", "RECONCILE_EVERY = 5.0", "RECONCILE_EVERY = 5e9"),
    ),
    "change of mode": (
        r"order: .* was overtaken",
        ("store/ordered.py", 'connection.scalar(select, {"queue_name": queues.staged}) is not None', "False"),
    ),
    "filter on an unset header": (
        r"promise 1: .* is lost",
        ("expressions/selectors/names.py", "JMS_DEFAULTS.get(name)", "None"),
    ),
    "silent orphans": (
        r"promise 6: rows that no rule reads",
        ("registry/orphans.py", "in totals.items()", "in ()"),
    ),
}


@pytest.mark.versions
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_model_finds_a_fault_that_is_put_back(fault, tmp_path):
    report, *patches = FAULTS[fault]
    package = shutil.copytree(ROOT / "bridge", tmp_path / "bridge")
    for file, right, wrong in patches:
        text = (package / file).read_text()
        assert text.count(right) == 1, f"bridge/{file} has changed, so this fault needs a new patch"
        (package / file).write_text(text.replace(right, wrong))

    found, output = _search(report, tmp_path)
    assert found, output
    print(re.findall(r"seed \d+ failed", output)[-1], found, sep=": ")


def _search(report, folder):
    """Runs seeds until one gives that report. Returns its line or None, and the output so far."""
    arguments = [sys.executable, "-m", "tests.model", "--seeds", str(SEEDS), "--patience", "20", "--keep-going"]
    env, output = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(folder)}, ""
    # Python looks in the working directory first, so it imports the copy.
    with subprocess.Popen(arguments, cwd=folder, env=env, stdout=subprocess.PIPE, text=True, process_group=0) as model:
        try:
            for line in model.stdout:
                output += line
                if re.match(report, line):
                    return line.strip(), output
            return None, output
        finally:
            os.killpg(model.pid, signal.SIGKILL)  # with the instances of the seeds that are still running
