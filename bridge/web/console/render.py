"""Templates. Every value is escaped, and its control characters are spelt out."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup, escape

from bridge.common.display import plural, read_time, span
from bridge.common.values import printable


def link(path: str, /, **terms: Any) -> str:
    """Builds a relative address, as all in the console are, so that it works under any prefix of a proxy."""
    query = urlencode({name: value for name, value in terms.items() if value is not None}, True, errors="replace")
    return f"{path}?{query}" if query else path


def visible(text: str) -> str:
    """Spells out control characters, except line breaks and tabs."""
    if text.isprintable():
        return text
    lines = text.replace("\r\n", "\n").split("\n")
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in lines)


def cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def _shown(value: Any) -> Any:
    return "" if value is None else visible(value) if type(value) is str else value


def _when(time: str | datetime | None) -> Markup:
    """Shows a time in UTC, which the page's script turns into local time. An invalid one is shown as it is."""
    if not (moment := read_time(time)):
        return escape(visible(str(time or "")))
    return Markup('<time datetime="{0:%Y-%m-%dT%H:%M:%SZ}">{0:%Y-%m-%d %H:%M:%S} UTC</time>').format(moment)


def _age(time: str | datetime | None) -> str:
    if not (moment := read_time(time)):
        return "an unknown time" if time else ""
    return span(abs((datetime.now(UTC) - moment).total_seconds()))


def _due(time: str | None) -> str:
    if not (moment := read_time(time)):
        return time or "now"
    return f"in {_age(moment)}" if moment > datetime.now(UTC) else "now"


def _size(size: int) -> str:
    if size < 1000:
        return plural(size, "byte")
    return f"{size / 1000:.1f} kB" if size < 10**6 else f"{size / 10**6:.1f} MB"


def _rate(rate: float) -> str:
    return f"{rate:,.0f}/s" if rate >= 10 or not rate else f"{rate:.1f}/s" if rate >= 0.1 else f"{rate * 60:.0f}/min"


templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    finalize=_shown,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.globals["link"] = link
templates.filters |= {"when": _when, "age": _age, "span": span, "size": _size, "rate": _rate, "cut": cut}
templates.filters |= {"due": _due, "plural": plural, "number": "{:,}".format}
