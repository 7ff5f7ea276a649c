"""The command task: one process for each message."""

import errno
import os
import re
import select
import shutil
import signal
import subprocess
import time
from collections import Counter
from contextlib import ExitStack
from itertools import takewhile
from tempfile import TemporaryFile
from typing import IO, Any, ClassVar

import msgspec
from pydantic import Field, field_validator

from bridge.common import streams, values
from bridge.common.settings import variable_in
from bridge.contracts import Delivery, Destination, Done, Outcome, Report
from bridge.errors import ConfigError, Crash, DeliveryError, Down, Reject, Retry, Unavailable
from bridge.message import Message, to_json
from bridge.tasks.base import HOLE, NamedValues, Task, Timeout, one_line, presentable
from bridge.tasks.process_group import ProcessGroup, describe_exit, environment
from bridge.transports.kit.blocking import BlockingDestination

MAX_VALUE = 8 * 1024  # bytes in one variable; any system allows a program far more
MAX_VALUES = 64 * 1024  # bytes in all of a message's variables
TAIL = 8 * 1024  # how much of the end of standard error is kept with a failure

# A shell exits with 126 or 127 when a program cannot be run or is missing, which is no message's fault.
_STATUSES: dict[int, type[DeliveryError]] = {os.EX_DATAERR: Reject} | dict.fromkeys(
    (os.EX_UNAVAILABLE, 126, 127), Unavailable
)
_FIELDS = (
    *("id", "correlation_id", "reply_to", "type", "content_type", "content_encoding"),
    *("priority", "timestamp", "expires_at", "group", "group_seq", "attempt"),
)
_PARAMETER = "BRIDGE_PARAM_"


class CommandTask(Task):
    """Runs a program for each message, with the body on its standard input."""

    runs_code: ClassVar[bool] = True

    command: list[str] = Field(description="The program and its arguments, as they are: no shell and no ${VAR}")
    env: NamedValues = Field({}, description="More environment variables; values may hold ${VAR} and ${file:PATH}")
    timeout: Timeout = Field(300.0, description="Kill the command, and what it started, after this long")

    @field_validator("command", mode="before")
    @classmethod
    def _is_a_list(cls, command: Any) -> Any:
        if not (isinstance(command, list) and command and command[0]) or any("\0" in str(word) for word in command):
            raise ValueError('expected a list such as ["./load.sh", "--fast"]; for a shell, ["sh", "-c", "..."]')
        # After an option such as -c or -e comes a script, which has its own uses for braces.
        for word in takewhile(lambda word: not re.fullmatch(r"-[a-z]*[ce]", word), map(str, command)):
            value = re.sub(r"^--?[\w-]+=", "", word)
            if HOLE.search(value) or variable_in(value) == value:
                raise ValueError(
                    f"{value} would be passed as it is; secrets go in env, and the message comes on standard input "
                    "and in BRIDGE_* variables"
                )
        return command

    @field_validator("env")
    @classmethod
    def _are_variables(cls, env: dict[str, Any]) -> dict[str, Any]:
        for name, value in env.items():
            if not re.fullmatch(r"[^=\0]+", name):
                raise ValueError(f"{name!r} cannot be the name of a variable")
            if _is_ours(name):
                raise ValueError(f"{name} is set from each message; choose another name")
            if hole := HOLE.search(value.template):
                raise ValueError(f"{name}: {hole[0]} is not filled in here; set a parameter and read {_PARAMETER}name")
        return env

    def destination(self, consumers: int) -> Destination:
        return CommandDestination(self, consumers)

    def faults(self) -> list[str]:
        program = self.command[0]
        if "/" in program:
            found, where = shutil.which(self.folder / program), f"in {self.folder}"
        else:
            try:
                path = self.env["PATH"].reveal() if "PATH" in self.env else os.environ.get("PATH", os.defpath)
            except ConfigError as error:
                return [str(error)]
            found = shutil.which(program, path=":".join(str(self.folder / part) for part in path.split(":")))
            where = f'on the PATH (write "./{program}" for a file beside the config)'
        return [] if found else [f"{self.key}.command: no executable program {program} {where}"]

    def __str__(self) -> str:
        return f"command {self.command[0]}"


def _described(delivery: Delivery) -> dict[str, Any]:
    message = delivery.message
    origin, failure = message.origin, message.failure
    return {
        **{f"BRIDGE_{name.upper()}": getattr(message, name) for name in _FIELDS},
        "BRIDGE_ORIGINAL_QUEUE_NAME": origin and origin.queue,
        "BRIDGE_ORIGINAL_UNIQUE_ID": origin and origin.id,
        "BRIDGE_DESTINATION": origin and origin.destination,
        "BRIDGE_ERROR": failure and failure.error,
        "BRIDGE_IDEMPOTENCY_KEY": delivery.key.hex(),
    }


def _is_ours(name: str) -> bool:
    return name.startswith(_PARAMETER) or name in (
        *_described(Delivery(Message())),
        "BRIDGE_METADATA",
        "BRIDGE_OMITTED",
    )


def variables(delivery: Delivery) -> dict[str, str]:
    """What the environment can hold of a message. BRIDGE_OMITTED counts the values that it cannot."""
    wanted, omitted = _described(delivery), 0
    parameters = delivery.message.parameters
    spelt = {name: re.sub(r"\W", "_", name, flags=re.ASCII) for name in parameters}
    uses = Counter(spelt.values())
    for name, value in parameters.items():
        if spelt[name] == name or uses[spelt[name]] == 1:
            wanted[_PARAMETER + spelt[name]] = value
        else:
            omitted += 1
    found, room = {}, MAX_VALUES
    for name, value in wanted.items():
        if value is not None:
            text = values.to_text(value)[0]
            size = len(name) + len(text.encode(errors="replace"))
            if size > min(MAX_VALUE, room) or "\0" in text or not values.is_unicode(text):
                omitted += 1
            else:
                found[name], room = text, room - size
    return {**found, "BRIDGE_OMITTED": str(omitted)}


class CommandDestination(BlockingDestination):
    def __init__(self, task: CommandTask, consumers: int) -> None:
        super().__init__(consumers, stall_timeout=task.timeout + 30)
        self._task = task
        self._groups: list[ProcessGroup] = []

    def open(self, report: Report) -> None:
        if faults := self._task.faults():
            raise Down(faults[0])
        try:
            own = {name: value.reveal() for name, value in self._task.env.items()}
        except ConfigError as error:
            raise Down(str(error)) from None
        if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:  # the system would give every exit status as 0
            raise Down(f"{self._task.key}.command: this process ignores SIGCHLD, so it cannot tell how a command ends")
        # An inherited variable with one of our names would pass for the message's.
        inherited = {name: value for name, value in environment().items() if not _is_ours(name)}
        self._environment = inherited | own
        self._groups = [ProcessGroup() for _ in range(self.consumers)]
        super().open(report)

    def close(self) -> None:
        super().close()
        for group in self._groups:
            group.close()
        streams.catch_up()

    def deliver(self, batch: list[Delivery], consumer: int) -> None:
        self.report(batch, self._run(batch[0], self._groups[consumer]))

    def _run(self, delivery: Delivery, group: ProcessGroup) -> Outcome:
        task, program = self._task, self._task.command[0]
        form = to_json(delivery.message.replace(body=b""))
        del form["body"]
        try:
            # Files, not pipes: the command may read them late or never, and never sees half a body.
            with ExitStack() as files:
                body, metadata = (files.enter_context(TemporaryFile()) for _ in range(2))
                for file, content in ((body, delivery.message.body or b""), (metadata, msgspec.json.encode(form))):
                    file.write(content)
                    file.seek(0)
                env = self._environment | variables(delivery) | {"BRIDGE_METADATA": f"/dev/fd/{metadata.fileno()}"}
                process = group.spawn(
                    task.command,
                    cwd=task.folder,
                    env=env,
                    stdin=body,
                    stdout=streams.STDOUT.for_children(),
                    stderr=subprocess.PIPE,
                    pass_fds=[metadata.fileno()],
                )
        except OSError as error:
            # A large body may be what fills the disk, so the engine must be free to try other messages.
            kind = Unavailable if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.E2BIG) else Down
            return kind(f"{task.key}.command: cannot run {program}: {error.strerror or error}")
        assert process.stderr
        with process.stderr:
            status, tail = _follow(process, process.stderr, time.monotonic() + task.timeout)
        streams.STDOUT.catch_up()  # what the command has printed may be its result, so it is written first
        if status == 0:
            return Done.DELIVERED
        detail = presentable(tail.decode(errors="replace"), start=-TAIL)[-TAIL:].strip()
        if status is None or status < 0:
            group.kill()
            cause = f"timed out after {task.timeout:g} s" if status is None else describe_exit(status)
            return Crash(f"{program} {cause}", detail=detail or None)
        last_words = detail and ": " + detail.rpartition("\n")[2]
        return _STATUSES.get(status, Retry)(
            one_line(f"{program} {describe_exit(status)}{last_words}"), detail=detail or None
        )


def _follow(process: "subprocess.Popen[bytes]", errors: IO[bytes], deadline: float) -> tuple[int | None, bytes]:
    """Waits for the process. Returns its exit status, or None at the deadline, and the end of its standard error."""
    tail = b""
    poll = select.poll()
    poll.register(errors, select.POLLIN)
    while (left := deadline - time.monotonic()) > 0:
        exited = process.poll() is not None  # something that it started may keep the pipe open
        if poll.poll(0 if exited else min(left, 0.1) * 1000):
            if not (data := os.read(errors.fileno(), 2**20)):
                break
            tail = (tail + data)[-8 * TAIL :]  # with room to recognise a secret where the tail begins
        if exited:
            break
    try:
        return process.wait(max(0, deadline - time.monotonic())), tail
    except subprocess.TimeoutExpired:
        return None, tail
