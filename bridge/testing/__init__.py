"""The transport suite, and helpers that call a transport as the worker does. docs/extending.md shows their use.

This package needs pytest, which the extra `testing` installs. Nothing else in `bridge` imports it.
"""

import pytest

pytest.register_assert_rewrite("bridge.testing.suite")  # before its import, so that a failed case shows its values

from bridge.testing.harness import Harness, ServerControl  # noqa: E402
from bridge.testing.helpers import eventually, exact, make_queue  # noqa: E402
from bridge.testing.runners import SourceRunner, WriterRunner  # noqa: E402
from bridge.testing.suite import TransportSuite  # noqa: E402

__all__ = [
    "Harness",
    "ServerControl",
    "SourceRunner",
    "TransportSuite",
    "WriterRunner",
    "eventually",
    "exact",
    "make_queue",
]
