"""A normalising flow: a map that is invertible by construction, so that it can be fitted by maximum likelihood."""

from __future__ import annotations

import torch
from torch import Tensor, nn

#: The knots of each curve lie evenly within this distance of zero, and their corners are rounded by this factor.
_KNOTS, _REACH, _SHARPNESS = 4, 2.0, 1.875


class Flow(nn.Module):
    """Linear maps, and between them a rising curve for each coordinate. It starts as the identity.

    Each map is a fixed matrix times a learned L U, whose determinant needs no solve. A curve is a rounded broken line.
    """

    fixed: Tensor
    knots: Tensor

    def __init__(self, size: int, curves: int) -> None:
        super().__init__()
        # The curves act along random axes, and the last map turns back.
        axes, ends = torch.linalg.qr(torch.randn(curves, size, size)).Q, torch.eye(size)[None]
        self.register_buffer("fixed", torch.cat([axes, ends]) @ torch.cat([ends, axes]).mT)
        self.register_buffer("knots", _SHARPNESS * torch.linspace(-_REACH, _REACH, _KNOTS)[:, None])
        self.factors = nn.ParameterList(torch.zeros(size, size) for _ in range(curves + 1))
        self.shifts = nn.Parameter(torch.zeros(curves + 1, size, 1))
        self.log_slopes = nn.Parameter(torch.zeros(curves, size, 1, _KNOTS + 1))

    def forward(self, x: Tensor) -> Tensor:
        return self._through(x)[0]

    def with_volume(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The result, and for each row the log determinant of the Jacobian, up to a constant."""
        y, places = self._through(x)
        slopes = self.log_slopes.exp()
        local = slopes[..., :1] + slopes.diff() @ torch.stack(places).sigmoid()
        return y, local.log().sum((0, 1, 2)) + torch.stack(list(self.factors)).diagonal(0, 1, 2).sum()

    def _matrices(self) -> Tensor:
        factors = torch.stack(list(self.factors))
        upper = factors.triu(1) + factors.diagonal(0, 1, 2).exp().diag_embed()
        return (upper + factors.tril(-1) @ upper) @ self.fixed

    def _through(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The result, and how far past each knot each row entered each curve. Rows lie last, which is quicker."""
        matrices, shifts, slopes = self._matrices().unbind(), self.shifts.unbind(), self.log_slopes.exp()
        bends = slopes.diff() / _SHARPNESS
        offsets = -(bends @ nn.functional.softplus(-self.knots))[:, :, 0]  # Each curve passes through zero.
        y, places = torch.addmm(shifts[0], matrices[0], x.T), []
        for first, bend, offset, matrix, shift in zip(
            slopes[..., 0], bends, offsets, matrices[1:], shifts[1:], strict=True
        ):
            places.append(_SHARPNESS * y[:, None] - self.knots)
            curved = torch.addcmul(offset, first, y) + torch.bmm(bend, nn.functional.softplus(places[-1])).squeeze(1)
            y = torch.addmm(shift, matrix, curved)
        return y.T, places
