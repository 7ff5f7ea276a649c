"""What all commands share: finding the config, and turning faults into exit statuses."""

import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from bridge.cli.output import complain
from bridge.errors import BridgeError, ConfigError

if TYPE_CHECKING:
    from bridge.config import Config
    from bridge.operations.api import Bridge

F = TypeVar("F", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value a line.")


def goes_to_journal() -> bool:
    """Is stderr journald's, which reads a priority at the start of each line?"""
    stream = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


class Parsed(click.ParamType):  # type: ignore[type-arg]  # it is not generic in every click that we allow
    """The type of an option whose text a function turns into its value. A ValueError is shown as a usage error."""

    name = "text"

    def __init__(self, parse: Callable[[str], Any]) -> None:
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


class CommandGroup(click.Group):
    """Shows a command's fault as lines on stderr, without a traceback, and exits with the status for its kind."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BridgeError as error:
            for line in str(error).split("\n"):
                complain(f"{'<3>' * goes_to_journal()}error: {line}")
            context.exit(2 if isinstance(error, ConfigError | ValueError) else 1)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            complain(f"error: cannot write the output or a temporary file: {error.strerror}")
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python's last flush fails again
            context.exit(1)


def _remember(context: click.Context, option: click.Parameter, value: Any) -> None:
    if value:
        context.meta[option.name or ""] = value


def config_options(command: F) -> F:
    """Adds --config and --env-file, which may stand before or after the command's name."""
    shared: dict[str, Any] = {"metavar": "FILE", "type": click.Path(), "expose_value": False, "callback": _remember}
    command = click.option("--env-file", help="Read variables for ${...} from this file.", **shared)(command)
    return click.option("-c", "--config", help="Default: $QUEUE_BRIDGE_CONFIG, or bridge.toml.", **shared)(command)


def config_path() -> Path:
    from bridge.config.files import config_file

    return config_file(click.get_current_context().meta.get("config"))


def config_loader(*, thorough: bool = False) -> "Callable[[], Config]":
    """Returns a function that reads the env file and the config afresh. The real environment wins over the file."""
    from bridge.config import load
    from bridge.config.files import read_variables

    path, env_file = config_path().absolute(), click.get_current_context().meta.get("env_file")
    inherited, ever_read = set(os.environ), set[str]()

    def read() -> "Config":
        if env_file:
            variables = {name: value for name, value in read_variables(Path(env_file)).items() if name not in inherited}
            for name in ever_read - variables.keys():  # or a reload would accept what a restart refuses
                os.environ.pop(name, None)
            ever_read.update(variables)
            try:
                os.environ.update(variables)
            except UnicodeError:
                raise ConfigError(f"--env-file {env_file}: has text that the locale lacks; use a UTF-8 one") from None
        return load(path, thorough=thorough)

    return read


def completer(kind: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Completes the names of the config's "queues" (and topics) or "rules" in a shell."""

    def complete(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
        try:
            with context.scope(cleanup=False):
                config = config_loader()()
        except BridgeError:
            return []
        names = config.rules if kind == "rules" else [*config.queues, *config.topics]
        return [name for name in names if name.startswith(start)]

    return complete


def open_bridge() -> "Bridge":
    from bridge.operations.api import Bridge

    return click.get_current_context().with_resource(Bridge(config_loader()()))
