"""Rows that hold less than their number suggests: copies, as after a careless join, and rows that share their noise."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from causalppl.errors import CausalError
from causalppl.stats.basis import standardized

_LEAST_OUTCOMES = 50
_LEAST_AGREEMENT = 0.9
#: With more, a regression learns each row from its copies. Drawing the rows with replacement gives 2.
_MOST_COPIES = 2.5
_LEAST_ROWS = 100
_REACHES = (2, 8, 32, 128)
#: So much more than the stated variance would bring a 95% interval down to 90%.
_MOST_EXCESS = 0.4
_DRIFT = 0.1  # The correlation of outcomes that lie a tenth of the table apart.
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def copies(y: np.ndarray, others: Iterable[np.ndarray]) -> np.ndarray | None:
    """How often each row is there, if chance cannot account for it.

    It cannot if rows that agree in the `others` nearly always agree in `y` too, and at many different values.
    """
    if not _LEAST_OUTCOMES <= len(np.unique(y)) <= len(y) - _LEAST_OUTCOMES:
        return None
    keys = np.zeros(len(y), dtype=np.uint64)
    for column in others:
        for values in column.reshape(len(y), -1).T:
            keys = _mixed(keys, values)
    _, row, counts = np.unique(_mixed(keys, y), return_inverse=True, return_counts=True)
    agreed = len(y) - len(counts) >= _LEAST_AGREEMENT * (len(y) - len(np.unique(keys)))
    if not agreed or len(np.unique(y[counts[row] > 1])) < _LEAST_OUTCOMES:
        return None
    if counts[row].mean() > _MOST_COPIES:
        raise CausalError(
            f"The {len(y):,} rows are copies of only {len(counts):,} different ones, in the columns that are needed. "
            "Rows must be independent, so keep one for each unit."
        )
    return counts[row]


def refuse_runs(noise: np.ndarray | None, t: np.ndarray, y: np.ndarray) -> None:
    """Refuse where rows' shares of the error go with those of the next few rows more than with those after them.

    Sorting by the outcome does that too. So does sorting by one of its effects, but only over long stretches.
    """
    if noise is None or (rows := len(noise)) < _LEAST_ROWS or not noise.any():
        return
    bound = 2 * np.abs(noise).mean()
    x = standardized(noise.clip(-bound, bound))
    sums, level = x.cumsum(), standardized(y)
    drifts = level[rows // 10 :] @ level[: -(rows // 10)] > _DRIFT * rows
    for reach in _REACHES[: 1 if drifts else None]:
        if rows < 25 * reach:
            break
        here, near, far = (sums[lag : lag + rows - 3 * reach] for lag in (0, reach, 3 * reach))
        excess = x[: len(here)] @ (2 * (near - here) - (far - near)) / len(here)
        chance = (1 + 4.5 * (6 * reach / rows) ** 0.5 / 3) ** 3 - 1  # Its cube root is about normal.
        if excess > max(chance, _MOST_EXCESS) and not _sorted(t, y):
            raise CausalError(
                "Neighbouring rows are alike in both treatment and outcome, beyond what the covariates explain, as in "
                "a time series or where a unit has several rows. The interval would be too narrow. Use one row for "
                "each unit, or adjust for the rows before. If they are independent and only put in order, shuffle them."
            )


def _sorted(t: np.ndarray, y: np.ndarray) -> bool:
    """Whether the outcome mostly steps one way, over all rows or within runs of one treatment, or seldom steps at all."""
    steps = np.sign(np.diff(y))
    if np.count_nonzero(steps) < np.count_nonzero(y != np.random.default_rng(0).permutation(y)) / 4:
        return True
    return any(abs(some.sum()) > 0.4 * np.abs(some).sum() for some in (steps, steps[np.diff(t) == 0]))


def _mixed(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    keys = keys ^ values.astype(np.float64).view(np.uint64)
    keys = (keys ^ keys >> 32) * _MIXER
    return keys ^ keys >> 29
