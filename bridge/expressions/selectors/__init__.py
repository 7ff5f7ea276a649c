"""JMS selectors, compiled to closures over a message's parameters and fields. docs/steps.md has the rules."""

from typing import Annotated

from pydantic import PlainValidator

from bridge.common.settings import TEXT_SCHEMA
from bridge.errors import Reject
from bridge.expressions.expression import CompiledText, refuse_variables
from bridge.expressions.selectors.compiler import compile_filter
from bridge.expressions.selectors.contradictions import is_never_true
from bridge.message import Message

MAX_LENGTH = 100_000


class Filter(CompiledText):
    def __init__(self, text: str) -> None:
        """Raises ValueError, with the column."""
        super().__init__(text)
        if len(text) > MAX_LENGTH:
            raise ValueError(f"the filter has {len(text):,} characters; the limit is {MAX_LENGTH:,}")
        self._root = compile_filter(text)

    def matches(self, message: Message) -> bool:
        """Unknown counts as false. Raises Reject if the filter makes no sense for this message."""
        try:
            return self._root.evaluate(message) is True
        except (ValueError, TypeError) as error:
            cause = str(error)
        except ArithmeticError as error:
            cause = "division by zero" if isinstance(error, ZeroDivisionError) else "a number is undefined or too large"
        except RecursionError:
            cause = "a parameter is nested too deeply"
        raise Reject(f"the filter {self.text:.100} failed: {cause}")

    def refuse_if_never_true(self) -> None:
        """Raises ValueError, because such a filter would discard every message. The word FALSE is taken as meant."""
        if self._root.literal is not False and is_never_true(self._root):
            raise ValueError(
                "no message can match this filter; check AND against OR, the order of bounds, and that no name is in "
                "single quotes. To match nothing on purpose, write FALSE"
            )


def _from_config(value: object) -> Filter:
    refuse_variables(value)
    compiled = Filter.from_config(value)
    compiled.refuse_if_never_true()
    return compiled


FilterField = Annotated[Filter, PlainValidator(_from_config), TEXT_SCHEMA]
