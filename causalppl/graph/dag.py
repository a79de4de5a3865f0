"""Directed acyclic graphs as adjacency maps, with reachability and d-separation."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Mapping, Sequence
from copy import copy
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import TypeVar

from causalppl.errors import CausalError

Edge = tuple[str, str]
Vertex = TypeVar("Vertex", bound=Hashable)


class Cycle(CausalError):
    """Its `members` each cause the next."""

    def __init__(self, message: str, members: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.members = members


def reach(
    starts: Iterable[Vertex], neighbours: Callable[[Vertex], Iterable[Vertex]], avoid: Container[Vertex] = ()
) -> set[Vertex]:
    """The starts and all that they lead to without entering `avoid`."""
    seen = set(starts)
    pending = list(seen)
    while pending:
        for other in neighbours(pending.pop()):
            if other not in seen and other not in avoid:
                seen.add(other)
                pending.append(other)
    return seen


def shortest_path(
    starts: Iterable[Vertex], neighbours: Callable[[Vertex], Iterable[Vertex]], is_end: Callable[[Vertex], bool]
) -> list[Vertex] | None:
    """A shortest path from any start to any end, or None."""
    previous: dict[Vertex, Vertex | None] = dict.fromkeys(starts)
    queue = deque(previous)
    while queue:
        if is_end(vertex := queue.popleft()):
            path = [vertex]
            while (before := previous[path[-1]]) is not None:
                path.append(before)
            return path[::-1]
        for other in neighbours(vertex):
            if other not in previous:
                previous[other] = vertex
                queue.append(other)
    return None


def unused(name: str, taken: Container[str]) -> str:
    """The name, lengthened until it is not taken."""
    while name in taken:
        name += "_"
    return name


def causal_order(parents: Mapping[str, Iterable[str]], subject: str) -> list[str]:
    """The nodes with causes first, in the given order where that is one already."""
    rank = {node: i for i, node in enumerate(parents)}
    if all(rank[parent] < i for node, i in rank.items() for parent in parents[node]):
        return list(parents)
    try:
        return list(TopologicalSorter(parents).static_order())
    except CycleError as error:
        cycle = " -> ".join(members := error.args[1])
        raise Cycle(f"{subject} has a cycle: {cycle}. No variable can be its own cause.", members) from None


def _ends(edges: Iterable[Edge], side: int) -> set[str]:
    return {edge[side] for edge in edges}


class Dag:
    """Parents and children of each node, in a fixed order so that every search repeats."""

    def __init__(self, nodes: Iterable[str], edges: Iterable[Edge]) -> None:
        self.parents: dict[str, list[str]] = {node: [] for node in nodes}
        self.children: dict[str, list[str]] = {node: [] for node in self.parents}
        self.edges = tuple(edges)
        for parent, child in self.edges:
            self.parents[child].append(parent)
            self.children[parent].append(child)
        #: Each node's place in an order with causes first.
        self.rank = {node: i for i, node in enumerate(causal_order(self.parents, "The graph"))}

    def without(self, edges: Collection[Edge]) -> Dag:
        """A copy without some edges. It shares the lists that do not change."""
        cut = copy(self)
        cut.edges = tuple(edge for edge in self.edges if edge not in edges)
        cut.parents = self.parents | {b: [a for a in self.parents[b] if (a, b) not in edges] for b in _ends(edges, 1)}
        cut.children = self.children | {
            a: [b for b in self.children[a] if (a, b) not in edges] for a in _ends(edges, 0)
        }
        return cut

    def cut(self, nodes: Iterable[str]) -> Dag:
        """The graph in which the nodes are set from outside."""
        return self.without({(parent, node) for node in nodes for parent in self.parents[node]})

    def ordered(self, nodes: Iterable[str]) -> list[str]:
        return sorted(nodes, key=self.rank.__getitem__)

    def ancestors(self, nodes: Iterable[str], avoid: Collection[str] = ()) -> set[str]:
        """The nodes and their ancestors."""
        return reach(nodes, self.parents.__getitem__, avoid)

    def descendants(self, nodes: Iterable[str], avoid: Collection[str] = ()) -> set[str]:
        """The nodes and their descendants."""
        return reach(nodes, self.children.__getitem__, avoid)

    def open_path(self, a: Collection[str], b: Collection[str], given: Collection[str]) -> list[str] | None:
        """A shortest path from `a` to `b` that `given` leaves open, or None if they are d-separated."""
        opens_collider = self.ancestors(given)

        def steps(state: tuple[str, bool]) -> list[tuple[str, bool]]:
            """A state is a node and whether the path came into it along an arrow."""
            node, along_arrow = state
            onward = [] if node in given else [(child, True) for child in self.children[node]]
            if node in opens_collider if along_arrow else node not in given:
                onward += [(parent, False) for parent in self.parents[node]]
            return [step for step in onward if step[0] not in a]

        path = shortest_path([(node, False) for node in sorted(a)], steps, lambda state: state[0] in b)
        return None if path is None else [node for node, _ in path]

    def spread(self, starts: Iterable[str], within: Container[str], stop: Container[str]) -> tuple[set[str], set[str]]:
        """Search the moral graph of the ancestral set `within`. Gives what was reached, and where it had to stop.

        Each family is entered once, so that k parents cost k steps and not k squared.
        """
        side, border, families = set(starts), set(), set()
        pending, parents, children = list(side), self.parents, self.children
        while pending:
            node = pending.pop()
            for head in (node, *children[node]):
                if head in within and head not in families:
                    families.add(head)
                    for member in (head, *parents[head]):
                        if member in side:
                            continue
                        if member in stop:
                            border.add(member)
                        else:
                            side.add(member)
                            pending.append(member)
        return side, border

    def blanket(self, nodes: Collection[str], among: Collection[str]) -> set[str]:
        """The least part of `among` that d-separates the nodes from the rest of it."""
        return self.spread(nodes, self.ancestors([*nodes, *among]), among)[1]

    def separated(self, a: Collection[str], b: Collection[str], given: Collection[str]) -> bool:
        return self.spread(a, self.ancestors([*a, *b, *given]), given)[0].isdisjoint(b)

    def connected(self, a: Collection[str], given: Collection[str]) -> set[str]:
        """The nodes outside `given` that have an open path to `a`."""
        side, _ = self.spread(a, self.ancestors([*a, *given]), given)
        return self.descendants(side, avoid=given)

    def spell(self, path: Sequence[str]) -> str:
        """A path with its arrows, as in `x <- z -> y`."""
        return path[0] + "".join(f" {'->' if a in self.parents[b] else '<-'} {b}" for a, b in pairwise(path))
