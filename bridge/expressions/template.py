"""Text with holes that are filled from a message."""

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import PlainValidator, ValidationInfo

from bridge.common import secrets
from bridge.common.settings import TEXT_SCHEMA, as_written, folder_of
from bridge.errors import Reject
from bridge.expressions.expression import CompiledText, Expression, Scope
from bridge.expressions.interpreter import QUOTED
from bridge.expressions.numbers import as_text
from bridge.message import Message

_HOLE_TOKEN = re.compile(QUOTED + "|[{}]", re.S)
_BRACE = re.compile(r"\{\{|\}\}|[{}]")


class Template(CompiledText):
    """Text with {JMESPath} holes. {{ and }} stand for braces."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.texts = [""]  # the fixed text before, between and after the holes
        self.holes: list[Expression] = []
        at = 0
        while brace := _BRACE.search(text, at):
            self.texts[-1] += text[at : brace.start()]
            at = brace.end()
            if len(brace[0]) == 2:
                self.texts[-1] += brace[0][0]
                continue
            end = self._hole_end(brace.start())
            self.holes.append(Expression(text[at:end], at))
            self.texts.append("")
            at = end + 1
        self.texts[-1] += text[at:]
        self.is_fixed = not self.holes

    def _hole_end(self, start: int) -> int:
        depth = 0
        for token in _HOLE_TOKEN.finditer(self.text, start):
            depth += {"{": 1, "}": -1}.get(token[0], 0)
            if depth == 0:
                return token.start()
            if depth < 0:
                break
        brace = self.text[start]
        raise ValueError(f"unmatched {brace} at column {start + 1}; write {brace * 2} for the character itself")

    def fill(self, message: Message, scope: Scope | None = None) -> list[str]:
        """The text of each hole. Raises Reject."""
        scope = {} if scope is None else scope
        try:
            return [as_text(hole.required(message, scope)) for hole in self.holes]
        except (ValueError, RecursionError) as error:
            raise Reject(f"a value cannot be written as text: {error}") from None

    def render(self, message: Message, escape: Callable[[str], str] | None = None, scope: Scope | None = None) -> str:
        """`escape` is applied to each value from the message. Raises Reject."""
        text = self.texts[0]
        if self.holes:
            for value, after in zip(self.fill(message, scope), self.texts[1:], strict=True):
                text += (escape(value) if escape else value) + after
        return text


def double_braces(text: str) -> str:
    """Escapes the braces of the text, so that a Template finds no hole in it."""
    return text.replace("{", "{{").replace("}", "}}")


def expanded_template(value: Any, info: ValidationInfo) -> Template:
    """A template from the config. Each ${VAR} is filled in now, and braces in its value make no hole."""

    def fill(reference: re.Match[str]) -> str:
        return double_braces(secrets.expand(reference[0], folder_of(info)))

    return Template.from_config(secrets.REFERENCE.sub(fill, as_written(value)) if isinstance(value, str) else value)


TemplateField = Annotated[Template, PlainValidator(expanded_template), TEXT_SCHEMA]
