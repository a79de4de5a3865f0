"""Integrate over each row's unseen continuous values, by importance sampling from a normal fitted to that row.

The points have exactly the normal's mean and covariance, so a linear-Gaussian story has no error at all.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_ROUNDS = 60


class Measured(NamedTuple):
    """What one pass over the points gives. With g for the gradient of the log density at a point, for each row:"""

    log_marginal: Tensor
    #: The mean log weight, which is the ELBO.
    bound: Tensor
    #: The effective share of the points.
    evenness: Tensor
    #: The means of g and of g times the standard point.
    slope: Tensor
    bend: Tensor


class Integral:
    def __init__(self, rows: int, width: int, points: int, seed: int) -> None:
        self.mean = torch.zeros(rows, width, dtype=torch.float64)
        self.factor = torch.eye(width, dtype=torch.float64).repeat(rows, 1, 1)
        self.standard = _points(rows, width, points, seed)

    def measure(self, log_joint: Callable[[Tensor], Tensor]) -> Measured:
        """Only `log_marginal` carries a gradient for the unknowns."""
        points = (self.mean[:, None] + self.standard @ self.factor.mT).requires_grad_()
        joint, (_, count, width) = log_joint(points), self.standard.shape
        (slopes,) = torch.autograd.grad(joint.sum(), points, retain_graph=True)
        volume = self.factor.diagonal(0, 1, 2).log().sum(1, keepdim=True) + width * math.log(2 * math.pi) / 2
        weights = joint + volume + self.standard.square().sum(2) / 2
        evenness = 1 / (weights.detach().softmax(1).square().sum(1) * count)
        moments = slopes.mean(1), slopes.mT @ self.standard / count
        return Measured(weights.logsumexp(1) - math.log(count), weights.detach().mean(1), evenness, *moments)

    def adapt(self, measure: Callable[[], Measured]) -> Measured:
        """Natural-gradient steps on each row's ELBO. A row whose step loses goes back and takes half of it."""
        best, size = measure(), torch.ones(len(self.mean), dtype=torch.float64)
        record, idle = best.bound.nan_to_num(-math.inf), 0
        for turn in range(_MOST_ROUNDS):
            kept = self.mean.clone(), self.factor.clone()
            distance = self._step(best, size)
            found = measure()
            lost = ~(found.bound >= best.bound.nan_to_num(-math.inf) - 0.02) | ~found.bend.sum((1, 2)).isfinite()
            lost &= best.bound.isfinite()
            if not lost.any() and distance.square().mean() < 0.01 and distance.max() < 0.5:
                return found
            self.mean[lost], self.factor[lost] = kept[0][lost], kept[1][lost]
            pairs = zip(best, found, strict=True)
            best = Measured(*(torch.where(lost.view(-1, *[1] * (old.dim() - 1)), old, new) for old, new in pairs))
            size = torch.where(lost, size / 4, (2 * size).clamp(max=1))
            # Beside a steep wall, a row's steps go to and fro and gain nothing.
            idle = 0 if ((best.bound > record + 0.05) | ~best.bound.isfinite() | (size < 0.01)).any() else idle + 1
            record = record if idle else torch.fmax(record, best.bound)
            if idle > 3 or (turn > 3 and distance.max() < 0.02):
                break
        return measure()

    def _step(self, at: Measured, size: Tensor) -> Tensor:
        """Move toward the normal with the measured curvature, in the present one's units. Returns how far."""
        sound = at.bend.sum((1, 2)).isfinite() & at.bound.isfinite()
        identity = torch.eye(self.mean.shape[1], dtype=torch.float64)
        bend = torch.where(sound[:, None, None], -self.factor.mT @ at.bend, 100 * identity)
        slope = torch.where(sound[:, None], (self.factor.mT @ at.slope[..., None])[..., 0], 0)
        curvature, axes = torch.linalg.eigh((bend + bend.mT) / 2)
        curvature = curvature.abs().clamp(1e-4, 1e8)
        move = size[:, None] * (axes @ ((axes.mT @ slope[..., None]) / curvature[..., None]))[..., 0]
        change = curvature ** -size[:, None]
        root, _ = torch.linalg.cholesky_ex((axes * change[:, None]) @ axes.mT)
        self.mean += (self.factor @ move[..., None])[..., 0]
        self.factor.copy_(self.factor @ root)
        return move.norm(dim=1) + change.log().norm(dim=1) / 2


def _points(rows: int, width: int, count: int, seed: int) -> Tensor:
    """Mirrored quasi-random normal points. Each row has its own shift, so that the rows' errors cancel."""
    grid = torch.quasirandom.SobolEngine(width, scramble=True, seed=seed % 2**31).draw(count // 2, dtype=torch.float64)
    shift = torch.rand(rows, 1, width, dtype=torch.float64, generator=torch.Generator().manual_seed(seed % 2**31))
    half = torch.special.ndtri(((grid + shift) % 1).clamp(1e-9, 1 - 1e-9))
    half = torch.linalg.solve_triangular(torch.linalg.cholesky(half.mT @ half / half.shape[1]), half.mT, upper=False).mT
    return torch.cat([half, -half], 1)
