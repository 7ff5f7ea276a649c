"""Reads the text files that make up a config."""

import io
import os
from pathlib import Path

from bridge.errors import ConfigError

MAX_SIZE = 8 * 2**20


def config_file(given: str | os.PathLike[str] | None) -> Path:
    return Path(given or os.environ.get("QUEUE_BRIDGE_CONFIG") or "bridge.toml")


def read_text(path: Path) -> str:
    """Raises ValueError with the cause."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise ValueError(error.strerror) from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError("not UTF-8 text; save it as UTF-8")
    if len(text) > MAX_SIZE:
        raise ValueError(f"larger than the limit of {MAX_SIZE >> 20} MiB")
    return text


def read_variables(path: Path) -> dict[str, str]:
    """An env file, in which a value is taken as written: a password may hold a $."""
    from dotenv.parser import parse_stream

    try:
        entries = list(parse_stream(io.StringIO(read_text(path))))
    except ValueError as error:
        raise ConfigError(f"--env-file {path}: {error}") from None
    for entry in entries:
        if entry.error or (entry.key and (entry.value is None or "=" in entry.key)):
            text = entry.original.string
            line = entry.original.line + text[: len(text) - len(text.lstrip())].count("\n")
            raise ConfigError(f"--env-file {path}, line {line}: expected NAME=value, with any quotes closed")
    return {entry.key: entry.value or "" for entry in entries if entry.key}
