"""The whole flow in a temporary folder."""

import tempfile
from pathlib import Path

import click

from bridge.cli import logs
from bridge.cli.watch import print_reports
from bridge.config import load
from bridge.daemon.instance import Daemon
from bridge.message import Message
from bridge.operations.api import Bridge

CONFIG = """\
[queues.INBOX]      # with url = "stomp://...", this would be on ActiveMQ
[queues.DBQUEUE]

[rules.copy]
from = "INBOX"
to = "DBQUEUE"

[rules.process]
from = "DBQUEUE"
task = "dump"
"""
# The markers of a JPEG file, with no picture between them.
JPEG = bytes.fromhex("ffd8 ffe0 0010 4a46494600 0101 00 0001 0001 0000 ffd9")


def _heading(text: str) -> None:
    click.secho(f"\n{text}\n", bold=True)


def show() -> None:
    logs.set_up("text", "warning")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bridge.toml")
        path.write_text(CONFIG)
        _heading("1. The config")
        click.echo(CONFIG, nl=False)
        with Bridge.from_file(path) as bridge:
            _heading("2. A producer posts a JPEG with two parameters to INBOX")
            parameters = {"uneChaine": "some text", "unEntier": 1999}
            bridge.post("INBOX", Message(JPEG, parameters, content_type="image/jpeg", correlation_id="order-7"))
            click.echo('queue-bridge post INBOX --file photo.jpg -p uneChaine="some text" -p unEntier:=1999')
            _heading("3. `queue-bridge run --drain`: one rule copies it to DBQUEUE, and the other's task prints it")
            Daemon(lambda: load(path), "demo", drain=True).run()
            _heading("4. `queue-bridge reports`: each drain left one")
            print_reports(bridge.reports())
    click.echo("\nNext: `queue-bridge demo --serve` shows the console; `queue-bridge init` starts your own config.")
