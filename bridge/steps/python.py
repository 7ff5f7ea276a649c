"""The python step's settings."""

from bridge.steps.base import SlowStep
from bridge.tasks.python import PythonFunction
from bridge.transports.kit.blocking import BlockingDestination


class PythonStep(PythonFunction, SlowStep):
    """Calls a function that returns the message to pass on, or a list of them, in worker processes."""

    def pool(self, consumers: int) -> BlockingDestination:
        from bridge.tasks.python_pool import PythonPool

        return PythonPool(self, consumers, is_step=True)
