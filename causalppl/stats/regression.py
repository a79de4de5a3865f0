"""A regression that finds its own curves, steps and interactions, in time linear in the rows.

It starts from the inputs, and adds terms in the manner of MARS (Friedman 1991). It has no settings to tune.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from causalppl.stats import profiles, ridge
from causalppl.stats.basis import Basis, Inputs, Term
from causalppl.stats.terms import Growth, Sample, grow
from causalppl.stats.view import View

_ROWS_PER_TERM = 6
_SEARCHED = 3000
_THOROUGH = 3


class Curves(NamedTuple):
    """The part of a fit that its plain terms cannot give, its gain in twice the log likelihood, and its freedom."""

    coefficients: np.ndarray
    gain: float
    freedom: float


@dataclass(frozen=True, eq=False)
class Regression:
    """A fit to some rows of a basis.

    Attributes:
        terms: one row for each, at every unit of the basis.
        design: the same at the fitted `rows`.
        chosen: the terms that the fit did not start with.
        plain: which terms are the constant, the inputs, their profiles and their slopes on each side.
        view: at the rows that were searched first.
        indices: if it has a network, the sums of covariates that this follows, at the fitted rows.
    """

    terms: np.ndarray
    design: np.ndarray
    rows: np.ndarray
    chosen: list[Term]
    plain: np.ndarray
    fit: ridge.Ridge
    offset: float
    observed: int
    view: View
    indices: np.ndarray | None = None

    @cached_property
    def index(self) -> np.ndarray:
        return self.fit.coefficients @ self.terms + self.offset

    @cached_property
    def fitted(self) -> np.ndarray:
        """The mean response at every unit."""
        return self._mean(self.index)

    @cached_property
    def held_out(self) -> np.ndarray:
        """The same, each from coefficients that were fitted without that unit, or any copy of it.

        Least squares gives them exactly, and logistic regression by one Newton step.
        """
        fit, observed = self.fit, self.observed
        index, copies = self.index.copy(), range(0, len(self.index), observed)
        for start in range(0, len(self.rows), ridge.CHUNK):
            stretch = slice(start, start + ridge.CHUNK)
            pull = fit.inverse @ self.design[:, stretch]
            reach = np.einsum("kn,kn->n", pull, self.design[:, stretch])
            leverage = reach if fit.weights is None else reach * fit.weights[stretch]
            errors = fit.residuals[stretch] / np.maximum(1 - leverage, 1e-6)
            rows = stretch if len(self.rows) == observed else self.rows[stretch]
            index[:observed][rows] -= reach * errors
            for offset in copies[1:]:
                twins = self.terms[:, offset : offset + observed][:, rows]
                index[offset : offset + observed][rows] -= np.einsum("kn,kn->n", pull, twins) * errors
        return self._mean(index)

    @cached_property
    def curves(self) -> Curves:
        fit, plain, curved = self.fit, self.plain, ~self.plain
        if plain.all():
            return Curves(np.zeros(len(plain)), 0, 0)
        square = fit.curvature[plain][:, plain]
        coefficients = fit.coefficients * curved
        square.flat[:: len(square) + 1] += 1e-8 * square[0, 0]
        coefficients[plain] = -np.linalg.solve(square, fit.curvature[plain] @ coefficients)
        freedom = (fit.inverse[curved] * fit.curvature[curved]).sum()
        return Curves(coefficients, coefficients @ fit.curvature @ coefficients / fit.noise, freedom)

    def balanced(self, weights: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Weights on the fitted rows, moved least so that they sum each term as `target` does over all units.

        A weighted sum of residuals then carries the error of the coefficients too, also where the fit extrapolates.
        """
        return weights + self.fit.inverse @ (self.terms @ target - self.design @ weights) @ self.design

    def _mean(self, index: np.ndarray) -> np.ndarray:
        return index if self.fit.weights is None else ridge.sigmoid(index)


def regress(
    basis: Basis,
    y: np.ndarray,
    rows: np.ndarray | None = None,
    *,
    binary: bool = False,
    start: Sequence[Term] = (),
    most: int = 100,
    sides: np.ndarray | None = None,
    thorough: bool = False,
) -> Regression:
    """Fit `y` at the increasing, observed `rows`, by least squares or, if it is `binary`, by logistic regression.

    `start` holds standardised terms to begin with, the most wanted first. As many are used as the rows can bear. One
    that is as long as the observed units is the same for their copies. At `most` so many more are chosen.

    With `sides`, which sort `rows` by the last input of a paired basis, each side has its own slope in every input.
    A `thorough` search that finds any term goes on with more rows.
    """
    rows = np.arange(basis.observed) if rows is None else rows
    offset = 0.0 if binary else float(y.mean())
    found = search(basis, y := y - offset, rows, binary, start, most, sides, thorough)
    terms, count = found.terms(slice(None)), len(found.given) + found.slopes
    design = terms[:, : len(rows)] if len(rows) == basis.observed else terms.take(rows, axis=1)
    fit = found.fit if found.whole else ridge.fit(design, y, binary, found.guess)
    plain = np.zeros(len(terms), dtype=bool)
    plain[: found.fixed] = plain[len(found.given) : count] = True
    chosen = list(map(Term, terms[count:], found.growth.supports[count:]))
    return Regression(terms, design, rows, chosen, plain, fit, offset, basis.observed, found.view)


class Search(NamedTuple):
    """The terms of a regression, as a way to compute them.

    Attributes:
        fixed: how many of the `given` terms are the constant, the inputs and their profiles.
        fit: to the rows that were searched, which may be the `whole`.
        guess: at the coefficients for all rows.
        view: at the rows that were searched first.
    """

    basis: Basis
    given: list[np.ndarray | profiles.Hat]
    fixed: int
    slopes: int
    growth: Growth
    fit: ridge.Ridge
    whole: bool
    guess: np.ndarray
    view: View

    def terms(self, units: slice) -> np.ndarray:
        """At all units, or at a stretch of the observed ones."""
        given, slopes = len(self.given), self.slopes
        terms = np.empty((len(self.guess), len(range(self.basis.units)[units])))
        for term, values in zip(terms, self.given, strict=False):
            part = values[units]
            term.reshape(-1, len(part))[:] = part
        np.multiply(terms[1 : 1 + slopes], terms[len(self.basis.inputs)], out=terms[given : given + slopes])
        return self.growth.fill(terms, units)


def search(
    basis: Basis,
    y: np.ndarray,
    rows: np.ndarray,
    binary: bool,
    start: Sequence[Term] = (),
    most: int = 100,
    sides: np.ndarray | None = None,
    thorough: bool = False,
) -> Search:
    """Choose the terms for `regress`. Unless it is binary, `y` should be centred."""
    inputs = 1 + len(basis.inputs)
    evidence = min(len(y), 4 * int(min(y.sum(), len(y) - y.sum()))) if binary else len(y)
    room = max(evidence // _ROWS_PER_TERM - inputs // 2, 2)
    hats, start = profiles.hats(basis), start[: room // 2]
    given = [np.broadcast_to(1.0, basis.observed), *basis.inputs, *hats, *(term.values for term in start)]
    slopes = 0 if sides is None else min(inputs - 2, room // 2 - len(start))
    none, each = Inputs(), [Inputs([j]) for j in range(inputs - 1)]
    growth = Growth([none, *each, *[none] * len(hats), *(term.inputs for term in start), *each[:slopes]])
    count, views = len(given) - len(hats) + slopes, []
    kinds = y > 0 if binary else np.zeros(len(y), dtype=bool) if sides is None else sides
    for effort in (1, _THOROUGH) if thorough else (1,):
        units = rows[some := searched(kinds, effort)]
        design = np.empty((len(given) + slopes, len(units)))
        for row, term in zip(design, given, strict=False):
            row[:] = term[: len(units)] if len(units) == basis.observed else term[units]
        np.multiply(design[1 : 1 + slopes], design[inputs - 1], out=design[len(given) :])
        views.append(basis.view(units))
        sample = Sample(basis, views[-1], y[some], binary, joint=effort == 1)
        fit = grow(growth, sample, design, min(inputs + room - count, most))
        if len(units) == len(rows) or not growth.recipes:
            break
    inexact = fit.residuals @ fit.residuals > 1e-8 * y[some] @ y[some]
    if inexact and (finer := profiles.wanted(basis, views[-1], fit.residuals, evidence)):
        basis.profiles.update(finer)
        return search(basis, y, rows, binary, start, most, sides, thorough)
    guess = fit.coefficients.copy()
    if binary:  # The searched rows may hold more than their share of a rare class.
        guess[0] += np.log((y.sum() + 1) / (y[some].sum() + 1) * ((1 - y[some]).sum() + 1) / ((1 - y).sum() + 1))
    return Search(basis, given, inputs + len(hats), slopes, growth, fit, len(units) == len(rows), guess, views[0])


def searched(kinds: np.ndarray, effort: int) -> np.ndarray | slice:
    """The rows on which terms are chosen, the same each time, with as many as can be of the rarer of two kinds.

    What two regressions both miss on m rows biases a doubly robust estimate by about 1 / m. So m need only grow as the
    square root of the rows, for that bias to keep pace with the standard error.
    """
    if (size := int(effort * (_SEARCHED * len(kinds)) ** 0.5)) >= len(kinds):
        return slice(None)
    rare, common = sorted((np.flatnonzero(kinds), np.flatnonzero(~kinds)), key=len)
    rng, few = np.random.default_rng(0), min(len(rare), size // 2)
    return np.sort(
        np.concatenate([rng.choice(rare, few, replace=False), rng.choice(common, size - few, replace=False)])
    )
