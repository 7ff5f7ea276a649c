"""The serve command."""

import os
import queue
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from bridge.cli import logs
from bridge.cli.options import config_loader, config_options
from bridge.cli.run import listen_option, log_options
from bridge.common import log
from bridge.errors import BridgeError

if TYPE_CHECKING:
    from bridge.config import Config
    from bridge.daemon.systemd import Notifier
    from bridge.web.server import WebServer


@click.command()
@config_options
@listen_option
@log_options
def serve(listen: str | None, log_format: str, log_level: str) -> None:
    """Serve the HTTP intake, console and metrics. Runs no rules; SIGHUP reloads the config."""
    from bridge.common.supervisor import Supervisor, in_background
    from bridge.daemon import runtime
    from bridge.daemon.systemd import Notifier
    from bridge.web.server import WebServer

    logs.set_up(log_format, log_level)
    runtime.tune()
    notifier, load, supervisor = Notifier(), config_loader(), Supervisor()
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()  # safe to use from a signal handler
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, frame: signals.put(number))
    with WebServer(load(), listen) as server:
        prepared, ready, command = in_background(server.prepare_store), False, 0
        prepared.add_done_callback(lambda _: signals.put(0))
        while command not in (signal.SIGTERM, signal.SIGINT):
            supervisor.check()
            if not ready and prepared.done():
                prepared.result()
                ready = True
                log.info("started", url=server.url)
                notifier.status(f"serving {server.url}", "READY=1")
            if not ready:
                notifier.needs(30)
            if command == signal.SIGHUP:
                _reload(server, load, notifier)
            if server.is_responsive():
                notifier.send("WATCHDOG=1")
            command = 0
            with suppress(queue.Empty):
                command = signals.get(timeout=0.5)
        notifier.status("stopping", "STOPPING=1")
    log.info("stopped")


def _reload(server: "WebServer", load: "Callable[[], Config]", notifier: "Notifier") -> None:
    from bridge.common.secrets import restore_environment

    environment = dict(os.environ)
    notifier.reloading()
    try:
        server.reload(load())
    except BridgeError as error:
        restore_environment(environment)  # which the env file has just changed
        for fault in str(error).splitlines():
            log.error("reload refused; the old config stays", fault=fault)
        notifier.status(f"serving {server.url}; reload refused: {error}", "READY=1")
        notifier.answer_reload(str(error), done=False)
    else:
        log.info("reloaded")
        notifier.status(f"serving {server.url}", "READY=1")
        notifier.answer_reload("reloaded", done=True)
