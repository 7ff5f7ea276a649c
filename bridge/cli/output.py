"""Results for a terminal. Text from messages and errors is escaped, so that it cannot steer the terminal."""

import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

import click

from bridge.common.display import json_line, read_time, span
from bridge.common.secrets import redact
from bridge.common.streams import STDERR
from bridge.common.values import printable

_COLOURS = {"running": "green", "ok": "green", "paused": "yellow", "failures": "yellow", "standby": "blue"}
_COLOURS |= dict.fromkeys(("outage", "stalled", "stopped", "interrupted"), "red")


def say(text: str = "") -> None:
    click.echo(printable(text))


def complain(text: str) -> None:
    STDERR.write(printable(redact(text)) + "\n")


def print_json(rows: Iterable[Any]) -> None:
    for row in rows:
        sys.stdout.write(json_line(row) + "\n")
    sys.stdout.flush()


def ago(time: str | None) -> str:
    moment = read_time(time)
    return span((datetime.now(UTC) - moment).total_seconds()) if moment else time or ""


def print_table(headings: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Whole numbers stand to the right, and None shows as "?". Nothing is cut short, so ids can be copied."""
    cells = [
        [f"{cell:,}" if type(cell) is int else "?" if cell is None else printable(str(cell)) for cell in row]
        for row in rows
    ]
    widths = [max(len(row[at]) for row in (headings, *cells)) for at in range(len(headings))]
    numeric = [all(type(row[at]) is int or row[at] is None for row in rows) for at in range(len(headings))]

    def line(row: Sequence[str], **style: Any) -> str:
        padded = [
            text.rjust(width) if right else text.ljust(width)
            for text, width, right in zip(row, widths, numeric, strict=True)
        ]
        while padded and not padded[-1].strip():
            padded.pop()
        padded[-1] = padded[-1].rstrip()
        colours = [
            _COLOURS.get(text) if heading in ("STATE", "STATUS") else None
            for heading, text in zip(headings, row, strict=True)
        ]
        return "  ".join(click.style(text, fg=colour, **style) for text, colour in zip(padded, colours, strict=False))

    click.echo("\n".join([line(headings, bold=True), *map(line, cells)]))
