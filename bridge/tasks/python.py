"""The python task."""

from bridge.contracts import Destination
from bridge.errors import Down
from bridge.tasks.base import Task
from bridge.tasks.python_settings import PythonSettings


class PythonFunction(PythonSettings):
    """A function of the user's, as a task or a step. `check` tries to import it in a process of its own."""

    def faults(self) -> list[str]:
        from bridge.tasks.python_pool import PythonPool

        pool = PythonPool(self, 1, is_step=True)  # whatever the import prints stays off stdout
        try:
            pool.open(lambda deliveries, outcome: None)
        except Down as error:
            return [str(error)]
        pool.close()
        return []


class PythonTask(PythonFunction, Task):
    """Calls a function with each message, in worker processes."""

    def destination(self, consumers: int) -> Destination:
        from bridge.tasks.python_pool import PythonPool

        return PythonPool(self, consumers)
