"""Run the model test on more seeds, or with more steps, than the test suite does."""

import argparse
import sys
from contextlib import closing

from tests.model.run import PATIENCE, STEPS, run_seeds


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.model", description=__doc__)
    parser.add_argument("--first", type=int, default=1, help="the first seed")
    parser.add_argument("--seeds", type=int, default=20, help="how many seeds")
    parser.add_argument("--steps", type=int, default=STEPS, help="for each seed")
    parser.add_argument("--at-once", type=int, default=4, help="seeds that run side by side")
    parser.add_argument("--patience", type=float, default=PATIENCE, help="seconds without progress that fail a check")
    parser.add_argument("--keep-going", action="store_true", help="go on after a seed has failed")
    options = parser.parse_args()
    seeds, failed = range(options.first, options.first + options.seeds), False
    with closing(run_seeds(seeds, options.at_once, steps=options.steps, patience=options.patience)) as results:
        for seed, failure in results:
            print(failure or f"seed {seed} passed", flush=True)
            failed |= bool(failure)
            if failed and not options.keep_going:
                break
    return failed


if __name__ == "__main__":
    sys.exit(main())
