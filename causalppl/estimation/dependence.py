"""Rows that hold less than their number suggests: copies, as after a careless join, and rows that share their noise."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from causalppl.errors import CausalError

_LEAST_OUTCOMES = 50
_LEAST_AGREEMENT = 0.9
#: With more, a regression learns each row from its copies. Drawing the rows with replacement gives 2.
_MOST_COPIES = 2.5
_STRETCHES = (5, 20, 100)
_LEAST_STRETCHES = 40
#: So many times the stated variance would bring a 95% interval down to 89%.
_MOST_EXCESS = 1.5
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


def refuse_runs(influence: np.ndarray) -> None:
    """Refuse where the errors of consecutive rows add up to more than those of independent rows can.

    Sorting makes their sums drift or jump too. Second differences take out a drift, and the greatest few are left out.
    """
    for size in _STRETCHES:
        if (count := len(influence) // size) < _LEAST_STRETCHES:
            break
        squares = np.sort(np.diff(influence[: count * size].reshape(count, size).sum(1), 2) ** 2)
        found, expected = squares[: -3 - count // 50].mean() / 6, influence @ influence / count
        if found > expected * max(np.exp(7 / count**0.5), _MOST_EXCESS):
            raise CausalError(
                "Neighbouring rows are alike in both treatment and outcome, beyond what the covariates explain, as in "
                "a time series or where a unit has several rows. The interval would be too narrow. Use one row for "
                "each unit, or adjust for the rows before. If they are independent and only put in order, shuffle them."
            )


def _mixed(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    keys = keys ^ values.astype(np.float64).view(np.uint64)
    keys = (keys ^ keys >> 32) * _MIXER
    return keys ^ keys >> 29
