"""What the settings of all tasks and steps share."""

import re
from abc import abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, PlainValidator, PrivateAttr, ValidationInfo, WithJsonSchema

from bridge.common import secrets
from bridge.common.settings import Duration, Settings, as_written, folder_of, key_of
from bridge.contracts import Destination

MAX_REASON = 500
# Finds {body.id} and the like in keys that are no templates. A bare {id} passes: it is also valid jq, and SQL.
HOLE = re.compile(r"(?<!\$)\{\s*(?:body|parameters)\.[\w.\"-]+\s*\}")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Action(Settings):
    """The base of tasks and steps. It knows its config key, for errors, and the config's folder, for paths."""

    runs_code: ClassVar[bool] = False  # it runs the user's own code, which may crash or hang

    _key: str = PrivateAttr("")
    _folder: Path = PrivateAttr(Path())

    def model_post_init(self, context: Any) -> None:
        self._key = (context or {}).get("key", "task")
        self._folder = Path((context or {}).get("folder", ".")).absolute()

    @property
    def key(self) -> str:
        return self._key

    @property
    def folder(self) -> Path:
        return self._folder

    def faults(self) -> list[str]:
        """Returns the faults that `check` can find without a connection. Each starts with its config key."""
        return []


class Task(Action):
    _reads_dead_letters: bool = PrivateAttr(False)

    @property
    def reads_dead_letters(self) -> bool:
        return self._reads_dead_letters

    def for_dead_letters(self) -> Self:
        """Returns a copy for a rule that reads dead letters. Only such a task sends a message's failure along."""
        task = self.model_copy()
        task._reads_dead_letters = True
        return task

    @abstractmethod
    def destination(self, consumers: int) -> Destination:
        """Builds the destination that runs this task. It does no I/O, which is left to `open`."""


@dataclass(frozen=True)
class NamedValue(secrets.Secret):
    """A header or a variable, which may be a secret or a mere setting such as "en" or "prod"."""

    name: str = field(default="", compare=False)

    def reveal(self) -> str:
        def fill(reference: re.Match[str]) -> str:
            return secrets.conceal_unless_plain(self._look_up(reference), f"{self.name} {reference[0]}")

        if not secrets.REFERENCE.search(self.template):
            secrets.conceal_parts(self.template)
            if secrets.names_a_secret(self.name):
                secrets.conceal(self.template.rpartition(" ")[2])  # without its "Bearer"
        return secrets.REFERENCE.sub(fill, self.template)


def _named_values(table: Any, info: ValidationInfo) -> dict[str, NamedValue]:
    if not (isinstance(table, dict) and all(isinstance(value, str) for value in table.values())):
        raise ValueError('expected a table such as { NAME = "text" }, with each value in quotes')
    key = f"{key_of(info)}.{info.field_name}"
    for name, value in table.items():
        try:
            as_written(value)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return {name: NamedValue(value, folder_of(info), f"{key}.{name}", name) for name, value in table.items()}


def _above_zero(seconds: float) -> float:
    if seconds <= 0:
        raise ValueError('a timeout must be above zero; write "1d" for a very long one')
    return seconds


Timeout = Annotated[Duration, AfterValidator(_above_zero)]
NamedValues = Annotated[
    dict[str, NamedValue],
    PlainValidator(_named_values),
    WithJsonSchema({"type": "object", "additionalProperties": {"type": "string"}}),
]


def presentable(text: str, *, start: int = 0, end: int | None = None) -> str:
    """Foreign text made fit for a log or the store: no secrets, and no control characters but tab and newline.

    `start` and `end` choose a part, as in `secrets.redact`.
    """
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], secrets.redact(text, start, end).replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return " ".join(presentable(text, end=16 * MAX_REASON).split())[:MAX_REASON]
