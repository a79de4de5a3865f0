"""An estimate with each row's share of its error, and what the estimators hand back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from causalppl.estimation.overlap import Overlap
from causalppl.estimation.sensitivity import Sensitivity


@dataclass(frozen=True, eq=False)
class Score:
    """The estimate's error is about the sum of `influence`, whose terms are independent."""

    value: float
    influence: np.ndarray

    def __add__(self, other: Score) -> Score:
        return Score(self.value + other.value, self.influence + other.influence)

    def __sub__(self, other: Score) -> Score:
        return self + other * -1

    def __mul__(self, factor: float) -> Score:
        return Score(self.value * factor, self.influence * factor)

    def allowing_for(self, squared_bias: float) -> Score:
        return Score(self.value, self.influence * np.sqrt(1 + squared_bias / (self.stderr**2 or 1)))

    @property
    def stderr(self) -> float:
        return float(np.sqrt(self.influence @ self.influence))

    @property
    def quantile(self) -> float:
        """Student's, for 95%. Where a few rows carry the variance, it has few degrees of freedom (Satterthwaite)."""
        from scipy.special import stdtrit

        shares = (self.influence / (self.stderr or 1)) ** 2
        freedom = 2 / max(shares @ shares - 1 / len(shares), 1e-12)
        return float(stdtrit(np.clip(freedom, 3, len(shares) - 1), 0.975))

    @property
    def interval(self) -> tuple[float, float]:
        reach = self.quantile * self.stderr
        return self.value - reach, self.value + reach


class Comparison(NamedTuple):
    """Two arms by their positions, or two doses. Neither is given for the slope in a continuous treatment."""

    treated: float | None = None
    control: float | None = None


class Balance(NamedTuple):
    """How a covariate goes with the treatment, before and after adjustment.

    For arms it is the difference of their means in standard deviations, and for doses a correlation.
    """

    before: float
    after: float


@dataclass(frozen=True, eq=False)
class Answer:
    score: Score
    overlap: Overlap | None
    balance: Mapping[str, Balance] = field(default_factory=dict)
    sensitivity: Sensitivity | None = None
    #: Where it is not the score's own.
    interval: tuple[float, float] | None = None
    first_stage: float | None = None
    #: Each row's share of the error that its covariates cannot foretell.
    noise: np.ndarray | None = None

    def widened(self, factor: float) -> Answer:
        """With a standard error so many times as great."""
        value, (low, high) = self.score.value, self.interval or self.score.interval
        interval = value + factor * (low - value), value + factor * (high - value)
        sensitivity = self.sensitivity and replace(self.sensitivity, interval=interval)
        score = Score(value, factor * self.score.influence)
        return replace(self, score=score, sensitivity=sensitivity, interval=interval)


#: Answers for a comparison among the rows that a mask picks.
Estimator = Callable[[Comparison, np.ndarray], Answer]
