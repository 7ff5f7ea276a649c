"""The transport in docs/extending.md, as another package would bring it."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/extending.md"
PROJECT, CODE, CONFIG, TESTS, _ = re.findall(r"^```\w+\n(.*?)^```", PAGE.read_text(), re.M | re.S)


def install(site):
    """What an installer would make of the example, in a folder apart from the config's."""
    project = tomllib.loads(PROJECT)["project"]
    ((group, points),) = project["entry-points"].items()
    packages = site.folder / "packages"
    (record := packages / "bridge_spool-1.0.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{a} = {b}\n" for a, b in points.items()))
    (packages / "bridge_spool.py").write_text(CODE)
    site.env["PYTHONPATH"] = str(packages)


def test_the_documented_transport_passes_the_suite_in_its_own_package(site):
    install(site)
    site.write("test_spool.py", TESTS)
    command = [sys.executable, "-m", "pytest", "-rs", "--basetemp", site.folder / "temp", "test_spool.py"]
    env = {name: value for name, value in site.env.items() if not name.startswith("PYTEST")}
    done = subprocess.run(command, cwd=site.folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "10 passed, 8 skipped" in done.stdout, done.stdout + done.stderr
    reasons = {line.split()[-1].strip("`") for line in done.stdout.splitlines() if line.startswith("SKIPPED")}
    assert reasons == {"groups", "wake", "backlog", "exclusive", "Drainable", "Releasing", "Renewing", "blocked"}


def test_the_documented_transport_works_through_its_entry_point(site):
    spool = site.folder / "spool"
    site.configure(CONFIG.replace("/var/spool/bridge", str(spool)))
    assert "unknown scheme 'spool'" in site.cli("check", status=2).stderr
    install(site)

    assert re.fullmatch(r"error: queues\.DROPBOX: .*No such file.*\n", site.cli("check", "--connect", status=1).stderr)
    spool.mkdir()
    site.cli("post", "DROPBOX", "--body", "hello", "-p", "n:=1")
    (spool / "DROPBOX/broken.msg").write_text("{")
    site.drain(status=3)
    ((copy,), (dead,)) = site.json("peek", "ORDERS"), site.json("dead", "list")
    assert (copy["body"], copy["parameters"], copy["origin"]["queue"]) == ("hello", {"n": 1}, "DROPBOX")
    assert dead["body"] == "{" and "broken.msg is no message" in dead["failure"]["error"]
    assert not list((spool / "DROPBOX").iterdir())
