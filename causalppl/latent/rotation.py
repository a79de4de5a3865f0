"""Find the rotations of the sources under which a decoder's Jacobian is sparsest."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from causalppl.latent.matching import match

_MOST_COLUMNS, _MOST_STARTS, _STEPS = 512, 48, 120
#: A source moves a column if it has this share of the column's total slope.
_MOVES = 0.12
#: A column with less slope than this, in standard deviations, is moved by none.
_FLAT = 0.05
#: Two rotations are one if each axis of the first has this cosine with an axis of the second.
_ALIKE = 0.97
#: Sources with this correlation are the same.
_SAME = 0.9


def support_of(jacobians: Tensor) -> Tensor:
    """Which source moves which column, from Jacobians as points by columns by sources."""
    slopes = jacobians.square().mean(0).sqrt()
    total = slopes.norm(dim=1, keepdim=True)
    return (slopes > _MOVES * total) & (total > _FLAT)


def sparse_rotations(jacobians: Tensor, most: int) -> list[Tensor]:
    """Different rotations R that leave many entries of J R near zero at all points, the likeliest first."""
    moments = torch.einsum("nci,ncj->cij", jacobians, jacobians)
    lengths = moments.diagonal(0, 1, 2).sum(1)
    kept = lengths.argsort(descending=True)[:_MOST_COLUMNS]
    moments = moments[kept] / lengths[kept, None, None].clamp_min(len(jacobians) * _FLAT**2)
    found: list[Tensor] = []
    ends = torch.stack([_descend(moments, cost) for cost in (_entries, _entries_and_overlaps)], 1)
    for rotation in ends.flatten(0, 1):
        if len(found) < most and all((other.T @ rotation).abs().amax(0).min() < _ALIKE for other in found):
            found.append(rotation)
    return found


def overlap(jacobians: Tensor) -> float:
    """How far the Jacobians are from structurally sparse. It serves only to compare."""
    squares = jacobians.square().mean(0)
    return float(_entries_and_overlaps(squares[None] / squares.sum(1, keepdim=True).clamp_min(_FLAT**2)))


def disputed(z: Tensor, rivals: list[Tensor]) -> list[int]:
    """The sources of z that some rival does not have."""
    matches = [match(rival.double().numpy(), z.double().numpy()) for rival in rivals]
    return sorted({int(source) for sources, _, agreement in matches for source in sources[agreement < _SAME]})


def _entries(shares: Tensor, width: float = 0.03) -> Tensor:
    """A smooth count of the entries that are not zero. `shares` is starts by columns by sources."""
    return (shares + width**2).log().sum((1, 2))


def _entries_and_overlaps(shares: Tensor) -> Tensor:
    """As `_entries`, and each source should move some column that each other one leaves alone.

    With few columns a triangular support can be as sparse as the true one, and only this tells them apart.
    """
    moved, still = (shares.clamp(max=0.2) + 0.01).log(), (shares + 0.01).log()
    overlaps = (still[..., None, :] - moved[..., :, None]).amin(1)
    return _entries(shares, 0.1) + 2 * (overlaps.sum((1, 2)) - overlaps.diagonal(0, 1, 2).sum(1))


def _descend(moments: Tensor, cost: Callable[[Tensor], Tensor]) -> Tensor:
    """The ends of several descents, the best first. One starts from no rotation, and the others from random ones."""
    size = moments.shape[-1]
    count = max(1, min(_MOST_STARTS, 10**7 // (len(moments) * size**3)))
    starts = torch.linalg.qr(torch.randn(count, size, size, dtype=moments.dtype)).Q
    starts[0] = torch.eye(size)
    angles = torch.zeros_like(starts, requires_grad=True)
    optimizer = torch.optim.Adam([angles])
    for step in range(_STEPS):
        with torch.enable_grad():
            rotations = starts @ torch.linalg.matrix_exp(angles - angles.mT)
            costs = cost((torch.einsum("cij,sjk->scik", moments, rotations) * rotations[:, None]).sum(2))
            (angles.grad,) = torch.autograd.grad(costs.sum(), angles)
        optimizer.param_groups[0]["lr"] = 0.08 * (1 - step / _STEPS)
        optimizer.step()
    return rotations[costs.argsort()].detach()
