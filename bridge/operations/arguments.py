"""Checks the Python API's arguments, which no parser has seen first."""

import os
from collections.abc import Callable, Collection, Iterable
from datetime import datetime
from typing import Any

from bridge.errors import BridgeError

_LISTS = ("ids", "rules", "queues")
SELECTION = (*_LISTS, "search", "error", "since", "limit")


class BadArgument(BridgeError, TypeError, ValueError):
    """An argument is of the wrong type, or out of range."""


def _is_names(value: Any) -> bool:
    return isinstance(value, Collection) and all(isinstance(name, str) for name in value)  # one name is, too


_KINDS: dict[tuple[str, ...], tuple[str, Callable[[Any], bool]]] = {
    ("queue", "rule", "id", "idempotency_key", "search", "error"): ("text", lambda value: isinstance(value, str)),
    _LISTS: ("text, or a list of texts", _is_names),
    ("path",): ("text or a Path", lambda value: isinstance(value, str | os.PathLike)),
    ("messages",): ("an iterable of Message", lambda value: isinstance(value, Iterable)),
    ("since",): ('a datetime, or text such as "2h"', lambda value: isinstance(value, str | datetime)),
    ("limit",): ("a whole number, 0 or more", lambda value: type(value) is int and 0 <= value < 2**63),
    ("rate",): ("so many a second, above 0", lambda value: type(value) in (int, float) and value >= 1e-6),
    ("edit",): ("a function from Message to Message", callable),
}
_BY_NAME = {name: kind for names, kind in _KINDS.items() for name in names}


def required(**arguments: Any) -> None:
    for name, value in arguments.items():
        wanted, fits = _BY_NAME[name]
        if not fits(value):
            raise BadArgument(f"{name} must be {wanted}, not {value!r:.60}")


def optional(**arguments: Any) -> None:
    required(**{name: value for name, value in arguments.items() if value is not None})


def terms(selection: dict[str, Any]) -> dict[str, Any]:
    """Those that are given."""
    for name in selection.keys() - SELECTION:
        raise BadArgument(f"unknown argument {name!r}; choose by {', '.join(SELECTION)}")
    # A list that is None by mistake must not choose everything.
    given = {name: value for name, value in selection.items() if value is not None or name in _LISTS}
    required(**given)
    return given
