"""Sets `logging` up to write lines on stderr: readable, as JSON, or with the priorities that journald reads."""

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

_PRIORITIES = {logging.INFO: "<6>", logging.WARNING: "<4>", logging.ERROR: "<3>"}  # syslog's, as journald reads them
_COLOURS = {logging.INFO: "green", logging.WARNING: "yellow", logging.ERROR: "red"}


def set_up(form: str, level: str) -> None:
    formatter = _JsonFormatter if form == "json" else _TextFormatter
    handler = _Handler(streams.STDERR)
    handler.setFormatter(formatter())
    log.logger.handlers = [handler]
    log.logger.setLevel(level.upper())
    # Without a handler at the root, logging would print the drivers' warnings. They repeat ours, and may hold logins.
    logging.getLogger().addHandler(logging.NullHandler())


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    def handleError(self, record: logging.LogRecord) -> None:
        """`logging` calls this when a line cannot be made. Its own report would print the fields, secrets included."""
        self.stream.write(f"--- Logging error ---\n{redact(traceback.format_exc())}")


class _EventFormatter(logging.Formatter):
    """Formats the records of `common/log.py`, whose arguments are an event and its fields. It shows no secrets."""

    def __init__(self) -> None:
        super().__init__(datefmt="%Y-%m-%d %H:%M:%S")
        self._priorities = _PRIORITIES if goes_to_journal() else {}

    def parts(self, record: logging.LogRecord) -> tuple[str, str, dict[str, Any], str]:
        """Returns journald's prefix, the event, its fields and the traceback. The first and last may be empty."""
        event, fields = cast(tuple[str, dict[str, Any]], record.args)
        trace = redact(self.formatException(record.exc_info)) + "\n" if record.exc_info else ""
        return self._priorities.get(record.levelno, ""), event, _redacted(fields), trace


class _JsonFormatter(_EventFormatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix, event, fields, trace = self.parts(record)
        time = datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")
        line = {"time": time, **fields, "event": event, "level": record.levelname.lower()}
        return prefix + json.dumps(line | ({"traceback": trace} if trace else {}))


class _TextFormatter(_EventFormatter):
    def __init__(self) -> None:
        super().__init__()
        self._colour = os.isatty(2) and "NO_COLOR" not in os.environ

    def _paint(self, text: str, **style: Any) -> str:
        return click.style(text, **style) if self._colour else text

    def format(self, record: logging.LogRecord) -> str:
        prefix, event, fields, trace = self.parts(record)
        time = self._paint(self.formatTime(record, self.datefmt), dim=True)
        level = self._paint(record.levelname.lower().ljust(7), fg=_COLOURS[record.levelno])
        start = prefix or f"{time} {level} "  # journald records the time and the level itself
        pairs = (self._paint(f"{name}=", dim=True) + _quoted(value) for name, value in fields.items())
        first = " ".join([start + self._paint(event, bold=True), *pairs])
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
