"""The one result of every search."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from causalppl.colours import YELLOW
from causalppl.discovery.orientation import Draft
from causalppl.errors import CausalError
from causalppl.graph import CausalGraph
from causalppl.graph.arguments import as_pairs
from causalppl.graph.dag import Dag, Edge, reach
from causalppl.graph.drawing import Picture
from causalppl.graph.marks import Marks, confounders
from causalppl.table import Column

if TYPE_CHECKING:
    import graphviz

_SHAPES = {"-": "none", ">": "normal", "o": "odot"}


class Undetermined(CausalError):
    """Some directions are open. The advice is apart from the reason, since the command has other words for it."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(f"{reason} {advice}".rstrip())
        self.reason = reason


@dataclass(frozen=True, repr=False)
class Structure:
    """What a search found, and what it had to leave open. It shows itself in a notebook.

    Attributes:
        directed: the (cause, effect) pairs.
        undirected: every other linked pair, once, in sorted order.
        clusters: each latent variable's indicators, which may be latent themselves.
        marks: from `fci`, the mark at `b` of each edge `(a, b)`: ">", "-", or "o" for unknown.
        order: causes first, from `lingam` and, for the latent variables, `gin`.
        coefficients: from `lingam`, each edge's slope in the data's units.
        changing: the variables whose mechanisms change with the context.
        features: from `invariant_features`, the direct causes of the target that the environments prove.
        rows: how many rows were used.
    """

    method: str
    nodes: tuple[str, ...]
    directed: frozenset[Edge]
    undirected: frozenset[Edge] = frozenset()
    clusters: Mapping[str, frozenset[str]] = field(default_factory=dict, hash=False)
    marks: Mapping[Edge, str] = field(default_factory=dict, hash=False)
    order: tuple[str, ...] = ()
    coefficients: Mapping[Edge, float] = field(default_factory=dict, compare=False)
    changing: frozenset[str] = frozenset()
    features: frozenset[str] = frozenset()
    rows: int = 0
    assumptions: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    _predictor: Callable[[Any], np.ndarray] | None = field(default=None, compare=False)
    _table: tuple[Column, ...] = field(default=(), compare=False)

    @property
    def latent(self) -> frozenset[str]:
        return frozenset(self.clusters)

    @property
    def confounded(self) -> frozenset[Edge]:
        """The pairs in `undirected` of which neither causes the other, so that they share a hidden cause."""
        return frozenset(pair for pair in self.undirected if self.ends(*pair) == (">", ">"))

    def ends(self, a: str, b: str) -> tuple[str, str] | None:
        """The marks at `a` and at `b`, or None if they are not linked."""
        if (a, b) in self.marks:
            return self.marks[b, a], self.marks[a, b]
        if (a, b) in self.directed or (b, a) in self.directed:
            return ("-", ">") if (a, b) in self.directed else (">", "-")
        return ("-", "-") if (min(a, b), max(a, b)) in self.undirected else None

    def to_graph(
        self, orient: Iterable[Edge] = (), *, confounded: Iterable[Edge] = (), arbitrary: bool = False
    ) -> CausalGraph:
        """The graph, once every direction is settled.

        Args:
            orient: (cause, effect) pairs that you know. What follows from them is directed too.
            confounded: after `fci`, the open pairs that only share a hidden cause.
            arbitrary: take any one of the graphs that fit equally well. Its effects may differ from the true ones.
        """
        arrows, hidden = as_pairs(orient), {(min(pair), max(pair)) for pair in as_pairs(confounded)}
        for a, b in (*arrows, *hidden):
            if self.ends(a, b) is None:
                raise CausalError(f"The search found no edge between {a!r} and {b!r}, so there is none to settle.")
        if wrong := sorted(hidden - self.undirected):
            raise CausalError(f"The search found {self._spell(*wrong[0])}, which is more than a hidden common cause.")
        hidden |= self.confounded
        draft = Draft(self.nodes, self.directed | (self.undirected - hidden))
        if not all(draft.direct(arrow) for arrow in sorted(self.directed)):
            raise CausalError("The directions that were found form a cycle, so the tests disagree. Try a lower alpha.")
        for a, b in arrows:
            if self.marks.get((b, a)) == ">" or b not in draft.adjacent[a] or not draft.direct((a, b)):
                raise CausalError(f"{a} -> {b} goes against the directions that were found or given before it.")
        if arbitrary:
            for arrow in sorted(pair for pair, mark in self.marks.items() if mark == ">"):
                draft.direct(arrow)
            draft.extend()
        elif not self.marks:
            draft.complete()
        if left := sorted(draft.undirected):
            shown = ", ".join(self._spell(*pair) for pair in left[:8]) + f" and {len(left) - 8} more" * (len(left) > 8)
            raise Undetermined(
                f"The data leave the direction of {shown} undetermined.",
                f"Say what you know, as in to_graph(orient=[{self._forward(*left[0])}]), or take any graph that fits "
                "with to_graph(arbitrary=True).",
            )
        possible = set(_invisible(draft, hidden)) if self.marks else set()
        pairs = sorted(hidden | possible)
        idle = [name for name, pair in confounders(pairs, self.nodes).items() if pair in possible]
        return CausalGraph(sorted(draft.arrows), self.nodes, self.latent, pairs)._remembering(self._table, idle)

    def predict(self, data: Any) -> np.ndarray:
        """The target for each row of a table, from the invariant `features` alone."""
        if self._predictor is None:
            raise CausalError(f"{self.method} gives no predictor. Use invariant_features, or fit a model of the graph.")
        return self._predictor(data)

    def draw(self, path: str | PathLike[str] | None = None) -> Picture:
        """Draw it, and write it to `path` (.svg, .png, .pdf or .dot) if there is one."""
        picture = _Sketch(Dag(self.nodes, ()), Marks(latent=self.latent), structure=self)
        if path is not None:
            picture.save(path)
        return picture

    def to_graphviz(self) -> graphviz.Digraph:
        return self.draw().to_graphviz()

    def to_dict(self) -> dict[str, Any]:
        """All of it as plain values."""
        sets = ("directed", "undirected", "confounded", "changing", "features")
        return {
            **{name: getattr(self, name) for name in ("method", "nodes", "order", "rows", "assumptions", "notes")},
            **{name: sorted(getattr(self, name)) for name in sets},
            "clusters": {name: sorted(members) for name, members in self.clusters.items()},
            "marks": [[*pair, mark] for pair, mark in sorted(self.marks.items())],
            "coefficients": [[*pair, slope] for pair, slope in sorted(self.coefficients.items())],
        }

    def __str__(self) -> str:
        pairs = [*sorted(self.directed), *sorted(self.undirected)]
        linked = {name for pair in pairs for name in pair}
        lines = [f"{name} -> {', '.join(sorted(members))}" for name, members in self.clusters.items() if members]
        lines += [self._spell(a, b) for a, b in pairs if b not in self.clusters.get(a, ())]
        lines += [name for name in self.nodes if name not in linked]
        lines += [f"{k}: {', '.join(sorted(names))}" for k in ("latent", "changing") if (names := getattr(self, k))]
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])

    def __repr__(self) -> str:
        return f"<Structure {'; '.join(str(self).splitlines())}>"

    def _repr_svg_(self) -> str:
        return self.draw().svg

    def _forward(self, a: str, b: str) -> Edge:
        return (b, a) if self.marks.get((b, a)) == ">" != self.marks[a, b] else (a, b)

    def _spell(self, a: str, b: str) -> str:
        a, b = self._forward(a, b)
        near, far = self.ends(a, b) or "--"
        return f"{a} {near + far if near == '-' else near.replace('>', '<') + '-' + far} {b}"


def _invisible(draft: Draft, hidden: set[Edge]) -> Iterable[Edge]:
    """The arrows beside which a hidden common cause cannot be ruled out (Zhang 2008, definition 8)."""
    spouses: dict[str, set[str]] = {node: set() for node in draft.adjacent}
    for a, b in hidden:
        spouses[a].add(b)
        spouses[b].add(a)
    for a, b in draft.arrows:
        colliders = reach([a], spouses.__getitem__, draft.adjacent.keys() - draft.parents[b])
        sources = set().union(*(draft.parents[node] | spouses[node] for node in colliders))
        if sources <= {b, *draft.adjacent[b], *spouses[b]}:
            yield a, b


@dataclass(frozen=True, repr=False, kw_only=True)
class _Sketch(Picture):
    structure: Structure

    def to_graphviz(self) -> graphviz.Digraph:
        dot, ids, found = super().to_graphviz(), self.identifiers(), self.structure
        for a, b in (*sorted(found.directed), *sorted(found.undirected)):
            near, far = found.ends(a, b) or "--"
            dot.edge(ids[a], ids[b], dir="both", arrowtail=_SHAPES[near], arrowhead=_SHAPES[far])
        for name in sorted(found.changing):
            dot.node(ids[name], shape="hexagon", fillcolor=YELLOW)
        return dot
