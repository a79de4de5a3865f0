"""`gin`: causal clusters, and the causal order of their latent causes (Xie et al. 2020)."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations, permutations, product
from math import comb
from typing import Any

import numpy as np

from causalppl.discovery.covers import Cover, CoverTest, latent_names, merged
from causalppl.discovery.inputs import numbers, variables
from causalppl.discovery.structure import Structure
from causalppl.errors import CausalError, listing
from causalppl.graph.arguments import Names
from causalppl.graph.dag import Edge
from causalppl.stats import GinTest, RankTest
from causalppl.stats.arguments import checked_alpha, whole
from causalppl.stats.noise import cause_pvalue

_MOST_VARIABLES, _MOST_SETS = 200, 200_000
#: So many rows show whether a cluster's condition fails by a sizeable amount.
_ENOUGH_ROWS = 20_000
#: An edge is directed if its reverse is refuted at this level, and its own p-value is so many times greater.
_LEVEL, _ODDS = 0.02, 10
#: The rows of two sets of stand-ins for a cover.
Halves = Sequence[Sequence[int]]


def gin(
    data: Any, *, alpha: float = 0.001, max_rank: int = 3, columns: Names | None = None, missing: str = "refuse"
) -> Structure:
    """The `.clusters` and the `.order` of the latent variables, if each cluster has two indicators for each cause.

    Args:
        alpha: the level of each test.
        max_rank: the most latent variables that may jointly cause a cluster.
    """
    alpha, max_rank = checked_alpha(alpha), whole("max_rank", max_rank, 1)
    table = variables(data, columns, missing, _MOST_VARIABLES)
    names, test = [column.name for column in table], GinTest(numbers(table))
    ranks = RankTest(test.correlations, test.x.shape[1])
    if not (clusters := _clusters(test, ranks, alpha, max_rank)):
        raise CausalError("No group of columns behaves as the indicators of a latent cause. Try rank_structure or pc.")
    fresh, measured = latent_names(names), [Cover((name,), column=at) for at, name in enumerate(names)]
    covers = [Cover(tuple(next(fresh) for _ in range(k)), [measured[at] for at in group]) for group, k in clusters]
    directed, undirected, order = _links(covers, test, ranks, alpha)
    members = {name: frozenset(names[at] for at in cover.leaves) for cover in covers for name in cover.names}
    strays = sorted(set(names).difference(*members.values()))
    found = Structure(
        "gin",
        (*names, *members),
        frozenset(directed).union((name, child) for name in members for child in members[name]),
        frozenset((min(pair), max(pair)) for pair in undirected),
        members,
        order=tuple(name for cover in order for name in cover.names) if len(order) == len(covers) else (),
        rows=ranks.rows,
        assumptions=("linear relations with non-Gaussian noise", "measured variables cause nothing"),
        notes=(f"{listing(strays)} fit in no cluster, so their edges are unknown.",) * bool(strays)
        + ("The order of each undirected pair of latents is only the likelier one.",) * bool(undirected and order),
    )
    return table.behind(found)


def _refuted(rows: int) -> float:
    """The GIN test's weights are estimated, which makes its p-values too small. A refutation must also be sizeable."""
    return float(np.clip(np.exp(-0.03 * rows), 1e-300, 1e-9))


def _clusters(test: GinTest, ranks: RankTest, alpha: float, max_rank: int) -> list[tuple[list[int], int]]:
    """Each cluster and its number of causes. The GIN condition implies a rank constraint, which is far cheaper."""
    related = (np.abs(ranks.correlations) > 4.5 / np.sqrt(ranks.rows)) & ~np.eye(len(test.x), dtype=bool)
    everything, found = np.flatnonzero(related.any(1)).tolist(), []
    left, sample = everything, GinTest(test.x[:, :: -(-ranks.rows // _ENOUGH_ROWS)])
    for rank in range(1, max_rank + 1):
        if len(left) < 2 * rank or len(everything) <= 2 * rank or comb(len(left), rank + 1) > _MOST_SETS:
            break
        sets = np.array(list(combinations(left, rank + 1)))
        pvalues = np.nan_to_num(ranks.against_rest(sets, everything, rank), nan=1)
        for at in np.flatnonzero(pvalues > alpha):
            y = sets[at].tolist()
            linked = all(related[pair] for pair in combinations(y, 2))
            if not linked or sample(y, sorted({*everything} - {*y})) < _refuted(sample.x.shape[1]):
                pvalues[at] = 0
        groups = merged(dict(zip(map(frozenset, sets.tolist()), pvalues.tolist(), strict=True)), alpha)
        found += [(sorted(group), rank) for group in groups if len(group) >= 2 * rank]
        left = sorted(set(everything).difference(*(group for group, _ in found)))
    return found


def _links(
    covers: Sequence[Cover], test: GinTest, ranks: RankTest, alpha: float
) -> tuple[list[Edge], list[Edge], list[Cover]]:
    """Take out one root at a time. Gives the directed and undirected edges, and the order as far as it is known."""
    from scipy.stats import normaltest
    from tqdm import tqdm

    x, halves, start = [], {}, 0
    for cover in covers:
        x.append(_stand_ins(cover, test))
        halves[cover] = np.arange(start, start := start + 2 * len(cover)).reshape(2, -1).tolist()
    test, order, left = GinTest(np.vstack(x)), list[Cover](), list(covers)
    scores: dict[tuple[Cover, Cover], float] = {}
    for _ in tqdm(covers, "Ordering", delay=2, leave=False, disable=None):
        for a, b in permutations(left, 2):
            scores[a, b] = _first_pvalue(test, [halves[cover] for cover in order], halves[a], halves[b])
        root = max(left, key=lambda a: sum(np.log(scores[a, b] + 1e-300) for b in left if b is not a))
        order.append(root)
        left.remove(root)
    directed, undirected = list[Edge](), [pair for cover in covers for pair in combinations(cover.names, 2)]
    gaussian = normaltest(test.x, axis=1).pvalue > alpha
    pairs, settled = list(combinations(range(len(order)), 2)), True
    pvalues = CoverTest(order, ranks)((a, b, [at for at in range(b) if at != a]) for a, b in pairs).pvalues
    for (i, j), pvalue in zip(pairs, pvalues, strict=True):
        if not pvalue > alpha:
            a, b = order[i], order[j]
            telling = not gaussian[[at for half in (*halves[a], *halves[b]) for at in half]].all()
            clear = telling and scores[b, a] < _LEVEL and scores[a, b] > max(_ODDS * scores[b, a], _refuted(ranks.rows))
            (directed if clear else undirected).extend(product(a.names, b.names))
            settled &= telling
    return directed, undirected, order if settled else []


def _first_pvalue(test: GinTest, earlier: Sequence[Halves], a: Halves, b: Halves) -> float:
    """Whether `a` comes before `b`, once the earlier latents are taken out of both."""
    before = [[at for halves in earlier for at in halves[side]] for side in (0, 1)]
    pvalue = test([*before[0], *a[0], b[0][0]], [*before[1], *a[1]])
    if len(a[0]) > 1:
        return pvalue

    def cleaned(values: np.ndarray, side: int) -> np.ndarray:
        causes, instruments = test.x[before[side]], test.x[before[1 - side]]
        return values - np.linalg.solve(instruments @ causes.T, instruments @ values) @ causes

    first, second, other = test.x[a[0][0]], test.x[a[1][0]], test.x[b[0][0]] + test.x[b[1][0]]
    halves = np.array([cleaned(first, 0), cleaned(second, 0)])
    both = pvalue * cause_pvalue(halves, cleaned(other, 1), cleaned(second, 1))
    return both * (1 - np.log(max(both, 1e-300)))  # Fisher's combination of two p-values.


def _stand_ins(cover: Cover, test: GinTest) -> np.ndarray:
    """From each half of the indicators, the combinations that best predict all the other variables."""
    rows = []
    for half in map(sorted, cover.sides()[:2]):
        others = sorted(set(range(len(test.x))) - set(half))
        inside, across = test.correlations[np.ix_(half, half)], test.correlations[np.ix_(half, others)]
        weights = np.linalg.solve(inside, np.linalg.svd(across)[0][:, : len(cover)])
        rows.append(weights.T @ test.x[half])
    # The halves are added up later, so they get the same sign.
    return np.vstack([rows[0], rows[1] * np.where((rows[0] * rows[1]).sum(1, keepdims=True) < 0, -1, 1)])
