"""The run command."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

import click

from bridge.cli import logs
from bridge.cli.options import F, Parsed, completer, config_loader, config_options
from bridge.cli.output import complain
from bridge.common.display import plural
from bridge.errors import BridgeError

if TYPE_CHECKING:
    from bridge.daemon.instance import Daemon
    from bridge.daemon.rules import RunningRule


def log_options(command: F) -> F:
    levels = click.Choice(["debug", "info", "warning", "error"], case_sensitive=False)
    forms = click.Choice(["text", "json"], case_sensitive=False)
    command = click.option("--log-level", type=levels, default="info", envvar="QUEUE_BRIDGE_LOG_LEVEL")(command)
    return click.option("--log-format", type=forms, default="text", envvar="QUEUE_BRIDGE_LOG_FORMAT")(command)


listen_option = click.option("--listen", metavar="HOST:PORT", help="Default: server.listen, or 127.0.0.1:8091.")


def _instance_name(name: str) -> str:
    if not (name.isprintable() and len(name) <= 200):
        raise ValueError(f"{name!a:.60} cannot be a name: use up to 200 printable characters, in UTF-8")
    return name


@click.command()
@config_options
@click.option(
    "--instance",
    metavar="NAME",
    type=Parsed(_instance_name),
    help="This instance's name in status. Default: host and process id.",
)
@click.option(
    "--rule",
    "patterns",
    metavar="RULE",
    multiple=True,
    shell_complete=completer("rules"),
    help="Run only these rules; takes globs.",
)
@click.option("--drain", is_flag=True, help="Exit once nothing due is left: 0 if all was delivered, 3 if some stay.")
@click.option("--serve", is_flag=True, help="Also serve the HTTP intake, console and metrics.")
@listen_option
@log_options
def run(
    instance: str | None,
    patterns: Sequence[str],
    drain: bool,
    serve: bool,
    listen: str | None,
    log_format: str,
    log_level: str,
) -> None:
    """Run the rules until stopped. SIGHUP reloads the config."""
    from bridge.daemon import runtime
    from bridge.daemon.instance import Daemon

    if listen and not serve:
        raise click.UsageError("--listen needs --serve")
    logs.set_up(log_format, log_level)
    runtime.tune()
    daemon = Daemon(config_loader(), instance, patterns, drain=drain)
    daemon.handle_signals()
    with _serving(daemon, listen) if serve else nullcontext(), _progress(daemon, shown=drain and os.isatty(2)):
        ended = daemon.run()
    if daemon.drain:
        sys.exit(_exit_status(daemon, ended))


@contextmanager
def _serving(daemon: "Daemon", listen: str | None) -> Iterator[None]:
    from bridge.web.server import WebServer

    with WebServer(daemon.config, listen, daemon.databases) as server:
        daemon.on_reload = server.reload
        yield


@contextmanager
def _progress(daemon: "Daemon", *, shown: bool) -> Iterator[None]:
    if not shown:
        yield
        return
    from rich import progress
    from rich.console import Console

    from bridge.operations.progress import Meter

    meter = Meter(daemon)
    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
    )
    # A task's output must still go to stdout, wherever that is.
    with progress.Progress(
        "draining", *columns, console=Console(stderr=True), redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task = bar.add_task("", total=None)
        daemon.on_tick = lambda: bar.update(task, **meter.read())
        yield
        if daemon.drain and daemon.drain.finished and not daemon.drain.outages:
            bar.update(task, total=meter.done(), completed=meter.done())


def _exit_status(daemon: "Daemon", ended: Sequence["RunningRule"]) -> int:
    from bridge.operations.progress import remains

    assert daemon.drain
    if not daemon.drain.finished:
        raise BridgeError("stopped before the drain was over")
    for rule, reason in daemon.drain.outages.items():
        complain(f"error: {rule}: outage: {reason}")
    left, orphaned, skipped = remains(daemon.config, ended, daemon.drain.held, daemon.drain.outages)
    if left:
        complain(f"messages stay behind in {plural(len({rule for rule, _ in left}), 'rule')}:")
    for rule, what in left:
        complain(f"  {rule}: {what}")
    for line in orphaned:
        complain(line)
    for line in skipped:
        complain(f"error: {line}")
    return 1 if daemon.drain.outages or skipped else 3 if left or orphaned else 0
