"""Finish a doubly robust estimate, with an interval that allows for the bias of what both regressions still miss.

The data cannot bound that bias. But a fit that is still moving is still biased, by about as much again, and terms that
only just paid their way stand for others that did not.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from causalppl.estimation.locality import locally_balanced
from causalppl.estimation.nuisance import Fit
from causalppl.estimation.scores import Answer, Score
from causalppl.estimation.sensitivity import Sensitivity
from causalppl.stats.basis import Basis
from causalppl.stats.regression import Regression

#: The gain in twice the log likelihood that is taken to be missed for each chosen term, and each degree of freedom.
#: They come from simulations of rules and scores in several covariates.
_PER_TERM, _PER_FREEDOM = 5, 0.5


class Weighted(NamedTuple):
    """An estimate, its weights on the residuals, and the scale of the bias that a hidden confounder can bring."""

    score: Score
    weights: np.ndarray
    scale: float


def finished(
    augmented: Callable[[Fit, np.ndarray], Weighted],
    fits: Sequence[Fit],
    weights: np.ndarray,
    basis: Basis,
    treatment: Sequence[Regression],
) -> Answer:
    """By the first of the outcome's `fits`, of which the others are drafts. `basis` has the covariates."""
    plain, outcome = augmented(fits[0], weights), fits[0].regression
    score, terms = plain.score, [term for regression in treatment for term in regression.chosen]
    moved = sum((augmented(draft, weights).score.value - score.value) ** 2 for draft in fits[1:])
    if (local := locally_balanced(weights, basis, terms, outcome)) is not None:
        step = augmented(fits[0], local).score - score
        moved += step.value**2
        if step.value**2 > step.stderr**2:  # The step is taken as far as it is more than noise.
            score += step * (1 - (step.stderr / step.value) ** 2)
    removed = outcome.curves.coefficients @ (outcome.design @ plain.weights)
    # The response that shows the curves better decides, since the outcome's regression has the terms of both.
    share = min(_missed([outcome], len(terms) + len(outcome.chosen)), _missed(treatment, len(terms)))
    score = score.allowing_for(moved + (share * removed) ** 2)
    interval, noise = score.interval, np.bincount(outcome.rows, weights * outcome.fit.residuals, outcome.observed)
    return Answer(score, None, {}, Sensitivity(score.value, interval, plain.scale), interval, noise=noise)


def _missed(regressions: Sequence[Regression], chosen: int) -> float:
    """As a share of what their curves have found."""
    found = sum(regression.curves.gain for regression in regressions)
    missed = _PER_TERM * chosen + _PER_FREEDOM * sum(regression.curves.freedom for regression in regressions)
    return missed / found if found > missed else 1.0
