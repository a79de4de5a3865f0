"""A small neural network for least squares, which sets its own penalties.

It is trained by Levenberg and Marquardt's method. Each input has a penalty, chosen by MacKay's evidence rule, so that
those that do not matter drop out.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from causalppl.stats.basis import standardized, two_valued
from causalppl.stats.patterns import leading_direction
from causalppl.stats.ridge import CHUNK

_MOST_UNITS = 48
#: The penalties are left alone until the units have had time to find something.
_FREE_STEPS, _STEPS_PER_TUNING = 5, 3
_TRIALS = 10
_STEPS_PER_ROUND, _MOST_STEPS, _PROGRESS = 9, 80, 0.99


class _State(NamedTuple):
    """`weights` has a column for each unit, with a row for each input and a last one for the output."""

    weights: np.ndarray
    hidden: np.ndarray
    slopes: np.ndarray
    residuals: np.ndarray


class Network:
    """One hidden layer with about `size` weights, beside a free linear fit.

    Args:
        x: standardised inputs, one in each row, the first being the constant.
        rows: the columns of `x` to train on.
        span: orthonormal terms at those rows, for the linear fit.

    Attributes:
        error: what a new row's squared error should be, by generalised cross-validation.
    """

    def __init__(self, x: np.ndarray, rows: np.ndarray, span: np.ndarray, y: np.ndarray, size: int) -> None:
        training, left = x.take(rows, axis=1), y - span @ y @ span
        self.inputs, self.scale = x, float(left.std())
        self.x, self.span, self.y = (part.astype(np.float32) for part in (training, span, left / self.scale))
        weights = _first_weights(training, y, min(max(size // (len(x) + 1), 2), _MOST_UNITS))
        self.state, self.penalties = self._at(weights), np.full(weights.shape, 3.0)
        self.damping, self.error, self.path = 3.0, self.scale**2, [weights]

    @property
    def residuals(self) -> np.ndarray:
        """In units of the response's spread about the linear fit."""
        return self.state.residuals.astype(np.float64)

    def trained(self, steps: int) -> Network:
        for _ in range(steps):
            tangents = _tangents(self.x, *self.state[:3])
            shared = tangents @ self.span.T
            curvature = (tangents @ tangents.T - shared @ shared.T).astype(np.float64)
            curvature.flat[:: len(curvature) + 1] += 1e-6 * np.einsum("kn,kn->k", tangents, tangents)
            if len(self.path) > _FREE_STEPS and len(self.path) % _STEPS_PER_TUNING == 0:
                self._tune(curvature)
            self._descend(curvature, tangents @ self.state.residuals)
            self.path.append(self.state.weights)
        return self

    def settled(self) -> Network:
        """Trained for as long as it gains."""
        before = np.inf
        while self.error < _PROGRESS * before and len(self.path) < _MOST_STEPS:
            before = self.error
            self.trained(_STEPS_PER_ROUND)
        return self

    def output(self, share: float = 1) -> np.ndarray:
        """At every column of the inputs, standardised, after this share of the training."""
        weights = self.path[round(share * (len(self.path) - 1))]
        return standardized(np.concatenate([weights[-1] @ _layer(weights, x)[0] for _, x in self._stretches()]))

    def indices(self, without: np.ndarray, units: np.ndarray) -> np.ndarray:
        """The sums of inputs along which the output's slope varies, each scaled by how much, the greatest first."""
        weights, inputs = self.state.weights, np.delete(np.arange(1, len(self.inputs)), without)
        slopes = (weights[inputs] * weights[-1]) @ self.state.slopes
        slopes -= slopes.mean(1, keepdims=True)
        values, vectors = np.linalg.eigh(slopes @ slopes.T)
        return (vectors * np.sqrt(values.clip(0))).T[::-1] @ self.inputs[np.ix_(inputs, units)]

    def derivatives(self, out: np.ndarray) -> None:
        """Of the output in the last `len(out)` weights, each scaled so that its coefficient has a penalty of 1."""
        weights, scales = self.state.weights, self.penalties.reshape(-1, 1)[-len(out) :] ** -0.5
        for stretch, x in self._stretches():
            hidden, slopes = _layer(weights, x)
            out[:, stretch] = scales * (hidden if len(out) == len(hidden) else _tangents(x, weights, hidden, slopes))

    def _stretches(self) -> Iterator[tuple[slice, np.ndarray]]:
        for start in range(0, self.inputs.shape[1], CHUNK):
            yield (stretch := slice(start, start + CHUNK)), self.inputs[:, stretch]

    def _at(self, weights: np.ndarray) -> _State:
        hidden, slopes = _layer(weights, self.x)
        residuals = self.y - weights[-1].astype(np.float32) @ hidden
        return _State(weights, hidden, slopes, residuals - self.span @ residuals @ self.span)

    def _loss(self, state: _State) -> float:
        return float(state.residuals @ state.residuals + (self.penalties * state.weights**2).sum())

    def _descend(self, curvature: np.ndarray, gradient: np.ndarray) -> None:
        from scipy.linalg import cho_factor, cho_solve

        weights, loss = self.state.weights, self._loss(self.state)
        gradient = gradient - (self.penalties * weights).ravel()
        for _ in range(_TRIALS):
            with suppress(np.linalg.LinAlgError):
                root = cho_factor(curvature + np.diag(self.penalties.ravel() + self.damping), check_finite=False)
                moved = self._at(weights + cho_solve(root, gradient, check_finite=False).reshape(weights.shape))
                if self._loss(moved) < loss:
                    self.state, self.damping = moved, self.damping / 3
                    return
            self.damping = min(4 * self.damping, 1e12)

    def _tune(self, curvature: np.ndarray) -> None:
        weights, _, _, residuals = self.state
        doubts = np.linalg.inv(curvature + np.diag(self.penalties.ravel())).diagonal().reshape(weights.shape)
        freedom = (1 - self.penalties * doubts).clip(0, 1).sum(1)
        spare = len(residuals) - len(self.span) - freedom.sum()
        noise = max(float(residuals @ residuals) / spare, 1e-6)
        precisions = (freedom / ((weights**2).sum(1) + 1e-9)).clip(0.1, 1000)
        precisions[-1] = min(precisions[-1], 30)  # With no output, the units would have no gradient to recover by.
        self.penalties[:], self.error = noise * precisions[:, None], self.scale**2 * noise * len(residuals) / spare


def _first_weights(x: np.ndarray, y: np.ndarray, units: int) -> np.ndarray:
    """A few units start along the linear fit, since a curve in it is common, and hard to find by chance."""
    weights = np.random.default_rng(0).normal(size=(len(x), units))
    weights[0] *= 0.7
    weights[1:] /= np.sqrt(len(x) - 1)
    guided = weights[:, : max(units // 4, 2)]
    guided[:] = 0.2 * guided + 1.5 * leading_direction(x, ~two_valued(x), standardized(y))[:, None]
    guided[0] = np.linspace(-1.5, 1.5, guided.shape[1])
    return np.vstack([weights, np.zeros(units)])


def _layer(weights: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's value, which is a smooth ramp, and its slope."""
    z = weights[:-1].T.astype(x.dtype) @ x
    gate = (1 + np.tanh(z)) / 2
    return z * gate, gate * (1 + 2 * z * (1 - gate))


def _tangents(x: np.ndarray, weights: np.ndarray, hidden: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    tangents = np.empty((len(x) + 1, *hidden.shape), dtype=x.dtype)
    np.multiply(x[:, None], slopes * weights[-1, :, None].astype(x.dtype), out=tangents[:-1])
    tangents[-1] = hidden
    tangents[np.abs(tangents) < 1e-12] = 0  # Numbers near underflow make the products many times slower.
    return tangents.reshape(-1, x.shape[1])
