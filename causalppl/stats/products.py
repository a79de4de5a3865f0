"""Ways to ask whether products of two variables' residuals have mean zero, and one p-value for them all.

The products' own variance allows for noise that changes with the given variables, but is too small where rare events
have not yet met. The variance under full independence has the opposite faults. So both must reject.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from causalppl.stats.contingency import Codes
from causalppl.stats.neighbours import Neighbours
from causalppl.stats.streaming import stretches

#: Only a p-value between these is worth a closer look.
_DOUBTFUL, _SETTLED = 0.1, 1e-12
_MOST_WEIGHTED = 4
_MOST_MULTIPLE = 3


class Clue(NamedTuple):
    """A p-value, how far its statistic passes what chance gives, and both again after a look that costs more."""

    pvalue: float
    excess: float
    closer: Callable[[], tuple[float, float]]


def verdict(clues: Iterable[tuple[float, Clue]]) -> tuple[float, float]:
    """Each clue comes with its share of the chance of a false alarm. Gives the p-value and the greatest excess."""
    shares, found = zip(*clues, strict=True)
    prices, least, most = sum(shares) / np.array(shares), 1.0, 0.0
    for price, (pvalue, excess, closer) in sorted(zip(prices, found, strict=True), key=lambda x: x[0] * x[1].pvalue):
        if least > _SETTLED and price * pvalue < least:
            again, excess = closer() if price * pvalue < _DOUBTFUL else (pvalue, excess)
            least = min(least, price * max(pvalue, again))
        most = max(most, excess)
    return float(least), most


class Products:
    """`a` and `b` have a row for each function of a variable, the plainest first, less its mean given the others."""

    def __init__(
        self, a: np.ndarray, b: np.ndarray, spare: int, neighbours: Callable[[], Neighbours | None] = lambda: None
    ) -> None:
        self.a, self.b, self.spare, self._neighbours = a, b, spare, neighbours

    def overall(self, count: int) -> Clue:
        """Over all rows, for the first `count` functions of each side together."""
        a, b = self.a[:count], self.b[:count]
        left, right = whitening(a @ a.T, a.shape[1]), whitening(b @ b.T, b.shape[1])
        if not (size := len(left) * len(right)):
            return Clue(1.0, 0.0, lambda: (1.0, 0.0))
        spread = np.eye(size) * 1e-9 / self.spare
        for stretch in stretches(a.shape[1]):
            products = _outer(left @ a[:, stretch], right @ b[:, stretch])
            spread += products @ products.T

        def judged(raw: np.ndarray) -> tuple[float, float]:
            sums = (left @ raw @ right.T).ravel()
            plain, robust = sums @ sums * self.spare, sums @ np.linalg.solve(spread, sums) * self.spare / a.shape[1]
            return _chance(size, min(plain, robust)), plain - size

        return self._clue(count, lambda a, b: a @ b.T, judged)

    def weighted(self, weights: Callable[[slice], np.ndarray]) -> Clue:
        """For the one product and the one function of the given variables that go together most.

        This finds dependence whose sign changes with them. Half of the chance goes to the first product.
        """
        a, b, parts = self.a[:_MOST_WEIGHTED], self.b[:_MOST_WEIGHTED], stretches(self.a.shape[1])

        def scores(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            return np.sum([_outer(a[:, part], b[:, part]) @ weights(part).T for part in parts], axis=0) / errors

        moments = np.zeros(())
        for part in parts:
            first, second = a[:, part] ** 2, b[:, part] ** 2
            squares = np.vstack([np.ones(first.shape[1]), first, second, _outer(first, second)])
            moments = moments + squares @ np.square(weights(part)).T
        total, first, second, robust = np.split(moments, np.cumsum([1, len(a), len(b)]))
        variances = np.maximum(_outer(first, second) / (total + 1e-30), robust) * a.shape[1] / self.spare
        errors, prices = np.sqrt(variances + 1e-9), np.full(robust.shape, 2.0 * (robust.size - total.size))
        prices[0] = total.size * (2 if len(robust) > 1 else 1)
        return self._clue(_MOST_WEIGHTED, scores, lambda z: best_of(z, prices)[:2])

    def grouped(self, groups: Codes) -> Clue:
        """For the first product, whose sign may differ by group. Among many groups, chance gives a large excess."""
        (a, b), codes = (self.a[0] ** 2, self.b[0] ** 2), groups[0]
        plain = np.bincount(codes, a) * np.bincount(codes, b) / np.maximum(np.bincount(codes) - 1, 1)
        errors = np.sqrt(np.maximum(plain, np.bincount(codes, a * b)) + 1e-9)
        return self._clue(
            1,
            lambda a, b: np.bincount(codes, a[0] * b[0]) / errors,
            lambda z: (_chance(len(z), z @ z), z @ z - len(z) - 3 * np.sqrt(2 * len(z))),
        )

    def _clue(
        self,
        count: int,
        summed: Callable[[np.ndarray, np.ndarray], np.ndarray],
        judged: Callable[[np.ndarray], tuple[float, float]],
    ) -> Clue:
        """Dependence shows only within a row. What both regressions missed shows between near rows too, by about half.

        So a closer look takes a multiple of the sums between near rows off each sum, but never past zero. That costs
        power, so the multiple grows with the signs of a pattern. The first product suffers most, and always gets one.
        """
        a, b = self.a[:count], self.b[:count]
        found = judged(sums := summed(a, b))

        def closer() -> tuple[float, float]:
            if self._near is None:
                return found
            near, pattern = self._near
            if (multiple := min(max(pattern + 1.5, 1) if count == 1 else pattern, _MOST_MULTIPLE)) <= 0:
                return found
            around_a, around_b = (np.array([near.passed_on(row) for row in side]) for side in (a, b))
            missed = multiple * (summed(around_a, b) + summed(a, around_b)) / 2
            return judged(sums - missed.clip(np.minimum(sums, 0), np.maximum(sums, 0)))

        return Clue(*found, closer)

    @cached_property
    def _near(self) -> tuple[Neighbours, float] | None:
        """The neighbours, and by how many standard errors they agree in what the first functions share."""
        if (near := self._neighbours()) is None:
            return None
        a, b = self.a[0], self.b[0]
        return near, near.agreement(a * np.linalg.norm(b) + b * np.copysign(np.linalg.norm(a), a @ b))


def best_of(scores: np.ndarray, prices: np.ndarray | float) -> tuple[float, float, int]:
    """Bonferroni's p-value for standard normal scores, the excess of the best, and its place."""
    at = int((gains := scores**2 - 2 * np.log(prices)).argmax())
    price = np.broadcast_to(prices, scores.shape).flat[at]
    return float(price * _chance(1, scores.flat[at] ** 2)), float(gains.flat[at] - 1), at


def whitening(gram: np.ndarray, length: int) -> np.ndarray:
    """The matrix that turns rows with these products, and of this length, into orthonormal ones with the same span."""
    values, vectors = np.linalg.eigh(gram)
    kept = values > 1e-10 * max(values.max(initial=0), length / 100)
    return (vectors[:, kept] / np.sqrt(values[kept])).T


def _outer(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a[:, None] * b[None]).reshape(-1, a.shape[1])


def _chance(freedom: int, statistic: float) -> float:
    from scipy.special import chdtrc

    return float(chdtrc(freedom, statistic))
