from tests.tasks.conftest import service  # noqa: F401
