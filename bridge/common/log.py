"""Events with named fields, on the standard library's logger "bridge". `cli/logs.py` turns them into lines."""

import logging
from functools import partial

logger = logging.getLogger("bridge")


def _write(level: int, with_traceback: bool, event: str, /, **fields: object) -> None:
    logger.log(level, "%s %s", event, fields, exc_info=with_traceback)


info = partial(_write, logging.INFO, False)
warning = partial(_write, logging.WARNING, False)
error = partial(_write, logging.ERROR, False)
exception = partial(_write, logging.ERROR, True)
