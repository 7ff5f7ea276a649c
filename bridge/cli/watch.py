"""The status, reports, pause and resume commands."""

import sys
from collections.abc import Sequence
from typing import Any

import click

from bridge.cli.options import completer, config_options, json_option, open_bridge
from bridge.cli.output import ago, complain, print_json, print_table, say
from bridge.common.display import local_time, span


@click.command()
@config_options
@click.argument("rules", nargs=-1, shell_complete=completer("rules"))
@click.option("--check", is_flag=True, help="Exit 1 if a rule is not moving, or messages need a person.")
@json_option
def status(rules: Sequence[str], check: bool, as_json: bool) -> None:
    """Show the rules, instances and queues."""
    from bridge.operations.status import problems
    from bridge.store.database import NoStore

    bridge = open_bridge()
    rows = bridge.status(*rules)
    print_json(rows) if as_json else print_status(rows)
    try:
        bridge.context.store.prepare()
    except NoStore as error:  # with a mistyped path, the zeros would pass for empty queues
        complain(f"note: {error}")
    if check and (found := problems(rows)):
        for problem in found:
            complain(problem)
        sys.exit(1)


def print_status(rows: Sequence[dict[str, Any]]) -> None:
    tables = {
        "rule": ("state", "since", "delivered", "backlog", "retrying", "dead", "reason"),
        "instance": ("state", "since", "host", "pid", "reason"),
        "queue": ("backlog", "retrying", "dead", "oldest_seconds", "server", "reason"),
        "topic": ("unmatched", "subscriptions"),
        "alert": ("since", "reason"),
    }
    shown: dict[str, Any] = {
        "since": ago,
        "reason": lambda reason: reason or "",
        "oldest_seconds": lambda seconds: "" if seconds is None else span(seconds),
        "subscriptions": ", ".join,
        "pid": str,
    }
    for kind, names in tables.items():
        if found := [row for row in rows if row["kind"] == kind]:
            if found[0] is not rows[0]:
                say()
            headings = [
                kind.upper(),
                *({"since": "FOR", "oldest_seconds": "OLDEST"}.get(name, name.upper()) for name in names),
            ]
            print_table(
                headings,
                [[row["name"], *(shown.get(name, lambda value: value)(row[name]) for name in names)] for row in found],
            )


@click.command()
@config_options
@click.argument("rules", nargs=-1, shell_complete=completer("rules"))
@click.option("--limit", type=click.IntRange(1, 10**9), default=50, show_default=True, help="How many of the latest.")
@json_option
def reports(rules: Sequence[str], limit: int, as_json: bool) -> None:
    """Show the latest drains, one a line."""
    rows = open_bridge().reports(*rules, limit=limit)
    if as_json:
        print_json(rows)
    elif rows:
        print_reports(rows)
    else:
        complain("no reports")


def print_reports(rows: Sequence[dict[str, Any]]) -> None:
    from bridge.engine.stats import COUNTS

    print_table(
        ["RULE", "INSTANCE", "START", "DURATION", *map(str.upper, COUNTS), "STATUS"],
        [
            [
                row["rule"],
                row["instance"],
                local_time(row["start"]),
                f"{row['duration']:.3f}s",
                *(row["counts"][name] for name in COUNTS),
                row["status"],
            ]
            for row in rows
        ],
    )


def _set_paused(patterns: Sequence[str], *, paused: bool) -> None:
    from bridge.operations.context import shell_user
    from bridge.operations.control import set_paused

    names, behind = set_paused(open_bridge().context, patterns, shell_user(), paused=paused)
    for name in names:
        say(f"{'paused' if paused else 'resumed'} {name}")
    if behind:
        complain(f"not confirmed yet by: {', '.join(behind)}")


@click.command()
@config_options
@click.argument("rules", nargs=-1, required=True, shell_complete=completer("rules"))
def pause(rules: Sequence[str]) -> None:
    """Stop rules from starting on messages, on every instance and across restarts."""
    _set_paused(rules, paused=True)


@click.command()
@config_options
@click.argument("rules", nargs=-1, required=True, shell_complete=completer("rules"))
def resume(rules: Sequence[str]) -> None:
    """Let paused rules go on."""
    _set_paused(rules, paused=False)
