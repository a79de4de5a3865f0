"""A soft step in a weighted sum of the terms, for a response that follows a cut-off on some score.

A curve in the fit itself has the score's weights only roughly, and so must stay blunt. Here they are tuned with it.
"""

from __future__ import annotations

import numpy as np

from causalppl.stats import ridge
from causalppl.stats.screening import Candidate, price

_STEPS = 16
_ROWS_PER_WEIGHT = 3
_PER_WEIGHT = 2  # What a useless weight is charged. Tuning gains 1 from each on average.


def threshold(design: np.ndarray, parts: list[int], fit: ridge.Ridge) -> list[Candidate]:
    """`parts` are the terms that the score may use, the first being the constant."""
    terms = design[parts]

    def novel(values: np.ndarray) -> np.ndarray:
        return fit.novel(values, design) + 1e-9 * len(fit.residuals) * np.eye(len(values))

    def gain(weights: np.ndarray) -> float:
        step = np.tanh(weights @ terms)[None]
        return float((step @ fit.residuals)[0] ** 2 / novel(step)[0, 0])

    weights, damping = _first_weights(fit.coefficients @ design, terms, fit.residuals), 0.1
    best = gain(weights)
    for _ in range(_STEPS):  # Levenberg and Marquardt's method, in the step's height and its weights times that.
        step = np.tanh(weights @ terms)
        gram, scores = novel(slopes := np.vstack([step, (1 - step**2) * terms])), slopes @ fit.residuals
        for _ in range(5):
            brakes = np.diag(np.r_[0, np.full(len(terms), damping * gram.diagonal()[1:].mean())])
            height, *moves = np.linalg.solve(gram + brakes, scores)
            if (found := gain(moved := weights + np.array(moves) / (height or 1))) > best:
                weights, best, damping = moved, found, damping / 4
                break
            damping *= 5
        else:
            break
    above = np.count_nonzero(weights @ terms > 0)
    if min(above, len(fit.residuals) - above) < _ROWS_PER_WEIGHT * len(parts):
        return []  # The weights can single out so few rows, and the step would then be wild at any other.
    return [Candidate(lambda values, _: np.tanh(weights @ values[parts]), price(20) + _PER_WEIGHT * len(parts))]


def _first_weights(index: np.ndarray, terms: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Along the fit, at the place where a jump would explain most of it and of its residuals."""
    weights = np.linalg.lstsq(terms @ terms.T, terms @ index, 1e-8)[0]
    score = weights @ terms
    order, rows = np.argsort(score), len(score)
    below = np.arange(1, rows)
    jumps = (index + residuals - index.mean())[order].cumsum()[:-1] ** 2 / (below * (rows - below))
    weights[0] -= score[order[jumps.argmax()]]
    return 3 * weights / (score.std() + 1e-300)
