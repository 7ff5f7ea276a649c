import subprocess
import sys
import sysconfig
import zipfile
from importlib.metadata import version

import pytest

from tests.production.tools import ROOT
from tests.site import COMMAND

DRIVERS = {"stomp", "pika", "confluent_kafka", "urllib3", "lark", "jmespath", "psycopg", "starlette", "uvicorn"}


@pytest.mark.parametrize("command", ["--help", "check", "status"])
def test_a_command_imports_no_driver_that_it_does_not_use(site, command):
    brokers = "".join(f'[queues.{s}]\nurl = "{s}://127.0.0.1:1"\n' for s in ("stomp", "amqp", "kafka"))
    site.configure('[queues.A]\n[rules.r]\nfrom = "A"\ntask = "dump"\n' + brokers * (command == "check"))
    site.env["PYTHONPROFILEIMPORTTIME"] = "1"
    imported = {line.rpartition("|")[2].strip() for line in site.cli(command).stderr.splitlines()}
    assert "click" in imported
    assert not imported & (DRIVERS | ({"sqlalchemy", "pydantic"} if command == "--help" else set()))


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    sources = (path for path in (ROOT / "bridge").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    assert packed == {str(path.relative_to(ROOT)) for path in sources}

    def run(*arguments):
        # -S keeps the checkout's editable install off the path.
        env = {"PYTHONPATH": f"{tmp_path}/installed:{sysconfig.get_path('purelib')}"}
        command = [sys.executable, "-S", "-m", "bridge", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=env, text=True, stdout=subprocess.PIPE, check=True).stdout

    assert "unEntier" in run("demo")
    assert run("init").startswith("wrote bridge.toml")
    assert run("--version") == f"queue-bridge {version('queue-bridge')}\n"


def test_the_shell_completes_commands_queues_and_rules(site):
    site.configure('[queues.ORDERS]\n[queues.INBOX]\n[rules.copy]\nfrom = "INBOX"\nto = "ORDERS"')
    site.path.rename(site.folder / "other.toml")

    def complete(line):
        words = {"COMP_WORDS": f"queue-bridge {line}", "COMP_CWORD": str(len(line.split()))}
        env = site.env | words | {"_QUEUE_BRIDGE_COMPLETE": "bash_complete"}
        done = subprocess.run([COMMAND], cwd=site.folder, env=env, capture_output=True, text=True, check=True)
        assert not done.stderr
        return [line.partition(",")[2] for line in done.stdout.split()]

    assert complete("sta") == ["status"]
    assert complete("post -c other.toml O") == ["ORDERS"]
    assert complete("-c other.toml dead list --rule c") == ["copy"]
    assert complete("pause c") == []
