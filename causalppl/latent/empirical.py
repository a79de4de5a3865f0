"""Distributions read off the data. Those for u allow only what the fit has seen, so any other u is refused."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import constraints

from causalppl.errors import listing
from causalppl.program.noise import Coupling, register_coupling
from causalppl.program.noise.discrete import UNIFORM, Ordered


class _OneOf(constraints.Constraint):
    is_discrete = True

    def __init__(self, values: Tensor) -> None:
        self.values = values

    def check(self, value: Tensor) -> Tensor:
        return _matches(self.values, value).any(-1)

    def __repr__(self) -> str:
        return f"the fitted labels {listing(int(v) if v.is_integer() else v for v in self.values.tolist())}"


def _matches(values: Tensor, value: Tensor) -> Tensor:
    return value[..., None] == values


class Labels(dist.TorchDistribution):
    """A categorical whose values are the segments' own numbers, so that u=2020 means that year and no position."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, values: Tensor, probs: Tensor) -> None:
        self.values, self.index = values, dist.Categorical(probs, validate_args=False)
        super().__init__(validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return _OneOf(self.values)

    def position(self, value: Tensor) -> Tensor:
        return _matches(self.values, value).long().argmax(-1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.values[self.index.sample(sample_shape)]

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.index.probs * _matches(self.values, value)).sum(-1).log()


class _LabelCoupling(Coupling):
    name = UNIFORM

    def value(self, d: Labels, noise: Tensor) -> Tensor:
        return d.values.take(Ordered().value(d.index, noise))

    def noise(self, d: Labels, value: Tensor, fresh: Tensor) -> Tensor:
        return Ordered().noise(d.index, d.position(value), fresh)

    def table(self, d: Labels) -> tuple[Tensor, Tensor]:
        return d.values, d.index.probs.double()


register_coupling(Labels, _LabelCoupling())


class Boxes(dist.MixtureSameFamily):
    """A histogram of a continuous u: uniform within each cell's box. The last box spans all, to close the gaps."""

    def __init__(self, shares: Tensor, low: Tensor, high: Tensor) -> None:
        boxes = dist.Uniform(low, high, validate_args=False).to_event(low.dim() - 1)
        super().__init__(dist.Categorical(shares, validate_args=False), boxes, validate_args=False)
        self.low, self.high = low[-1], high[-1]

    @property
    def support(self) -> constraints.Constraint:
        inside = constraints.interval(self.low, self.high)
        return constraints.independent(inside, 1) if self.event_shape else inside

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        return dist.TorchDistribution.expand(self, batch_shape)


def boxes(values: Tensor, cell: Tensor, count: int) -> Tensor:
    """The lower and upper corners of each cell, and then of all, a hair wider than their values."""
    index = cell[:, None].expand_as(values)
    low, high = (
        torch.cat(
            [values.new_zeros(count, values.shape[1]).scatter_reduce(0, index, values, how, include_self=False), end]
        )
        for how, end in (("amin", values.amin(0, keepdim=True)), ("amax", values.amax(0, keepdim=True)))
    )
    hair = 1e-6 * (high[-1] - low[-1]) + 1e-12 * high[-1].abs() + 1e-300
    return torch.stack([low - hair, high + hair])


class _Polyline(dist.transforms.Transform):
    """The rising broken line through these points, continued straight at both ends."""

    domain = codomain = constraints.real
    bijective, sign = True, 1

    def __init__(self, inputs: Tensor, outputs: Tensor) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, outputs

    @staticmethod
    def _through(x: Tensor, inputs: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        piece = (x[..., None] > inputs[1:-1]).sum(-1)
        slope = (outputs.diff() / inputs.diff())[piece]
        return outputs[piece] + slope * (x - inputs[piece]), slope

    def _call(self, x: Tensor) -> Tensor:
        return self._through(x, self.inputs, self.outputs)[0]

    def _inverse(self, y: Tensor) -> Tensor:
        return self._through(y, self.outputs, self.inputs)[0]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self._through(x, self.inputs, self.outputs)[1].log()


def sorted_columns(z: Tensor) -> Tensor:
    """Numpy sorts several times faster than torch, which also finds the order."""
    return torch.from_numpy(np.sort(z.numpy(), 0))


class Marginals(nn.Module):
    """Each source's distribution, as the map from a standard normal to its quantiles."""

    scores: Tensor
    quantiles: Tensor

    def __init__(self, latent_dim: int, knots: int = 33) -> None:
        super().__init__()
        self.register_buffer("scores", torch.linspace(-1, 1, knots))
        self.register_buffer("quantiles", torch.zeros(latent_dim, knots))

    def learn(self, z: Tensor) -> None:
        self.scores *= float(-torch.special.ndtri(torch.tensor(min(0.1, 4 / len(z)))))
        places = (torch.special.ndtr(self.scores.double()) * (len(z) - 1)).round().long()
        self.quantiles.copy_(sorted_columns(z)[places].T + 1e-3 * self.scores)  # Ties must still rise.

    def forward(self) -> list[Any]:
        normal = dist.Normal(self.scores.new_zeros(()), 1.0)
        return [dist.TransformedDistribution(normal, [_Polyline(self.scores, row)]) for row in self.quantiles]
