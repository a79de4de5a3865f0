"""A test for any mix of numbers and categories, and for nonlinear relations, in near-linear time.

If a is independent of b given z, any function of a and z is uncorrelated with any function of b and z, once z is
regressed out of both. This is the generalised covariance measure (Shah and Peters 2020) on a few functions of each
side, as in RCoT (Strobl, Zhang and Visweswaran 2019). The functions are fixed waves in the rank of each residual, or
of the variable itself where it has large ties. Their products are also weighted by functions of the given variables,
since they sum to nothing where the sign of the dependence changes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from causalppl.stats.basis import Basis, encode, standardized
from causalppl.stats.contingency import Codes, as_codes, strata, table_test
from causalppl.stats.independence import Dependence, IndependenceTest, by_given
from causalppl.stats.marks import Marks
from causalppl.stats.places import Places
from causalppl.stats.products import Clue, Products, verdict, whitening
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
#: How the chance of a false alarm is shared among the ways to look for dependence.
_WEIGHTED, _GROUPED, _MARKED = 8, 4, 4
#: The same, by how many functions of each side are taken together.
_OVERALL = {1: 46, 2: 18, _MOST_FEATURES + 1: 20}


class _Side(NamedTuple):
    """Functions of one variable, the plainest first, and the terms in the given ones that their means need."""

    features: np.ndarray
    terms: list[Callable[[slice], np.ndarray]]


class _Given:
    """One set of given columns, and how to take them out of others. `groups` combine those that are discrete."""

    def __init__(self, columns: Sequence[Column], codes: Sequence[Codes | None], rows: int) -> None:
        self.columns, self.rows = columns, rows
        self.groups, self.exact = strata(filter(None, codes), rows), all(codes)
        # Numbers with a few values each can have too many combinations to compare within.
        self.filled = self.groups[1] * _ROWS_PER_STRATUM <= rows
        self.stratified = self.exact and self.filled

    @cached_property
    def places(self) -> Places:
        return Places(Basis(encode(self.columns, self.rows)[0]))

    def side(self, column: Column, codes: Codes | None) -> _Side:
        terms, features = self._afresh(), []
        if codes:
            if not column.states and codes[1] > 2:
                features.append(self._residual(standardized(column.values), terms))
            common = np.argsort(-np.bincount(codes[0]), kind="stable")[: min(codes[1] - 1, _MOST_FEATURES)]
            features += [self._residual(1.0 * (codes[0] == code), terms, True, code == common[0]) for code in common]
        else:
            for y in standardized(fenced(encode([column], self.rows)[0][:_MOST_FEATURES])):
                if (left := self._residual(y, terms)) @ left > 1e-9 * self.rows:
                    count, lumpy = _WAVES if column.values.ndim == 1 else 1, _lumpy(y, left)
                    features += [self._residual(y, terms, main=lumpy) for y in waves(y if lumpy else left, count)]
        return _Side(np.array(features).reshape(-1, self.rows), terms)

    def test(self, a: _Side, b: _Side, marks: Sequence[Marks | None]) -> tuple[float, float]:
        """The p-value and the strength."""
        products = self._products(a, b)
        varied = all(len(whitening(side @ side.T, self.rows)) for side in (products.a, products.b))
        if products.spare < _LEAST_SPARE_ROWS or not varied:
            return np.nan, np.nan
        shares: Counter[int] = Counter()
        for count, share in _OVERALL.items():
            shares[min(count, max(len(a.features), len(b.features)))] += share
        clues = [(share, products.overall(count)) for count, share in shares.items()]
        if not self.stratified and self.columns:
            clues.append((_WEIGHTED, products.weighted(self.places.weights)))
        if self.filled and self.groups[1] > 1:
            clues.append((_WEIGHTED if self.stratified else _GROUPED, products.grouped(self.groups)))
        for some, other, residuals in zip(marks, (b, a), (products.b[0], products.a[0]), strict=True):
            if some:
                clues.append((_MARKED, self._marked(some, other, residuals)))
        pvalue, excess = verdict(clues)
        return pvalue, float(np.sqrt(min(excess / products.spare, 1)))

    def _marked(self, marks: Marks, other: _Side, residuals: np.ndarray) -> Clue:
        """Only the best of the marks gets a regression, without which it may just follow what the other one missed."""
        pvalue, function = marks.best(residuals)

        def closer() -> tuple[float, float]:
            terms, binary = self._afresh(), bool(np.isin(function, (0, 1)).all())
            own = _Side(self._residual(function[marks.codes], terms, binary)[None], terms)
            products = self._products(own, _Side(other.features[:1], other.terms))
            if products.spare < _LEAST_SPARE_ROWS:
                return 1.0, 0.0
            again, excess = verdict([(1, products.overall(1))])
            return again * len(marks.functions), excess

        return Clue(pvalue, 0.0, closer)

    def _afresh(self) -> list[Callable[[slice], np.ndarray]]:
        """No terms and no profiles, so that an answer does not depend on which questions came before."""
        if not self.stratified:
            self.places.basis.profiles.clear()
        return []

    def _residual(
        self, y: np.ndarray, terms: list[Callable[[slice], np.ndarray]], binary: bool = False, main: bool = True
    ) -> np.ndarray:
        if self.stratified:
            return y - (np.bincount(codes := self.groups[0], y) / np.bincount(codes))[codes]
        fitted, added = streamed(self.places.basis, y, binary, _MOST_MAIN_TERMS if main else _MOST_TERMS)
        terms.extend([standardized(fitted).__getitem__, *([added] if main else [])])
        return y - fitted

    def _products(self, a: _Side, b: _Side) -> Products:
        if self.stratified:
            return Products(a.features, b.features, self.rows - self.groups[1])
        features, used = _projected(np.vstack([a.features, b.features]), a.terms + b.terms, self.places.basis)
        return Products(
            features[: len(a.features)],
            features[len(a.features) :],
            self.rows - used,
            lambda: self.places.neighbours([side.terms[0](slice(None)) for side in (a, b)]),
        )


class Nonlinear(IndependenceTest):
    """Takes counts where a question's variables are all discrete, and residuals otherwise."""

    def __init__(self, columns: Sequence[Column], seed: int = 0) -> None:
        super().__init__(columns)
        self.seed, self.codes = seed, [codes_if_discrete(column) for column in columns]
        self._marks: dict[int, Marks | None] = {}

    def batch(self, a: np.ndarray, b: np.ndarray, given: np.ndarray) -> Dependence:
        answers = np.empty((2, len(a)))
        for members, questions in by_given(given):
            answers[:, questions] = np.array(self._given(members, a[questions].tolist(), b[questions].tolist())).T
        return Dependence(*answers)

    def _given(self, members: Sequence[int], firsts: list[int], seconds: list[int]) -> list[tuple[float, float]]:
        given = _Given([self.columns[at] for at in members], [self.codes[at] for at in members], self.rows)
        side = cache(lambda at: given.side(self.columns[at], self.codes[at]))
        answers = []
        for a, b in zip(firsts, seconds, strict=True):
            if given.exact and (first := self.codes[a]) and (second := self.codes[b]):
                answers.append(table_test(first, second, given.groups, self.seed))
            else:
                answers.append(given.test(side(a), side(b), [self._marks_of(a), self._marks_of(b)]))
        return answers

    def _marks_of(self, at: int) -> Marks | None:
        if at not in self._marks:
            if codes := self.codes[at]:
                self._marks[at] = Marks(codes, ordered=False) if codes[1] > 2 else None
            else:
                self._marks[at] = Marks.of_numbers(values) if (values := self.columns[at].values).ndim == 1 else None
        return self._marks[at]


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


def orthonormal(x: np.ndarray) -> np.ndarray:
    return whitening(x @ x.T, x.shape[1]) @ x


def _projected(
    features: np.ndarray, added: Sequence[Callable[[slice], np.ndarray]], basis: Basis
) -> tuple[np.ndarray, int]:
    """Take the terms of both sides out of both, so that only what both regressions missed can raise an alarm.

    Gives what is left, and the number of independent terms.
    """
    plain = np.vstack([np.ones(basis.units), basis.linear, basis.squares()])

    def terms(stretch: slice) -> np.ndarray:
        return np.vstack([plain[:, stretch], *(some(stretch) for some in added)])

    gram = shared = np.zeros(())
    for stretch in stretches(basis.units):
        part = terms(stretch)
        gram, shared = gram + part @ part.T, shared + features[:, stretch] @ part.T
    half = whitening(gram, basis.units)
    for stretch in stretches(basis.units):
        features[:, stretch] -= shared @ half.T @ half @ terms(stretch)
    return features, len(half)
