"""The python step's settings."""

from bridge.contracts import Destination
from bridge.steps.base import SlowStep
from bridge.tasks.python import PythonFunction


class PythonStep(PythonFunction, SlowStep):
    """Calls a function that returns the message to pass on, in worker processes."""

    def stage(self, consumers: int) -> Destination:
        from bridge.tasks.python_pool import PythonPool

        return PythonPool(self, consumers, is_step=True)
