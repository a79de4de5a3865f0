"""Effects through a front door, by the efficient influence function (Fulcher and others 2020).

Treatment changes the outcome only through the mediators. So a unit in arm b, had it been in arm a, would have had the
outcome of arm b's units with arm a's mediators. Regressions and odds stand in for the mediators' density.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from causalppl.errors import CausalError
from causalppl.estimation.arms import Arms
from causalppl.estimation.doses import Doses
from causalppl.estimation.nuisance import Fit
from causalppl.estimation.overlap import SMALL_CHANCE, PoorOverlap, thin_shares
from causalppl.estimation.scores import Answer, Comparison, Estimator, Score

#: Looser than for covariates: a treatment is meant to move its mediators, and the interval widens as it does.
_TOLERANCE = 0.25


def through_arms(plain: Arms, mediated: Arms, y: np.ndarray, target: str) -> Estimator:
    """`plain` has the chances of the arms given the covariates, and `mediated` given the mediators too."""
    if target == "overlap":
        raise CausalError("target='overlap' needs a backdoor set. Through a front door, use 'ate', 'att' or 'atc'.")
    outcomes = mediated.outcomes(y)

    @cache
    def averaged(natural: int, arm: int) -> Fit:
        rows = plain.members[arm]
        return plain.learners.of_outcome(plain.basis, outcomes[natural].predictions[rows], rows, plain.terms)[0]

    def mean(arm: int, group: np.ndarray, population: np.ndarray) -> tuple[Score, np.ndarray]:
        expected, corrections = y.copy(), np.zeros(len(y))
        for natural, own in enumerate(plain.members):
            if natural == arm or not (share := population[own].sum()):
                continue
            plain.demand_rows([natural], group)
            (inner, predictions), (outer, means), rows = outcomes[natural], averaged(natural, arm), plain.members[arm]
            borrowed = np.zeros(len(y))
            density = group * plain.chances[natural]
            borrowed[rows] = plain.weights(arm, density)
            _demand_shared_mediators(mediated, natural, arm, borrowed)
            borrowed[rows] = outer.balanced(borrowed[rows], population * (plain.codes == natural) / share)
            weights = mediated.weights(natural, density * mediated.chances[arm] / plain.chances[arm])
            expected[own] = means[own]
            corrections += share * borrowed * (predictions - means)
            corrections[own] += share * inner.balanced(weights, borrowed) * (y - predictions)[own]
        value = float(population @ expected + corrections.sum())
        return Score(value, population * (expected - value) + corrections), corrections

    def answer(comparison: Comparison, group: np.ndarray) -> Answer:
        pair = plain.pair(comparison, group)
        thin = plain.demand_overlap(pair, group, target)
        density, population = plain.population(pair, group, target)
        (treated, plus), (control, minus) = (mean(arm, group, population) for arm in pair)
        overlap, balance = plain.diagnostics(pair, group, [plain.weights(arm, density) for arm in pair], thin)
        return Answer(treated - control, overlap, balance, noise=plus - minus)

    return answer


def _demand_shared_mediators(mediated: Arms, natural: int, arm: int, target: np.ndarray) -> None:
    thin, _ = thin_shares(mediated.fitted[natural], mediated.members[natural], target)
    if thin > _TOLERANCE:
        raise PoorOverlap(
            f"The arms' mediators overlap too little for a front door: {thin:.0%} of the units with "
            f"{mediated.labels[arm]} have mediators that give {mediated.labels[natural]} a chance under {SMALL_CHANCE}."
        )


def through_doses(plain: Doses, mediated: Doses, y: np.ndarray) -> Estimator:
    """The slope that remains with the mediators held fixed is all confounding. The rest of the slope is the effect."""
    whole, spurious = plain.estimator(y), mediated.estimator(y)

    def answer(comparison: Comparison, group: np.ndarray) -> Answer:
        if comparison.treated is not None:
            raise CausalError(
                "Through a front door, only a dose's average slope is offered. Leave out treated and control."
            )
        total = whole(comparison, group)
        return Answer(total.score - spurious(comparison, group).score, total.overlap, total.balance, noise=total.noise)

    return answer
