"""Instances of `queue-bridge run` in real processes, forked from one that has done the imports, to start quickly."""

import multiprocessing
import os
import signal

from tests.support import eventually

PATIENCE = 60
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    ["bridge.cli", "bridge.daemon.instance", "bridge.tasks.http_client", "sqlalchemy.dialects.sqlite", __name__]
)


def _run(name, config, log):
    from bridge.cli import main

    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    main(["run", "--config", str(config), "--instance", name])


class Instance:
    def __init__(self, name, config, log):
        self._log = log
        log.touch()
        self.process = _PROCESSES.Process(target=_run, args=(name, config, log))
        self.process.start()

    @property
    def log(self):
        return self._log.read_text()

    def await_start(self):
        """Tells whether it has started. Otherwise it has exited."""
        eventually(lambda: " started " in self.log or not self.process.is_alive(), PATIENCE, "the instance to start")
        return self.process.is_alive()

    def reload(self):
        before = len(self.log)
        os.kill(self.process.pid, signal.SIGHUP)
        eventually(lambda: " reload" in self.log[before:], PATIENCE, "the reload")
        assert "reload refused" not in self.log[before:], self.log[before:]

    def stop(self):
        self.process.terminate()
        self.process.join(PATIENCE)
        assert self.process.exitcode == 0, f"a stop ended with status {self.process.exitcode}"

    def kill(self):
        self.process.kill()
        self.process.join()
