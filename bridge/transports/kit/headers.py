"""Decides for each parameter of a message whether it travels as a header, as text in one, or in the envelope."""

from collections.abc import Callable
from enum import Enum
from functools import lru_cache
from typing import Any, Generic, TypeVar

from bridge.common import values
from bridge.transports.kit import envelope

T = TypeVar("T")


class NoForm(Enum):
    NO_FORM = "a header cannot hold this value so that it comes back the same"


NO_FORM = NoForm.NO_FORM


class HeaderRules(Generic[T]):
    """What a broker's headers can hold, as its transport declares it. `T` is a header's value as the driver wants it.

    `allows_name` is false for a name that the broker would refuse, drop, change or act on. `write` gives a value's
    header, or NO_FORM. Such a value goes as text, from `as_text`, which also gives the kind by which it is restored.
    """

    def __init__(
        self,
        allows_name: Callable[[str], bool],
        write: Callable[[Any], T | NoForm],
        as_text: Callable[[Any], tuple[str, str]] = values.to_text,
        max_count: int = 2**31,
    ) -> None:
        self.allows_name = lru_cache(4096)(lambda name: not envelope.is_reserved(name) and allows_name(name))
        self._write, self._as_text, self._max_count = write, as_text, max_count

    def place(self, parameters: dict[str, Any]) -> tuple[dict[str, T], dict[str, str], dict[str, Any]]:
        """Returns the headers, and the `kinds` and the `hidden` parameters that `envelope.seal` takes."""
        headers: dict[str, T] = {}
        kinds: dict[str, str] = {}
        hidden: dict[str, Any] = {}
        allows_name, write, max_count = self.allows_name, self._write, self._max_count
        for name, value in parameters.items():
            if not allows_name(name) or len(headers) >= max_count:
                hidden[name] = value
            elif (header := write(value)) is not NO_FORM:
                headers[name] = header
            else:
                text, kind = self._as_text(value)
                if (header := write(text)) is NO_FORM or not values.is_unicode(name):  # `kinds` is JSON
                    hidden[name] = value
                else:
                    headers[name], kinds[name] = header, kind
        return headers, kinds, hidden
