"""Writes the kept figures into docs/benchmarks.md, between its markers, and draws its chart."""

import os
import platform
import re
from html import escape
from pathlib import Path

import psutil

from bench import contenders, results
from bench.results import VERDICTS, cells, digits
from bench.rows import CEILING, ROWS, US
from tests.brokers import Missing, Postgres, activemq, jvm, kafka, rabbitmq
from tests.brokers.process import run

DOCS = Path(__file__).parents[1] / "docs"
# Mid tones on a clear ground, so that the chart reads on a light page and on a dark one.
OURS, GREY, TEXT = "#2f81f7", "#8b949e", "#768390"


def hardware():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return (
        f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory, {platform.system()}, "
        f"Python {platform.python_version()}"
    )


def versions():
    found = [f"ActiveMQ Classic {activemq.VERSION}", f"RabbitMQ {rabbitmq.VERSION}", f"Kafka {kafka.VERSION}"]
    try:
        found.append("PostgreSQL " + re.search(r"[\d.]+", run(Postgres.install() / "bin/postgres", "--version"))[0])
        found.append("Java " + run(jvm.java(), "--version").split()[1])
    except Missing:
        pass
    return ", ".join([*found, f"Camel {contenders.CAMEL}", *(name.replace("==", " ") for name in contenders.PACKAGES)])


def tables(kept):
    lines = ["| Work | | Median | Spread | CPU, µs a message |", "|---|---|--:|--:|--:|"]
    for name, result in kept.items():
        for at, (label, figure) in enumerate(result["figures"].items()):
            work = "" if at else f"**{result['title']}** (`{name}`)"
            lines.append(f"| {work} | {label} | {' | '.join(cells(figure))} |")
    lines += ["", "| Row | Target | Measured | |", "|---|---|--:|---|"]
    for name, result in kept.items():
        for target in result["targets"]:
            verdict = VERDICTS[target["met"]].replace("MISSED", "**missed**")
            lines.append(f"| `{name}` | {target['wanted']} | {target['measured'] or ''} | {verdict} |")
    return "\n".join(lines)


def chart(compared):
    """Two panels abreast, each on its own scale. The ceiling is an outline."""
    parts, top, results = [], 0, list(compared.values())
    for pair in (results[at : at + 2] for at in range(0, len(results), 2)):
        bottom = top
        for left, result in zip((0, 420), pair, strict=False):
            rates = {label: figure["median"] for label, figure in result["figures"].items() if figure["rounds"]}
            parts.append(f'<text x="{left}" y="{top + 16}" font-weight="bold">{escape(result["title"])}</text>')
            y = top + 26
            for label in sorted(rates, key=lambda label: (label != US, label == CEILING, -rates[label])):
                width = 210 * rates[label] / max(rates.values())
                paint = (
                    f'fill="none" stroke="{GREY}"' if label == CEILING else f'fill="{OURS if label == US else GREY}"'
                )
                parts.append(f'<text x="{left + 127}" y="{y + 11}" text-anchor="end">{escape(label)}</text>')
                parts.append(f'<rect x="{left + 135}" y="{y}" width="{width:.1f}" height="13" rx="2" {paint}/>')
                parts.append(f'<text x="{left + 141 + width:.1f}" y="{y + 11}">{digits(rates[label])}</text>')
                y += 19
            bottom = max(bottom, y + 12)
        top = bottom
    parts.append(f'<text y="{top + 12}">Messages a second; longer is better. Each panel has its own scale.</text>')
    size = f'width="830" height="{top + 20}" viewBox="0 0 830 {top + 20}"'
    style = f'font-family="system-ui, sans-serif" font-size="12.5" fill="{TEXT}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *parts, "</svg>\n"])


def publish():
    everything = results.read()
    kept = {name: everything[name] for name in ROWS if everything.get(name) and everything[name]["full"]}
    compared = {
        name: result for name, result in kept.items() if result["figures"].get(CEILING, {}).get("unit") == "msg/s"
    }
    if lacking := [name for name in ROWS if name not in kept]:
        return f"nothing published: these rows have no full run, of three rounds with the peers: {' '.join(lacking)}"
    sections = {
        "compared": f"![Messages a second, by program](benchmarks.svg)\n\n{tables(compared)}",
        "others": tables({name: result for name, result in kept.items() if name not in compared}),
        "hardware": f"{'; '.join(sorted({result['hardware'] for result in kept.values()}))}.\n\n{versions()}.",
    }
    page = (DOCS / "benchmarks.md").read_text()
    for name, text in sections.items():
        before, opening, rest = page.partition(f"<!-- {name} -->\n")
        page = f"{before}{opening}{text}\n{rest[rest.index(f'<!-- /{name} -->') :]}"
    (DOCS / "benchmarks.md").write_text(page)
    (DOCS / "benchmarks.svg").write_text(chart(compared))
    return 0
