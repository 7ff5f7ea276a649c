"""Log lines on stderr: readable, as JSON, or with the priorities that journald reads."""

import json
import logging
import os
import sys
import traceback
from collections.abc import MutableMapping
from datetime import datetime
from typing import Any

import click
import structlog

from bridge.cli.options import goes_to_journal
from bridge.secrets import redact
from bridge.values import printable

_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2}
_COLOURS = {"info": "green", "warning": "yellow", "error": "red"}


class _Stderr:
    """Looks up sys.stderr each time, since a progress bar takes its place for a while."""

    def msg(self, line: str) -> None:
        sys.stderr.write(line + "\n")
        sys.stderr.flush()

    debug = info = warning = error = critical = exception = msg


def set_up(form: str, level: str) -> None:
    journal, colour = goes_to_journal(), sys.stderr.isatty() and "NO_COLOR" not in os.environ

    def paint(text: str, **style: Any) -> str:
        return click.style(text, **style) if colour else text

    def render(logger: Any, method: str, event: MutableMapping[str, Any]) -> str:
        if event.pop("exc_info", None):
            event["traceback"] = traceback.format_exc()
        fields = {name: redact(value) if isinstance(value, str) else value for name, value in event.items()}
        prefix, now = f"<{_PRIORITIES[fields['level']]}>" * journal, datetime.now().astimezone()
        if form == "json":
            return prefix + json.dumps({"time": now.isoformat(timespec="milliseconds"), **fields}, default=str)
        severity, name, trace = fields.pop("level"), fields.pop("event"), fields.pop("traceback", "")
        start = (
            prefix
            or f"{paint(f'{now:%Y-%m-%d %H:%M:%S}', dim=True)} {paint(f'{severity:7}', fg=_COLOURS.get(severity))} "
        )
        pairs = (f"{paint(key + '=', dim=True)}{_quoted(value)}" for key, value in fields.items())
        first = " ".join([start + paint(name, bold=True), *pairs])
        return "\n".join([first, *(prefix + printable(line) for line in trace.splitlines())])

    structlog.configure(
        processors=[structlog.processors.add_log_level, render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *arguments: _Stderr(),
    )
    # Drivers log what we report ourselves, at length and with logins in it.
    logging.getLogger().addHandler(logging.NullHandler())


def _quoted(value: Any) -> str:
    text = printable(",".join(value) if isinstance(value, list) else str(value))
    return f'"{text}"' if not text or " " in text else text
