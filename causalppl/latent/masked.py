"""An invertible decoder with a given support, fitted by its exact likelihood."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

#: The ridges of each column, and how many of them at most run along a single source: in all, and for each.
_RIDGES, _STRAIGHT, _KNOTS = 36, 24, 7
#: The log-density of a row that the decoder cannot give, for each column. No row counts for less.
_FLOOR = -5.0
#: A step that gains fewer nats than this, over all rows, ends the fit.
_SETTLED = 1.5


class Solution(NamedTuple):
    """A decoder's sources for each row, with its Jacobians (rows by columns by sources) and log-density there."""

    support: Tensor
    z: Tensor
    jacobians: Tensor
    log_density: Tensor

    @property
    def reached(self) -> Tensor:
        """The rows that the decoder can give."""
        return self.log_density > _FLOOR * len(self.support)


class MaskedDecoder:
    """Each column is a linear function of its own sources plus a sum of fixed tanh ridges over them.

    It is linear in its few weights, so that Fisher scoring crosses in some steps the flat valleys between rotations,
    where gradient descent stalls. With `leaky`, the linear part may use every source.
    """

    def __init__(self, support: Tensor, dtype: torch.dtype, leaky: bool = False) -> None:
        self.support, size = support, len(support)
        self._linear = (support | leaky).to(dtype)
        ridges = [_ridges(row) for row in support]
        self._axes, self._shifts = (torch.stack(part).to(dtype) for part in zip(*ridges, strict=True))
        self._precision = torch.cat([torch.ones(_RIDGES), torch.full((size + 1,), 1e-3)]).to(dtype)

    def fit(self, y: Tensor, z: Tensor, steps: int) -> Solution:
        """Maximise the likelihood of y under standard normal sources, from a guess z of them."""
        terms = self._terms(z, self._bends(z))
        gram = terms.mT @ terms + torch.diag(self._precision * len(y) / 100)  # Stiff, or the start could fold.
        weights = torch.linalg.solve(gram, terms.mT @ y.T[..., None])[..., 0]
        best, damping, system = self._invert(weights, y, z, 5), 1e-3, None
        for _ in range(steps):
            information, slope = system = system or self._system(weights, best)
            step = torch.linalg.solve(information + damping * len(y) * torch.eye(len(slope)), slope)
            moved = weights + step.view_as(weights).to(weights)
            trial = self._invert(moved, y, best.z, 3)
            gain = self._objective(moved, trial) - self._objective(weights, best)
            if gain > 0:
                weights, best, damping, system = moved, trial, damping / 5, None
            else:
                damping *= 10
            if abs(gain) < _SETTLED:
                break
        return best

    def _objective(self, weights: Tensor, solution: Solution) -> float:
        return float(solution.log_density.double().sum() - (self._precision * weights.square()).sum() / 2)

    def _bends(self, z: Tensor) -> Tensor:
        """Columns by rows by ridges."""
        return torch.baddbmm(self._shifts[:, None], z.expand(len(self._axes), -1, -1), self._axes.mT).tanh_()

    def _terms(self, z: Tensor, bends: Tensor) -> Tensor:
        return torch.cat([bends, z * self._linear[:, None], torch.ones_like(bends[..., :1])], 2)

    def _decode(self, weights: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """The columns and their Jacobians."""
        heights, linear, bias = weights.split([_RIDGES, len(weights), 1], 1)
        bends, linear, peaks = self._bends(z), linear * self._linear, heights[..., None] * self._axes
        y = (bends @ heights[..., None])[..., 0].T + z @ linear.T + bias.T
        return y, ((linear + peaks.sum(1))[:, None] - bends.square() @ peaks).transpose(0, 1)

    def _invert(self, weights: Tensor, y: Tensor, z: Tensor, steps: int) -> Solution:
        """Find each row's sources by Newton's method."""
        fitted, jacobians = self._decode(weights, z)
        for _ in range(steps):
            step = torch.linalg.solve_ex(jacobians, y - fitted).result.nan_to_num(0, 0, 0)
            z = z + step / step.norm(dim=1, keepdim=True).clamp_min(1)
            fitted, jacobians = self._decode(weights, z)
        density = -z.square().sum(1) / 2 - torch.linalg.slogdet(jacobians).logabsdet
        reached, floor = ((y - fitted).abs().amax(1) < 0.01) & density.isfinite(), _FLOOR * len(weights)
        return Solution(self.support, z, jacobians, density.where(reached, floor).clamp_min(floor))

    def _scores(self, weights: Tensor, z: Tensor, jacobians: Tensor) -> Tensor:
        """The gradient of each row's log-density in the weights. They change the Jacobian, and also move z."""
        bends, inverse = self._bends(z), torch.linalg.inv_ex(jacobians).inverse.permute(2, 0, 1)
        stretch = (inverse @ self._axes.mT) * (1 - bends.square())
        swell = -2 * ((bends * stretch) @ (weights[:, :_RIDGES, None] * self._axes)).sum(0)
        pull = ((z + swell) * inverse).sum(2, keepdim=True)
        direct = torch.cat([stretch, inverse * self._linear[:, None], torch.zeros_like(pull)], 2)
        return (pull * self._terms(z, bends) - direct).transpose(0, 1).flatten(1)

    def _system(self, weights: Tensor, solution: Solution) -> tuple[Tensor, Tensor]:
        """The information and the gradient of the objective. Rows near a fold have huge scores, which are clipped."""
        scores = self._scores(weights, solution.z, solution.jacobians).nan_to_num_(0, 0, 0) * solution.reached[:, None]
        lengths = scores.norm(dim=1, keepdim=True)
        scores /= (lengths / lengths.quantile(0.995).clamp_min(1)).clamp_min(1)
        precision = self._precision.repeat(len(weights)).double()
        return (scores.T @ scores).double() + precision.diag(), scores.sum(0) - precision * weights.flatten()


def _ridges(moves: Tensor) -> tuple[Tensor, Tensor]:
    """The unit axes and the shifts of a column's ridges: some along each source that `moves` it, and some across."""
    own = torch.eye(len(moves))[moves]
    knots = min(_KNOTS, _STRAIGHT // len(own))
    across = _RIDGES - knots * len(own)
    mixed = torch.randn(across, len(own), generator=torch.Generator().manual_seed(0)) @ own
    shifts = [torch.linspace(-2.1, 2.1, knots).repeat_interleave(len(own)), torch.linspace(-2, 2, across)]
    return torch.cat([own.repeat(knots, 1), mixed / mixed.norm(dim=1, keepdim=True)]), torch.cat(shifts)
