"""An order for a query's nodes in which few values are needed at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from causalppl.program.network import Node

_MOST_NUMBERS = 2**25


class Schedule:
    """The worlds advance side by side, so a variable's copies use their noise one after the other.

    `nodes` come inputs first, and the values of those in `kept` stay to the end.
    """

    def __init__(self, nodes: Sequence[Node], kept: Collection[Node], rank: Mapping[str, int]) -> None:
        self.nodes = _side_by_side(nodes, rank)
        first: dict[str, Node] = {}
        last_reader: dict[Node, Node] = {}
        for node in self.nodes:
            original = first.setdefault(node.noise, node)  # A copy is compared with it, and so are their inputs.
            last_reader.update(dict.fromkeys([node, *node.inputs.values(), original, *original.inputs.values()], node))
        #: For each node, those whose values nothing reads after it.
        self.spent: defaultdict[Node, list[Node]] = defaultdict(list)
        for node, reader in last_reader.items():
            if node not in kept:
                self.spent[reader].append(node)
        held = sum(map(_room, kept))
        #: The most numbers that one unit holds at any time.
        self.width = held
        for node in self.nodes:
            held += 0 if node in kept else _room(node)
            self.width = max(self.width, held)
            held -= sum(map(_room, self.spent[node]))


def capacity(nodes: Sequence[Node], schedule: Schedule | None) -> int:
    """How many units fit in memory. Without a schedule, each node's value and noise stay. Its workings never do."""
    kept = schedule.width if schedule else sum(map(_room, nodes))
    cost = kept + max((node.variable.cost for node in nodes if node.variable), default=0)
    return max(1, _MOST_NUMBERS // max(1, cost))


def _room(node: Node) -> int:
    """How many numbers one unit has in the node's value and noise."""
    return 2 * node.variable.example.numel() if node.variable else 4


def _side_by_side(nodes: Sequence[Node], rank: Mapping[str, int]) -> list[Node]:
    """By the story's order, but after a node's inputs and after its earlier copies, which may settle its noise."""
    turns: dict[Node, int] = {}
    latest: dict[str, int] = {}
    for node in nodes:
        own = latest.get(node.noise, rank[node.name] if node.variable else 0)
        turns[node] = latest[node.noise] = max([own, *map(turns.__getitem__, node.inputs.values())])
    return sorted(nodes, key=turns.__getitem__)
