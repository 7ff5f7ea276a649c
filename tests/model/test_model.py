"""The model test on a few seeds. `python -m tests.model` runs more."""

import pytest

from tests.model.run import run_seeds

SEEDS = range(1, 5)


@pytest.mark.timeout(600)  # every wait has a deadline of its own
def test_the_promises_hold_through_random_changes_and_failures():
    failures = [failure for _, failure in run_seeds(SEEDS, at_once=len(SEEDS)) if failure]
    assert not failures, "\n\n".join(failures)
