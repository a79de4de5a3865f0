"""Ridge regression, linear or logistic, with the penalty that the data make most likely."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

_PENALTIES = 10.0 ** np.arange(-8, 8, 0.25)[:, None]
#: Where classes can be separated, the likelihood would take the penalty to zero and the coefficients to infinity.
_LEAST_LOGISTIC_PENALTY = 0.03
_MOST_STEPS = 30
CHUNK = 2048


@dataclass(frozen=True, eq=False)
class Ridge:
    """A fit to a design with one row per term, the first being the constant.

    Attributes:
        curvature: of the loss, without the penalty.
        inverse: of the curvature with the penalty.
        residuals: the response less its fitted mean.
        weights: the variance of each binary response, or None for least squares.
    """

    coefficients: np.ndarray
    curvature: np.ndarray
    inverse: np.ndarray
    penalty: float
    residuals: np.ndarray
    weights: np.ndarray | None = None

    @property
    def noise(self) -> float:
        """The factor from a gain in twice the log likelihood to one in the loss."""
        return 1.0 if self.weights is not None else self.residuals @ self.residuals / len(self.residuals) + 1e-300

    def novel(self, values: np.ndarray, design: np.ndarray) -> np.ndarray:
        """The products of what the fit's terms, which are the `design`, leave of these others."""
        shared = (weighted := values * (1.0 if self.weights is None else self.weights)) @ design.T
        return weighted @ values.T - shared @ self.inverse @ shared.T

    def gain(self, terms: list[int]) -> float:
        """In twice the log likelihood, from these terms beside the others."""
        own = self.coefficients[terms]
        return float(own @ np.linalg.lstsq(self.inverse[np.ix_(terms, terms)], own)[0] / self.noise)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x.clip(-30, 30)))


def fit(design: np.ndarray, y: np.ndarray, binary: bool, start: np.ndarray | None = None) -> Ridge:
    """Unless it is binary, `y` should be about centred. `start` guesses the coefficients of the leading terms."""
    return _logistic(design, y, start) if binary else _least_squares(design, y)


def _least_squares(design: np.ndarray, y: np.ndarray) -> Ridge:
    total = float(y @ y - y.sum() ** 2 / len(y))
    inverse, penalty = _penalized_inverse(gram := design @ design.T, moment := design @ y, total)
    coefficients = inverse @ moment
    return Ridge(coefficients, gram, inverse, penalty, y - coefficients @ design)


def _logistic(design: np.ndarray, y: np.ndarray, start: np.ndarray | None) -> Ridge:
    coefficients = np.zeros(len(design))
    start = np.log([(y.sum() + 0.5) / (len(y) - y.sum() + 0.5)]) if start is None else start
    coefficients[: len(start)] = start
    chance = sigmoid(coefficients @ design)
    misfit = deviance(chance, y)
    for _ in range(_MOST_STEPS):
        gram = _weighted_gram(design, chance * (1 - chance))
        moment = gram @ coefficients + design @ (y - chance)
        inverse, penalty = _penalized_inverse(gram, moment, None)
        step = inverse @ moment - coefficients
        before = misfit + penalty * coefficients[1:] @ coefficients[1:]
        for _ in range(20):
            moved = coefficients + step
            misfit = deviance(chance := sigmoid(moved @ design), y)
            if (gain := before - misfit - penalty * moved[1:] @ moved[1:]) > -1e-6:
                break
            step /= 2
        coefficients = moved
        if gain < 1:  # Newton's last step, from within one standard error, has all but arrived.
            break
    return Ridge(coefficients, gram, inverse, penalty, y - chance, chance * (1 - chance))


def _weighted_gram(design: np.ndarray, weights: np.ndarray) -> np.ndarray:
    gram, roots = np.zeros((len(design), len(design))), np.sqrt(weights)
    for start in range(0, len(weights), CHUNK):
        part = design[:, start : start + CHUNK] * roots[start : start + CHUNK]
        gram += part @ part.T
    return gram


def deviance(chance: np.ndarray, y: np.ndarray) -> float:
    return -2 * float(np.log(np.abs(1 - y - chance)).sum())


def _penalized_inverse(gram: np.ndarray, moment: np.ndarray, total: float | None) -> tuple[np.ndarray, float]:
    """Choose the penalty by marginal likelihood. `total` is the sum of squares, where the noise has an unknown size."""
    size, mean = gram[0, 0], gram[0, 1:] / gram[0, 0]
    values, vectors = np.linalg.eigh(gram[1:, 1:] - size * np.outer(mean, mean))
    values = np.maximum(values, 0)
    least = _LEAST_LOGISTIC_PENALTY if total is None else 1e-11 * values.max(initial=0)
    penalties = _PENALTIES[_PENALTIES[:, 0] >= least]
    explained = (((moment[1:] - mean * moment[0]) @ vectors) ** 2 / (values + penalties)).sum(1)
    misfit = -explained if total is None else (size - 1) * np.log(np.maximum(total - explained, 1e-14 * total + 1e-300))
    penalty = float(penalties[np.argmin(misfit + np.log1p(values / penalties).sum(1)), 0])
    half = np.vstack([-mean @ vectors, vectors]) / np.sqrt(values + penalty)
    inverse = half @ half.T
    inverse[0, 0] += 1 / size
    return inverse, penalty
