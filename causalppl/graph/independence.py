"""The conditional independencies among the measured variables."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Set
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from causalppl.graph.answers import Listing, conditioned, name_set
from causalppl.graph.dag import Dag
from causalppl.graph.marks import Marks
from causalppl.graph.separators import Separation


class Independence(NamedTuple):
    """`a` and `b` are independent given `given`."""

    a: str
    b: str
    given: frozenset[str]

    def __repr__(self) -> str:
        return conditioned(f"{self.a} ⊥ {self.b}", self.given)


class _Independencies(Listing[Independence]):
    def _key(self, item: Any) -> Hashable:
        a, b, given = item
        return frozenset([a, b]), name_set(given)


def independencies(dag: Dag, marks: Marks, every: bool) -> Listing[Independence]:
    """For each pair that can be separated, the minimal separator nearest to the later one, or every minimal one."""
    reason = "no two measured variables can be separated by measured ones."
    return _Independencies(partial(_search, dag, marks, every), reason)


def _search(dag: Dag, marks: Marks, every: bool) -> Iterator[Independence]:
    measured = dag.parents.keys() - marks.latent - marks.selected
    order = dag.ordered(measured)
    for at, b in enumerate(order):
        known = {} if every else _nearest(dag, b, measured, marks.selected)
        for a in order[:at]:
            found: Iterable[Set[str] | None]
            if a in known:
                found = [known[a]]
            else:
                separation = Separation(dag, {b}, {a}, measured, marks.selected)
                found = separation.minimal() if every else [separation.nearest()]
            yield from (Independence(a, b, frozenset(given)) for given in found if given is not None)


def _nearest(dag: Dag, b: str, measured: Set[str], held: Set[str]) -> dict[str, frozenset[str] | None]:
    """In one pass, each earlier variable's separator that is nearest to `b`, or None if it has none.

    That is the part of the fence around `b` that it reaches. A variable that is no ancestor reaches what its parents
    do. One that descends from a latent inside the fence moves the fence, and is left out.
    """
    ancestral = dag.ancestors([b, *held])
    inside, fence = dag.spread([b], ancestral, measured | held)
    stop, reached = fence | held, {name: frozenset({name} - held) for name in fence | held}
    for node in islice(dag.rank, dag.rank[b]):
        if node in reached or node in inside:
            continue
        if node in ancestral:
            side, border = dag.spread([node], ancestral, stop)
            reached |= dict.fromkeys(side, frozenset(border - held))
        elif all(parent in reached for parent in dag.parents[node]):
            reached[node] = frozenset().union(*(reached[parent] for parent in dag.parents[node]))
    return reached | dict.fromkeys(fence)
