"""The task of the campaign's rules. It is copied beside the config, so imports nothing of the tests."""

import os
import time
import zlib

HISTORY = os.open("history", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def planned_failures(body):
    """One message in 20 fails once, and one in 100 twice. The body depends on the seed."""
    draw = zlib.crc32(body) % 100
    return (draw < 5) + (draw < 1)


def handle(message):
    failures = planned_failures(message.body)
    time.sleep(0.01 * (zlib.crc32(message.body) % 11 == 0))  # so that a later message could overtake this one
    if message.attempt <= failures:
        raise RuntimeError("planned")
    unplanned = message.attempt - failures - 1
    os.write(HISTORY, f"{message.body.hex()} {message.parameters['lane']} {unplanned}\n".encode())
