"""Child processes that never outlive the process that started them."""

import contextlib
import signal
import subprocess
import time

import psutil


def run(*command, stdin=None, timeout=120, **options):
    """Run a command to its end and return its output: bytes if `stdin` is bytes, text otherwise."""
    command = [str(word) for word in command]
    options |= {"input": "" if stdin is None else stdin, "text": not isinstance(stdin, bytes)}
    done = subprocess.run(command, capture_output=True, check=False, timeout=timeout, **options)
    if done.returncode:
        raise RuntimeError(f"{command[0]} exited with {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    return done.stdout


def wait_until(condition, what, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.05)


class Will:
    """A command that runs when this process dies, even by SIGKILL: a shell waits for our end of a pipe to close.

    PR_SET_PDEATHSIG would not do: it is Linux only, and fires when the starting *thread* ends.
    """

    def __init__(self, *command, env=None):
        self._shell = subprocess.Popen(
            ["sh", "-c", 'read _; "$@"', "sh", *map(str, command)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=env,
            start_new_session=True,
        )

    def execute(self):
        self._shell.communicate(b"\n")

    def revoke(self):
        self._shell.kill()
        self._shell.communicate()


def delete_at_exit(folder):
    # Retried because a dying broker may still be writing there.
    return Will("sh", "-c", 'rm -rf "$0" || { sleep 2; rm -rf "$0"; }', folder)


class Daemon:
    """A server in its own process group, with its output appended to `log`."""

    def __init__(self, command, log, **options):
        with open(log, "ab") as output:
            self._process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **options,
            )
        self.pid = self._process.pid
        self._will = Will("kill", "-KILL", f"-{self.pid}")

    def alive(self):
        return self._process.poll() is None

    def stop(self, how=signal.SIGTERM):
        try:
            self._process.send_signal(how)
            self._process.wait(60)
        finally:
            self.kill()

    def kill(self):
        # Walk the tree: PostgreSQL's and Erlang's children leave the process group.
        family = []
        if self.alive():
            self._process.send_signal(signal.SIGSTOP)  # so that it starts no more of them
            family = psutil.Process(self.pid).children(recursive=True)
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        self._process.kill()
        self._process.wait()
        self._will.revoke()
        wait_until(lambda: all(map(gone, family)), "killed processes to end")


def gone(process):
    try:
        # A zombie whose other threads are still exiting holds on to its sockets.
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True
