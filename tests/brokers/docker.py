"""One service of docker-compose.yml, run as a project of its own."""

import functools
import os
import subprocess
import uuid
from pathlib import Path

from .fetch import conda
from .process import Will, run

COMPOSE_FILE = Path(__file__).parents[2] / "docker-compose.yml"
COMPOSE = ["docker", "compose", "-f", COMPOSE_FILE]


@functools.cache
def available():
    if os.environ.get("TEST_BROKERS") == "local":
        return False
    try:
        run("docker", "compose", "version", timeout=10)
        run("docker", "info", timeout=10)
    except (OSError, RuntimeError, subprocess.TimeoutExpired):
        return False
    return True


def client():
    """A Compose command that can check the file, which takes no engine."""
    try:
        run("docker", "compose", "version", timeout=10)
    except (OSError, RuntimeError):
        return [conda("docker-compose", "5.5.1") / "bin/docker-compose"]
    return ["docker", "compose"]


def pull():
    run(*COMPOSE, "pull", timeout=1800)


class Service:
    def __init__(self, name, variables):
        self._name = name
        self._command = [*COMPOSE, "-p", f"queue-bridge-{uuid.uuid4().hex[:8]}"]
        self._env = os.environ | variables
        self._down = Will(*self._command, "down", "--volumes", "--timeout", "0", env=self._env)

    def _compose(self, *args, stdin=None):
        return run(*self._command, *args, stdin=stdin, env=self._env, timeout=900)

    def start(self):
        self._compose("up", "--wait", self._name)

    def stop(self):
        self._compose("stop", "--timeout", "60", self._name)

    def kill(self):
        self._compose("kill", self._name)

    def exec(self, *command, stdin=None):
        return self._compose("exec", "-T", self._name, *command, stdin=stdin)

    def logs(self):
        return self._compose("logs", self._name)

    def remove(self):
        self._down.execute()
