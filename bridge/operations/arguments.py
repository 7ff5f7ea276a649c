"""The types of the Python API's arguments. pydantic checks them, since no parser has seen them first."""

import inspect
import os
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import wraps
from typing import Annotated, Any, ParamSpec, TypeVar

from pydantic import (
    ConfigDict,
    Field,
    InstanceOf,
    SkipValidation,
    Strict,
    StrictStr,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    validate_call,
    with_config,
)
from typing_extensions import TypedDict  # pydantic cannot read that of Python 3.11

from bridge.errors import BridgeError, Down, Unavailable, Unconfirmed
from bridge.message import Message

P = ParamSpec("P")
T = TypeVar("T")


class BadArgument(BridgeError, TypeError, ValueError):
    """An argument is of the wrong type, or out of range."""


def _must_be(wanted: str) -> WrapValidator:
    """Replaces pydantic's errors for a type, of which a union has one for each member, by a single phrase."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {wanted}, not {value!r:.60}") from None

    return WrapValidator(validate)


_Time = StrictStr | InstanceOf[datetime]
TextArgument = Annotated[StrictStr, _must_be("text")]
Names = Annotated[StrictStr | list[StrictStr] | dict[StrictStr, Any], _must_be("text, or a list of texts")]
FilePath = Annotated[StrictStr | InstanceOf[os.PathLike[str]], _must_be("text or a Path")]
OneMessage = SkipValidation[Message]  # posting checks it, field by field
Messages = Annotated[InstanceOf[Iterable[Message]], _must_be("an iterable of Message")]
Since = Annotated[_Time, _must_be('a datetime, or text such as "2h"')]
SeekTarget = Annotated[_Time, _must_be('"earliest", "latest", a datetime or text such as "2h"')]
Count = Annotated[int, Strict(), Field(ge=0, lt=2**63), _must_be("a whole number, 0 or more")]
Rate = Annotated[float, Strict(), Field(ge=1e-6), _must_be("so many a second, above 0")]
Editor = Annotated[Callable[[Message], Message], _must_be("a function from Message to Message")]


@with_config(ConfigDict(extra="forbid"))
class SelectionArguments(TypedDict, total=False):
    """The keywords that choose retries or dead letters. A list cannot be None, or a slip would choose everything."""

    ids: Names
    rules: Names
    queues: Names
    search: TextArgument | None
    error: TextArgument | None
    since: Since | None
    limit: Count | None


def checked(method: Callable[P, T]) -> Callable[P, T]:
    """Checks each call against the method's annotations, and raises BadArgument for the first fault.

    Every outage leaves the call as Unavailable, which is the one kind of outage that `bridge` exports.
    """
    # The validator is built on the first call, so that a command does not pay for methods that it never uses.
    validated = validate_call(config=ConfigDict(defer_build=True, arbitrary_types_allowed=True))(method)

    @wraps(method)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return validated(*arguments, **keywords)
        except ValidationError as error:
            if error.title != method.__qualname__:  # it comes from the caller's own code, such as an `edit`
                raise
            inspect.signature(method).bind(*arguments, **keywords)  # Python's TypeError, if the call cannot be made
            raise BadArgument(_first_fault(method, error)) from None
        except (Down, Unconfirmed) as error:
            raise Unavailable(str(error), detail=error.detail) from error

    return call


def _first_fault(method: Callable[..., Any], error: ValidationError) -> str:
    fault = error.errors()[0]
    name = fault["loc"][0]
    if fault["type"] == "extra_forbidden":
        return f"unknown argument {name!r}; choose by {', '.join(SelectionArguments.__annotations__)}"
    if isinstance(name, int):  # pydantic knows a positional argument by its index; one of *ids is called "id"
        spec = inspect.getfullargspec(method)
        name = spec.args[name] if name < len(spec.args) else str(spec.varargs).removesuffix("s")
    return f"{name} {fault['ctx']['error']}"
