"""Run the benchmark's rows, or write their latest figures into the docs."""

import argparse
import importlib
import pkgutil
import signal
import sys
from fnmatch import fnmatchcase

import bench
from bench.lab import Lab
from bench.rows import ROWS


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW-GLOB", default=["*"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="one round with a tenth of the messages")
    options = parser.parse_args()
    options.rounds = 1 if options.quick else options.rounds
    for module in pkgutil.iter_modules(bench.__path__):
        if module.name != "__main__":
            importlib.import_module(f"bench.{module.name}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    lab = Lab(options)
    try:
        for row in ROWS.values():
            if any(fnmatchcase(row.name, glob) for glob in options.rows):
                lab.provide(row.needs)
                with lab.scope():
                    for figure in row.measure(lab):
                        print(row.name, figure)
    finally:
        lab.provide([])


if __name__ == "__main__":
    sys.exit(main())
