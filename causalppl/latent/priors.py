"""The sources' distribution given u, and the chance of u given the sources that follows from it."""

from __future__ import annotations

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from causalppl.latent.auxiliary import Auxiliary
from causalppl.latent.linear import segment_means, segment_moments
from causalppl.latent.networks import assign, hidden_layers, zero_linear

#: With more segments than this, or a continuous u, a row's u competes with those of this many other rows.
_RIVALS = 64
LAWS = ("gaussian", "laplace")
#: The range of `tail` as a power, which is then from 6 down to 0.75.
_TAILS = math.log(1 / 4), math.log(2)


def source_distribution(law: str, loc: Tensor, deviation: Tensor) -> Any:
    return dist.Normal(loc, deviation) if law == "gaussian" else dist.Laplace(loc, deviation / math.sqrt(2))


class SegmentPrior(nn.Module):
    """Independent sources, with a mean and a standard deviation for each segment."""

    log_share: Tensor

    def __init__(self, segments: int, latent_dim: int) -> None:
        super().__init__()
        self.segments, self.size = segments, latent_dim
        self.table = nn.Parameter(torch.zeros(segments * 2 * latent_dim))  # Flat, so it is not trained as a matrix.
        #: While the law is open, how heavy each source's tails are. Above zero they are nearer the Laplace's.
        self.tail = nn.Parameter(torch.zeros(latent_dim))
        self.register_buffer("log_share", torch.zeros(segments))

    def rows(self, u: Tensor) -> Tensor:
        return self.table.view(self.segments, -1).index_select(0, u)

    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log standard deviation of each source."""
        loc, log_deviation = self.rows(u).split(self.size, 1)
        return loc, log_deviation

    def start(self, z: Tensor, u: Auxiliary) -> None:
        """Take the moments of these sources."""
        means, covariances = segment_moments(z, u.segment, self.segments)
        with torch.no_grad():
            self.table.copy_(torch.cat([means, covariances.diagonal(0, 1, 2).log() / 2], 1).flatten())
            self.log_share.copy_((u.segment.bincount(minlength=self.segments) / len(z)).log())

    def log_density(self, u: Tensor, z: Tensor, law: str | None) -> Tensor:
        """log p(z | u), for each row. With `law` None each source is a generalised normal, exp(-|z|^power).

        Its power is learned, since a flow would bend a source of any other shape to fit a fixed one.
        """
        loc, log_deviation = self(u)
        if law is not None:
            return source_distribution(law, loc, log_deviation.exp()).log_prob(z).sum(1)
        power = 1.5 * (-self.tail.clamp(*_TAILS)).exp()
        log_width = log_deviation + ((1 / power).lgamma() - (3 / power).lgamma()) / 2
        squares = ((z - loc) * (-log_width).exp()).square() + 1e-4  # The cusp has no slope.
        return -((power / 2 * squares.log()).exp() + log_width + (1 + 1 / power).lgamma() + math.log(2)).sum(1)

    def log_chance(self, u: Tensor, z: Tensor, law: str | None) -> Tensor:
        """log p(u | z) by Bayes' rule, for each row. With `law` None the log-densities are a learned blend."""
        laplace = self.tail.sigmoid() if law is None else float(law == "laplace")
        if not u.is_floating_point() and self.segments <= 2 * _RIVALS:
            loc, log_deviation = self.table.view(self.segments, -1).split(self.size, 1)
            logits = log_densities(z, loc, log_deviation, laplace) + self.log_share[:, None]
            return logits.log_softmax(0).gather(0, u[None])[0]
        loc, log_deviation = self(u)
        distance = (z - loc).abs() * (-log_deviation).exp()
        own = -(log_deviation + (1 - laplace) / 2 * distance.square() + laplace * math.sqrt(2) * distance).sum(1)
        rivals = log_densities(z, loc[:_RIVALS], log_deviation[:_RIVALS], laplace)
        return torch.cat([own[None], rivals]).log_softmax(0)[0]


def log_densities(z: Tensor, loc: Tensor, log_deviation: Tensor, laplace: Tensor | float) -> Tensor:
    """For each segment and row, log p(z | segment) up to a constant."""
    z, inverse = z.T.contiguous(), (-log_deviation).exp()
    total = -log_deviation.sum(1, keepdim=True)
    if isinstance(laplace, Tensor) or laplace < 1:  # The square expands into one matrix product.
        precision = (1 - laplace) * inverse.square()
        total = total - (precision * loc.square()).sum(1, keepdim=True) / 2
        total = torch.addmm(total, torch.cat([-precision / 2, precision * loc], 1), torch.cat([z.square(), z]))
    if isinstance(laplace, Tensor) or laplace > 0:
        total = total - ((z - loc[..., None]).abs() * (laplace * math.sqrt(2) * inverse)[..., None]).sum(1)
    return total


class SmoothPrior(SegmentPrior):
    """For a continuous u: a blend of the nearby cells' rows, which follows quick changes, plus a network."""

    centres: Tensor
    mean: Tensor
    scale: Tensor
    bandwidth: Tensor

    def __init__(self, cells: int, latent_dim: int, width: int) -> None:
        super().__init__(cells, latent_dim)
        self.hidden, self.head = hidden_layers(width, 32, 2), zero_linear(32, 2 * latent_dim)
        self.register_buffer("centres", torch.zeros(cells, width))
        self.register_buffer("bandwidth", torch.ones(()))
        for name in ("mean", "scale"):
            self.register_buffer(name, torch.ones(width, dtype=torch.float64))

    def _standard(self, u: Tensor) -> Tensor:
        return ((u - self.mean.to(u.device)) / self.scale.to(u.device)).to(self.centres.dtype)

    def rows(self, u: Tensor) -> Tensor:
        u = self._standard(u)
        nearness = (u @ self.centres.T - self.centres.square().sum(1) / 2) / self.bandwidth.square()
        return nearness.softmax(1) @ self.table.view(self.segments, -1) + self.head(self.hidden(u))

    def start(self, z: Tensor, u: Auxiliary) -> None:
        super().start(z, u)
        assign(self.head, torch.zeros(()), torch.zeros(()))
        self.mean.copy_(u.given.mean(0))
        self.scale.copy_(torch.where(u.given.std(0) > 0, u.given.std(0), 1))
        standard = self._standard(u.given)
        centres = segment_means(standard, u.segment, self.segments)
        self.centres.copy_(centres)
        self.bandwidth.copy_((standard - centres[u.segment]).square().mean().sqrt().clamp_min(0.01) * 1.5)
