"""The released 0.1.0, taken from the repository's history, for tests of upgrades."""

import compileall
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.brokers.fetch import cached
from tests.brokers.process import run

COMMIT = "6d75f7a"


def source():
    """The folder that holds 0.1.0's package. It runs on the libraries that are installed now."""

    def build(folder):
        folder.mkdir()
        archive = subprocess.check_output(["git", "archive", COMMIT, "bridge"], cwd=Path(__file__).parents[1])
        run("tar", "-x", "-C", folder, stdin=archive)
        compileall.compile_dir(folder, quiet=1)

    return cached("released", COMMIT, build)


@contextmanager
def released(site):
    """Commands that the site starts within this block are 0.1.0's. Its Python API stays the present one."""
    before = site.env
    site.env = before | {"PYTHONPATH": str(source())}
    try:
        yield site
    finally:
        site.env = before
