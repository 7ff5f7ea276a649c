"""The check, init, demo, reload and schema commands."""

import json
import sys
from importlib.resources import files

import click

from bridge.cli.options import Parsed, config_loader, config_options, config_path, open_bridge
from bridge.cli.output import complain, say
from bridge.cli.run import listen_option
from bridge.common.display import plural
from bridge.errors import BridgeError


@click.command()
@config_options
@click.option("--connect", is_flag=True, help="Also log in to each server, and try the rights that the rules need.")
def check(connect: bool) -> None:
    """Report every fault in the config at once."""
    config = config_loader(thorough=True)()
    say(f"{config_path()} is valid: {plural(len(config.rules), 'rule')}, {plural(len(config.queues), 'queue')}")
    if connect:
        from bridge.operations.connect import try_connections

        findings = list(try_connections(config))
        failed = {finding.key for finding in findings if finding.fault}
        for key in dict.fromkeys(finding.key for finding in findings if finding.key not in failed):
            say(f"{key}: connected")
        for warning in dict.fromkeys(warning for finding in findings for warning in finding.warnings):
            complain(f"warning: {warning}")
        for fault in dict.fromkeys(finding.fault for finding in findings if finding.fault):
            complain(f"error: {fault}")
        sys.exit(int(bool(failed)))


@click.command()
@config_options
def init() -> None:
    """Write a commented starter config."""
    path = config_path()
    try:
        with path.open("x") as file:
            file.write((files("bridge.cli") / "starter.toml").read_text())
    except OSError as error:
        raise BridgeError(
            f"{path}: {'exists already, and was left as it is' if path.exists() else error.strerror}"
        ) from None
    option = "" if path.name == str(path) == "bridge.toml" else f" -c {path}"
    say(f"wrote {path}; try it:")
    say(f"  queue-bridge post{option} INBOX --body hello -p n:=1")
    say(f"  queue-bridge run{option} --drain")


@click.command()
@click.option("--serve", is_flag=True, help="Keep some flows running, and serve the console for them.")
@listen_option
def demo(serve: bool, listen: str | None) -> None:
    """Show a copy, a task and their reports, with no broker and nothing left behind."""
    if serve:
        from bridge.cli import demo_flows

        return demo_flows.serve(listen)
    if listen:
        raise click.UsageError("--listen needs --serve")
    from bridge.cli.demo import show

    show()


@click.command(hidden=True)
@click.argument("pid", type=click.IntRange(1, 2**31 - 1))
def reload(pid: int) -> None:
    """For a unit's ExecReload: make that process read its config again, and fail if it refuses."""
    from bridge.daemon import systemd

    say(systemd.reload(pid))


@click.group()
@config_options
def schema() -> None:
    """The store's tables, and the config's keys."""


@schema.command("config")
def config_() -> None:
    """Print a JSON Schema of the config, for editors."""
    from bridge.config.reference import json_schema

    click.echo(json.dumps(json_schema(), indent=2))


def _version(text: str) -> str:
    from bridge.store.schema import VERSION

    if text not in (f"{number:04}" for number in range(1, int(VERSION) + 1)):
        raise ValueError(f"expected a version from 0001 to {VERSION}")
    return text


@schema.command("print")
@config_options
@click.option("--dialect", type=click.Choice(["postgresql", "sqlite"]), help="Default: that of the config's store.")
@click.option(
    "--since",
    type=Parsed(_version),
    metavar="VERSION",
    help="Only the upgrade from this version, as bridge_version holds it.",
)
@click.option(
    "--tables",
    type=click.Choice(["all", "queues", "store"]),
    default="all",
    help="all: a store. queues: a database that only holds queues. store: what turns such a database into a store.",
)
def print_(dialect: str | None, since: str | None, tables: str) -> None:
    """Print the SQL that sets up the store or a queue's database, for a DBA to run."""
    from bridge.store import dialects, migrations

    dialect = dialect or dialects.name_for(config_loader()().store.url)
    click.echo(migrations.script(dialect, since, queues=tables != "store", store=tables != "queues"), nl=False)


@schema.command()
@config_options
def upgrade() -> None:
    """Set up or upgrade the store, and the databases of queues elsewhere."""
    from bridge.operations.connect import database_urls
    from bridge.store.schema import VERSION

    context = open_bridge().context
    for url in database_urls(context.config):
        context.writing.at(url).prepare()
        say(f"{url.key}: at schema {VERSION}")
