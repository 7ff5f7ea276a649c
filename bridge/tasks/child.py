"""The program of a worker process: calls one Python function on batches of messages. It imports as little as it can.

Before each message it takes one byte from a pipe of tokens. The daemon can empty that pipe at any moment, which stops
the batch and tells exactly how many messages have started, even if this process is dead or stuck by then.

The user's code may fork, and the copy then comes back into this file too. It must never take a token or answer, so the
process id is checked wherever the user's code returns or raises.
"""

import faulthandler
import inspect
import os
import pickle
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pkgutil import resolve_name
from typing import Any

from bridge.errors import DeliveryError, OutageError, Reject, Unavailable
from bridge.message import Message, to_json, validate

LENGTH = struct.Struct("!Q")
MAX_TEXT = 64_000  # far more than the daemon keeps, so that it can recognise a secret at the place where it cuts
_STOPS = (signal.SIGINT, signal.SIGTERM)


def frame(content: Any) -> bytes:
    data = pickle.dumps(content, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


def _described(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = ""
    name = type(error).__name__
    return (text if isinstance(error, DeliveryError) else text and f"{name}: {text}")[:MAX_TEXT] or name


def _failure(error: BaseException) -> tuple[str, str, dict[str, float], str]:
    """In plain types, since the daemon cannot import the user's."""
    while isinstance(error, BaseExceptionGroup) and len({type(each) for each in error.exceptions}) == 1:
        if not isinstance(error.exceptions[0], DeliveryError | BaseExceptionGroup):
            break
        error = error.exceptions[0]  # asyncio.TaskGroup wraps what its tasks raise
    kinds = ((Reject, "reject"), (OutageError, "unavailable"), (MemoryError, "memory"))
    kind = next((name for base, name in kinds if isinstance(error, base)), "retry")
    own = vars(error) if isinstance(error, DeliveryError) else {}
    frames = error.__traceback__ and error.__traceback__.tb_next
    detail = own.get("detail") or "".join(traceback.format_exception(type(error), error, frames))
    waits = {name: float(own[name]) for name in ("after", "not_before") if isinstance(own.get(name), int | float)}
    return kind, _described(error), waits, str(detail)[-MAX_TEXT:]


def _step_answer(result: Any) -> tuple[Any, ...]:
    if isinstance(result, list):
        return "children", [_stepped(child) for child in result]
    return "message", *_stepped(result)


def _stepped(result: Any) -> tuple[dict[str, Any], bytes | None]:
    try:
        if isinstance(result, Message) and not isinstance(result.body, bytes | None):
            result = result.replace(body=result.body)  # encodes a body that was assigned as text or as JSON
        validate(result)
        return to_json(result.replace(body=b"")), result.body and bytes(result.body)
    except ValueError as error:
        reason = f"the step must return the message to pass on, or a list of messages: {error}"
        raise Reject(reason, detail=str(error)) from None


def _load(target: str) -> Callable[[Message], Any]:
    function: Callable[[Message], Any] = resolve_name(target)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("it has a yield, so calling it would run nothing")
    try:
        inspect.signature(function, follow_wrapped=False).bind(None)
    except TypeError:
        raise TypeError("it must be a function that takes one argument, the message") from None
    except ValueError:
        pass  # written in C, and does not say
    return function


def _load_fault(error: BaseException, folder: str) -> str:
    own = [step for step in traceback.extract_tb(error.__traceback__)[1:] if step.name == "<module>"]
    if own:
        return f"{_described(error)} ({os.path.basename(own[-1].filename)}, line {own[-1].lineno})"
    return _described(error) + (f" (looked in {folder} first)" if isinstance(error, ModuleNotFoundError) else "")


@cache
def _event_loop() -> Any:
    """One for the life of the process, so that clients made on it can be kept."""
    import asyncio

    return asyncio.new_event_loop()


def _outlast_stop_signals() -> None:
    """A service manager may signal every process. Unlike SIG_IGN, a handler does not pass on to other programs."""

    def handle_with(handler: Any) -> None:
        for number in _STOPS:
            signal.signal(number, handler)

    handle_with(lambda number, stack: None)
    os.register_at_fork(after_in_child=lambda: handle_with(signal.SIG_DFL))


def _finished(result: Any) -> Any:
    """Runs or awaits the work that a function has only handed back, as an `async def` or a decorator does."""
    from concurrent.futures import Future

    while inspect.isawaitable(result) or isinstance(result, Future):
        result = result.result() if isinstance(result, Future) else _event_loop().run_until_complete(result)
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise Unavailable(f"{result.__qualname__} has a yield, so calling it has run nothing")
    if isinstance(result, BaseException):
        raise result  # "return Retry(...)" can only mean that the message has failed
    return result


def serve(channel: socket.socket, tokens: int, function: Callable[[Message], Any], is_step: bool) -> None:
    """Answers (index, kind, ...) for each failure and each result of a step, and None at the end of a batch."""
    incoming, worker = channel.makefile("rb"), os.getpid()
    while header := incoming.read(LENGTH.size):
        for index, message in enumerate(pickle.loads(incoming.read(*LENGTH.unpack(header)))):
            try:
                os.read(tokens, 1)
            except BlockingIOError:
                break
            answer: tuple[Any, ...] | None
            try:
                result = function(message)
                if result is not None:
                    result = _finished(result)
                if os.getpid() != worker:
                    return
                answer = _step_answer(result) if is_step else None
            except BaseException as error:
                if os.getpid() != worker:
                    raise  # the copy ends as any Python program would, with the status that its parent expects
                answer = _failure(error)
            if answer:
                channel.sendall(frame((index, *answer)))
                if answer[0] in ("unavailable", "memory"):
                    break
        with suppress(Exception):  # the task may have closed or replaced it
            sys.stdout.flush()
        channel.sendall(frame(None))


def main(target: str, role: str, channel_fd: str, tokens_fd: str) -> None:
    _outlast_stop_signals()
    faulthandler.enable()
    channel, tokens = socket.socket(fileno=int(channel_fd)), int(tokens_fd)
    channel.setblocking(True)
    for descriptor in (channel.fileno(), tokens):
        os.set_inheritable(descriptor, False)
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    del sys.argv[1:]
    sys.path.insert(0, folder := os.getcwd())
    worker = os.getpid()
    try:
        function = _load(target)
    except BaseException as error:
        if os.getpid() != worker:
            raise
        return channel.sendall(frame(_load_fault(error, folder)))
    if os.getpid() == worker:
        try:
            channel.sendall(frame(None))
            serve(channel, tokens, function, role == "step")
        except ConnectionError:  # in the worker itself, this means that the daemon has hung up
            if os.getpid() != worker:
                raise


if __name__ == "__main__":
    main(*sys.argv[1:])
