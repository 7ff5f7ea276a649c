"""Settings of the interpreter and the allocator that suit a daemon of many threads."""

import ctypes
import gc
import sys
from contextlib import suppress

M_ARENA_MAX = -8


def tune() -> None:
    # A thread that talks to a database needs the GIL after each answer, and would wait 5 ms for it each time.
    sys.setswitchinterval(0.0003)
    # A batch is thousands of objects that live for a moment. At the usual 700, the collector would visit each of them.
    # The older generations follow sooner, so that what a reload leaves behind goes as soon as usual.
    gc.set_threshold(10_000, 1, 1)
    # glibc gives threads heaps of their own, and each keeps the most that it ever held. Under the GIL, two will do.
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 2)
