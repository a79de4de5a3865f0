"""Graphs near a found one, in which latent variables share more of their children.

Loadings that are nearly proportional by chance pass a rank test. The search then splits the children of shared causes,
or gives some of them a latent of their own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, product
from math import lgamma

from causalppl.discovery.structure import Structure
from causalppl.errors import CausalError
from causalppl.graph.dag import Edge

_MOST_CAUSES = 3


def is_intricate(found: Structure) -> bool:
    """Whether a member of a cluster has another cause as well."""
    causes = Counter(b for _, b in found.directed)
    return any(causes[name] > 1 for members in found.clusters.values() for name in members)


def choices(found: Structure) -> float:
    """The log of the number of ways to sort the measured variables into groups like those with the same causes."""
    causes: dict[str, set[str]] = {name: set() for name in found.nodes}
    for a, b in found.directed:
        causes[b].add(a)
    measured = causes.keys() - found.clusters.keys()
    groups = Counter(name if causes[name].isdisjoint(found.clusters) else frozenset(causes[name]) for name in measured)
    return lgamma(groups.total() + 1) - sum(lgamma(size + 1) for size in groups.values())


def revisions(found: Structure) -> Iterator[Structure]:
    """Each latent left out, with its neighbours or one child in its place, and each pair with a common child joined."""
    options = []
    for name, members in found.clusters.items():
        others = _near(found, name) - members
        heirs = sorted(members - found.latent) if len(members) > 2 else []  # Of two, either would fit just as well.
        for causes in (others, *(others | {heir} for heir in heirs)):
            if 0 < len(causes) <= _MOST_CAUSES:
                options.append(_rebuilt(found, causes, members - causes, gone=name))
    for (a, first), (b, second) in combinations(found.clusters.items(), 2):
        if first & second and first != second:
            options.append(_rebuilt(found, {a, b}, (first | second) - {a, b}))
    for option in options:
        with suppress(CausalError):  # The new arrows may close a cycle.
            option.to_graph(arbitrary=True)
            yield option


def _near(found: Structure, name: str) -> set[str]:
    return {other for pair in found.directed | found.undirected if name in pair for other in pair} - {name}


def _rebuilt(found: Structure, causes: Set[str], effects: Set[str], gone: str | None = None) -> Structure:
    """With linked `causes` that each cause all the `effects`."""
    new = set(product(causes, effects))

    def kept(pairs: Iterable[Edge]) -> set[Edge]:
        return {(a, b) for a, b in pairs if gone not in (a, b) and new.isdisjoint([(a, b), (b, a)])}

    links = {pair for pair in combinations(sorted(causes), 2) if found.ends(*pair) is None}
    clusters = {name: members | (effects if name in causes else set()) for name, members in found.clusters.items()}
    directed = frozenset(kept(found.directed) | new)
    return replace(
        found,
        nodes=tuple(name for name in found.nodes if name != gone),
        directed=directed,
        undirected=frozenset(kept(found.undirected) | links),
        clusters={
            a: frozenset(b for b in members if (a, b) in directed) for a, members in clusters.items() if a != gone
        },
    )
