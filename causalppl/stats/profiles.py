"""A free curve in one input, for a response that follows it more finely than a few terms can.

Seasons and daily shocks do, and so do hospitals or postcodes that are written as numbers.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import numpy as np

from causalppl.stats.basis import MOST_SORTED, Basis, Units
from causalppl.stats.view import View

_KNOTS = (32, 64, 128, 256, 512)
_ROWS_PER_KNOT = 5
_MOST_CELLS = 200_000_000
_LEAST_SIGMAS = 4


@dataclass(frozen=True, eq=False)
class Hat:
    """A term that peaks at one of the knots, and is about standardised. Its values are computed when asked for."""

    positions: np.ndarray
    knot: int
    knots: int

    def __getitem__(self, units: Units) -> np.ndarray:
        return (np.maximum(1 - np.abs(self.positions[units] - self.knot), 0) - 1 / self.knots) * self.knots**0.5


def hats(basis: Basis) -> list[Hat]:
    """The terms of the basis's `profiles`. With a knot at every value, they are the indicators of the values."""
    terms = []
    for j, count in basis.profiles.items():
        x = basis.linear[j]
        if len(knots := np.unique(x[: basis.observed])) > 1.25 * count:  # `count` may have come from a sample.
            knots = knots[np.linspace(0, len(knots) - 1, count).round().astype(int)]
        positions = np.resize(np.interp(x, knots, np.arange(len(knots))), basis.units)
        terms += [Hat(positions, knot, len(knots)) for knot in range(len(knots))]
    return terms


def wanted(basis: Basis, view: View, residuals: np.ndarray, rows: int) -> dict[int, int]:
    """The input, if any, along which neighbours' residuals most clearly agree, and the knots that it needs.

    The `residuals` are at the view's rows, and the fit rests on so many `rows`.
    """
    room = min(rows // _ROWS_PER_KNOT, _MOST_CELLS // basis.units, _KNOTS[-1])
    counts = tuple(count for count in _KNOTS if count <= min(room, basis.bins))
    squares, options = residuals**2, []
    if counts and len(basis.curved):
        ends, firsts = _stretches(basis.bins, counts)
        upto = np.array([view.totals(part).take(ends, axis=1) for part in (residuals, squares)])
        within = upto.copy()
        within[..., 1:] -= upto[..., :-1]
        within[..., firsts] = upto[..., firsts]
        sigmas = _agreement(within[0], within[1], firsts)
        options += [(sigmas[at, k], int(basis.curved[at]), counts[k]) for at, k in np.argwhere(sigmas > _LEAST_SIGMAS)]
    for j in basis.curved[basis.distinct[basis.curved] <= room].tolist():
        codes = np.unique(basis.linear[j][view.rows], return_inverse=True)[1]
        if (sigma := _agreement(np.bincount(codes, residuals), np.bincount(codes, squares), [0])[0]) > _LEAST_SIGMAS:
            options.append((sigma, j, room))
    for _, j, count in sorted(options, reverse=True):
        had, others = basis.profiles.get(j, 0), sum(basis.profiles.values())
        # Bins that are coarser than the values show only a part of what each value has of its own.
        count = int(basis.distinct[j]) if basis.distinct[j] <= min(room, 4 * count) else max(count, 2 * had)
        if had < count <= room - others + had:
            return {j: count}
    return {}


def beyond_reach(basis: Basis) -> dict[int, np.ndarray]:
    """The inputs whose values repeat, but are too many for a knot each, with each row's position among them."""
    many = basis.distinct > min(basis.observed // _ROWS_PER_KNOT, _KNOTS[-1])
    repeated = basis.distinct < 0.7 * basis.observed / (1 + basis.observed // MOST_SORTED)
    return {j: np.unique(basis.linear[j], return_inverse=True)[1] for j in np.flatnonzero(many & repeated).tolist()}


def tied_together(codes: np.ndarray, a: np.ndarray, b: np.ndarray) -> bool:
    """Whether one row's `a` clearly goes with the `b` of other rows that have its code."""
    products = np.bincount(codes, a) * np.bincount(codes, b) - np.bincount(codes, a * b)
    return bool(abs(products.sum()) > _LEAST_SIGMAS * np.linalg.norm(products))


@lru_cache(16)
def _stretches(bins: int, counts: tuple[int, ...]) -> tuple[np.ndarray, list[int]]:
    """The last bin of each stretch of equal width, for one count after another, and where each count starts."""
    ends = np.concatenate([np.arange(1, count + 1) * bins // count - 1 for count in counts])
    return ends, list(accumulate(counts[:-1], initial=0))


def _agreement(sums: np.ndarray, squares: np.ndarray, firsts: list[int]) -> np.ndarray:
    """The sum of products of residuals that share a bin, in standard deviations that allow for uneven noise."""
    products, variance = (np.add.reduceat(part, firsts, -1) for part in (sums**2 - squares, 2 * squares**2))
    return products / np.sqrt(variance + 1e-300)
