"""The settings that the python task and the python step share."""

from typing import ClassVar

from pydantic import Field, field_validator

from bridge.tasks.base import Action, Timeout


class PythonSettings(Action):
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

    def __str__(self) -> str:
        return f"python {self.python}"
