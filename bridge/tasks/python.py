"""The python task's settings."""

from typing import ClassVar

from pydantic import Field, field_validator

from bridge.contracts import Destination
from bridge.errors import Down
from bridge.tasks.base import Action, Task, Timeout


class PythonFunction(Action):
    runs_code: ClassVar[bool] = True

    python: str = Field(description='"module:function", looked for in the config file\'s folder first')
    timeout: Timeout = Field(300.0, description="Kill the function's process when one message takes this long")

    @field_validator("python")
    @classmethod
    def _names_a_function(cls, target: str) -> str:
        module, _, function = target.partition(":")
        if module.endswith(".py") or not all(name.isidentifier() for name in f"{module}.{function}".split(".")):
            raise ValueError('expected "module:function", such as "tasks:handle" for handle() in tasks.py')
        return target

    def faults(self) -> list[str]:
        from bridge.tasks.python_pool import PythonPool

        pool = PythonPool(self, 1, is_step=True)  # whatever the import prints stays off stdout
        try:
            pool.open(lambda deliveries, outcome: None)
        except Down as error:
            return [str(error)]
        pool.close()
        return []

    def __str__(self) -> str:
        return f"python {self.python}"


class PythonTask(PythonFunction, Task):
    """Calls a function with each message, in worker processes."""

    def destination(self, consumers: int) -> Destination:
        from bridge.tasks.python_pool import PythonPool

        return PythonPool(self, consumers)
