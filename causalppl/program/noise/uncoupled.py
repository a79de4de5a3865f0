"""Families that can be sampled from noise, but for which no one way of sharing it is the usual one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributions as td
from torch import Tensor

from causalppl.program.noise.coupling import Coupling, below
from causalppl.program.noise.discrete import Ordered, probabilities
from causalppl.program.runtime import seeded

_LEAST = 1e-300


class Native(Coupling):
    """Any other family: the noise seeds its own sampler, so it runs one unit at a time."""

    kind = "seed"

    def shape(self, d: Any) -> torch.Size:
        return torch.Size([2])

    def value(self, d: Any, noise: Tensor) -> Tensor:
        with seeded(hash(tuple(noise.tolist())), noise.device):
            return d.sample()


class Subsample(Coupling):
    name = "keeps its rows"

    def shape(self, d: Any) -> torch.Size:
        return torch.Size([d.size])

    def value(self, d: Any, noise: Tensor) -> Tensor:
        return noise.topk(d.event_shape[0]).indices


@dataclass(frozen=True)
class Dirichlet(Coupling):
    """Shares of gamma variables. A small concentration a makes those underflow, where their cdf is x^a / a!."""

    gamma: Coupling

    def value(self, d: Any, noise: Tensor) -> Tensor:
        a = d.concentration.double()
        log_least = (below(noise.double()).log() + (a + 1).lgamma()) / a
        return self._shares(d, self.gamma.value(self._parts(d), noise), log_least)

    def draw(self, d: Any, noise: Tensor, rng: np.random.Generator) -> Tensor:
        log_least = math.log(_LEAST) + below(noise.double()).log() / d.concentration
        return self._shares(d, self.gamma.draw(self._parts(d), noise, rng), log_least)

    @staticmethod
    def _parts(d: Any) -> Any:
        return td.Gamma(d.concentration.double(), 1.0, validate_args=False)

    @staticmethod
    def _shares(d: Any, parts: Tensor, log_least: Tensor) -> Tensor:
        dtype = d.concentration.dtype
        return (
            torch.where(parts < _LEAST, log_least, parts.log()).softmax(-1).to(dtype).clamp(min=torch.finfo(dtype).tiny)
        )


@dataclass(frozen=True)
class Multinomial(Coupling):
    """Each category takes a binomial share of the trials that are left."""

    binomial: Coupling

    def value(self, d: Any, noise: Tensor) -> Tensor:
        return self._counts(d, noise, self.binomial.value)

    def draw(self, d: Any, noise: Tensor, rng: np.random.Generator) -> Tensor:
        return self._counts(d, noise, lambda share, z: self.binomial.draw(share, z, rng))

    def log_prob(self, d: Any, value: Tensor) -> Tensor:
        counts = value.double()
        ways = (counts.sum(-1) + 1).lgamma() - (counts + 1).lgamma().sum(-1)
        possible = (counts.sum(-1) == d.total_count) & (counts >= 0).all(-1) & (counts == counts.round()).all(-1)
        return torch.where(possible, ways + torch.xlogy(counts, probabilities(d)).sum(-1), -math.inf)

    @staticmethod
    def _counts(d: Any, noise: Tensor, take: Any) -> Tensor:
        p = probabilities(d)
        shares = (p / p.flip(-1).cumsum(-1).flip(-1)).nan_to_num().clamp(max=1)
        left, counts = torch.full_like(p[..., 0], d.total_count), []
        for share, z in zip(shares.unbind(-1), noise.unbind(-1), strict=True):
            counts.append(take(td.Binomial(left, share, validate_args=False), z))
            left = left - counts[-1]
        return torch.stack(counts, -1).to(d.probs.dtype)


@dataclass(frozen=True)
class Mixture(Coupling):
    """For each batch element, one number picks a component and the rest draw every component."""

    component: Coupling

    def shape(self, d: Any) -> torch.Size:
        return d.batch_shape + torch.Size([1 + self._rest(d).numel()])

    def value(self, d: Any, noise: Tensor) -> Tensor:
        values = self.component.value(d.component_distribution, noise[..., 1:].unflatten(-1, self._rest(d)))
        count = probabilities(d.mixture_distribution).shape[-1]
        pick = Ordered().value(d.mixture_distribution, noise[..., 0])
        chosen = pick[..., None] == torch.arange(count, device=pick.device)
        chosen = chosen.reshape(chosen.shape + (1,) * len(d.event_shape))
        return torch.where(chosen, values, 0).sum(-1 - len(d.event_shape))

    def log_prob(self, d: Any, value: Tensor) -> Tensor:
        each = self.component.log_prob(d.component_distribution, value.unsqueeze(-1 - len(d.event_shape)))
        each = each.reshape(*each.shape[: value.dim() - len(d.event_shape) + 1], -1).sum(-1)
        return (each + probabilities(d.mixture_distribution).log()).logsumexp(-1)

    def _rest(self, d: Any) -> torch.Size:
        return self.component.shape(d.component_distribution)[len(d.batch_shape) :]
