"""Doubly robust effects of a continuous treatment: its average slope, or the difference between two doses.

Each is the regression's own answer plus a weighted sum of its residuals. The weights start as those of the partially
linear model, and are moved to give each of its terms the right effect (Chernozhukov, Newey and Singh 2022).
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial

import numpy as np

from causalppl.estimation.nuisance import Clusters, Covariates, Fit, Learners
from causalppl.estimation.overlap import TOLERANCE, Overlap, PoorOverlap
from causalppl.estimation.remainder import Weighted, finished
from causalppl.estimation.scores import Answer, Balance, Comparison, Estimator, Score
from causalppl.stats.basis import Basis, Inputs, Term, standardized
from causalppl.stats.regression import regress

_LEAST_UNEXPLAINED = 0.002
#: The response to the dose is a curve with this much freedom, so that the interval allows for its unknown shape.
_WAVES = 4


class Doses:
    """Each row's dose, and the part of it that the covariates do not explain."""

    def __init__(self, name: str, doses: np.ndarray, covariates: Covariates, learners: Learners) -> None:
        self.name, self.doses, self.names, self.learners = name, doses, covariates.names, learners
        self.basis = Basis(covariates.x)
        self.clusters = Clusters(self.basis, self.names)
        self.regression, self.expected = learners.of_treatment(self.basis, doses)
        self.surprise = doses - self.expected
        squares = self.surprise**2 / max(np.mean(self.surprise**2), 1e-300)
        self.variance = np.clip(regress(self.basis, np.minimum(squares, 25)).held_out, 0.3, None)

    def estimator(self, y: np.ndarray) -> Estimator:
        fit = cache(partial(self._fit, y))

        def answer(comparison: Comparison, group: np.ndarray) -> Answer:
            overlap, balance = self.diagnostics(comparison, group)
            (fits, width), population = fit(comparison), group / group.sum()
            plain = population * (self.surprise - population @ self.surprise) / self.variance
            plain *= (1 if comparison.treated is None else comparison.treated - (comparison.control or 0)) / (
                plain @ self.surprise
            )
            self.clusters.demand_adjusted(plain, fits[0].regression)
            augmented = partial(_augmented, y, width, group)
            found = finished(augmented, fits, plain, self.basis, [self.regression])
            return replace(found, overlap=overlap, balance=balance)

        return answer

    def diagnostics(self, comparison: Comparison, group: np.ndarray) -> tuple[Overlap, dict[str, Balance]]:
        """Poor overlap is refused."""
        return self._overlap(comparison, group), self._balance(group)

    def _fit(self, y: np.ndarray, comparison: Comparison) -> tuple[list[Fit], np.ndarray]:
        """A regression that predicts for each row at its own dose, and then at a lower and a higher one."""
        t, rows = self.doses, len(self.doses)
        if comparison.treated is None:
            # Trees need a wide step to show a slope, and between whole numbers there is none to show.
            step = self.surprise.std() * (0.05 if self.learners.outcome is None else 0.25)
            step = max(step, np.median(np.diff(np.unique(t))))
            low, high = np.maximum(t - step, t.min()), np.minimum(t + step, t.max())
            width = high - low
        else:
            low, high, width = np.full(rows, comparison.control), np.full(rows, comparison.treated), np.ones(rows)
        basis = Basis(np.vstack([np.tile(self.basis.linear, 3), every := np.concatenate([t, low, high])]), rows)
        basis.profiles.update(self.basis.profiles)
        dose, expected = basis.linear[last := len(self.basis.linear)], np.tile(standardized(self.regression.fitted), 3)
        shapes = [dose * expected, *([] if comparison.treated is None else [dose**3])]
        shapes += basis.waves(int(np.searchsorted(basis.curved, last)), _WAVES)
        if (every > 0).all():  # Where returns diminish, the least doses hold much of the slope.
            shapes.append(np.log(every))
        start = [*(Term(shape, Inputs([last])) for shape in standardized(np.array(shapes))), *self.regression.chosen]
        return self.learners.of_outcome(basis, y, np.arange(rows), start, last), width

    def _overlap(self, comparison: Comparison, group: np.ndarray) -> Overlap:
        doses, surprise = self.doses[group], self.surprise[group]
        unexplained = min(float(surprise.var() / doses.var()), 1.0) if np.ptp(doses) else 0.0
        if unexplained < _LEAST_UNEXPLAINED:
            raise PoorOverlap(
                f"The covariates all but fix {self.name!r}: they leave {unexplained:.2%} of its variance, so its "
                "effect cannot be told from theirs."
            )
        spread, thin = np.sqrt(self.variance[group]), 0.0
        reach = np.quantile(surprise / spread, [0.001, 0.999])
        for dose in () if comparison.treated is None else comparison:
            needed = (dose - self.expected[group]) / spread
            share = (
                float(np.mean((needed < reach[0]) | (needed > reach[1]))) if doses.min() <= dose <= doses.max() else 1
            )
            if (thin := max(thin, share)) > TOLERANCE:
                raise PoorOverlap(
                    f"{thin:.0%} of the units have next to no chance of {self.name}={dose:g}. Compare doses nearer the "
                    f"median, {np.median(doses):g}, or leave out treated and control for the average slope."
                )
        return Overlap(self.expected[group], doses, thin, unexplained=unexplained)

    def _balance(self, group: np.ndarray) -> dict[str, Balance]:
        x = standardized(self.basis.linear[: len(self.names)].compress(group, axis=1))
        both = x @ standardized(np.array([self.doses[group], self.surprise[group]])).T / group.sum()
        return {name: Balance(*pair) for name, pair in zip(self.names, both.tolist(), strict=True)}


def _augmented(y: np.ndarray, width: np.ndarray, group: np.ndarray, fit: Fit, plain: np.ndarray) -> Weighted:
    actual, low, high = fit.predictions.reshape(3, -1)
    population, effects, residuals = group / group.sum(), (high - low) / width, y - actual
    weights = fit.regression.balanced(plain, np.concatenate([0 * population, -population / width, population / width]))
    value = float(population @ effects + weights @ residuals)
    score = Score(value, population * (effects - value) + weights * residuals)
    return Weighted(score, weights, float(np.sqrt((weights @ weights) * (residuals**2 @ group))))
