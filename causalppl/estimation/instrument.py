"""An instrument's effect on the outcome, divided by its effect on the treatment."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np

from causalppl.errors import CausalError
from causalppl.estimation.doses import Doses
from causalppl.estimation.nuisance import Covariates, Learners
from causalppl.estimation.scores import Answer, Comparison, Estimator, Score
from causalppl.stats.basis import Basis, standardized
from causalppl.stats.regression import regress

_LEAST_STRENGTH = 10
#: For a curve that was searched for, since the best of many useless ones can reach 20.
_LEAST_FOUND_STRENGTH = 40


class _Weak(CausalError):
    pass


def ratio(name: str, on_outcome: Estimator, on_treatment: Estimator, levels: Sequence[Comparison]) -> Estimator:
    """`levels` are the instrument's own comparisons. They are combined into the one that moves the treatment most."""

    def answer(comparison: Comparison, group: np.ndarray) -> Answer:
        moves = [on_treatment(level, group) for level in levels]
        influences = np.array([move.score.influence for move in moves])
        values, covariance = np.array([move.score.value for move in moves]), influences @ influences.T
        weights = np.linalg.solve(covariance + (1e-12 * values @ values + 1e-300) * np.eye(len(levels)), values)
        if not (strength := float(weights @ values) / len(levels)) >= _LEAST_STRENGTH:
            raise _Weak(
                f"{name!r} is too weak an instrument: its F statistic for the treatment is {strength:.2g}, and must be "
                f"at least {_LEAST_STRENGTH}. Use more rows or another instrument."
            )
        weights /= weights @ values
        width = 1.0 if comparison.treated is None else comparison.treated - (comparison.control or 0)
        reduced = _combined([on_outcome(level, group).score for level in levels], weights) * width
        first = _combined([move.score for move in moves], weights)
        score = Score(reduced.value, reduced.influence - reduced.value * first.influence)
        return Answer(
            score, moves[0].overlap, moves[0].balance, None, _fieller(score, first), strength, score.influence
        )

    return answer


def numeric(exposure: Doses, t: np.ndarray, y: np.ndarray) -> Estimator:
    """The ratio for the part of a numeric instrument that the covariates do not explain."""
    basis, rows, terms = exposure.basis, np.arange(len(y)), exposure.regression.chosen
    outcome, treatment = (v - exposure.learners.of_outcome(basis, v, rows, terms)[0].predictions for v in (y, t))
    push = exposure.surprise / exposure.variance
    found = ratio(exposure.name, _covariance(push, outcome), _covariance(push, treatment), [Comparison()])

    def answer(comparison: Comparison, group: np.ndarray) -> Answer:
        overlap, balance = exposure.diagnostics(Comparison(), group)
        return replace(found(comparison, group), overlap=overlap, balance=balance)

    return answer


def predicted(
    name: str, plain: Covariates, full: Covariates, t: np.ndarray, y: np.ndarray, learners: Learners
) -> Estimator:
    """The ratio for what the instrument adds to the prediction of the treatment. `full` holds it, and `plain` not.

    Each row's prediction comes from the others, or its own noise would pass for the instrument's doing.
    """
    basis, rows = Basis(plain.x), np.arange(len(y))
    regression, expected = learners.of_treatment(basis, t)
    push = learners.of_treatment(Basis(full.x), t).predictions - expected
    push = standardized(push - regress(basis, push, start=regression.chosen).held_out)
    left = y - learners.of_outcome(basis, y, rows, regression.chosen)[0].predictions
    # A prediction that runs against the treatment is noise.
    return ratio(name, _covariance(push, left), _covariance(push, t - expected, least=0), [Comparison()])


def _covariance(push: np.ndarray, residuals: np.ndarray, least: float = -np.inf) -> Estimator:
    """Outcome and treatment must meet the same `push`. Two fitted slopes would each weigh a curve in their own way."""

    def answer(_: Comparison, group: np.ndarray) -> Answer:
        products = group * (push - push[group].mean()) * (residuals - residuals[group].mean()) / group.sum()
        score = Score(max(float(products.sum()), least), products - group * products[group].mean())
        return Answer(score, None)

    return answer


def unless_weak(first: Estimator, second: Callable[[], Estimator]) -> Estimator:
    """An instrument with next to no slope may still move the treatment along a curve."""
    second = cache(second)

    def answer(comparison: Comparison, group: np.ndarray) -> Answer:
        try:
            return first(comparison, group)
        except _Weak:
            with suppress(_Weak):
                if ((found := second()(comparison, group)).first_stage or 0) >= _LEAST_FOUND_STRENGTH:
                    return found
            raise

    return answer


def _combined(scores: Sequence[Score], weights: np.ndarray) -> Score:
    return Score(float(weights @ [score.value for score in scores]), weights @ [score.influence for score in scores])


def _fieller(score: Score, first: Score) -> tuple[float, float]:
    """The effects that Anderson and Rubin's test accepts, which holds however weak the instrument. `first` is 1."""
    square = min(score.quantile**2, 0.95 * _LEAST_STRENGTH)
    a, b = 1 - square * first.stderr**2, square * float(score.influence @ first.influence)
    root = math.sqrt(b * b + a * square * score.stderr**2)
    return float(score.value - (b + root) / a), float(score.value - (b - root) / a)
