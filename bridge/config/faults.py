"""Collects what is wrong with a config, each fault as one line that starts with its key."""

from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from bridge.contracts import ConfigError

Model = TypeVar("Model", bound=BaseModel)
_EXPECTED = {"dict": "a table", "model": "a table", "list": "a list", "tuple": "a list", "string": "text in quotes"}
_EXPECTED |= {"int": "a whole number", "float": "a number", "bool": "true or false"}


def did_you_mean(word: object, choices: Iterable[str], *, or_list: bool = False) -> str:
    lowered = {choice.lower(): choice for choice in choices}
    if close := get_close_matches(str(word).lower().replace("-", "_"), lowered, 1):
        return f"; did you mean {lowered[close[0]]!r}?"
    return f"; expected one of: {', '.join(lowered.values())}" if or_list and 0 < len(lowered) <= 20 else ""


def keys_of(model: type[BaseModel]) -> list[str]:
    """The keys that users may write."""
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


class Faults:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lines: dict[str, None] = {}  # in order, and once each: a table that many rules share is met many times

    def add(self, key: str, problem: str) -> None:
        self.lines[f"{key}: {problem}"] = None

    def raise_any(self) -> None:
        if self.lines:
            raise ConfigError(*self.lines)

    def table(self, key: str, value: Any) -> dict[str, Any]:
        if isinstance(value, dict):
            return value
        self.add(key, f"expected a table, such as [{key}]")
        return {}

    def unknown(self, key: str, table: Mapping[str, Any], known: Iterable[str]) -> None:
        known = list(known)
        for name in table:
            if name not in known:
                self.add(f"{key}.{name}".lstrip("."), f"unknown key{did_you_mean(name, known, or_list=True)}")

    def validate(
        self, model: type[Model], table: Any, key: str, owner: Callable[[str], str] | None = None, **context: Any
    ) -> Model | None:
        """`owner` gives the key of the table that a field came from, where tables were merged."""
        try:
            return model.model_validate(table, context={"folder": self.folder, "key": key, **context})
        except ConfigError as error:
            self.lines.update(dict.fromkeys(error.faults))
        except ValidationError as invalid:
            for fault in invalid.errors():
                path = fault["loc"]
                where = owner(str(path[0])) if owner and path else key
                where += "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
                self.add(where, _explain(fault, _model_at(model, path[:-1])))
        return None


def _explain(fault: Any, model: type[BaseModel]) -> str:
    kind = fault["type"]
    if kind == "extra_forbidden":
        return f"unknown key{did_you_mean(fault['loc'][-1], keys_of(model), or_list=True)}"
    if kind == "missing":
        return "is required"
    if kind == "value_error":
        return str(fault["ctx"]["error"])
    if kind == "literal_error":
        choices = [choice.strip("'") for choice in fault["ctx"]["expected"].replace(" or ", ", ").split(", ")]
        return f"{fault['input']!r} is not allowed{did_you_mean(fault['input'], choices, or_list=True)}"
    if kind.endswith(("_type", "_parsing", "_from_float")) and kind.partition("_")[0] in _EXPECTED:
        return f"expected {_EXPECTED[kind.partition('_')[0]]}"
    return str(fault["msg"]).replace("Input should", "must")
