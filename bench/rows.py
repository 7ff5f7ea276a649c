"""Rows, their figures and their targets. Every module of this package is imported, and may register rows:

@row("post", "Posting one at a time", needs="postgres", targets=[at_least(US, 500)])
def post(lab):
    for _ in lab.rounds():
        site = lab.site("[queues.IN]")
        yield Figure(US, ..., "msg/s")

Figures with the same label are the rounds of one measurement.
"""

from collections.abc import Callable
from dataclasses import dataclass

US = "queue-bridge"
CEILING = "ceiling"
NEAR_CEILING = 0.85

ROWS = {}


@dataclass
class Figure:
    label: str
    value: float | None  # None: not measured, and `unit` says why
    unit: str
    cpu: float | None = None  # microseconds of the contender's own processes for each message


@dataclass
class Row:
    name: str
    title: str
    needs: list[str]
    targets: list[Callable]
    measure: Callable


def row(name, title, needs="", targets=()):
    """`needs` names brokers: postgres, activemq, rabbitmq, kafka."""

    def register(measure):
        ROWS[name] = Row(name, title, needs.split(), list(targets), measure)
        return measure

    return register


# A target takes the medians by label and returns (what is wanted, what was measured, whether that will do).
# The last two are None if a figure is missing.


def _bound(label, limit, of, word, holds):
    def judge(medians):
        wanted = f"{label}: {word} {limit:,g}" + (f" × {of}" if of else "")
        if label not in medians or (of and of not in medians):
            return wanted, None, None
        value = medians[label] / medians[of] if of else medians[label]
        return wanted, f"{value:.2f} ×" if of else f"{value:.3g}", holds(value)

    return judge


def at_least(label, limit, of=None):
    return _bound(label, limit, of, "at least", lambda value: value >= limit)


def at_most(label, limit, of=None):
    return _bound(label, limit, of, "at most", lambda value: value <= limit)


def beats(factor, *peers):
    """`factor` times the fastest of the peers or, where that lies above the ceiling, most of the ceiling."""

    def judge(medians):
        if not all(peer in medians for peer in peers):
            return f"{US}: at least {factor:g} × {' and '.join(peers)}", None, None
        peer = max(peers, key=medians.get)
        wanted, measured, met = at_least(US, factor, peer)(medians)
        if factor > 1 and factor * medians[peer] > medians.get(CEILING, float("inf")):
            _, share, met = at_least(US, NEAR_CEILING, CEILING)(medians)
            return f"{wanted}, which is above the ceiling, so {NEAR_CEILING} × that", f"{measured}; {share}", met
        return wanted, measured, met

    return judge
