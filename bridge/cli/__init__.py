"""The queue-bridge command. Commands import what they need when they run, so that `--help` is quick."""

import atexit
import gc

import click

from bridge.cli import alerts, failures, logs, messages, run, seek, serve, setup, watch
from bridge.cli.options import CommandGroup, config_options


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="queue-bridge", message="queue-bridge %(version)s")
@config_options
def main() -> None:
    """Copy messages between ActiveMQ, RabbitMQ, Kafka and database queues, and run tasks on them.

    Exit status: 0 done, 1 failed, 2 wrong usage or config, 3 a drain left messages behind.
    """
    logs.set_up("text", "info")
    atexit.register(gc.freeze)  # collecting all that the libraries defined would be a tenth of a short command


for command in (
    *(run.run, serve.serve, setup.check, setup.init, setup.demo, setup.reload, setup.schema),
    *(messages.post, messages.peek, messages.delete, messages.try_),
    *(watch.status, watch.reports, watch.pause, watch.resume, seek.seek),
    *(failures.dead, failures.retries),
    *(alerts.adopt, alerts.dismiss),
):
    main.add_command(command)
