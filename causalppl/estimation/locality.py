"""Balance the weights among close neighbours, to take out bias that is too fine for the regressions.

Where treatment and outcome share a sharp border or a corner, what both regressions leave along it is too slight to pay
for a term, and yet all of it is bias. Comparing each row's residual with those of its nearest few removes about half.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from causalppl.stats.basis import Basis, Inputs, Term
from causalppl.stats.neighbours import MOST_AXES, Neighbours
from causalppl.stats.regression import Regression

_CLEAR = 4  # Standard errors.


def locally_balanced(
    weights: np.ndarray, basis: Basis, terms: Sequence[Term], outcome: Regression
) -> np.ndarray | None:
    """The weights on the outcome's rows, or None if neither it nor the treatment's `terms` bend two covariates.

    That is done in the space where they and the residuals show most pattern, and in any other where they clearly do.
    """
    if not (spaces := _neighbourhoods(basis, terms, outcome)):
        return None
    signs = np.array([[space.agreement(weights), space.agreement(outcome.fit.residuals)] for space in spaces])
    for rank, at in enumerate(np.argsort(-signs.sum(1), kind="stable")):
        if not rank or (signs[at, 0] > _CLEAR and spaces[at].agreement(weights) > _CLEAR):
            weights = weights - spaces[at].passed_on(weights)
    return weights


def _neighbourhoods(basis: Basis, terms: Sequence[Term], outcome: Regression) -> list[Neighbours]:
    """In each set of covariates that the terms join, in all that they bend, and along the indices of any network."""
    supports = [term.inputs.intersection(basis.curved.tolist()) for term in (*terms, *outcome.chosen)]
    uses = Counter(j for support in supports for j in sorted(support))
    groups = dict.fromkeys([*_merged(supports), frozenset(j for j, _ in uses.most_common(MOST_AXES))])
    groups_of_use = [sorted(group) for group in groups if 1 < len(group) <= MOST_AXES]
    places = {j: basis.places(j, outcome.rows) for j in set().union(*groups_of_use)}
    found = [Neighbours(np.array([places[j] for j in group]), np.ones(len(group))) for group in groups_of_use]
    if outcome.indices is not None and len(indices := outcome.indices[:MOST_AXES]):
        lengths = np.minimum.accumulate(indices.std(1) + 1e-9)
        found.append(Neighbours(indices.argsort().argsort() / indices.shape[1], lengths))
    return found


def _merged(supports: Iterable[Inputs]) -> list[Inputs]:
    """With those that share an input made one."""
    groups: list[Inputs] = []
    for one in supports:
        touched = [group for group in groups if group & one]
        groups = [*(group for group in groups if group not in touched), one.union(*touched)]
    return groups
