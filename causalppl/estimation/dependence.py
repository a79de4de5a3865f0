"""Rows that hold less than their number suggests: copies, as after a careless join, and rows that share their noise."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from causalppl.errors import CausalError
from causalppl.stats.basis import standardized

_LEAST_COPIES = 50
_LEAST_AGREEMENT = 0.9
#: With more, a regression learns each row from its copies. Drawing the rows with replacement gives 2.
_MOST_COPIES = 2.5
_LEAST_ROWS = 100
_LEAST_BLOCKS = 10
_REACHES = (2, 8, 32, 128)
#: Less than the one hardly changes the interval. More than the other is measured too roughly to allow for.
_LEAST_EXCESS, _MOST_EXCESS = 0.3, 2
_DRIFT = 0.1  # The correlation of outcomes that lie a tenth of the table apart.
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def copies(y: np.ndarray, others: Iterable[np.ndarray], t: np.ndarray | None = None) -> np.ndarray | None:
    """How often each row is there, if chance cannot account for it.

    It cannot if rows that agree in the `others` nearly always agree in `y` and `t` too, and shuffled ones do not.
    """
    distinct = len(np.unique(y))
    if distinct > len(y) - _LEAST_COPIES or (t is None and distinct < _LEAST_COPIES):
        return None
    keys, ends = _keys(others, len(y)), _keys([y] if t is None else [y, t], len(y))
    if (kinds := len(np.unique(keys))) < _LEAST_COPIES or kinds > len(y) - _LEAST_COPIES:
        return None
    _, row, counts = np.unique(keys + _MIXER * ends, return_inverse=True, return_counts=True)
    by_chance = len(np.unique(keys + _MIXER * np.random.default_rng(0).permutation(ends))) - kinds
    if (
        by_chance < _LEAST_COPIES
        or len(counts) - kinds > (1 - _LEAST_AGREEMENT) * by_chance
        or (counts > 1).sum() < _LEAST_COPIES
    ):
        return None
    if counts[row].mean() > _MOST_COPIES:
        raise CausalError(
            f"The {len(y):,} rows are copies of only {len(counts):,} different ones, in the columns that are needed. "
            "Rows must be independent, so keep one for each unit."
        )
    return counts[row]


def shared_noise(noise: np.ndarray, t: np.ndarray, y: np.ndarray) -> float:
    """How many times greater the variance is because rows' shares of the error go with those of the next few rows.

    Sorting by the outcome makes them do that too. So does sorting by one of its effects, but only over long stretches.
    """
    if (rows := len(noise)) < _LEAST_ROWS:
        return 1
    bound, level = 2 * np.abs(noise).mean(), standardized(y)
    x, drifts = standardized(noise.clip(-bound, bound)), level[rows // 10 :] @ level[: -(rows // 10)] > _DRIFT * rows
    excess = max(_excess(x, reach) for reach in _REACHES[: 1 if drifts else None] if rows >= 25 * reach)
    if excess < _LEAST_EXCESS or _sorted(t, y):
        return 1
    if excess > _MOST_EXCESS:
        raise CausalError(
            "Neighbouring rows are alike in both treatment and outcome, beyond what the covariates explain, as in a "
            "time series or where a unit has several rows. The interval would be too narrow. Use one row for each "
            "unit, or adjust for the rows before. If they are independent and were only put in order, shuffle them."
        )
    return 1 + excess


def _excess(x: np.ndarray, reach: int) -> float:
    """Twice the autocorrelations up to `reach`, beyond the level of those after, unless that may be chance."""
    sums = x.cumsum()
    here, near, far = (sums[lag : lag + len(x) - 3 * reach] for lag in (0, reach, 3 * reach))
    excess = float(x[: len(here)] @ (2 * (near - here) - (far - near)) / len(here))
    return excess if np.cbrt(1 + excess) > 1 + 1.5 * (6 * reach / len(x)) ** 0.5 else 0  # That root is about normal.


def _sorted(t: np.ndarray, y: np.ndarray) -> bool:
    """Whether the arms come in a few blocks, or the outcome steps seldom, or mostly one way."""
    steps, same = np.sign(np.diff(y)), np.diff(t) == 0
    shuffled = np.count_nonzero(y != np.random.default_rng(0).permutation(y))
    if np.count_nonzero(~same) < _LEAST_BLOCKS or np.count_nonzero(steps) < shuffled / 4:
        return True
    return any(abs(some.sum()) > 0.4 * np.abs(some).sum() for some in (steps, steps[same]))


def _keys(columns: Iterable[np.ndarray], rows: int) -> np.ndarray:
    """A hash of each row."""
    keys = np.zeros(rows, dtype=np.uint64)
    for column in columns:
        for values in column.reshape(rows, -1).T:
            keys ^= values.astype(np.float64).view(np.uint64)
            keys = (keys ^ keys >> 32) * _MIXER
            keys ^= keys >> 29
    return keys
