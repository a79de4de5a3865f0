"""Deterministic values, and distributions that are made from another one."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
import torch.distributions as td
from torch import Tensor

from causalppl.program.noise.coupling import Coupling, broadcasting
from causalppl.program.runtime import core


class Point(Coupling):
    """A deterministic variable, which has no noise."""

    name = "has no noise"

    def shape(self, d: Any) -> torch.Size:
        return torch.Size([0])

    def value(self, d: Any, noise: Tensor) -> Tensor:
        return d.v

    def noise(self, d: Any, value: Tensor, fresh: Tensor) -> Tensor:
        return fresh

    def log_prob(self, d: Any, value: Tensor) -> Tensor:
        return agree(d.v, value).double().log()


def agree(computed: Tensor, seen: Tensor) -> Tensor:
    """Equality, up to the rounding of a few single-precision operations. Whole numbers must match exactly."""
    whole = (computed == computed.double().round()) & (seen == seen.double().round())
    return (computed == seen) | (~whole & ((computed.double() - seen.double()).abs() <= 2e-6 * seen.double().abs()))


class Wrapped(Coupling):
    """`to_event`, `mask` and `expand` change shapes and scores, but not how values are drawn."""

    def __init__(self, inner: Coupling) -> None:
        self.inner, self.name, self.kind = inner, inner.name, inner.kind

    def shape(self, d: Any) -> torch.Size:
        return self._widen(d, self.inner.shape(core(d)))

    def draw_shape(self, d: Any) -> torch.Size:
        return self._widen(d, self.inner.draw_shape(core(d)))

    def value(self, d: Any, noise: Tensor) -> Tensor:
        return self.inner.value(core(d), noise)

    def noise(self, d: Any, value: Tensor, fresh: Tensor) -> Tensor:
        return self.inner.noise(core(d), value, fresh)

    def log_prob(self, d: Any, value: Tensor) -> Tensor:
        return self.inner.log_prob(core(d), value)

    def table(self, d: Any) -> tuple[Tensor, Tensor] | None:
        return self.inner.table(core(d))

    def draw(self, d: Any, noise: Tensor, rng: np.random.Generator) -> Tensor:
        return self.inner.draw(core(d), noise, rng)

    @staticmethod
    def _widen(d: Any, inner_shape: torch.Size) -> torch.Size:
        whole, base = d.batch_shape + d.event_shape, core(d)
        return whole[: len(whole) - len(base.event_shape)] + inner_shape[len(base.batch_shape) :]


class Transformed(Coupling):
    def __init__(self, base: Coupling, invertible: bool) -> None:
        self.base, self.kind = base, base.kind
        self.name = "keeps the noise of its base distribution" if invertible and base.name else None

    def shape(self, d: Any) -> torch.Size:
        return self.base.shape(d.base_dist)

    def draw_shape(self, d: Any) -> torch.Size:
        return self.base.draw_shape(d.base_dist)

    def value(self, d: Any, noise: Tensor) -> Tensor:
        return self._forward(d, self.base.value(d.base_dist, noise))

    def noise(self, d: Any, value: Tensor, fresh: Tensor) -> Tensor:
        return self.base.noise(d.base_dist, self._inverse(d, value), fresh)

    def log_prob(self, d: Any, value: Tensor) -> Tensor:
        if self.name is None:
            return super().log_prob(d, value)
        base = self.base.log_prob(d.base_dist, self._inverse(d, value))
        base = base.reshape(*base.shape[: value.dim() - len(d.event_shape)], -1).sum(-1)
        if is_discrete(d):  # torch would apply a Jacobian to a mass.
            return base
        # The declared support is often wider than the base's image, where torch's density is positive or NaN.
        density = self._run(super().log_prob, d, value)
        return torch.where((base > -math.inf) & ~density.isnan(), density, -math.inf)

    def draw(self, d: Any, noise: Tensor, rng: np.random.Generator) -> Tensor:
        return self._forward(d, self.base.draw(d.base_dist, noise, rng))

    def _forward(self, d: Any, x: Tensor) -> Tensor:
        return self._run(lambda d, x: td.ComposeTransform(d.transforms)(x), d, x)

    def _inverse(self, d: Any, value: Tensor) -> Tensor:
        x = self._run(lambda d, y: td.ComposeTransform(d.transforms).inv(y), d, value)
        if not is_discrete(d):
            return x
        near = ((x - x.round()).abs() < 1e-4) | agree(self._forward(d, x.round()), value)
        return torch.where(near, x.round(), x)

    @staticmethod
    def _run(function: Callable[[Any, Tensor], Tensor], d: Any, x: Tensor) -> Tensor:
        plain = all(type(transform).__module__ == td.transforms.__name__ for transform in d.transforms)
        return function(d, x) if plain else broadcasting(function, d, x)


def is_discrete(d: Any) -> bool:
    """Whether its `log_prob` is a mass rather than a density."""
    d = core(d)
    if isinstance(d, td.MixtureSameFamily):
        return is_discrete(d.component_distribution)
    if isinstance(d, dist.MaskedMixture):
        return is_discrete(d.component0) and is_discrete(d.component1)
    if isinstance(d, td.TransformedDistribution | dist.ZeroInflatedDistribution):
        return is_discrete(d.base_dist)
    try:
        return isinstance(d, dist.Delta) or bool(d.support.is_discrete)
    except NotImplementedError:
        return False
