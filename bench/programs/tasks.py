"""The tasks. Noting a message, in one write, lets the benchmark count and check."""

import functools
import os
import struct
import time
import zlib

RECORD = struct.Struct("=iIid")


@functools.cache
def _journal():
    return os.open(os.environ["BENCH_JOURNAL"], os.O_WRONLY | os.O_APPEND), os.getpid()


def record(n, body):
    journal, pid = _journal()
    os.write(journal, RECORD.pack(int(n), zlib.crc32(body), pid, time.time()))


def note(message):
    record(message.parameters["n"], message.body)


def wait(message):
    time.sleep(0.05)
    note(message)


def compute(message):
    sum(i * i for i in range(100_000))
    note(message)


def fail_some(message):
    """The failed ones are noted too, and stay behind as retries."""
    if message.attempt == 1:
        note(message)
    if message.parameters["n"] % 100 == 0:
        raise ValueError("out of stock")


def stick(message):
    if message.group == "stuck":
        raise ValueError("out of stock")
    note(message)
