"""The post, peek, delete and try commands."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any

import click

from bridge.cli.options import F, Parsed, completer, config_loader, config_options, json_option, open_bridge
from bridge.cli.output import complain, print_json, say
from bridge.common.display import describe_message, plural
from bridge.errors import BridgeError
from bridge.message import MAX_BODY, Message, to_json

if TYPE_CHECKING:
    from bridge.operations.rows import Stored

_FIELDS = ("id", "correlation_id", "reply_to", "type", "content_type", "content_encoding", "group")


def _parameter(pair: str) -> tuple[str, Any]:
    from bridge.common import values

    name, equals, text = pair.partition("=")
    if not equals or name in ("", ":"):
        raise ValueError(f"{pair!r}: write name=text, or name:=json for a number or another type")
    try:
        return name.removesuffix(":"), values.loads(text) if name.endswith(":") else text
    except ValueError as error:
        raise ValueError(f"{pair!r:.80}: {error}; for text, write {name[:-1]}={text:.40}") from None


def content_options(command: F) -> F:
    help_text = "A parameter: name=text, or name:=json for other types."
    body = click.option("--body", help="The body, as text.")
    file = click.option("--file", type=click.File("rb"), help="The body, as bytes from a file; - for stdin.")
    parameter = click.option(
        "-p",
        "--parameter",
        "parameters",
        multiple=True,
        type=Parsed(_parameter),
        callback=lambda context, option, pairs: dict(pairs),
        help=help_text,
    )
    return body(file(parameter(command)))


def content_of(body: str | None, file: IO[bytes] | None) -> dict[str, Any]:
    """The fields that --body or --file set."""
    if body is not None and file:
        raise click.UsageError("give --body or --file, not both")
    if file:
        if len(content := file.read(MAX_BODY + 1)) > MAX_BODY:
            raise click.BadParameter(f"the body is over the limit of {MAX_BODY >> 20} MiB", param_hint="--file")
        return {"body": content, "is_text": False}
    return {} if body is None else {"body": body.encode(errors="surrogateescape"), "is_text": True}


def _field_options(command: F) -> F:
    for name in reversed(_FIELDS):
        command = click.option(f"--{name.replace('_', '-')}", help=f"The message's {name.replace('_', ' ')}.")(command)
    return command


@click.command()
@config_options
@click.argument("queue", shell_complete=completer("queues"))
@content_options
@click.option("--jsonl", type=click.File("rb"), help="Many messages in their JSON form, one a line; - for stdin.")
@_field_options
@click.option("--priority", type=click.IntRange(0, 255), help="The message's priority.")
def post(
    queue: str,
    body: str | None,
    file: IO[bytes] | None,
    jsonl: IO[bytes] | None,
    parameters: dict[str, Any],
    **fields: Any,
) -> None:
    """Post to a queue or topic, and return once it is durable."""
    fields = {name: value for name, value in fields.items() if value is not None} | content_of(body, file)
    if jsonl and "body" in fields:
        raise click.UsageError("give one of --body, --file and --jsonl")
    if not (jsonl or fields or parameters):
        raise click.UsageError("nothing to post: give --body, --file or --jsonl, or -p for a message without a body")
    bridge = open_bridge()
    bridge.posters.to(queue)
    messages = _checked_first(jsonl) if jsonl else iter([Message()])
    if fields or parameters:
        messages = (message.replace(parameters=message.parameters | parameters, **fields) for message in messages)
    try:
        say(f"posted {plural(bridge.post_many(queue, messages), 'message')} to {queue}")
    except KeyboardInterrupt as interrupt:
        raise BridgeError(": ".join(["interrupted", *getattr(interrupt, "__notes__", ())])) from None


def _checked_first(file: IO[bytes]) -> Iterator[Message]:
    """Reads the file twice, so that one bad line posts nothing and the corrected file can be posted whole."""
    from bridge.operations import jsonl

    copy = None if file.seekable() else click.get_current_context().with_resource(tempfile.TemporaryFile())  # noqa: SIM115
    again = copy or file
    start = again.tell()
    for _ in jsonl.read(file, file.name, copy):
        pass
    again.seek(start)
    return jsonl.read(again, file.name)


def print_message(item: "Stored | Message") -> None:
    if isinstance(item, Message):
        return click.echo(describe_message(item, "message"))
    where = f"{item.row} in {item.queue}, {'in work' if item.in_work else item.state}"
    click.echo(describe_message(item.message, where + (f", due {item.due_at}" if item.due_at else "")))


@click.command()
@config_options
@click.argument("queue", shell_complete=completer("queues"))
@click.option("--id", "wanted", help="Only the message with this id, or this original id.")
@click.option("--limit", type=click.IntRange(0), default=10, show_default=True, help="How many; 0 for all.")
@json_option
def peek(queue: str, wanted: str | None, limit: int, as_json: bool) -> None:
    """Show the messages that wait in a queue, and leave them there."""
    from bridge.operations import rows

    shown = 0
    for item in rows.peek(open_bridge().context, queue, wanted, limit or None):
        print_json([to_json(item) if isinstance(item, Message) else item.to_json()]) if as_json else print_message(item)
        shown += 1
    if wanted and not shown:
        raise rows.NotFound(f"no message in {queue} has the id {wanted!r}")
    given = click.get_current_context().get_parameter_source("limit") is not click.core.ParameterSource.DEFAULT
    if not shown and not as_json:
        complain(f"{queue} is empty")
    elif shown == limit and not given:
        complain(f"these are the first {limit}; --limit 0 shows all")


@click.command()
@config_options
@click.argument("queue", shell_complete=completer("queues"))
@click.argument("ids", nargs=-1, required=True)
def delete(queue: str, ids: Sequence[str]) -> None:
    """Remove messages from a database queue, by the ids that peek shows."""
    say(f"deleted {plural(open_bridge().delete(queue, *ids), 'message')} from {queue}")


@click.command("try")
@config_options
@click.argument("rule", shell_complete=completer("rules"))
@click.option("--jsonl", type=click.File("rb"), required=True, help="Sample messages; - for stdin.")
@json_option
def try_(rule: str, jsonl: Any, as_json: bool) -> None:
    """Show what a rule's steps and filters make of sample messages. Sends nothing; lookups are really made."""
    from bridge.operations.jsonl import read
    from bridge.operations.trial import trial

    failed = False
    for number, result in enumerate(trial(config_loader()(), rule, read(jsonl, jsonl.name)), 1):
        failed |= result.outcome not in ("delivered", "dropped", "unmatched")
        if as_json:
            print_json([result.to_json()])
            continue
        heading = f"message {number}: {result.summary()}"
        click.echo(describe_message(result.message, heading)) if result.message else say(heading)
    sys.exit(int(failed))
