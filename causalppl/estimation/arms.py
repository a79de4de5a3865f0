"""Augmented inverse propensity weighting, for a treatment with a few values (Robins, Rotnitzky and Zhao 1994)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial, reduce

import numpy as np

from causalppl.errors import CausalError
from causalppl.estimation import overlap
from causalppl.estimation.nuisance import Clusters, Covariates, Fit, Learners
from causalppl.estimation.overlap import Overlap, PoorOverlap
from causalppl.estimation.remainder import Weighted, finished
from causalppl.estimation.scores import Answer, Balance, Comparison, Estimator, Score
from causalppl.stats.basis import Basis

LEAST_ROWS = 5
_TAME = 6  # Standard deviations.
TARGETS = {
    "ate": "everyone",
    "att": "the treated",
    "atc": "the controls",
    "overlap": "the units that could have been in either arm",
}


class Arms:
    """The rows in each arm, and each row's chance of each arm given the covariates."""

    def __init__(self, codes: np.ndarray, labels: Sequence[str], covariates: Covariates, learners: Learners) -> None:
        self.codes, self.labels, self.names, self.learners = codes, labels, covariates.names, learners
        self.members = [np.flatnonzero(codes == arm) for arm in range(len(labels))]
        self.basis = Basis(covariates.x)
        self.clusters = Clusters(self.basis, self.names)
        modelled = range(len(labels) == 2, len(labels))
        fits = [learners.of_treatment(self.basis, 1.0 * (codes == arm), binary=True) for arm in modelled]
        self.regressions = [fit.regression for fit in fits]
        self.terms = [term for regression in self.regressions for term in regression.chosen]
        self.fitted = _shares([fit.regression.fitted for fit in fits])
        # A floor that falls with the rows (Gruber and others 2022), so that no one row rules the estimate.
        sizes = 2.0 * np.maximum([len(rows) for rows in self.members], LEAST_ROWS)[:, None]
        floors = sizes / len(codes) * np.minimum(5 / (np.sqrt(sizes) * np.log(sizes)), 0.25)
        # Far in a term's tail, both regressions can be wild at once. Such rows are few, and get no great weight.
        reach = reduce(np.maximum, (np.abs(term.values) for term in self.terms), np.zeros(len(codes)))
        floors = np.maximum(floors, sizes / len(codes) * np.clip((reach - _TAME) / (4 * _TAME), 0, 0.25))
        self.chances = np.maximum(_shares([fit.predictions for fit in fits]), floors)

    def outcomes(self, y: np.ndarray) -> list[Fit]:
        """A regression in each arm. It starts with the terms that the propensities and the larger arms needed."""
        fits, start = {}, self.terms
        for arm in sorted(range(len(self.members)), key=lambda arm: -len(self.members[arm])):
            if len(rows := self.members[arm]) >= LEAST_ROWS:
                fits[arm] = fit = self.learners.of_outcome(self.basis, y[rows], rows, start)[0]
                start = [*fit.regression.chosen, *start]
        return [fits.get(arm, fit) for arm in range(len(self.members))]

    def estimator(self, y: np.ndarray, target: str) -> Estimator:
        @cache
        def fit(pair: tuple[int, int]) -> tuple[list[Fit], np.ndarray]:
            sides = 1.0 * (self.codes == pair[0]) - (self.codes == pair[1])
            return self.learners.of_pair(self.basis, y, sides, self.terms), sides

        def answer(comparison: Comparison, group: np.ndarray) -> Answer:
            pair = self.pair(comparison, group)
            thin = self.demand_overlap(pair, group, target)
            density, population = self.population(pair, group, target)
            weights = [self.weights(arm, density) for arm in pair]
            (fits, sides), plain = fit(pair), np.zeros(len(y))
            plain[self.members[pair[0]]], plain[self.members[pair[1]]] = weights[0], -weights[1]
            self.clusters.demand_adjusted(plain, fits[0].regression)
            augmented = partial(_augmented, y, sides, population, group)
            found = finished(augmented, fits, plain[sides != 0], self.basis, self.regressions)
            shared, balance = self.diagnostics(pair, group, weights, thin)
            return replace(found, overlap=shared, balance=balance)

        return answer

    def pair(self, comparison: Comparison, group: np.ndarray) -> tuple[int, int]:
        pair = int(comparison.treated or 0), int(comparison.control or 0)
        self.demand_rows(pair, group)
        return pair

    def demand_rows(self, arms: Sequence[int], group: np.ndarray) -> None:
        for arm in arms:
            if (count := int(group[self.members[arm]].sum())) < LEAST_ROWS:
                raise CausalError(f"Only {count} rows have {self.labels[arm]}. An arm needs at least {LEAST_ROWS}.")

    def population(self, pair: tuple[int, int], group: np.ndarray, target: str) -> tuple[np.ndarray, np.ndarray]:
        """The target's density relative to the covariates', and its weight on each row."""
        if target == "ate":
            return group, group / group.sum()
        if target == "overlap":
            treated, control = self.chances[list(pair)]
            density = treated * control / (treated + control)
            # These weights carry the error of the propensities, which define this target.
            rows = (self.codes == pair[0]) * (density / treated) ** 2 + (self.codes == pair[1]) * (
                density / control
            ) ** 2
        else:
            density, rows = self.chances[arm := pair[target == "atc"]], self.codes == arm
        return density * group, rows * group / (rows * group).sum()

    def weights(self, arm: int, density: np.ndarray) -> np.ndarray:
        """Weights that make an arm's rows stand for a target."""
        weights = density[self.members[arm]] / self.chances[arm, self.members[arm]]
        return weights / weights.sum()

    def diagnostics(
        self, pair: tuple[int, int], group: np.ndarray, weights: Sequence[np.ndarray], thin: float
    ) -> tuple[Overlap, dict[str, Balance]]:
        x, contrasts = self.basis.linear[: len(self.names)], np.zeros((len(group), 3))
        for sign, arm, weight in zip((1, -1), pair, weights, strict=True):
            rows = self.members[arm]
            contrasts[rows, 1 - sign] = group[rows] / group[rows].sum()
            contrasts[rows, 1] = sign * weight
        treated, after, control = (x @ contrasts).T
        variance = (np.einsum("kn,kn,n->k", x, x, contrasts[:, 0] + contrasts[:, 2]) - treated**2 - control**2) / 2
        differences = np.array([treated - control, after]) / np.sqrt(np.maximum(variance, 1e-12))
        balance = {name: Balance(*both) for name, both in zip(self.names, differences.T.tolist(), strict=True)}
        received = np.full(len(self.labels), np.nan)
        received[list(pair)] = 1, 0
        sizes = {self.labels[arm]: overlap.effective_rows(weight) for arm, weight in zip(pair, weights, strict=True)}
        return Overlap(self.fitted[pair[0]][group], received[self.codes[group]], thin, sizes), balance

    def demand_overlap(self, pair: tuple[int, int], group: np.ndarray, target: str) -> float:
        """The thin share of the target, unless it is too great."""
        thin, worst = self._thin(pair, group, target)
        if worst is None:
            return thin
        small = self.population(pair, group, target)[1] @ (self.fitted[worst] < overlap.SMALL_CHANCE)
        supported = tuple(other for other in TARGETS if self._thin(pair, group, other)[1] is None)
        ways = ", or ".join(f"target={other!r}, the effect on {TARGETS[other]}" for other in supported)
        raise PoorOverlap(
            f"The arms overlap too little for the effect on {TARGETS[target]}: {small:.0%} of their propensities for "
            f"{self.labels[worst]} are under {overlap.SMALL_CHANCE}, with few or no such rows to learn from. "
            + (
                f"The data can support {ways}." if ways else "The covariates all but fix the arm, so no target will do."
            ),
            supported,
        )

    def _thin(self, pair: tuple[int, int], group: np.ndarray, target: str) -> tuple[float, int | None]:
        """The thin share, and if it is too great, the arm that is most to blame."""
        if target == "overlap":
            treated, control = self.fitted[list(pair)] * group
            shared = (treated * control / np.maximum(treated + control, 1e-300)).sum()
            # A smooth model of a sharp rule leaves a sliver of seeming overlap at the threshold.
            fewest = min(treated.sum(), control.sum())
            return 0.0, None if shared >= min(max(LEAST_ROWS, 0.05 * fewest), fewest / 4) else pair[0]
        population, shares, void = self.population(pair, group, target)[1], {}, False
        for arm in {"ate": pair, "att": pair[1:], "atc": pair[:1]}[target]:
            shares[arm], beyond = overlap.thin_shares(self.fitted[arm], self.members[arm], population)
            void |= beyond > overlap.void_limit(int(group[self.members[arm]].sum()))
        thin = sum(shares.values())
        return thin, max(shares, key=shares.__getitem__) if void or thin > overlap.TOLERANCE else None


def _augmented(
    y: np.ndarray, sides: np.ndarray, population: np.ndarray, group: np.ndarray, fit: Fit, weights: np.ndarray
) -> Weighted:
    regression, (treated, control) = fit
    rows, own = regression.rows, np.where(sides < 0, -population, population)
    signed = regression.balanced(weights, np.concatenate([own, -own]))
    effects, residuals = treated - control, (y - np.where(sides < 0, control, treated))[rows]
    value = float(population @ effects + signed @ residuals)
    score = Score(value, population * (effects - value))
    score.influence[rows] += signed * residuals
    return Weighted(score, signed, float(np.sqrt(signed @ signed * residuals**2 @ group[rows])))


def _shares(chances: Sequence[np.ndarray]) -> np.ndarray:
    """The chances of all arms, from those of each against the rest, or of the second of two."""
    clipped = np.clip(chances, 1e-12, 1 - 1e-12)
    return np.array([1 - clipped[0], clipped[0]]) if len(clipped) == 1 else clipped / clipped.sum(0)
