"""Collects what is wrong with a config, each fault as one line that starts with its key."""

import re
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from bridge.common.secrets import Secret
from bridge.common.settings import parse_duration
from bridge.errors import ConfigError

Model = TypeVar("Model", bound=BaseModel)
_EXPECTED = {"dict": "a table", "model": "a table", "list": "a list", "tuple": "a list", "string": "text in quotes"}
_EXPECTED |= {"int": "a whole number", "float": "a number", "bool": "true or false"}
_BOUNDS = {"greater_than": "more than", "greater_than_equal": "at least", "less_than_equal": "at most"}
_UNION_BRANCH = re.compile(r"bool|int|str|function-.*\]")  # pydantic ends an error's path with the union's member
# Keys that users bring from other tools, or put in the wrong table. Each has the key of ours that the table must
# allow for the advice to apply, and that advice.
_ADVICE = {
    **dict.fromkeys(("source", "input"), ("from", "did you mean 'from'?")),
    **dict.fromkeys(("destination", "dest", "target", "output"), ("to", "did you mean 'to'?")),
    **dict.fromkeys(("workers", "concurrency", "threads"), ("consumers", "did you mean 'consumers'?")),
    **dict.fromkeys(("filter", "selector"), ("steps", 'write steps = [{ drop_unless = "..." }], or use a topic')),
    **dict.fromkeys(("attempts", "retries", "delay"), ("retry", 'write retry = { attempts = 5, delay = "1m" }')),
    **dict.fromkeys(
        ("host", "port", "user", "username", "password"),
        ("url", "it goes in the url: scheme://user:password@host:port"),
    ),
    "timeout": ("task", 'it goes in the task: task = { ..., timeout = "5m" }'),
    "queue": ("name", "did you mean 'name'?"),
}


def did_you_mean(word: object, choices: Iterable[str], *, or_list: bool = False) -> str:
    """A hint to append to a fault, or "". With `or_list`, it lists the choices if none is close."""
    lowered = {choice.lower(): choice for choice in choices}
    if close := get_close_matches(str(word).lower().replace("-", "_")[:200], lowered, 1, 0.65):
        return f"; did you mean {lowered[close[0]]!r}?"
    return f"; expected one of: {', '.join(lowered.values())}" if or_list and 0 < len(lowered) <= 20 else ""


def name_problem(name: str) -> str | None:
    """Why this cannot name a table of the config, if so. The store keeps some names for rows of its own."""
    if name.isprintable() and 0 < len(name) <= 200 and not re.search("^bridge:|^dead:|/staged$", name):
        return None
    rule = "use 1 to 200 printable characters, with no bridge: or dead: in front and no /staged at the end"
    return f"{name!r:.60} cannot be a name: {rule}"


def _unknown_key(name: str, known: list[str]) -> str:
    needs, advice = _ADVICE.get(name, ("", ""))
    return f"unknown key; {advice}" if needs in known else f"unknown key{did_you_mean(name, known, or_list=True)}"


def keys_of(model: type[BaseModel]) -> list[str]:
    """The keys that users may write. A field without a description is one that the loader sets."""
    return [field.alias or name for name, field in model.model_fields.items() if field.description]


def _models_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for argument in get_args(annotation) for model in _models_in(argument)]


def _model_at(model: type[BaseModel], path: Iterable[Any]) -> type[BaseModel]:
    for part in path:
        if part in model.model_fields:
            model = next(iter(_models_in(model.model_fields[part].annotation)), model)
    return model


def _name_secrets(value: Any, key: str) -> None:
    """Tells each secret in an inner table its whole config key, for errors. Its validator knew only the last part."""
    for name, inner in value if isinstance(value, BaseModel) else value.items() if isinstance(value, dict) else ():
        if isinstance(inner, Secret):
            object.__setattr__(inner, "key", f"{key}.{name}")
        _name_secrets(inner, f"{key}.{name}")


class FaultCollector:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lines: dict[str, None] = {}  # an ordered set, since a table that rules share is checked many times

    def add(self, key: str, problem: str) -> None:
        self.lines[f"{key}: {problem}"] = None

    def raise_any(self) -> None:
        if self.lines:
            raise ConfigError(*self.lines)

    def table(self, key: str, value: Any, *, of_tables: bool = False) -> dict[str, Any]:
        if isinstance(value, dict):
            return value
        self.add(key, f"expected a table, such as [{key}{'.NAME' * of_tables}]")
        return {}

    def entries(self, key: str, value: Any, own_keys: Iterable[str]) -> dict[str, Any]:
        """The named tables under [key]. Those that are malformed are reported and left out.

        `own_keys` are the inner tables that an entry may have. An entry with only other inner tables comes from a
        name with an unquoted dot, as in [queues.orders.eu].
        """
        found = {}
        for name, table in self.table(key, value, of_tables=True).items():
            if not isinstance(table, dict):
                self.add(f"{key}.{name}", f"expected a table; each has a header with its name, such as [{key}.NAME]")
            elif problem := name_problem(name):
                self.add(key, problem)
            elif table and all(isinstance(v, dict) and not did_you_mean(k, own_keys) for k, v in table.items()):
                for inner in table:
                    hint = f'a name with a dot needs quotes: [{key}."{name}.{inner}"]'
                    self.add(f"{key}.{name}.{inner}", f"unknown key; {hint}")
            else:
                found[name] = table
        return found

    def unknown(self, key: str, table: Mapping[str, Any], known: Iterable[str]) -> None:
        known = list(known)
        for name in table:
            if name not in known:
                self.add(f"{key}.{name}".lstrip("."), _unknown_key(name, known))

    def validate(
        self, model: type[Model], table: Any, key: str, owner: Callable[[str], str] | None = None, **context: Any
    ) -> Model | None:
        """The table as settings, or None once its faults are noted.

        Where tables were merged, `owner` gives the key of the table that a field came from.
        """
        try:
            settings = model.model_validate(table, context={"folder": self.folder, "key": key, **context})
            for name, value in settings:
                _name_secrets(value, f"{owner(name) if owner else key}.{name}")
            return settings
        except ConfigError as error:
            self.lines.update(dict.fromkeys(error.faults))
        except ValidationError as invalid:
            for fault in invalid.errors():
                path, problem = fault["loc"], _explain(fault, _model_at(model, fault["loc"][:-1]))
                if len(path) > 2 and fault["type"] != "extra_forbidden" and _UNION_BRANCH.fullmatch(str(path[-1])):
                    path, problem = path[:-1], "expected text, a whole number, true or false"
                where = owner(str(path[0])) if owner and path else key
                where += "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
                self.add(where, problem)
        return None


def _explain(fault: Any, model: type[BaseModel]) -> str:
    kind = fault["type"]
    if kind == "extra_forbidden":
        return _unknown_key(fault["loc"][-1], keys_of(model))
    if kind in ("too_short", "string_too_short"):
        return "cannot be empty"
    if kind in _BOUNDS:
        (bound,) = fault["ctx"].values()
        field = model.model_fields.get(fault["loc"][-1])
        timed = field and any(getattr(item, "func", None) is parse_duration for item in field.metadata)
        return f"must be {_BOUNDS[kind]} {bound:,.12g}{'s' if timed else ''}"
    if kind == "missing":
        return "is required"
    if kind == "value_error":
        return str(fault["ctx"]["error"])
    if kind == "literal_error":
        choices = [choice.strip("'") for choice in fault["ctx"]["expected"].replace(" or ", ", ").split(", ")]
        return f"{fault['input']!r} is not allowed{did_you_mean(fault['input'], choices, or_list=True)}"
    if kind.endswith(("_type", "_parsing", "_from_float")) and kind.partition("_")[0] in _EXPECTED:
        inner = _model_at(model, fault["loc"][-1:])
        keys = f" with keys such as {', '.join(keys_of(inner)[:3])}" if kind == "model_type" else ""
        return f"expected {_EXPECTED[kind.partition('_')[0]]}{keys}"
    return str(fault["msg"]).replace("Input should", "must")
