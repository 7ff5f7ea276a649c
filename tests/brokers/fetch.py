"""Pinned downloads through mvn and micromamba, cached for the user."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from .process import run

DEPENDENCY_PLUGIN = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1"


class Missing(Exception):
    """A broker cannot be had on this machine; the message says why."""


def need(program):
    if path := shutil.which(program):
        return path
    raise Missing(f"{program} is not on PATH")


def cached(name, recipe, build):
    """Return the folder that `build(folder)` fills, once for each distinct `recipe`."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "queue-bridge"
    root.mkdir(parents=True, exist_ok=True)
    folder = root / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]}"
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # Built in place and then marked, because a conda environment cannot be moved.
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            try:
                build(folder)
            except (RuntimeError, subprocess.TimeoutExpired) as error:
                raise Missing(f"cannot install {name}: {error}") from error
            (folder / ".complete").touch()
    return folder


def conda(package, version):
    def build(folder):
        channel = ["--override-channels", "-c", "conda-forge"]
        run(need("micromamba"), "create", "-qy", "-p", folder, *channel, f"{package}={version}", timeout=900)

    return cached(package, version, build)


def jars(name, *coordinates):
    """A folder of the `group:artifact:version` jars and all that they need."""

    def build(folder):
        entry = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
        dependencies = "".join(entry.format(*coordinate.split(":")) for coordinate in coordinates)
        folder.mkdir()
        (folder / "pom.xml").write_text(
            f"<project><modelVersion>4.0.0</modelVersion><groupId>tests</groupId><artifactId>{name}</artifactId>"
            f"<version>0</version><dependencies>{dependencies}</dependencies></project>"
        )
        _maven(folder, "copy-dependencies", "-DincludeScope=runtime")

    return cached(name, coordinates, build)


def distribution(name, coordinate):
    """The unpacked `bin` archive of `group:artifact:version`."""

    def build(folder):
        folder.mkdir()
        _maven(folder, "copy", f"-Dartifact={coordinate}:tar.gz:bin")
        (archive,) = folder.glob("*.tar.gz")
        run("tar", "-xzf", archive, "-C", folder, "--strip-components=1")
        archive.unlink()

    return cached(name, coordinate, build)


def _maven(folder, goal, option):
    command = [need("mvn"), "-B", "-q", f"{DEPENDENCY_PLUGIN}:{goal}", option, f"-DoutputDirectory={folder}"]
    run(*command, cwd=folder, timeout=900)
