"""Columns whose far values would set the scale, and so flatten all the others."""

from __future__ import annotations

import numpy as np

_WILD = 20  # Widths of a column's middle 98%. A long tail seldom reaches so far, and is better left whole.
#: The standard deviation over the gap between the quartiles. It is 0.74 for a bell curve.
_LOPSIDED = 5
_LEAST_VALUES = 8
_SCORES = np.linspace(-3, 3, 25)


def fenced(x: np.ndarray, sample: np.ndarray | None = None) -> np.ndarray:
    """`x`, with any row that has a wild cell clipped to as far beyond its middle 98% as that is wide."""
    sample = _sample(x) if sample is None else sample
    edge = max(sample.shape[1] // 100, min(2, sample.shape[1] // 10))
    low, high = sample[:, edge], sample[:, -1 - edge]
    width = high - low
    wild = (width > 0) & (np.maximum(x.max(1) - high, low - x.min(1)) > _WILD * width)
    reach = np.where(wild, width, np.inf)
    return x.clip((low - reach)[:, None], (high + reach)[:, None]) if wild.any() else x


def fairly_scaled(x: np.ndarray) -> np.ndarray:
    """`x` fenced, and then more rows with whatever was lost.

    A row that spans many powers of ten, or often holds a far code for "unknown", gives way to its normal scores.
    """
    rows = list(tame := fenced(x, sample := _sample(x)))
    lost = [] if tame is x else [row - part for row, part in zip(x, tame, strict=True) if (row != part).any()]
    first, third = _quartiles_of_values(sample)
    for j in np.flatnonzero(sample[:, -1] - sample[:, 0] > 2 * _LOPSIDED * (third - first)):
        if tame[j].std() > _LOPSIDED * (third[j] - first[j]) and len(values := np.unique(sample[j])) >= _LEAST_VALUES:
            rows[j] = _normal_scores(x[j], values)
            lost.append(tame[j])
    return np.array(rows + lost) if lost else x


def _sample(x: np.ndarray) -> np.ndarray:
    return np.sort(x[:, :: 1 + x.shape[1] // 2048])


def _quartiles_of_values(ordered: np.ndarray) -> np.ndarray:
    """With ties counted once, so that neither a heap of zeros nor a common code moves them."""
    thinned = ordered[:, :: 1 + ordered.shape[1] // 128]
    seen = (thinned[:, 1:] != thinned[:, :-1]).cumsum(1)
    places = (seen < np.reshape([0.25, 0.75], (2, 1, 1)) * seen[:, -1:]).sum(2) + np.reshape([0, 1], (2, 1))
    return thinned[np.arange(len(thinned)), places.clip(max=thinned.shape[1] - 1)]


def _normal_scores(row: np.ndarray, values: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    return np.interp(row, np.quantile(values, ndtr(_SCORES)), _SCORES)
