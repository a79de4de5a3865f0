"""Discrete families: ordered ones share one uniform, and categorical ones share Gumbels."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causalppl.program.noise.coupling import Coupling, below, example, score, score_within

UNIFORM = "keeps one uniform draw (a monotone response)"
GUMBEL = "keeps one Gumbel draw per category"


def chances(d: Any) -> tuple[Tensor, Tensor]:
    """The chances of failure and of success, each accurate near zero. torch's conversions clamp them."""
    if "probs" in vars(d):
        return 1 - d.probs.double(), d.probs.double()
    return torch.sigmoid(-d.logits.double()), torch.sigmoid(d.logits.double())


def probabilities(d: Any) -> Tensor:
    """The chance of each category, also for a family that keeps a Categorical inside."""
    d = next((part for part in vars(d).values() if isinstance(part, torch.distributions.Categorical)), d)
    if "probs" in vars(d):
        return d.probs.double() / d.probs.double().sum(-1, keepdim=True)
    return d.logits.double().softmax(-1)


def _one_hot(value: Tensor, size: int) -> Tensor:
    return value[..., None] == torch.arange(size, device=value.device)


class Bernoulli(Coupling):
    name = UNIFORM

    def value(self, d: Any, noise: Tensor) -> Tensor:
        no, yes = chances(d)
        return (noise > score(no, yes)).to(example(d).dtype)

    def noise(self, d: Any, value: Tensor, fresh: Tensor) -> Tensor:
        no, yes = chances(d)
        success = value == 1
        return score_within(no * success, torch.where(success, yes, no), yes * ~success, fresh)

    def log_prob(self, d: Any, value: Tensor) -> Tensor:
        no, yes = chances(d)
        return (yes * (value == 1) + no * (value == 0)).log()

    def table(self, d: Any) -> tuple[Tensor, Tensor]:
        like = example(d)
        return torch.arange(2, dtype=like.dtype, device=like.device), torch.stack(chances(d), -1)

    def draw(self, d: Any, noise: Tensor, rng: np.random.Generator) -> Tensor:
        return (below(noise) <= d.probs).to(d.probs.dtype)


class Ordered(Coupling):
    """Categories 0, 1, 2, ... whose order means something."""

    name = UNIFORM

    def shape(self, d: Any) -> torch.Size:
        return d.batch_shape

    def value(self, d: Any, noise: Tensor) -> Tensor:
        p = probabilities(d)
        cuts = score(p.cumsum(-1)[..., :-1], p.flip(-1).cumsum(-1).flip(-1)[..., 1:])
        return (noise[..., None] > cuts).sum(-1)

    def noise(self, d: Any, value: Tensor, fresh: Tensor) -> Tensor:
        p = probabilities(d)
        offset = torch.arange(p.shape[-1], device=p.device) - value[..., None]
        lower, mass, upper = ((p * part).sum(-1) for part in (offset < 0, offset == 0, offset > 0))
        return score_within(lower, mass, upper, fresh)

    def log_prob(self, d: Any, value: Tensor) -> Tensor:
        p = probabilities(d)
        return (p * _one_hot(value, p.shape[-1])).sum(-1).log()

    def table(self, d: Any) -> tuple[Tensor, Tensor]:
        p = probabilities(d)
        return torch.arange(p.shape[-1], device=p.device), p

    def draw_shape(self, d: Any) -> torch.Size:
        return d.batch_shape

    def draw(self, d: Any, noise: Tensor, rng: np.random.Generator) -> Tensor:
        totals = d.probs.cumsum(-1)
        level = below(noise).to(totals.dtype) * totals[..., -1]
        if totals.dim() == 1:
            return torch.searchsorted(totals.contiguous(), level[None].contiguous())[0]
        return (level[..., None] > totals).sum(-1)


class Categorical(Ordered):
    """The category with the least `wait / probability` wins. Minus the log of a wait is Gumbel noise."""

    name = GUMBEL
    kind = "gumbel"

    def shape(self, d: Any) -> torch.Size:
        return d.param_shape

    def value(self, d: Any, noise: Tensor) -> Tensor:
        return (probabilities(d) / self._waits(noise)).argmax(-1)

    def noise(self, d: Any, value: Tensor, fresh: Tensor) -> Tensor:
        p, spare = probabilities(d), self._waits(fresh)
        won = _one_hot(value, p.shape[-1])
        # The winning time is exponential, and each loser's wait beyond it is again exponential.
        waits = p * (spare * won).sum(-1, keepdim=True) + spare * ~won
        return score(-torch.expm1(-waits), torch.exp(-waits))

    @staticmethod
    def _waits(noise: Tensor) -> Tensor:
        tail = below(-noise.double().abs())
        return -torch.where(noise > 0, tail.log(), torch.log1p(-tail)).clamp(max=-1e-300)


class OneHot(Coupling):
    name = GUMBEL
    kind = "gumbel"

    def value(self, d: Any, noise: Tensor) -> Tensor:
        return _one_hot(Categorical().value(d, noise), d.event_shape[0]).to(example(d).dtype)

    def noise(self, d: Any, value: Tensor, fresh: Tensor) -> Tensor:
        return Categorical().noise(d, value.argmax(-1), fresh)

    def log_prob(self, d: Any, value: Tensor) -> Tensor:
        mass = Categorical().log_prob(d, value.argmax(-1))
        return torch.where(d.support.check(value), mass, -math.inf)
