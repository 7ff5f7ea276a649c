"""Log lines on stderr: readable, as JSON, or with the priorities that journald reads."""

import json
import logging
import os
import traceback
from datetime import datetime
from typing import Any, cast

import click

from bridge.cli.options import goes_to_journal
from bridge.common import log, streams
from bridge.common.secrets import redact
from bridge.common.values import printable

_PRIORITIES = {"info": 6, "warning": 4, "error": 3}
_COLOURS = {"info": "green", "warning": "yellow", "error": "red"}


def set_up(form: str, level: str) -> None:
    handler = logging.StreamHandler(streams.STDERR)
    handler.setFormatter(_Lines(form))
    log.logger.handlers = [handler]
    log.logger.setLevel(level.upper())
    # Drivers log what we report ourselves, at length and with logins in it.
    logging.getLogger().addHandler(logging.NullHandler())


class _Lines(logging.Formatter):
    def __init__(self, form: str) -> None:
        super().__init__()
        self._form = form
        self._journal = goes_to_journal()
        self._colour = os.isatty(2) and "NO_COLOR" not in os.environ

    def _paint(self, text: str, **style: Any) -> str:
        return click.style(text, **style) if self._colour else text

    def format(self, record: logging.LogRecord) -> str:
        event, given = cast(tuple[str, dict[str, Any]], record.args)
        level, trace = record.levelname.lower(), redact(traceback.format_exc()) if record.exc_info else ""
        fields = {name: _redacted(value) for name, value in given.items()}
        prefix, now = f"<{_PRIORITIES[level]}>" * self._journal, datetime.now().astimezone()
        if self._form == "json":
            fields = {"time": now.isoformat(timespec="milliseconds"), **fields, "event": event, "level": level}
            return prefix + json.dumps(fields | ({"traceback": trace} if trace else {}))
        paint = self._paint
        start = prefix or f"{paint(f'{now:%Y-%m-%d %H:%M:%S}', dim=True)} {paint(f'{level:7}', fg=_COLOURS[level])} "
        pairs = (f"{paint(name + '=', dim=True)}{_quoted(value)}" for name, value in fields.items())
        first = " ".join([start + paint(event, bold=True), *pairs])
        return "\n".join([first, *(prefix + printable(line) for line in trace.splitlines())])


def _redacted(value: Any) -> Any:
    """The value in types that JSON has, without secrets."""
    if isinstance(value, list | tuple):
        return [_redacted(item) for item in value]
    if isinstance(value, dict):
        return {str(name): _redacted(item) for name, item in value.items()}
    return value if isinstance(value, int | float | None) else redact(str(value))


def _quoted(value: Any) -> str:
    text = printable(",".join(map(str, value)) if isinstance(value, list) else str(value))
    return f'"{text}"' if not text or " " in text else text
