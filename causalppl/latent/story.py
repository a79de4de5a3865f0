"""A fit as a causal model: u causes each source, and the sources cause x."""

from __future__ import annotations

from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from causalppl.latent.auxiliary import Auxiliary
from causalppl.latent.empirical import Boxes, Labels, boxes, sorted_columns
from causalppl.latent.priors import source_distribution
from causalppl.model import SCM, scm

#: The least noise of a column, as a share of its spread. With none, no x could be evidence.
_LEAST_NOISE = 1e-3


class Summary(nn.Module):
    """What the causal model and the plots need from the data, beside the networks."""

    #: The 1st, 50th and 99th percentile of each source.
    quantiles: Tensor
    #: The root mean square of what the decoder leaves unexplained in each column.
    noise: Tensor
    shares: Tensor
    corners: Tensor

    def __init__(self, layout: dict[str, Any], latent_dim: int) -> None:
        super().__init__()
        segments, width = layout.get("segments", 0), layout.get("u_width") or 0
        self.register_buffer("quantiles", torch.zeros(3, latent_dim))
        for name, shape in {
            "noise": layout["shape"],
            "shares": (segments,),
            "corners": (2, segments + 1, width),
        }.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def learn(self, z: Tensor, residuals: Tensor, spread: Tensor, u: Auxiliary | None) -> None:
        self.quantiles = sorted_columns(z)[[len(z) // 100, len(z) // 2, -1 - len(z) // 100]]
        unit = torch.where(spread > 0, spread, spread[spread > 0].min()).view(self.noise.shape)
        self.noise = unit * (residuals / unit).square().mean(0).sqrt().clamp_min(_LEAST_NOISE)
        if u is not None:
            self.shares = u.segment.bincount().double() / len(z)
        if u is not None and u.values is not None:
            self.corners = boxes(u.values, u.segment, u.count)


def decode(parts: Any, z: Tensor) -> Tensor:
    """The mean of x in its own units."""
    return parts.scaler.inverse(parts.decoder(z.to(parts.summary.quantiles.dtype)))


def causal_model(name: str, layout: dict[str, Any], parts: Any) -> SCM:
    """The model owns `parts`. Its sources are latent, since data do not hold them."""
    parts.requires_grad_(False).to(torch.get_default_device())
    size, labels = parts.summary.quantiles.shape[1], layout.get("labels")
    names = [f"z{i}" for i in range(size)]
    is_text = bool(labels) and isinstance(labels[0], str)  # type: ignore[index]
    causes = None if "prior" not in parts else _distribution_of_u(parts.summary, labels, is_text)

    def sources() -> list[Any]:
        if causes is None:
            return parts.marginals() if "marginals" in parts else [dist.Normal(0.0, 1.0)] * size
        u = pyro.sample("u", causes)
        given = u.reshape(1, -1) if labels is None else (causes.position(u) if isinstance(causes, Labels) else u)[None]
        loc, log_deviation = parts.prior(given)
        return [source_distribution(layout["law"], loc[0, i], log_deviation[0, i].exp()) for i in range(size)]

    def story() -> Tensor:
        z = torch.stack([pyro.sample(*site) for site in zip(names, sources(), strict=True)])
        return pyro.sample("x", dist.Normal(decode(parts, z[None])[0], parts.summary.noise).to_event())

    story.__name__ = name
    return scm(story, latent=names, states={"u": labels} if is_text else None)  # type: ignore[dict-item]


def _distribution_of_u(summary: Summary, labels: list[Any] | None, is_text: bool) -> Any:
    if labels is None:
        return Boxes(nn.functional.pad(summary.shares, (0, 1), value=1e-6), *summary.corners.squeeze(-1))
    if is_text or labels == list(range(len(labels))):
        return dist.Categorical(summary.shares)
    return Labels(summary.shares.new_tensor(labels), summary.shares)
