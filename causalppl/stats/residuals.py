"""A test for any mix of numbers and categories, and for nonlinear relations, in near-linear time.

If a is independent of b given z, any function of a and z is uncorrelated with any function of b and z, once z is
regressed out of both. This is the generalised covariance measure (Shah and Peters 2020) on a few functions of each
side, as in RCoT (Strobl, Zhang and Visweswaran 2019). The functions are fixed waves in the rank of each residual, or
of the variable itself where it has large ties.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from causalppl.stats.basis import Basis, encode, standardized
from causalppl.stats.contingency import Codes, as_codes, strata, table_test
from causalppl.stats.independence import Dependence, IndependenceTest, by_given
from causalppl.stats.streaming import streamed, stretches
from causalppl.stats.taming import fenced
from causalppl.table import Column

_WAVES = 4
#: A column of numbers with no more values than this is taken as categories.
_FEW_VALUES = 10
_MOST_FEATURES = 12
_LEAST_SPARE_ROWS = 10
#: The mean of a variable gets more terms than that of a function of its residual, which is nearly flat.
_MOST_MAIN_TERMS, _MOST_TERMS = 30, 10
_ROWS_PER_STRATUM = 10
#: The share of the rows that may have one value, or values far apart, in a column that is taken as smooth.
_LUMP = 0.1


class _Side(NamedTuple):
    """Functions of one variable, the plainest first, and the terms in the given ones that their means need."""

    features: np.ndarray
    terms: list[Callable[[slice], np.ndarray]]


class Nonlinear(IndependenceTest):
    """Takes counts where a question's variables are all discrete, and residuals otherwise."""

    def __init__(self, columns: Sequence[Column], seed: int = 0) -> None:
        super().__init__(columns)
        self.seed, self.codes = seed, [codes_if_discrete(column) for column in columns]

    def batch(self, a: np.ndarray, b: np.ndarray, given: np.ndarray) -> Dependence:
        answers = np.empty((2, len(a)))
        for members, questions in by_given(given):
            answers[:, questions] = np.array(self._given(members, a[questions].tolist(), b[questions].tolist())).T
        return Dependence(*answers)

    def _given(self, members: Sequence[int], firsts: list[int], seconds: list[int]) -> list[tuple[float, float]]:
        discrete = [codes for member in members if (codes := self.codes[member])]
        groups, exact = strata(discrete, self.rows), len(discrete) == len(members)
        # Numbers with a few values each can have too many combinations to compare within.
        stratified = exact and groups[1] * _ROWS_PER_STRATUM <= self.rows
        basis = cache(lambda: Basis(encode([self.columns[member] for member in members], self.rows)[0]))
        side = cache(lambda at: self._side(at, groups if stratified else basis()))
        answers = []
        for a, b in zip(firsts, seconds, strict=True):
            if exact and (first := self.codes[a]) and (second := self.codes[b]):
                answers.append(table_test(first, second, groups, self.seed))
            elif stratified:
                answers.append(_covariance_test(side(a).features, side(b).features, self.rows - groups[1]))
            else:
                answers.append(_projected_test(side(a), side(b), basis()))
        return answers

    def _side(self, at: int, given: Basis | Codes) -> _Side:
        terms: list[Callable[[slice], np.ndarray]] = []
        if isinstance(given, Basis):
            given.profiles.clear()  # So that an answer does not depend on which questions came before.

        def residual(y: np.ndarray, binary: bool = False, main: bool = True) -> np.ndarray:
            if not isinstance(given, Basis):
                return y - (np.bincount(given[0], y) / np.bincount(given[0]))[given[0]]
            fitted, added = streamed(given, y, binary, _MOST_MAIN_TERMS if main else _MOST_TERMS)
            terms.extend([standardized(fitted).__getitem__, *([added] if main else [])])
            return y - fitted

        column, features = self.columns[at], []
        if codes := self.codes[at]:
            if not column.states and codes[1] > 2:
                features.append(residual(standardized(column.values)))
            common = np.argsort(-np.bincount(codes[0]), kind="stable")[: min(codes[1] - 1, _MOST_FEATURES)]
            features += [residual(1.0 * (codes[0] == code), True, code == common[0]) for code in common]
        else:
            for y in standardized(fenced(encode([column], self.rows)[0][:_MOST_FEATURES])):
                if (left := residual(y)) @ left > 1e-9 * self.rows:
                    count, lumpy = _WAVES if column.values.ndim == 1 else 1, _lumpy(y, left)
                    features += [residual(wave, main=lumpy) for wave in waves(y if lumpy else left, count)]
        return _Side(np.array(features).reshape(-1, self.rows), terms)


def codes_if_discrete(column: Column) -> Codes | None:
    if column.values.ndim > 1 or (not column.states and len(np.unique(column.values[:200])) > _FEW_VALUES):
        return None
    codes = as_codes(column.values)
    return codes if column.states or codes[1] <= _FEW_VALUES else None


def _lumpy(y: np.ndarray, residuals: np.ndarray) -> bool:
    """Whether `y` is censored or coarsely rounded. Its residual's rank then follows the given variables jaggedly."""
    values, ties = np.unique(y, return_counts=True)
    gaps, tied = np.diff(values), np.minimum(ties[1:], ties[:-1]) > 1
    coarse = ties[1:][tied & (gaps > residuals.std() / 2)].sum()
    return bool(max(ties.max() - 3, coarse) > _LUMP * len(y))


def waves(values: np.ndarray, count: int) -> np.ndarray:
    """Bounded, nearly uncorrelated functions of the rank, of which the first rises steadily."""
    _, position, ties = np.unique(values, return_inverse=True, return_counts=True)
    rank = ((ties.cumsum() - ties / 2) / len(values))[position]
    return np.array([rank - 0.5, *(np.cos(np.pi * k * rank) for k in range(2, count + 1))])


def _whitening(gram: np.ndarray, length: int) -> np.ndarray:
    """The matrix that turns rows with these products, and of this length, into orthonormal ones with the same span."""
    values, vectors = np.linalg.eigh(gram)
    kept = values > 1e-10 * max(values.max(initial=0), length / 100)
    return (vectors[:, kept] / np.sqrt(values[kept])).T


def orthonormal(x: np.ndarray) -> np.ndarray:
    return _whitening(x @ x.T, x.shape[1]) @ x


def _projected_test(a: _Side, b: _Side, basis: Basis) -> tuple[float, float]:
    """Take the terms of both sides out of both, so that only what both regressions missed can raise an alarm."""
    plain, features = (
        np.vstack([np.ones(basis.units), basis.linear, basis.squares()]),
        np.vstack([a.features, b.features]),
    )

    def terms(stretch: slice) -> np.ndarray:
        return np.vstack([plain[:, stretch], *(some(stretch) for some in a.terms + b.terms)])

    gram = shared = np.zeros(())
    for stretch in stretches(basis.units):
        part = terms(stretch)
        gram, shared = gram + part @ part.T, shared + features[:, stretch] @ part.T
    half = _whitening(gram, basis.units)
    for stretch in stretches(basis.units):
        features[:, stretch] -= shared @ half.T @ half @ terms(stretch)
    return _covariance_test(features[: len(a.features)], features[len(a.features) :], basis.units - len(half))


def _covariance_test(a: np.ndarray, b: np.ndarray, spare: int) -> tuple[float, float]:
    """Half of the chance of a false alarm goes to the first function of each side, and half to all of them."""
    whole = orthonormal(a), orthonormal(b)
    if spare < _LEAST_SPARE_ROWS or not all(map(len, whole)):
        return np.nan, np.nan
    pvalue, statistic = _products_test(*whole, spare)
    if len(a) * len(b) > 1:
        pvalue = min(1, 2 * pvalue, 2 * _products_test(orthonormal(a[:1]), orthonormal(b[:1]), spare)[0])
    return pvalue, float(np.sqrt(np.clip((statistic - len(whole[0]) * len(whole[1])) / spare, 0, 1)))


def _products_test(a: np.ndarray, b: np.ndarray, spare: int) -> tuple[float, float]:
    """Whether products of the rows have mean zero.

    The products' own variance allows for noise that changes with the given variables, but is too small where rare
    events have not yet met. The variance under full independence has the opposite faults. Both must reject.
    """
    from scipy.special import chdtrc

    if not (size := len(a) * len(b)):
        return 1.0, 0.0
    sums, spread = (a @ b.T).ravel(), np.zeros((size, size))
    for start in range(0, a.shape[1], 8192):
        products = (a[:, None, start : start + 8192] * b[None, :, start : start + 8192]).reshape(size, -1)
        spread += products @ products.T
    plain = float(sums @ sums) * spare
    robust = float(sums @ np.linalg.solve(spread + 1e-9 / spare * np.eye(size), sums)) * spare / a.shape[1]
    return float(chdtrc(size, min(plain, robust))), plain
