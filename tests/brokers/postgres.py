"""PostgreSQL from Debian's packages if they are installed, otherwise from conda-forge."""

import os
import pwd
import signal
import uuid
from pathlib import Path

import psycopg

from .base import Broker
from .fetch import Missing, conda
from .process import run

CONDA_VERSION = "18.6"


def _account():
    """Popen options that drop root, which PostgreSQL refuses to run as."""
    if os.geteuid():
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class Postgres(Broker):
    name = "postgres"
    stop_signal = signal.SIGINT  # SIGTERM would wait for every client to leave

    @classmethod
    def install(cls):
        if debian := [initdb.parents[1] for initdb in Path("/usr/lib/postgresql").glob("*/bin/initdb")]:
            return max(debian, key=lambda home: float(home.name))
        return conda("postgresql", CONDA_VERSION)

    @property
    def url(self):
        return self._url("postgres")

    def database(self):
        """Create an empty database and return its URL."""
        name = f"test_{uuid.uuid4().hex[:12]}"
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE template0")
        return self._url(name)

    def close(self):
        try:
            if self.pid:
                self._daemon.stop(signal.SIGQUIT)  # as quick as SIGKILL, but frees the shared memory
        finally:
            super().close()

    def _url(self, database):
        return f"postgresql://{self.user}:{self.password}@{self.host}:{self.port}/{database}"

    def _prepare(self):
        account = _account()
        (self.folder / "password").write_text(self.password)
        if account:
            for path in self.folder, self.folder / "password":
                os.chown(path, account["user"], account["group"])
        options = ["--auth=scram-sha-256", "--pwfile=password", "--encoding=UTF8", "--locale=C", "--no-sync"]
        try:
            run(self.home / "bin/initdb", "-D", "data", "-U", self.user, *options, cwd=self.folder, **account)
        except PermissionError:
            raise Missing(
                f"the user nobody cannot run {self.home}: install Debian's postgresql or move XDG_CACHE_HOME"
            ) from None

    def _launch(self):
        options = ["-h", self.host, "-p", self.port, "-k", "", "-c", "max_connections=300"]
        return self._spawn(self.home / "bin/postgres", "-D", "data", *options, **_account())

    def _ready(self):
        try:
            psycopg.connect(self.url, connect_timeout=5).close()
        except psycopg.OperationalError:
            return False
        return True
