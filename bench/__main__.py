"""Run the benchmark's rows, or write their latest figures into the docs."""

import argparse
import compileall
import importlib
import pkgutil
import signal
import sys
import time
import traceback
from fnmatch import fnmatchcase

import bench
from bench import publish, results
from bench.ends import warm
from bench.lab import ROOT, Lab
from bench.results import console
from bench.rows import ROWS

# In this order the brokers start least often. Any other module follows.
MODULES = ("failures", "scaling", "versus", "resources", "wide")


def arguments():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW-GLOB", default=["*"])
    parser.add_argument("--list", action="store_true", help="name the rows")
    parser.add_argument("--rounds", type=int, default=3, metavar="N")
    parser.add_argument("--scale", type=float, default=1, metavar="X", help="multiply the backlogs")
    parser.add_argument("--quick", action="store_true", help="one round with a fifth of the messages")
    parser.add_argument("--only-us", action="store_true", help="skip the peers and the ceiling")
    parser.add_argument("--tune", action="store_true", help="run the peers with each of their other settings too")
    parser.add_argument("--profile", action="store_true", help="sample our processes with py-spy")
    parser.add_argument("--publish", action="store_true", help="write the kept figures into docs/benchmarks.md")
    options = parser.parse_args()
    if options.quick:
        options.rounds, options.scale = 1, 0.2
    return options


def measure(lab, row):
    began, options, lab.turn = time.monotonic(), lab.options, ""
    for broker in lab.provide(row.needs):
        warm(lab, broker)
    with lab.scope():
        result = results.summarise(row, list(row.measure(lab)))
    full = options.rounds >= 3 and options.scale >= 1 and not (options.only_us or options.tune or options.profile)
    return result | {"seconds": time.monotonic() - began, "full": full, "hardware": publish.hardware()}


def run(rows, options):
    lab, missed, failed, began = Lab(options), [], [], time.monotonic()
    try:
        for row in rows:
            console.print(f"{row.name}: {row.title}", style="bold")
            try:
                result = measure(lab, row)
            except Exception:
                traceback.print_exc()
                failed.append(f"{row.name} {lab.turn}".strip())
                results.keep(row.name, None)
                lab.provide([])
                continue
            results.keep(row.name, result)
            results.show(result)
            missed += [(target, f"{row.name}: ") for target in result["targets"] if target["met"] is False]
            if lab.stacks:
                results.show_profile(lab.stacks)
                lab.stacks.clear()
    finally:
        lab.provide([])
    console.print(f"{len(rows)} rows in {time.monotonic() - began:.0f} s; targets missed: {len(missed)}")
    for target in missed:
        results.show_target(*target)
    return f"failed: {', '.join(failed)}" if failed else 0


def main():
    options = arguments()
    for name in *MODULES, *(module.name for module in pkgutil.iter_modules(bench.__path__)):
        if name != "__main__":
            importlib.import_module(f"bench.{name}")
    if unknown := [glob for glob in options.rows if not any(fnmatchcase(name, glob) for name in ROWS)]:
        return f"no row matches {', '.join(unknown)}; --list names them"
    rows = [row for row in ROWS.values() if any(fnmatchcase(row.name, glob) for glob in options.rows)]
    if options.publish:
        return publish.publish()
    if options.list:
        return print("\n".join(f"{row.name:18}{row.title}" for row in rows))
    compileall.compile_dir(ROOT / "bridge", quiet=1)  # as an installation does, but an editable one does not
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return run(rows, options)


if __name__ == "__main__":
    sys.exit(main())
