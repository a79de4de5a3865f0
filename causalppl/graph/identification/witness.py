"""Say why an effect is not identifiable, and what to measure."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass

from causalppl.errors import NotIdentifiable, listing
from causalppl.graph.answers import braces
from causalppl.graph.dag import shortest_path
from causalppl.graph.identification.projection import Projection
from causalppl.graph.subsets import each_enough, fewest


@dataclass(frozen=True, repr=False)
class Hedge:
    """The proof that an effect is not identifiable (Shpitser and Pearl 2006).

    Attributes:
        forest: measured variables, a treatment among them, that hidden causes tie together.
        subforest: those of them that stay tied together without the treatments, and affect the outcome. Every variable
            of `forest` has a directed path to these inside `forest`.
        causal_path: one such path from a treatment.
        confounding_path: a path between the same ends on which each edge leaves a latent variable.
    """

    forest: frozenset[str]
    subforest: frozenset[str]
    causal_path: tuple[str, ...]
    confounding_path: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<Hedge {braces(self.forest)} over {braces(self.subforest)}>"


def refuse_hedge(question: str, projection: Projection, treatment: Set[str], outcome: Set[str], advise: bool) -> None:
    """Raise `NotIdentifiable` if the effect has an obstacle."""
    if (obstacle := projection.obstacle(treatment, outcome)) is None:
        return
    dag, hedge = projection.dag, _hedge(projection, treatment, *obstacle)
    message = (
        f"{question} is not identifiable. The effect along {_short(dag.spell(hedge.causal_path))} cannot be told from "
        f"the confounding along {_short(dag.spell(hedge.confounding_path))}, because hidden causes tie "
        f"{listing(dag.ordered(hedge.forest))} together (a hedge)."
    )
    ways = _ways_out(projection, treatment, outcome, obstacle[1]) if advise else []
    if ways:
        names = dag.ordered(name for way in ways for name in way)
        which = "any one of " if len(ways) > 1 else "all of " if len(names) > 1 else ""
        message += f" Measuring {which}{listing(names)} would settle it."
    raise NotIdentifiable(message, hedge, ways)


def _short(path: str) -> str:
    return path if len(path) < 300 else f"{path[:140]} ... {path[-140:]}"


def _hedge(projection: Projection, treatment: Set[str], part: Set[str], stuck: Set[str]) -> Hedge:
    children, subforest = projection.dag.children, frozenset(part - projection.hidden)
    causal = shortest_path(
        sorted(treatment & stuck), lambda node: filter(stuck.__contains__, children[node]), subforest.__contains__
    )
    assert causal is not None
    confounding = shortest_path(causal[:1], lambda node: projection.confounded_with(node, stuck), causal[-1].__eq__)
    assert confounding is not None
    return Hedge(frozenset(stuck - projection.hidden), subforest, tuple(causal), tuple(confounding))


def _ways_out(projection: Projection, treatment: Set[str], outcome: Set[str], stuck: Set[str]) -> list[frozenset[str]]:
    """Each latent variable that would do alone, or else one set with no spare member."""
    dag, hidden = projection.dag, projection.hidden

    def settles(measured: Set[str]) -> bool:
        return Projection(dag, hidden - measured).obstacle(treatment, outcome) is None

    if single := each_enough(dag.ordered(stuck & hidden), settles):
        return [frozenset([name]) for name in single]
    return [frozenset(fewest(dag.ordered(dag.ancestors(outcome) & hidden), settles))]
