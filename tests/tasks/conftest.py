import pytest

from tests.tasks.service import Service


@pytest.fixture
def service():
    with Service() as running:
        yield running
