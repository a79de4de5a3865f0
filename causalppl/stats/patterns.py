"""A quick look for what a regression has left in its residuals, where no single term would show it."""

from __future__ import annotations

import numpy as np

from causalppl.stats.basis import standardized

MOST_INPUTS = 12
_FREQUENCIES = np.array([2, 3, 4], dtype=np.float32)


def chance_of_pattern(x: np.ndarray, curved: np.ndarray, y: np.ndarray, residuals: np.ndarray) -> float:
    """Roughly the least p-value of several families of terms. `x` has standardised inputs, the foremost first."""
    x, (y, residuals) = x.astype(np.float32), standardized(np.array([y, residuals])).astype(np.float32)
    indices = (leading_direction(inputs, curved, y) @ inputs for inputs in (x, x * x - 1))
    return min(_of_products(x, residuals), *(_of_waves(index, residuals) for index in indices))


def by_relevance(x: np.ndarray, chosen: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The inputs that go most with the response and with the terms that it needed, the foremost first."""
    marks = standardized(np.vstack([y, chosen, np.abs(chosen)]))
    shares = (x @ marks.T) ** 2 + (standardized(np.abs(x)) @ marks.T) ** 2
    return np.argsort(-shares.sum(1), kind="stable")[:MOST_INPUTS]


def leading_direction(x: np.ndarray, curved: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The weights of the `curved` inputs in a linear fit, scaled so that their sum has a variance of about 1."""
    gram = x @ x.T / len(y) + 1e-3 * np.eye(len(x), dtype=x.dtype)
    weights = np.linalg.solve(gram, x @ y / len(y)) * curved
    return weights / np.sqrt(weights @ gram @ weights + 1e-30)


def _of_products(x: np.ndarray, residuals: np.ndarray) -> float:
    """Products of two inputs and of three. Those among the first few inputs are also tested alone."""
    from scipy.special import chdtrc

    first, second = np.triu_indices(len(x))
    pairs, factors = np.empty((len(first), x.shape[1]), x.dtype), np.vstack([residuals, x * residuals])
    for j, at in enumerate(np.flatnonzero(first == second)):
        np.multiply(x[j], x[j:], out=pairs[at : at + len(x) - j])
    pairs -= pairs.mean(1, keepdims=True)
    sums = pairs @ factors.T
    gains = sums**2 / (np.square(pairs, out=pairs) @ np.square(factors).T + 1e-6)
    pair, third = np.nonzero(second[:, None] <= np.arange(len(x)))
    chances = []
    for last, found in ((second[first < second], gains[first < second, 0]), (third, gains[pair, 1 + third])):
        together = chdtrc(np.bincount(last).cumsum(), np.bincount(last, found).cumsum())[1:]
        chances += [together.min(), len(found) * chdtrc(1, found.max())]
    return float(min(chances))


def _of_waves(index: np.ndarray, residuals: np.ndarray) -> float:
    from scipy.special import chdtrc

    angles = np.outer(_FREQUENCIES, index)
    waves = np.vstack([np.cos(angles), np.sin(angles)])
    waves = (waves - waves.mean(1, keepdims=True)) * residuals
    sums = waves.sum(1)
    return float(chdtrc(len(sums), sums @ np.linalg.solve(waves @ waves.T + np.eye(len(sums)), sums)))
