"""Each row's latest result: kept as JSON, judged, and shown as a table."""

import json
import re
import statistics
from collections import Counter
from pathlib import Path

from rich.console import Console
from rich.table import Table

PATH = Path(__file__).with_name("results.json")
VERDICTS = {True: "met", False: "MISSED", None: "not measured"}

console = Console(highlight=False, markup=False, width=None if Console().is_terminal else 120)


def read():
    return json.loads(PATH.read_text()) if PATH.exists() else {}


def keep(name, result):
    PATH.write_text(json.dumps(read() | {name: result}, indent=1) + "\n")


def summarise(row, samples):
    figures = {}
    for label in dict.fromkeys(sample.label for sample in samples):
        own = [sample for sample in samples if sample.label == label]
        values = [sample.value for sample in own if sample.value is not None]
        cpu = [sample.cpu for sample in own if sample.cpu]
        figures[label] = {
            "median": statistics.median(values) if values else None,
            "unit": own[0].unit,
            "rounds": values,
            "cpu": statistics.median(cpu) if cpu else None,
        }
    medians = {label: figure["median"] for label, figure in figures.items() if figure["rounds"]}
    targets = [dict(zip(("wanted", "measured", "met"), judge(medians), strict=True)) for judge in row.targets]
    return {"title": row.title, "figures": figures, "targets": targets}


def digits(value):
    """Three that matter."""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def cells(figure):
    """Median, spread and CPU."""
    if not (rounds := figure["rounds"]):
        return figure["unit"], "", ""
    spread = f"{digits(min(rounds))} to {digits(max(rounds))}" if len(rounds) > 1 else ""
    return f"{digits(figure['median'])} {figure['unit']}", spread, digits(figure["cpu"]) if figure["cpu"] else ""


def show(result):
    table = Table("", box=None, padding=(0, 2))
    for heading in "median", "spread", "CPU µs/msg":
        table.add_column(heading, justify="right")
    for label, figure in result["figures"].items():
        table.add_row(label, *cells(figure))
    console.print(table)
    for target in result["targets"]:
        show_target(target)
    console.print(f"  ({result['seconds']:.0f} s)\n", style="dim")


def show_target(target, prefix=""):
    measured = f": {target['measured']}" if target["measured"] else ""
    style = {True: "green", False: "red", None: "dim"}[target["met"]]
    console.print(f"  {VERDICTS[target['met']]:6}  {prefix}{target['wanted']}{measured}", style=style, soft_wrap=True)


def show_profile(stacks):
    own, within = Counter(), Counter()
    for stack, samples in stacks.items():
        frames = [re.sub(r":\d+\)", ")", frame) for frame in stack.split(";") if not frame.startswith("process ")]
        own.update(dict.fromkeys(frames[-1:], samples))
        within.update(dict.fromkeys(frames, samples))
    for heading, counted in ("in the function itself", own), ("with what it calls", within):
        console.print(f"  Share of {stacks.total()} samples, {heading}", style="bold")
        for frame, samples in counted.most_common(25):
            console.print(f"  {samples / stacks.total():6.1%}  {frame}")
        console.print()
