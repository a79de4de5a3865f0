"""The default networks, and the wrappers that give them and users' own one interface."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from causalppl.errors import CausalError
from causalppl.latent.flow import Flow
from causalppl.latent.linear import least_squares

#: The guide's largest log scale. The sources have unit variance, and one far-out row must not overflow.
_WIDEST = 1.0


def zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def hidden_layers(inputs: int, width: int, depth: int) -> nn.Sequential:
    sizes = [inputs] + [width] * (depth - 1)
    return nn.Sequential(*(part for size in sizes for part in (nn.Linear(size, width), nn.SiLU())))


def assign(layer: nn.Linear, weight: Tensor, bias: Tensor) -> None:
    with torch.no_grad():
        layer.weight.copy_(weight)
        layer.bias.copy_(bias)


class Wide(nn.Module):
    """The input beside its features from an MLP, so that a linear map of both can start as a linear solution."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.hidden = hidden_layers(inputs, width, depth)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        return torch.cat([x, self.hidden(x)], 1)


class Narrow(nn.Module):
    """Small residual steps that start as the identity. They bend little unless the data insist, so suit few rows."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        steps = [(nn.Linear(inputs, width), nn.Tanhshrink(), zero_linear(width, inputs)) for _ in range(depth)]
        for first, *_ in steps:
            assign(first, first.weight / 2, first.bias)
        self.steps = nn.ModuleList(nn.Sequential(*step) for step in steps)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        for step in self.steps:
            x = x + step(x)
        return x


BODIES = {"wide": Wide, "narrow": Narrow}


class Straightened(nn.Module):
    """A flow between two linear maps, and then a default body. The flow is trained first and alone, so is frozen."""

    def __init__(self, inputs: int, size: int, curves: int, rest: nn.Module) -> None:
        super().__init__()
        self.before, self.flow, self.after = zero_linear(inputs, size), Flow(size, curves), zero_linear(size, size)
        nn.init.eye_(self.after.weight)
        self.requires_grad_(False)
        self.rest = rest

    def straight(self, x: Tensor) -> Tensor:
        return self.flow(self.before(x.flatten(1)))

    def forward(self, x: Tensor) -> Tensor:
        return self.rest(self.after(self.straight(x)))


def _tried(role: str, module: nn.Module, example: Tensor) -> Tensor:
    try:
        with torch.no_grad():
            return _joined(module.eval()(example))
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        shape = tuple(example.shape)
        raise CausalError(f"The {role} must take one tensor of shape {shape} and give a tensor: {error}") from error


def _joined(output: Any) -> Tensor:
    if isinstance(output, tuple | list):
        return torch.cat([part.flatten(1) for part in output], 1)
    return output.flatten(1)


class Encoder(nn.Module):
    """Features from any body, and a linear map from those to the sources."""

    def __init__(self, body: nn.Module, shape: Sequence[int], latent_dim: int) -> None:
        super().__init__()
        self.body = body
        self.width = _tried("encoder", body, torch.zeros(2, *shape)).shape[1]
        if self.width < latent_dim:
            raise CausalError(f"The encoder gives {self.width} numbers for each row, too few for {latent_dim} sources.")
        self.head = zero_linear(self.width, latent_dim)

    def features(self, x: Tensor) -> Tensor:
        return _joined(self.body(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x))

    def start(self, x: Tensor, weight: Tensor) -> None:
        """Come as close to the linear map `weight` as the head can."""
        if isinstance(self.body, Straightened):
            assign(self.body.before, weight, weight.new_zeros(()))
            weight = torch.eye(len(weight))
        if isinstance(self.body, Wide | Narrow | Straightened):
            assign(self.head, nn.functional.pad(weight, (0, self.width - weight.shape[1])), weight.new_zeros(()))
        else:
            x = x[:: math.ceil(len(x) / 4096)]
            features = self.features(x).double()
            slope, _ = least_squares(features, x.flatten(1).double() @ weight.T, ridge=1e-2)
            assign(self.head, slope, -slope @ features.mean(0))

    def follow_with(self, weight: Tensor, bias: Tensor) -> None:
        """Fold a further linear map into the head."""
        weight, bias = weight.to(self.head.weight), bias.to(self.head.weight)
        assign(self.head, weight @ self.head.weight, weight @ self.head.bias + bias)


class Decoder(nn.Module):
    """From the sources to the mean of standardised x, with one learned noise scale."""

    #: A rotation of the sources before the network, for a template that needs one.
    turn: Tensor | None

    def __init__(self, own: nn.Module | None, shape: Sequence[int], latent_dim: int, width: int, depth: int) -> None:
        super().__init__()
        self.shape, size = tuple(shape), math.prod(shape)
        self.is_own = own is not None
        self.body = nn.Sequential(Wide(latent_dim, width, depth), zero_linear(latent_dim + width, size))
        if own is not None:
            self.body = own  # type: ignore[assignment]
            if (found := _tried("decoder", own, torch.zeros(2, latent_dim)).shape[1]) != size:
                raise CausalError(f"The decoder gives {found} numbers for each row, but x has {size}.")
        self.log_noise = nn.Parameter(torch.zeros(()))
        self.register_buffer("turn", None)

    def forward(self, z: Tensor) -> Tensor:
        return _joined(self.body(z if self.turn is None else z @ self.turn.T)).reshape(-1, *self.shape)

    def likelihood(self, z: Tensor) -> Any:
        return dist.Normal(self(z), self.log_noise.exp()).to_event(len(self.shape))

    def start(self, z: Tensor, x: Tensor, noise: float) -> None:
        """Start as the best linear map. A user's network starts as it came."""
        nn.init.constant_(self.log_noise, math.log(noise))
        if not self.is_own:
            weight, bias = least_squares(z, x)
            head: Any = self.body[-1]
            assign(head, nn.functional.pad(weight, (0, head.in_features - weight.shape[1])), bias)


class Spread(nn.Module):
    """Makes the guide's distribution around the encoder's sources, correlated or not."""

    def __init__(self, features: int, latent_dim: int, correlated: bool) -> None:
        super().__init__()
        self.size, self.correlated = latent_dim, correlated
        self.head = zero_linear(features, latent_dim + correlated * latent_dim**2)

    def start(self, scale: float) -> None:
        assign(self.head, torch.zeros(()), math.log(scale) * (torch.arange(self.head.out_features) < self.size))

    def forward(self, loc: Tensor, features: Tensor) -> Any:
        if not self.correlated:
            return dist.Normal(loc, self.head(features).clamp(max=_WIDEST).exp()).to_event(1)
        log_scale, lower = self.head(features).split([self.size, self.size**2], 1)
        return _Correlated(loc, log_scale.clamp(max=_WIDEST), lower.unflatten(1, (self.size, self.size)))


class _Correlated(dist.TorchDistribution):
    """A multivariate normal with the Cholesky factor diag(scale) (I + L), that needs no solve to score its own draw."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support, has_rsample = dist.constraints.real_vector, True

    def __init__(self, loc: Tensor, log_scale: Tensor, lower: Tensor) -> None:
        self.loc, self.log_scale = loc, log_scale
        self.lower = lower * loc.new_ones(lower.shape[-2:]).tril(-1)
        self._last: tuple[Tensor, Tensor] | None = None
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        noise = torch.randn(self.shape(sample_shape), dtype=self.loc.dtype, device=self.loc.device)
        self._last = self.loc + self.log_scale.exp() * (noise + (self.lower * noise.unsqueeze(-2)).sum(-1)), noise
        return self._last[0]

    def log_prob(self, value: Tensor) -> Tensor:
        if self._last is not None and value is self._last[0]:
            return -(self.log_scale + (self._last[1].square() + math.log(2 * math.pi)) / 2).sum(-1)
        factor = self.log_scale.exp().unsqueeze(-1) * (self.lower + torch.ones_like(self.loc).diag_embed())
        return dist.MultivariateNormal(self.loc, scale_tril=factor).log_prob(value)
