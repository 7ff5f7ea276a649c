"""Steps: what a rule does to a message between its source and its destination."""

from bridge.steps.base import Step
from bridge.steps.dry_run import pipeline
from bridge.steps.edits import DropUnless, Map, Remove, Set
from bridge.steps.lookup import Lookup
from bridge.steps.python import PythonStep
from bridge.steps.stepped import Stepped

__all__ = ["STEPS", "Step", "Stepped", "pipeline"]

# By the key that selects each in a step's table.
STEPS: dict[str, type[Step]] = {
    "map": Map,
    "set": Set,
    "remove": Remove,
    "drop_unless": DropUnless,
    "lookup": Lookup,
    "python": PythonStep,
}
