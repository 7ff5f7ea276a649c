"""Runs seeds, and reports each failure with the steps that led to it."""

import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from tests.model.steps import Planner
from tests.model.world import World

STEPS = 40
PATIENCE = 45  # seconds; the longest wait between two tries in an outage is 10


def run_seed(seed, steps=STEPS, patience=PATIENCE):
    """Returns None if every promise held. Otherwise returns a report, and keeps the run's files."""
    folder, done, began = Path(tempfile.mkdtemp(prefix=f"queue-bridge-model-{seed}-")), [], time.monotonic()
    try:
        with World(folder, seed, patience) as world:
            for name, *arguments in Planner(seed).steps(steps):
                done.append(f"{time.monotonic() - began:6.1f} s  {name}({', '.join(map(repr, arguments))})")
                getattr(world, name)(*arguments)
                world.look()
    except Exception as error:
        again = f"python -m tests.model --first {seed} --seeds 1 --steps {steps}"
        cause = str(error) if isinstance(error, AssertionError) else repr(error)
        return "\n".join([f"seed {seed} failed; run it again with: {again}", *done, cause, f"files are in {folder}"])
    shutil.rmtree(folder)
    return None


def run_seeds(seeds, at_once, **options):
    """Yields each seed with its result, as it ends. A run mostly waits, so several go side by side."""
    pool = ThreadPoolExecutor(at_once)
    try:
        runs = {pool.submit(run_seed, seed, **options): seed for seed in seeds}
        yield from ((runs[run], run.result()) for run in as_completed(runs))
    finally:
        pool.shutdown(cancel_futures=True)
