"""Lays the config's queues, topics and rules out as a picture that reads from left to right."""

from dataclasses import dataclass
from typing import NamedTuple

from bridge.config import Config
from bridge.tasks import Task
from bridge.web.console.listings import queue_name

WIDTH, HEIGHT = 188, 50
COLUMN, ROW = WIDTH + 40, HEIGHT + 12


class FlowNode(NamedTuple):
    kind: str  # queue, topic or rule
    name: str


class FlowEdge(NamedTuple):
    path: str
    is_dead: bool


@dataclass
class FlowDiagram:
    places: dict[FlowNode, tuple[int, int]]
    edges: list[FlowEdge]
    width: int
    height: int


def _arrows(config: Config) -> dict[FlowNode, dict[FlowNode, bool]]:
    """From each node: where its messages go, and whether those are its dead letters."""
    arrows: dict[FlowNode, dict[FlowNode, bool]] = {}
    readers = {rule.queue: FlowNode("rule", rule.name) for rule in config.rules.values()}

    def holder(name: str) -> FlowNode:
        return FlowNode("topic" if name in config.topics else "queue", name)

    def join(start: FlowNode, end: FlowNode, is_dead: bool = False) -> None:
        arrows.setdefault(start, {})[end] = is_dead
        arrows.setdefault(end, {})

    for rule in config.rules.values():
        node = FlowNode("rule", rule.name)
        if rule.dead_of:
            join(readers.get(rule.dead_of) or holder(queue_name(config, rule.dead_of)), node, is_dead=True)
        else:
            join(holder(config.name_of(rule.source)), node)
        if not isinstance(rule.target, Task):
            join(node, holder(config.name_of(rule.target)))
    for name, topic in config.topics.items():
        for subscription in topic.subscriptions:
            join(holder(name), holder(subscription))
    for name in (*config.topics, *config.queues):
        arrows.setdefault(holder(name), {})
    return arrows


def draw(config: Config) -> FlowDiagram:
    """A chain stays on one row and each branch starts another. A node stands to the right of all that feed it."""
    arrows = _arrows(config)
    fed = {end for ends in arrows.values() for end in ends}
    rows: dict[FlowNode, int] = {}
    finished: list[FlowNode] = []
    height = 0
    for root in sorted(arrows, key=lambda node: node in fed):
        path = [] if root in rows else [root]
        is_new = True
        while path:
            rows.setdefault(path[-1], height)
            if following := next((end for end in arrows[path[-1]] if end not in rows), None):
                path.append(following)
            else:
                height += is_new
                finished.append(path.pop())
            is_new = following is not None
    columns = dict.fromkeys(arrows, 0)
    order = {node: at for at, node in enumerate(reversed(finished))}
    for node in order:
        for end in arrows[node]:
            if order[end] > order[node]:  # the others close a cycle
                columns[end] = max(columns[end], columns[node] + 1)
    places = {node: (columns[node] * COLUMN + 4, rows[node] * ROW + 8) for node in order}
    edges = [
        FlowEdge(_path(places[node], places[end]), is_dead) for node in order for end, is_dead in arrows[node].items()
    ]
    reading_order = dict(sorted(places.items(), key=lambda item: item[1][::-1]))
    return FlowDiagram(reading_order, edges, max(columns.values(), default=0) * COLUMN + WIDTH + 8, height * ROW + 8)


def _path(start: tuple[int, int], end: tuple[int, int]) -> str:
    if end[0] <= start[0]:  # back, through the gap under the row
        x, y, middle = start[0] + WIDTH // 2, start[1] + HEIGHT, end[0] + WIDTH // 2
        return f"M{x} {y}v7H{middle}V{end[1] + HEIGHT if end[1] <= start[1] else end[1]}"
    x, y, level, bend = start[0] + WIDTH, start[1] + HEIGHT // 2, end[1] + HEIGHT // 2, end[0] - 22
    if level == y:
        return f"M{x} {y}H{end[0] - 2}"
    turn = 8 if level > y else -8
    return f"M{x} {y}H{bend - 8}q8 0 8 {turn}V{level - turn}q0 {turn} 8 {turn}H{end[0] - 2}"
