import socket
from pathlib import Path

import pytest

from tests.tasks.service import Service

EXAMPLES = Path(__file__).parents[2] / "config"


@pytest.fixture
def service():
    with Service() as service:
        yield service


@pytest.fixture
def closed_port():
    """A loopback port that refuses connections until the test listens on it."""
    with socket.socket() as placeholder:
        placeholder.bind(("127.0.0.1", 0))
        return placeholder.getsockname()[1]


@pytest.fixture
def example():
    """The text of a file in config/, with some of it replaced."""

    def read(name, changes=None):
        text = (EXAMPLES / name).read_text()
        for old, new in (changes or {}).items():
            assert old in text
            text = text.replace(old, new)
        return text

    return read
