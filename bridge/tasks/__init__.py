"""Tasks: destinations that do something with a message instead of storing it."""

from bridge.tasks.base import Task
from bridge.tasks.command import CommandTask
from bridge.tasks.dump import DumpTask
from bridge.tasks.http import HttpTask
from bridge.tasks.python import PythonTask

__all__ = ["TASKS", "Task"]

# By the key that selects each in a task's table.
TASKS: dict[str, type[Task]] = {"python": PythonTask, "command": CommandTask, "http": HttpTask, "dump": DumpTask}
