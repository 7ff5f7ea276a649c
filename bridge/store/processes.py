"""Whether the process of another instance is known to be gone."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def this_machine() -> str | None:
    """Names the space in which our process id means something."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return None


def has_died(machine: str | None, pid: int) -> bool:
    """True if the process ran here and is gone, so that nobody need wait for its lease to run out."""
    if machine is None or machine != this_machine():
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
