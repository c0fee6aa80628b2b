"""The wait graph, folded and laid out: waiters on the left, and the ends of the waits on the right."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from wedgewatch.cli.reports import text
from wedgewatch.evidence.verdict import ROLES, ProcessVerdict, Verdict

WIDTH, HEIGHT, GAP_X, GAP_Y, MARGIN = 300, 88, 72, 16, 4
MOST_COLUMNS, MOST_ROWS = 3, 6
_ARC_ROOM = 70
_LONGEST_NAME = 24


@dataclass(eq=False)
class Node:
    lines: list[ProcessVerdict]
    column: int  # from the right
    x: float = 0.0
    y: float = 0.0
    targets: list["Node"] = field(default_factory=list)

    @property
    def role(self) -> str:
        return self.lines[0].role

    @property
    def who(self) -> str:
        named = text.who(self.lines)
        if len(named) <= _LONGEST_NAME or len(self.lines) == 1:
            return named
        return f"{len(self.lines)} {'processes' if self.lines[0].rank is None else 'ranks'}"

    @property
    def activity(self) -> str:
        found = {line.activity for line in self.lines}
        for blur in _BLURS:
            if len(blurred := set(map(blur, found))) == 1:
                return blurred.pop()
        return f"{len(found)} different states"

    @property
    def site(self) -> str:
        sites = {line.site or "" for line in self.lines}
        return sites.pop() if len(sites) == 1 else f"{len(sites)} different lines"


class Edge(NamedTuple):
    path: str
    to_culprit: bool


class Graph(NamedTuple):
    nodes: list[Node]
    edges: list[Edge]
    width: float
    height: float
    presumed: bool


_BLURS: tuple[Callable[[str], str], ...] = (
    str,
    text.without_peer,
    lambda doing: re.sub(r" #\d+|(?<= group) \w+$", "", text.without_peer(doing)),
)


def fold(verdict: Verdict) -> list[Node]:
    """Every process is in one node. Culprits come first, then waiters, nearest first."""
    depths = _depths(verdict.processes)
    columns: dict[tuple[int, bool], list[ProcessVerdict]] = defaultdict(list)
    for line in verdict.processes:
        columns[min(depths.get(line.id, 0), MOST_COLUMNS - 1), line.id in depths].append(line)
    nodes = [Node(row, column) for (column, _), lines in columns.items() for row in _rows(lines)]
    node_of = {line.id: node for node in nodes for line in node.lines}
    for node in nodes:
        node.targets = list(dict.fromkeys(node_of[i] for i in text.awaited(node.lines) if i in node_of))
    return sorted(nodes, key=lambda node: (ROLES.index(node.role), node.column))


def lay_out(folded: list[Node]) -> Graph | None:
    wanted = {target for node in folded for target in node.targets}
    nodes = [node for node in folded if node.role != "bystander" or node.targets or node in wanted]
    if not nodes:
        return None
    # Stacks show that a rank waits, but not for whom.
    culprits = [node for node in nodes if node.role == "culprit"]
    presumed = bool(culprits) and not wanted
    if presumed:
        nodes = [node if node in culprits else Node(node.lines, 1, targets=culprits) for node in nodes]
    columns = [[node for node in nodes if node.column == n] for n in range(max(n.column for n in nodes) + 1)]
    height = max(map(len, columns)) * (HEIGHT + GAP_Y) - GAP_Y + 2 * MARGIN
    for number, column in enumerate(columns):
        # Beside what they wait for, so that few edges cross.
        column.sort(key=lambda node: min((t.y for t in node.targets if t.column < number), default=0.0))
        top = (height - len(column) * (HEIGHT + GAP_Y) + GAP_Y) / 2
        for row, node in enumerate(column):
            node.x = MARGIN + (len(columns) - 1 - number) * (WIDTH + GAP_X)
            node.y = top + row * (HEIGHT + GAP_Y)
    # Waits among those that are equally far from the culprit add nothing but lines.
    pairs = [(node, to) for node in nodes for to in node.targets if to.column != node.column or not to.column]
    edges = [Edge(_path(node, target), target.role == "culprit") for node, target in pairs]
    arcs = any(node.column == target.column == 0 for node, target in pairs)
    width = len(columns) * (WIDTH + GAP_X) - GAP_X + 2 * MARGIN + _ARC_ROOM * arcs
    return Graph(nodes, edges, width, height, presumed)


def _depths(lines: list[ProcessVerdict]) -> dict[str, int]:
    """How many waits away from a culprit, or else from the end of its chain, each process is."""
    sharing: dict[int, list[ProcessVerdict]] = defaultdict(list)
    for line in lines:
        sharing[id(line.waits_on)].append(line)
    waiters: dict[str, list[int]] = defaultdict(list)
    for key, them in sharing.items():
        for peer in them[0].waits_on:
            waiters[peer].append(key)
    depths: dict[str, int] = {}
    for starts in (
        [line for line in lines if line.role == "culprit"],
        [line for line in lines if not line.waits_on and (line.id in waiters or line.role == "waiter")],
        [line for line in lines if line.waits_on],
    ):
        queue = [line.id for line in starts if line.id not in depths]
        depths.update(dict.fromkeys(queue, 0))
        for reached in queue:  # grows while it is walked
            for line in (line for key in waiters.get(reached, ()) for line in sharing.pop(key, ())):
                if line.id not in depths:
                    depths[line.id] = depths[reached] + 1
                    queue.append(line.id)
    return depths


def _rows(lines: list[ProcessVerdict]) -> list[list[ProcessVerdict]]:
    """As exact as fits."""
    for blur in _BLURS:
        alike: dict[tuple[object, ...], list[ProcessVerdict]] = defaultdict(list)
        for line in lines:
            alike[line.role, blur(line.activity), line.site, line.rank is None].append(line)
        if len(alike) <= (MOST_ROWS if lines[0].role == "culprit" else MOST_ROWS - 2):
            break
    rows = sorted(alike.values(), key=lambda row: ROLES.index(row[0].role))
    if len(rows) > MOST_ROWS:
        rest = [line for row in rows[MOST_ROWS - 1 :] for line in row]
        by_role = ([line for line in rest if line.role == role] for role in ROLES)
        rows[MOST_ROWS - 1 :] = filter(None, by_role)
    return rows


def _path(node: Node, target: Node) -> str:
    x, y, to_y = node.x + WIDTH, node.y + HEIGHT / 2, target.y + HEIGHT / 2
    if target.column < node.column:
        to_y += max(-20.0, min(20.0, (y - to_y) / 6))  # keeps the arrowheads apart
        end = target.x - 2
        return f"M{x},{y} C{x + GAP_X / 2},{y} {end - GAP_X / 2},{to_y} {end},{to_y}"
    if target.column > node.column:  # back along a cycle
        start, end = node.x, target.x + WIDTH + 2
        return (
            f"M{start},{y + 32} C{start - GAP_X / 2},{y + 32} {end + GAP_X / 2},{to_y + 32} {end},{to_y + 32}"
        )
    # Arcs that go down stay inside those that go up, so the two halves of a cycle don't overlap.
    reach = x + (44 if target is node or to_y > y else 84)
    y, to_y = y + 14, to_y - 14
    return f"M{x},{y} C{reach},{y} {reach},{to_y} {x + 2},{to_y}"
