"""Families of counts, which share one uniform between worlds."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causalppl.program.noise.continuous import Scipy
from causalppl.program.noise.coupling import example, score_within
from causalppl.program.noise.discrete import UNIFORM

_MOST_TABULATED = 1000
_WALKED_UNITS = 500  # With fewer, the steps cost more than a search.
_WALKED_MEAN, _WALKED_NOISE, _WALKED_STEPS = 100, 5.0, 200  # Farther out, a sum from zero loses the upper tail.


@dataclass(frozen=True)
class Count(Scipy):
    """A family of counts, with one of the `laws`. `most` reads the largest count where there is one."""

    most: Callable[[Any], Tensor] | None = None
    name = UNIFORM

    @property
    def finite(self) -> bool:
        return self.most is not None

    def noise(self, d: Any, value: Tensor, fresh: Tensor) -> Tensor:
        lower, upper = self._apply(self._law.cdf, d, value - 1), self._apply(self._law.sf, d, value)
        z = score_within(lower, self.log_prob(d, value).exp(), upper, fresh)
        return torch.where(z.isinf(), math.nan, z)

    def log_prob(self, d: Any, value: Tensor) -> Tensor:
        return self._apply(self._law.logpmf, d, value)

    def table(self, d: Any) -> tuple[Tensor, Tensor] | None:
        if self.most is None or self.most(d) > _MOST_TABULATED:
            return None
        counts = torch.arange(int(self.most(d)) + 1).to(example(d))
        return counts, self.log_prob(d, counts).exp()

    def _quantile(self, z: np.ndarray, *args: np.ndarray) -> np.ndarray:
        """The least count whose cdf reaches the noise's. scipy's own `ppf` is slow, and loses the upper tail."""
        flat, columns = z.ravel(), [arg.ravel() for arg in args]
        counts = np.full(z.size, np.nan)
        if hasattr(self._law, "is_summed"):
            most = columns[0].max(initial=0, where=np.isfinite(columns[0]))
            counts = _walk(self._law, flat, columns, math.inf, int(most) + 1, 1)
        elif hasattr(self._law, "ratio") and z.size >= _WALKED_UNITS:
            counts = _walk(self._law, flat, columns, _WALKED_MEAN, _WALKED_STEPS, _WALKED_UNITS // 10)
        if (rest := np.flatnonzero(np.isnan(counts))).size:
            counts[rest] = _search(self._law, flat[rest], [column[rest] for column in columns])
        return counts.reshape(z.shape)


def _walk(law: Any, z: np.ndarray, columns: list[np.ndarray], mean: float, steps: int, fewest: int) -> np.ndarray:
    """Add up the masses from zero, which for small counts is ten times as quick as a search.

    It leaves NaN for units past the `mean` or the `steps`, and for the last ones once under the `fewest` are left.
    """
    from scipy.special import ndtr

    counts, log_mass = np.full(z.size, np.nan), law.log_zero(*columns)
    todo = np.flatnonzero((law.stats(*columns)[0] < mean) & (np.abs(z) < _WALKED_NOISE) & (log_mass > -600))
    mass, columns = np.exp(log_mass[todo]), [column[todo] for column in columns]
    short = ndtr(z[todo]) - mass
    for start in range(0, steps, 8):
        passed = np.zeros(todo.size, dtype=np.uint8)
        for k in range(start + 1, start + 9):
            passed += short > 0
            mass *= law.ratio(k, *columns)
            short -= mass
        done, left = np.flatnonzero(passed < 8), np.flatnonzero(passed == 8)
        counts[todo[done]] = start + passed[done].astype(float)
        todo, mass, short, *columns = (array[left] for array in (todo, mass, short, *columns))
        if todo.size < fewest:
            break
    return counts


def _search(law: Any, z: np.ndarray, columns: list[np.ndarray]) -> np.ndarray:
    """Step away from a normal guess by doubling strides, and then bisect."""
    from scipy.special import ndtr

    level = ndtr(-np.abs(z))
    mean, variance = law.stats(*columns)
    guess = np.floor(np.nan_to_num(mean + np.sqrt(variance) * z, posinf=0)).clip(0)
    low, high = np.full(z.shape, -1.0), np.full(z.shape, np.inf)
    todo, stride = np.flatnonzero(np.isfinite(z)), 1.0
    while todo.size:
        enough, left = np.empty(todo.size, dtype=bool), z[todo] < 0
        for side, tail, sign in ((left, law.cdf, 1), (~left, law.sf, -1)):
            if (at := todo[side]).size:
                gap = sign * (tail(guess[at], *(column[at] for column in columns)) - level[at])
                enough[side] = ~(gap < 0)  # Invalid parameters give NaN, which must end the search too.
        high[todo[enough]], low[todo[~enough]] = guess[todo[enough]], guess[todo[~enough]]
        middle = np.floor((low[todo] + high[todo]) / 2)
        down, up = np.maximum(high[todo] - stride, middle), np.minimum(low[todo] + stride, middle)
        guess[todo] = np.where(np.isinf(high[todo]), up, np.where(low[todo] < 0, down, middle))
        todo = todo[(high[todo] - low[todo] > np.maximum(1, 1e-15 * low[todo])) & (stride < 1e300)]
        stride *= 2
    return high
