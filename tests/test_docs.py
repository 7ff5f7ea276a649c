"""The manual's examples work, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from bridge import ConfigError
from bridge.config import load
from tests.clients import RowClient

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


CONFIGS = {
    f"{page.stem}-{number}": text
    for page in PAGES
    if page.stem != "extending"  # its examples need its package, and tests/across runs them
    for number, text in enumerate(blocks(page, "toml"))
}


@pytest.mark.parametrize("example", CONFIGS)
def test_a_config_in_the_manual_loads(example, tmp_path):
    """A fragment may leave out tables that it names, but whatever it says must be right."""
    (tmp_path / "bridge.toml").write_text(CONFIGS[example])
    (tmp_path / "queues.txt").write_text("A\nB\n")
    try:
        load(tmp_path / "bridge.toml")
    except ConfigError as error:
        left_out = (
            r"no queue is named|no .connections|from: is required|needs either to or task|no rule or queue is named"
        )
        assert [fault for fault in error.faults if not re.search(left_out, fault)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], anchor


def test_the_readmes_first_steps(site):
    lines = [
        line for block in blocks("README.md", "sh") for line in block.splitlines() if line.startswith("queue-bridge")
    ]
    output = "".join(site.cli(*shlex.split(line, comments=True)[1:]).stdout for line in lines)
    assert "unEntier=1999" in output and "DELIVERED" in output


def test_the_python_example(site):
    site.cli("init")
    [code] = blocks("docs/commands.md", "python")
    printed = subprocess.run([sys.executable, "-c", code], cwd=site.folder, check=True, capture_output=True, text=True)
    assert "'unEntier': 1999" in printed.stdout and site.row("INBOX", "queue")["backlog"] == 1002


def test_the_sql_example(each_site, store_url):
    each_site.configure("[queues.DBQUEUE]")
    each_site.cli("schema", "upgrade")
    for_postgres, for_sqlite = blocks("docs/database.md", "sql")
    with RowClient(store_url).connect() as connection:
        connection.execute(for_sqlite if store_url.startswith("sqlite") else for_postgres)
    assert [(message.body, message.parameters) for message in each_site.peek("DBQUEUE")] == [
        (rb'{"path":"C:\\new"}', {"unEntier": 1999})
    ]


def test_the_files_that_the_architecture_page_names_exist():
    named = re.findall(r"`([\w/]+(?:/|\.py|\.html))`", (ROOT / "docs/architecture.md").read_text())
    missing = {name for name in named if not ((ROOT / name).exists() or (ROOT / "bridge" / name).exists())}
    assert len(named) > 50 and missing == {"transports/NAME.py"}
