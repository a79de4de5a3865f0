"""Score tests for adding a term to a linear, Poisson or logistic regression, and for what one left over."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

#: From the terms so far, some new ones and the effect, the squared z of each new term's weight.
Scores = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def _basis(x: np.ndarray) -> np.ndarray:
    vectors, sizes, _ = np.linalg.svd(x.T, full_matrices=False)
    return np.asarray(vectors[:, sizes > 1e-9 * sizes[0]])


def predictable(x: np.ndarray, misses: np.ndarray) -> float:
    """The root mean square of what the terms predict in a row of `misses`: the greatest that is clear, or 0."""
    from scipy.special import chdtrc

    basis, worst = _basis(x), 0.0
    for miss in misses:
        found, chance = np.square(miss @ basis).sum(), (basis.T * miss**2) @ basis
        # Satterthwaite's approximation, which allows for rows that vary unequally.
        scale = np.square(chance).sum() / (expected := np.trace(chance) + 1e-300) + 1e-300
        if chdtrc(expected / scale, found / scale) * len(misses) < 0.001:
            worst = max(worst, float(np.sqrt((found - expected) / len(miss))))
    return worst


def _scores(x: np.ndarray, new: np.ndarray, y: np.ndarray, root: np.ndarray) -> np.ndarray:
    """For each new term, the squared z of its weight in a regression whose rows have the weights `root` squared."""
    basis, whole = _basis(x * root), np.vstack([new, y]) * root
    left = whole - whole @ basis @ basis.T
    parts = left[:-1] * left[-1]
    # The larger of the plain and the robust variance, so that uneven noise and a few far rows show no curve.
    spread = np.maximum(np.square(left[:-1]).sum(1) * np.mean(left[-1] ** 2), np.square(parts).sum(1))
    return parts.sum(1) ** 2 / (spread + 1e-9 * len(y))


def linear_scores(x: np.ndarray, new: np.ndarray, y: np.ndarray) -> np.ndarray:
    return _scores(x, new, y, np.ones(len(y)))


def poisson_rate(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    rate = (y + y.mean()) / 2
    for _ in range(12):  # Iteratively reweighted least squares.
        root = np.sqrt(rate)
        weights = np.linalg.lstsq((x * root).T, (np.log(rate) + y / rate - 1) * root)[0]
        rate = np.exp((weights @ x).clip(-14, np.log(2 * y.max())))
    return rate


def poisson_scores(x: np.ndarray, new: np.ndarray, y: np.ndarray) -> np.ndarray:
    rate = poisson_rate(x, y)
    return _scores(x, new, y / rate - 1, np.sqrt(rate))


def logistic_scores(x: np.ndarray, new: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The best of those for each value against the commonest. Between any two values the model is logistic."""
    from scipy.special import expit

    values, counts = np.unique(y, return_counts=True)
    best = np.zeros(len(new))
    for value in np.delete(values, counts.argmax()):
        rows = (y == value) | (y == values[counts.argmax()])
        terms, hit, weights = x[:, rows], y[rows] == value, np.zeros(len(x))
        for _ in range(12):  # Newton's method, with a wide prior for where a term predicts perfectly.
            chance = expit(weights @ terms).clip(1e-6, 1 - 1e-6)
            spread = chance * (1 - chance)
            curvature = (terms * spread) @ terms.T + np.eye(len(x)) / 100
            weights += np.linalg.solve(curvature, terms @ (hit - chance) - weights / 100)
        best = np.maximum(best, _scores(terms, new[:, rows], (hit - chance) / spread, np.sqrt(spread)))
    return best
