"""`rank_structure`: of several searches by rank tests, the graph that fits the whole correlation matrix best.

One weak loading can mislead a greedy search, so it is repeated at other levels, and beside other layouts.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from causalppl.discovery.covers import Cover
from causalppl.discovery.hierarchy import Search
from causalppl.discovery.inputs import covariances, numbers, variables
from causalppl.discovery.misfit import Misfit, misfit
from causalppl.discovery.revisions import choices, is_intricate, revisions
from causalppl.discovery.scales import scales
from causalppl.discovery.structure import Structure
from causalppl.errors import CausalError
from causalppl.graph.arguments import Names
from causalppl.stats import RankTest
from causalppl.stats.arguments import checked_alpha, whole

_MOST_VARIABLES, _MOST_FOR_RIVALS = 200, 24
_OTHER_LEVELS = (0.02, 0.1, 1e-6)
#: The usual bound on the error of a model that fits closely, for each degree of freedom (the RMSEA).
_CLOSE = 0.05
#: The best of many graphs fits better than it deserves, so this p-value is enough to doubt that it is exact.
_DOUBT = 0.05
#: A rival of the first search must lower the BIC by this much, the usual mark of strong evidence.
_MARGIN = 6
_APPROXIMATE = "Exact rank constraints fail here, so each cluster is only close to having one common cause."
_MISFIT = "No linear model with any graph that the search found fits the correlations."
_INEXACT = "This graph fits the correlations closely but not exactly, so it may lack weak edges."


def rank_structure(
    data: Any,
    *,
    alpha: float = 0.001,
    max_rank: int = 3,
    rows: int | None = None,
    columns: Names | None = None,
    missing: str = "refuse",
) -> Structure:
    """Latent variables, their `.clusters`, and the edges among all variables, in a linear model.

    Args:
        alpha: the level of each rank test in the first search, and of the test of the whole graph.
        max_rank: the most variables that may jointly cause a cluster.
        rows: say that `data` is a covariance matrix, with a column for each variable, from this many rows.
    """
    alpha, max_rank = checked_alpha(alpha), whole("max_rank", max_rank, 1)
    if rows is not None:
        names, correlations = covariances(data, columns, rows, _MOST_VARIABLES)
        return _best(names, RankTest(correlations, rows), alpha, max_rank)
    table = variables(data, columns, missing, _MOST_VARIABLES)
    x = numbers(table)
    ranks = RankTest(x @ x.T / x.shape[1], x.shape[1])
    return table.behind(_best([column.name for column in table], ranks, alpha, max_rank))


class _Judge:
    """Fits whole graphs to the correlations, each once."""

    def __init__(self, names: Sequence[str], ranks: RankTest) -> None:
        self.names, self.ranks, self._fits = names, ranks, dict[tuple[Structure, ...], Misfit]()
        #: Where no graph is exact, more rows only magnify small errors. So many would not show those of a close fit.
        self.blurred = round(1 / (1 / ranks.rows + _CLOSE**2)) + len(names)

    def fit(self, *parts: Structure) -> Misfit:
        if parts not in self._fits:
            edges = {edge for part in parts for edge in part.to_graph(arbitrary=True).edges}
            self._fits[parts] = misfit(self.names, edges, self.ranks.correlations)
        return self._fits[parts]

    def rejects(self, found: Structure, alpha: float) -> bool:
        return self.fit(found).rejected(self.ranks.rows, alpha)

    def cost(self, found: Structure) -> float:
        """The extended BIC: a graph that was picked from many like it fits better by chance."""
        return self.fit(found).cost(self.ranks.rows) + 2 * choices(found)

    def blurred_cost(self, *parts: Structure) -> float:
        return self.fit(*parts).cost(self.blurred)


def _best(names: Sequence[str], ranks: RankTest, alpha: float, max_rank: int) -> Structure:
    judge, first = _Judge(names, ranks), Search(names, ranks, alpha).run(max_rank)
    plain = list(_questionnaires(names, ranks, alpha))
    close = min(plain, key=judge.blurred_cost, default=None)
    if close and sum(cover.column is not None for cover in first.active) > _MOST_FOR_RIVALS:
        # Linking so many items one by one is slow. It is spared if the latents earn their place beside the clear links.
        sketch = Search(names, RankTest(ranks.correlations, min(judge.blurred, ranks.rows)), alpha).finish()
        if judge.blurred_cost(close, sketch) < judge.blurred_cost(sketch):
            return replace(close, notes=(_APPROXIMATE,) * judge.rejects(close, alpha))
    best, *others = _contest(judge, first.finish(), plain, alpha, max_rank)
    if close and judge.rejects(best, _DOUBT):
        plainer = (
            best.latent and judge.rejects(best, alpha) and judge.fit(close).parameters <= judge.fit(best).parameters
        )
        best = close if plainer or judge.blurred_cost(close) < judge.blurred_cost(best) else best
    if best in plain:
        return replace(best, notes=best.notes + (_APPROXIMATE,) * judge.rejects(best, alpha))
    return _vouched(judge, best, others, alpha)


def _contest(judge: _Judge, first: Structure, plain: list[Structure], alpha: float, max_rank: int) -> list[Structure]:
    """The first search's graph and its rivals, from the best on."""
    names, ranks, found, layouts = judge.names, judge.ranks, [first], list(plain)

    def cost(one: Structure) -> float:
        return judge.cost(one) + _MARGIN * (one is not first)

    if few := len(names) <= _MOST_FOR_RIVALS:
        found += [Search(names, ranks, level).run(max_rank).finish() for level in _OTHER_LEVELS]
        layouts += [search.finish() for search in _shared_causes(names, ranks, alpha, max_rank)]
    # No rank test vouches for a layout, so it must pass as a whole.
    found += [layout for layout in layouts if not judge.rejects(layout, alpha)]
    revised = None
    while few and (best := min(found, key=cost)) is not revised:
        found += revisions(revised := best)
    return sorted(found, key=cost)


def _vouched(judge: _Judge, best: Structure, others: Sequence[Structure], alpha: float) -> Structure:
    """As much of the best graph as the rows bear out. Only exact constraints show which causes share children."""
    rows, exact = judge.ranks.rows, not judge.rejects(best, alpha)
    if not exact and (is_intricate(best) or judge.fit(best).rejected(min(judge.blurred, rows), 0.5)):
        if best.latent:
            advice = "Choose fewer columns, get more rows, or use fci, which allows for curves and any hidden causes."
            raise CausalError(" ".join([_MISFIT, *best.notes, advice]))
        links = best.undirected | {(min(pair), max(pair)) for pair in best.directed}
        note = f"{_MISFIT} So no edge is directed, and some may be missing."
        return replace(best, directed=frozenset(), undirected=links, notes=(*best.notes, note))
    limit = judge.cost(best) + _MARGIN
    near = [one for one in others if judge.cost(one) < limit and (is_intricate(best) or is_intricate(one))]
    if len(counts := sorted({len(one.latent) for one in (best, *near)})) > 1:
        raise CausalError(
            f"Graphs with {counts[0]} and with {counts[-1]} latent variables fit these {rows:,} rows about equally "
            "well, so which causes share children cannot be told. Get more rows, or more indicators."
        )
    return replace(best, notes=best.notes + (_INEXACT,) * (not exact))


def _questionnaires(names: Sequence[str], ranks: RankTest, alpha: float) -> Iterator[Structure]:
    for groups in scales(ranks.correlations, ranks.rows):
        search = Search(names, ranks, alpha)
        for members in [[search.active[at] for at in group] for group in groups]:
            search.add_latent(members, [], 1)
        yield search.finish()


def _shared_causes(names: Sequence[str], ranks: RankTest, alpha: float, max_rank: int) -> Iterator[Search]:
    """For each k, k latents that cause all of the largest block, by way of those clusters that earn their keep."""
    for rank in range(2, max_rank + 1):
        search = Search(names, ranks, alpha)
        block = max(search.blocks(), key=len)
        groups = search.plain_clusters(block)

        def cost(kept: Sequence[Sequence[Cover]], rank: int = rank, block: Sequence[Cover] = block) -> float:
            below = [(f"\0{at}", cover.names[0]) for at, group in enumerate(kept) for cover in group]
            tops = {cover.names[0] for cover in block} - {b for _, b in below} | {a for a, _ in below}
            edges = [*below, *product((f"\0top {at}" for at in range(rank)), tops)]
            return misfit(names, edges, ranks.correlations).cost(ranks.rows) if len(tops) > 2 * rank + 1 else np.inf

        if len(block) <= 2 * rank + 1:
            return
        least = cost(groups)
        while groups:
            options = [groups[:at] + groups[at + 1 :] for at in range(len(groups))]
            if (lowest := min(costs := [cost(option) for option in options])) > least:
                break
            groups, least = options[costs.index(lowest)], lowest
        for group in groups:
            search.add_latent(group, [], 1)
        search.add_latent([cover for cover in search.active if cover in block or cover.column is None], [], rank)
        yield search.run(max_rank)
