"""The dead and retries commands."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import IO, TYPE_CHECKING, Any

import click

from bridge.cli.messages import content_of, content_options, print_message
from bridge.cli.options import Parsed, completer, config_options, json_option, open_bridge
from bridge.cli.output import complain, print_json, print_table, say
from bridge.common.display import local_time, plural
from bridge.common.values import is_unicode

if TYPE_CHECKING:
    from bridge.operations.context import Context
    from bridge.store.browse import Selection, State

NOUNS = {"dead": "dead letter", "retry": "retry"}
LISTED = 100  # rows of a table when no limit is given


@click.group()
@config_options
def dead() -> None:
    """Look at, replay and delete dead letters."""


@click.group()
@config_options
def retries() -> None:
    """Look at, hasten and give up on the messages that wait for another try."""


def _not_empty(term: str) -> str:
    if not term:  # an unset shell variable must not widen the choice
        raise ValueError("is empty")
    return term


def _rate(text: str) -> float | None:
    from bridge.config.timing import parse_replay_rate

    return parse_replay_rate(text) if text else None


def selecting(state: "State", *, changes: bool = False) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds the options that choose rows, and hands the command a context and a selection."""
    term = Parsed(_not_empty) if changes else click.STRING

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @config_options
        @click.argument("ids", nargs=-1)
        @click.option("--all", "everything", is_flag=True, help="Every one.")
        @click.option(
            "--rule", "rules", multiple=True, shell_complete=completer("rules"), help="Those of this rule; takes globs."
        )
        @click.option(
            "--queue", "queues", multiple=True, shell_complete=completer("queues"), help="Those from this queue."
        )
        @click.option("--error", type=term, help="Those whose error has this text in it.")
        @click.option("--since", type=term, help="Those that failed since this time, or in the last 2h, 30m...")
        @click.option("--limit", type=click.IntRange(1), help="At most this many, oldest first.")
        @wraps(command)
        def chosen(everything: bool, **options: Any) -> None:
            from bridge.operations import rows

            terms = {name: options.pop(name) for name in ("ids", "rules", "queues", "error", "since", "limit")}
            if changes and not everything and not any(terms.values()):
                raise click.UsageError("choose by ID, --rule, --queue, --error, --since or --limit, or give --all")
            context = open_bridge().context
            selection = rows.select(context, state, **terms)
            if options.pop("dry_run", False):
                return say(f"dry run: {plural(rows.count(context, selection), NOUNS[state])} chosen, nothing changed")
            command(context, selection, **options)

        return click.option("--dry-run", is_flag=True, help="Only say how many.")(chosen) if changes else chosen

    return decorate


def summary(context: "Context", selection: "Selection", as_json: bool) -> None:
    """Count them by queue, rule and error."""
    from bridge.operations import rows

    groups = rows.summary(context, selection)
    if as_json:
        print_json(groups)
    elif groups:
        print_table(
            ["COUNT", "QUEUE", "RULE", "ERROR"], [[g["count"], g["queue"], g["rule"], g["error"]] for g in groups]
        )
    else:
        complain("none")


def list_(context: "Context", selection: "Selection", as_json: bool) -> None:
    """List them, oldest first. With --json, whole and fit for `post --jsonl`."""
    from bridge.operations import rows

    if as_json:
        return print_json(item.to_json() for item in rows.find(context.store, selection))
    found = list(rows.find(context.store, replace(selection, limit=selection.limit or LISTED), body_bytes=0))
    if not found:
        return complain("none")
    waits = selection.state == "retry"
    table = [
        [
            item.row,
            item.message.id or "",
            failure.rule,
            failure.attempts,
            (local_time(item.due_at) or "now") if waits else local_time(failure.at),
            failure.error.partition("\n")[0][:200],
        ]
        for item in found
        if (failure := item.message.failure)
    ]
    print_table(["ROW", "ID", "RULE", "ATTEMPTS", "DUE" if waits else "FAILED", "ERROR"], table)
    if len(found) == LISTED and not selection.limit:
        complain(f"these are the first {LISTED}; see `summary`, or give --limit")


def show(context: "Context", selection: "Selection", as_json: bool) -> None:
    """Show them in full: the message, each try, and the traceback or response."""
    from bridge.operations import rows

    shown = False
    for item in rows.find(context.store, selection):
        shown = True
        if as_json:
            print_json([item.to_json()])
            continue
        print_message(item)
        print_table(
            ["TRY", "AT", "OUTCOME", "ERROR"],
            [[t["attempt"], local_time(t["at"]), t["kind"], t["error"]] for t in item.history],
        )
        for line in ["", *(item.detail or "").splitlines()]:
            say(line)
    for wanted in selection.ids:
        if not any(rows.find(context.store, replace(selection, ids=[wanted], limit=1), body_bytes=0)):
            raise rows.NotFound(f"no {NOUNS[selection.state]} has the id {wanted!r}")
    if not shown:
        raise rows.NotFound(f"no such {NOUNS[selection.state]}")


_GROUPS: "dict[State, click.Group]" = {"dead": dead, "retry": retries}
for _state, _group in _GROUPS.items():
    for _name, _command in (("summary", summary), ("list", list_), ("show", show)):
        _group.command(_name)(json_option(selecting(_state)(_command)))


@dead.command()
@click.option("--rate", type=Parsed(_rate), help='Spread them out, such as "100/s".')
@content_options
@selecting("dead", changes=True)
def replay(
    context: "Context",
    selection: "Selection",
    rate: float | None,
    body: str | None,
    file: IO[bytes] | None,
    parameters: dict[str, Any],
) -> None:
    """Give them back to their own rule, with their attempts reset. --body, --file and -p edit a single one first."""
    from bridge.operations import rows
    from bridge.operations.context import shell_user

    content = content_of(body, file)
    new_body = body if body is not None and is_unicode(body) else content.get("body")
    edit = (
        (lambda message: rows.edited(message, new_body, message.parameters | parameters))
        if content or parameters
        else None
    )
    say(f"replayed {plural(rows.replay(context, selection, shell_user(), rate, edit), 'dead letter')}")


def _act(context: "Context", action: Any, selection: "Selection", done: str) -> None:
    from bridge.operations import rows
    from bridge.operations.context import shell_user

    say(done.format(plural(rows.act(context, action, selection, shell_user()), NOUNS[selection.state])))


@dead.command()
@selecting("dead", changes=True)
def delete(context: "Context", selection: "Selection") -> None:
    """Discard them for good."""
    _act(context, "delete", selection, "deleted {}")


@retries.command()
@selecting("retry", changes=True)
def now(context: "Context", selection: "Selection") -> None:
    """Make them due now."""
    _act(context, "now", selection, "made {} due now")


@retries.command()
@selecting("retry", changes=True)
def reject(context: "Context", selection: "Selection") -> None:
    """Make them dead letters now."""
    _act(context, "reject", selection, "rejected {}")
