"""Run the fault campaign, or with --soak the soak, against brokers of its own."""

import argparse
import functools
import logging
import os
import shutil
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from statistics import median

from tests.brokers import ActiveMQ, Artemis, Missing, NewerArtemis, Postgres, ProxiedKafka, RabbitMQ
from tests.chaos import soak
from tests.chaos.faults import RESETS, WEIGHTS, Faults, campaign, deal, small_disk
from tests.chaos.flows import BROKERS, FLOWS, STEADY_FLOWS
from tests.chaos.rig import Rig, table

say = functools.partial(print, flush=True)


def run_campaign(rig, options):
    kinds, disk = options.kinds, None
    try:
        disk = small_disk(rig) if "fill" in kinds else None
    except Missing as reason:
        say(f"no full disk in this run: {reason}")
        kinds = [kind for kind in kinds if kind != "fill"]
    if "kafka" not in rig.brokers:
        kinds = [kind for kind in kinds if kind not in RESETS]
    if rig.brokers.keys() - rig.nodes[0].proxies.keys():
        say("no cuts or stalls for Kafka in this run: it runs in a container")
    rig.start()
    rounds = deal(options.seed, options.faults, kinds)
    dealt, recoveries = campaign(Faults(rig, disk), options.seed, options.messages, rounds, say=say)
    say(f"{dealt.total()} faults:", ", ".join(f"{name} {count}" for name, count in sorted(dealt.items())))
    if recoveries:
        times = f"median {median(recoveries):.0f} s, longest {max(recoveries):.0f} s"
        say(f"recovered from {len(recoveries)} of {len(rounds)} rounds: {times}")


def run_soak(rig, options):
    rig.start()
    for name, quarters in soak.soak(Faults(rig), options.seed, options.soak).items():
        say(f"{name:28}" + "".join(f"{value:11.1f}" for value in quarters))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--messages", type=int, default=1_000_000)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--kinds", nargs="+", choices=WEIGHTS, default=list(WEIGHTS), help="only these kinds of fault")
    parser.add_argument("--brokers", nargs="*", choices=BROKERS, default=BROKERS, help="only these, and PostgreSQL")
    parser.add_argument("--old-artemis", action="store_true", help="run the version that mislays messages")
    parser.add_argument("--soak", type=float, metavar="MINUTES")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.getLogger("psycopg").setLevel(logging.ERROR)  # it warns of each insert that the full disk refuses
    # The brokers restart so often that Java's optimising compiler would never earn back its time.
    os.environ.setdefault("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1")
    folder, began = tempfile.mkdtemp(prefix="queue-bridge-chaos-"), time.monotonic()
    say(f"configs and logs are in {folder}, and stay there if the run fails")
    ends = {*options.brokers, "postgres", "task", "http", "topic"}
    flows = [flow for flow in (STEADY_FLOWS if options.soak else FLOWS) if {flow.source, flow.destination} <= ends]
    with ExitStack() as stack:
        kinds = Postgres, ActiveMQ, Artemis if options.old_artemis else NewerArtemis, RabbitMQ, ProxiedKafka
        brokers = {kind.name: stack.enter_context(kind()) for kind in kinds if kind.name in ends}
        rig = stack.enter_context(Rig(folder, brokers, flows, options.seed, store=soak.STORE if options.soak else {}))
        (run_soak if options.soak else run_campaign)(rig, options)
        counts, findings = rig.verdict()
        say(f"Artemis had to be restarted {rig.artemis_restarts} times for messages that it had mislaid")
        for name, broker in brokers.items():
            rig.site.write(f"{name}.log", broker.logs())
    say(table(counts), *findings, f"{'FAILED' if findings else 'passed'} in {time.monotonic() - began:.0f} s", sep="\n")
    if not findings:
        shutil.rmtree(folder)
    return bool(findings)


if __name__ == "__main__":
    sys.exit(main())
