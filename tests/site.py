"""A config in a temporary folder, driven through the installed command."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from bridge import Bridge
from tests.support import eventually

COMMAND = str(Path(sys.executable).with_name("queue-bridge"))


class Instance:
    """A `queue-bridge` process in the background, with its output in files."""

    def __init__(self, site, arguments, env):
        self._out, self._err = (site.folder / f"instance{len(site.instances)}.{name}" for name in ("out", "err"))
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen([COMMAND, *arguments], stdout=out, stderr=err, env=env, cwd=site.folder)
        self.pid = self.process.pid

    @property
    def output(self):
        return self._out.read_text()

    @property
    def log(self):
        return self._err.read_text()

    def logged(self, text, timeout=30):
        eventually(lambda: text in self.log, timeout, lambda: f"{text!r} in the log:\n{self.log}")

    def signal(self, number):
        self.process.send_signal(number)

    def reload(self):
        """SIGHUP; waits for the outcome, and returns what was logged until then."""
        start = len(self.log)
        self.signal(signal.SIGHUP)
        eventually(
            lambda: any(word in self.log[start:] for word in ("reloaded", "reload refused")), 60, lambda: self.log
        )
        return self.log[start:]

    def stop(self, timeout=40):
        """SIGTERM; returns the exit status."""
        self.process.terminate()
        return self.process.wait(timeout)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Site:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.path = self.folder / "bridge.toml"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("QUEUE_BRIDGE")}
        self.store_url = None
        self.instances = []

    def write(self, name, text):
        (self.folder / name).write_text(textwrap.dedent(text))

    def configure(self, text):
        store = f'\n[store]\nurl = "{self.store_url}"\n' if self.store_url and "[store]" not in text else ""
        self.path.write_text(textwrap.dedent(text) + store)

    def cli(self, *arguments, status=0, stdin=None, timeout=120):
        """Runs a command to its end and checks its exit status, unless that is None."""
        done = subprocess.run(
            [COMMAND, *map(str, arguments)],
            input=stdin,
            capture_output=True,
            text=True,
            env=self.env,
            cwd=self.folder,
            timeout=timeout,
        )
        assert status is None or done.returncode == status, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def json(self, *arguments):
        return [json.loads(line) for line in self.cli(*arguments, "--json").stdout.splitlines()]

    def drain(self, *arguments, status=0):
        return self.cli("run", "--drain", *arguments, status=status)

    def start(self, *arguments, command="run", wait=True):
        instance = Instance(self, [command, *arguments], self.env)
        self.instances.append(instance)
        if wait:
            instance.logged("started")
        return instance

    def api(self):
        return Bridge.from_file(self.path)

    def post(self, queue, messages):
        with self.api() as bridge:
            return bridge.post_many(queue, messages)

    def peek(self, queue):
        with self.api() as bridge:
            return bridge.peek(queue, limit=None)

    def row(self, name, kind="rule"):
        """One row of status, read in this process because that is quicker to poll."""
        with self.api() as bridge:
            return next((row for row in bridge.status() if (row["kind"], row["name"]) == (kind, name)), None)

    def until(self, name, timeout=30, kind="rule", **wanted):
        """Waits until the row of status has these values, and returns it."""
        seen = []

        def look():
            seen[:] = [self.row(name, kind)]
            return seen[0] if seen[0] and all(seen[0][key] == value for key, value in wanted.items()) else None

        return eventually(look, timeout, lambda: f"{wanted} in {seen}\n" + "".join(i.log for i in self.instances))

    def lines(self, name):
        """The whole lines of a file that a task appends to."""
        path = self.folder / name
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def close(self):
        for instance in self.instances:
            if instance.process.poll() is None:
                instance.signal(signal.SIGKILL)
                instance.process.wait()
        for instance in self.instances:
            assert "Traceback" not in instance.log, instance.log
