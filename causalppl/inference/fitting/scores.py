"""The log probability of a value under one distribution, in a form that can be differentiated and summed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyro.distributions as dist
import torch
import torch.distributions as td
from torch import Tensor

from causalppl.program.mechanism import as_drawn
from causalppl.program.noise import coupling_of, is_discrete
from causalppl.program.runtime import core

#: The log of zero, kept finite so that gradients through a sum stay numbers.
IMPOSSIBLE = -1e30
#: A loss this large holds an `IMPOSSIBLE` term, or a share of one.
HOPELESS = -IMPOSSIBLE / 1e6
#: Such parameters enter a density as differences of log gammas. Past this size, rounding would pass for a better fit.
_SHAPES, _LARGEST_SHAPE = ("concentration", "concentration0", "concentration1", "df", "df1", "df2"), 1e11


def log_prob(d: Any, x: Tensor, strict: bool) -> Tensor:
    """With `strict`, it is exact at the edges, and has no gradient."""
    if isinstance(d, td.Multinomial):  # Its own method writes through a mask, which vmap cannot run.
        ways = (x.sum(-1) + 1).lgamma() - (x + 1).lgamma().sum(-1)
        return ways + torch.where(x == 0, 0, x * d.logits).sum(-1)
    if isinstance(d, dist.ZeroInflatedDistribution) and not is_discrete(d):  # Pyro adds a density to the mass at zero.
        rest = confined(core(d.base_dist), torch.where(x == 0, 1, x), strict)
        return torch.where(x == 0, 0, rest) + torch.nn.functional.logsigmoid(torch.where(x == 0, 1, -1) * d.gate_logits)
    if type(d) is dist.Poisson and not strict:  # A rate that a switch has made zero would have no gradient.
        return x * d.rate.clamp_min(1e-300).log() - d.rate - (x + 1).lgamma()
    log = coupling_of(d).log_prob(d, x) if strict else d.log_prob(as_drawn(x, d))
    for shape in _shapes(d):
        log = torch.where(shape.max() > _LARGEST_SHAPE, IMPOSSIBLE, log)
    return log


def confined(d: Any, x: Tensor, strict: bool) -> Tensor:
    """As `log_prob`, for a value that may lie outside the support, where torch's formula gives any number or none."""
    inside, usual = _support(d).check(x), _usual(d, x)
    if type(d) is dist.TransformedDistribution and not (strict or is_discrete(d) or d.event_shape):
        base, forward = core(d.base_dist), td.ComposeTransform(d.transforms)
        inside, usual = inside & _support(base).check(forward.inv(x)), forward(_usual(base, x))
    safe = torch.where(inside[(..., *[None] * len(d.event_shape))], x, usual.detach())
    return torch.where(inside, log_prob(d, safe, strict), -math.inf)


def has_moving_edge(d: Any) -> bool:
    """Whether its support may end where its parameters say, as that of a shifted Exponential does."""
    if type(d) is dist.TransformedDistribution:
        return not is_discrete(d) and _support(core(d.base_dist)) is not td.constraints.real
    return not is_discrete(d) and any(isinstance(bound, Tensor) for bound in vars(_support(d)).values())


def _support(d: Any) -> Any:
    with suppress(NotImplementedError):
        if not td.constraints.is_dependent(d.support):
            return d.support
    return td.constraints.independent(td.constraints.real, len(d.event_shape))


def _usual(d: Any, like: Tensor) -> Tensor:
    """Some value for which the formula is finite."""
    with suppress(NotImplementedError):
        if not is_discrete(d):
            return td.transform_to(_support(d))(torch.zeros_like(like))
    return torch.zeros_like(like)


def _shapes(d: Any) -> Iterator[Tensor]:
    names = (*_SHAPES, "total_count") if isinstance(d, td.NegativeBinomial) else _SHAPES
    for name, part in vars(d).items():
        if isinstance(part, td.Distribution):
            yield from _shapes(part)
        elif name in names and isinstance(part, Tensor):
            yield part
