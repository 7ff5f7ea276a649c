"""PostgreSQL from Debian's packages if they are installed, otherwise from conda-forge."""

import os
import pwd
import shutil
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

    def __init__(self, version=None, **settings):
        """With a `version` or any of the server's `settings`, it always runs as a local process."""
        super().__init__()
        self.version, self.settings = version or os.environ.get("TEST_POSTGRES_VERSION"), settings
        self.has_container = not (self.version or settings)

    @classmethod
    def install(cls):
        if debian := [initdb.parents[1] for initdb in Path("/usr/lib/postgresql").glob("*/bin/initdb")]:
            return max(debian, key=lambda home: float(home.name))
        return conda("postgresql", CONDA_VERSION)

    @property
    def url(self):
        return self._url("postgres")

    def database(self, encoding="UTF8"):
        """Create an empty database and return its URL."""
        name = f"test_{uuid.uuid4().hex[:12]}"
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING '{encoding}' LOCALE 'C'")
        return self._url(name)

    def close(self):
        try:
            if self.pid:
                self._daemon.stop(signal.SIGQUIT)  # as quick as SIGKILL, but frees the shared memory
        finally:
            super().close()

    def _url(self, database):
        return f"postgresql://{self.user}:{self.password}@{self.host}:{self.port}/{database}"

    def tool(self, name, *arguments, **options):
        """Runs one of the server's own programs."""
        return run(self.home / "bin" / name, *arguments, cwd=self.folder, **_account(), **options)

    def _prepare(self):
        if self.version:
            self.home = conda("postgresql", self.version)
        account = _account()
        (self.folder / "password").write_text(self.password)
        if account:
            for path in self.folder, self.folder / "password":
                os.chown(path, account["user"], account["group"])
        options = ["--auth=scram-sha-256", "--pwfile=password", "--encoding=UTF8", "--locale=C", "--no-sync"]
        try:
            self.tool("initdb", "-D", "data", "-U", self.user, *options)
        except PermissionError:
            raise Missing(
                f"the user nobody cannot run {self.home}: install Debian's postgresql or move XDG_CACHE_HOME"
            ) from None

    def _launch(self):
        options = ["-h", self.host, "-p", self.port, "-k", "", "-c", "max_connections=300"]
        options += [f"--{name}={value}" for name, value in self.settings.items()]
        return self._spawn(self.home / "bin/postgres", "-D", "data", *options, **_account())

    def _ready(self):
        try:
            psycopg.connect(self.url, connect_timeout=5).close()
        except psycopg.OperationalError:
            return False
        return True


class Standby(Postgres):
    """An asynchronous standby of a local server."""

    def __init__(self, primary):
        super().__init__(**primary.settings)
        self.primary, self.has_container = primary, False

    def _prepare(self):
        self.home = self.primary.home
        if account := _account():
            os.chown(self.folder, account["user"], account["group"])
        self.tool("pg_basebackup", "-d", self.primary.url, "-D", "data", "-R", "--checkpoint=fast", "--no-sync")


class PgBouncer(Broker):
    """In transaction mode, with so few server connections that its clients must share them."""

    name = "pgbouncer"
    has_container = False
    stop_signal = signal.SIGQUIT

    def __init__(self, server, pool_size=2):
        super().__init__()
        self.server, self.pool_size = server, pool_size

    @classmethod
    def install(cls):
        if program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin"):
            return program
        raise Missing("pgbouncer is not installed")

    def via(self, url):
        return url.replace(f":{self.server.port}/", f":{self.port}/")

    def _prepare(self):
        self.folder.chmod(0o755)
        (self.folder / "users").write_text(f'"{self.user}" "{self.password}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={self.host} port={self.server.port}\n"
            f"[pgbouncer]\nlisten_addr = {self.host}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = plain\nauth_file = users\npool_mode = transaction\nserver_round_robin = 1\n"
            f"default_pool_size = {self.pool_size}\n"
        )

    def _launch(self):
        return self._spawn(self.home, "pgbouncer.ini", **_account())

    def _ready(self):
        return True
