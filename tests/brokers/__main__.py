"""Download the test brokers ahead of time, or run some by hand."""

import argparse
import contextlib
import signal
import sys

from . import ActiveMQ, Artemis, Kafka, Missing, Postgres, RabbitMQ, certificates, docker
from .rabbitmq import RabbitMQ3

BROKERS = {broker.name: broker for broker in (Postgres, ActiveMQ, RabbitMQ, Kafka, Artemis)} | {"rabbitmq3": RabbitMQ3}


def fetch():
    if docker.available():
        docker.pull()
        return 0
    status = 0
    for name, broker in BROKERS.items():
        try:
            print(f"{name}: {broker.install()}", flush=True)
        except Missing as reason:
            print(f"{name}: {reason}", file=sys.stderr)
            status = 1
    return status


def up(names):
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        for name in names:
            broker = stack.enter_context(BROKERS[name]())
            ports = " ".join(f"{port}={getattr(broker, port)}" for port in broker.ports if port != "port")
            print(f"{name}: {broker.url} {ports}", flush=True)
        print(f"certificates: {certificates().folder}\nCtrl-C stops the brokers and deletes their data.", flush=True)
        signal.pause()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.brokers", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("fetch", help="download every broker")
    commands.add_parser("up", help="run brokers until Ctrl-C").add_argument("names", nargs="+", choices=BROKERS)
    args = parser.parse_args()
    try:
        return fetch() if args.command == "fetch" else up(args.names)
    except Missing as reason:
        return str(reason)


if __name__ == "__main__":
    sys.exit(main())
