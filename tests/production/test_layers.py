"""The shape of the package, as docs/architecture.md describes it."""

import ast
import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

import pytest

from tests.production.tools import ROOT

# A module may import from its own line and those above it.
LAYERS = [
    "errors",
    "common message",
    "contracts",
    "expressions",
    "store",
    "transports",
    "steps tasks",
    "config",
    "registry",
    "engine",
    "daemon",
    "operations",
    "web",
    "cli testing",
    "__init__ __main__",
]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "bridge").rglob("*.py")
}
TREES = {module: ast.parse(path.read_text()) for module, path in FILES.items()}


def imports_of(module):
    """Our own modules that it imports, also inside a function or only for types."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in FILES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for whole in (f"{node.module}.{alias.name}" for alias in node.names):
                yield from [name for name in (whole, node.module) if name in FILES][:1]


def modules_with(pattern, package="bridge"):
    return {name for name, path in FILES.items() if name.startswith(package) and re.search(pattern, path.read_text())}


def test_imports_point_up_the_layers():
    ranks = {name: at for at, line in enumerate(LAYERS) for name in line.split()}

    def rank(module):
        return ranks[[*module.split("."), "__init__"][1]]

    assert [(module, other) for module in FILES for other in imports_of(module) if rank(other) > rank(module)] == []


def test_no_files_import_each_other_in_a_circle():
    try:
        TopologicalSorter({module: set(imports_of(module)) for module in FILES}).prepare()
    except CycleError as error:
        pytest.fail(" < ".join(error.args[1]))


def test_the_root_has_only_the_message_the_contract_and_the_errors():
    assert {path.stem for path in (ROOT / "bridge").glob("[!_]*.py")} == {"contracts", "errors", "message"}


def test_only_the_supervisor_starts_threads():
    assert modules_with(r"\b(Thread|Timer|ThreadPoolExecutor)\(") == {"bridge.common.supervisor"}


def test_the_engine_neither_tests_for_a_database_queue_nor_opens_a_handle():
    assert not modules_with(r"\.handle\b|\b(DatabaseQueue|RowSource|RowDestination)\b", "bridge.engine")


def test_no_two_classes_have_one_name():
    homes = defaultdict(list)
    for module, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}
