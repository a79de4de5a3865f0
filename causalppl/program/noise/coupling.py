"""The contract of a coupling, and the numerical helpers that couplings share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causalppl.errors import CausalError
from causalppl.program.tape import Node, Template


class Coupling:
    """How one family of distributions shares a unit's noise between worlds.

    Each method sees one unit's distribution `d`. Subclasses define `name`, `value` and `noise`.
    """

    #: What is assumed to stay the same, in words. Results quote it. None means that nothing is assumed,
    #: so the family can be sampled but has no counterfactuals.
    name: str | None = None
    #: Two worlds can share noise only if their couplings agree on this and on `shape`.
    kind = "normal"
    #: Whether a value fixes its noise, so that `noise` has no use for `fresh`.
    one_to_one = False
    #: Whether every finite value is possible.
    everywhere = False

    @property
    def finite(self) -> bool:
        """Whether the family has a `table`."""
        return type(self).table is not Coupling.table

    @property
    def has_quick_draw(self) -> bool:
        return type(self).draw is not Coupling.draw

    def shape(self, d: Any) -> torch.Size:
        """The shape of the noise."""
        return d.batch_shape + d.event_shape

    def value(self, d: Any, noise: Tensor) -> Tensor:
        """The value for this noise. Standard normal noise must give the distribution `d`."""
        raise NotImplementedError

    def noise(self, d: Any, value: Tensor, fresh: Tensor) -> Tensor:
        """Noise that gives `value`. Where several would, use the standard normal `fresh` to pick one fairly."""
        raise NotImplementedError

    def log_prob(self, d: Any, value: Tensor) -> Tensor:
        """The log density or mass of each event: minus infinity where it is impossible."""
        possible = d.support.check(value)
        if d.event_shape and hasattr(d, "total_count"):  # The supports of multinomials let any smaller total pass.
            possible = possible & (value.sum(-1) == d.total_count)
        try:
            density = d.log_prob(value)
        except NotImplementedError:
            raise CausalError(f"This {type(d).__name__} has no density, so its value cannot be evidence.") from None
        except RuntimeError:  # vmap cannot run it.
            density = broadcasting(lambda d, value: d.log_prob(value), d, value)
        return torch.where(possible, density.double(), -math.inf)

    def table(self, d: Any) -> tuple[Tensor, Tensor] | None:
        """For a scalar family with finitely many values, those values and their probabilities."""
        return None

    def draw_shape(self, d: Any) -> torch.Size:
        """The shape of the noise that `draw` takes."""
        return self.shape(d)

    def draw(self, d: Any, noise: Tensor, rng: np.random.Generator) -> Tensor:
        """A value by the quickest route, for a variable whose noise no other world needs."""
        return self.value(d, noise)


def example(d: Any) -> Tensor:
    """A floating-point tensor with the type and device of the distribution's parameters."""
    for part in vars(d).values():
        if isinstance(part, Tensor) and part.is_floating_point():
            return part
    for part in vars(d).values():
        if isinstance(part, torch.distributions.Distribution):
            return example(part)
    return torch.zeros(())


def below(z: Tensor) -> Tensor:
    """The standard normal cdf. torch's own `ndtr` rounds to zero from -8.3 on."""
    return torch.erfc(z * -math.sqrt(0.5)) * 0.5


def score(lower: Tensor, upper: Tensor) -> Tensor:
    """The standard normal value with these tail probabilities, read from the smaller one."""
    z = torch.special.ndtri(torch.minimum(lower, upper))
    return torch.where(lower < upper, z, -z)


def score_within(lower: Tensor, mass: Tensor, upper: Tensor, fresh: Tensor) -> Tensor:
    """A standard normal draw from the band of this mass that has these probabilities below and above it."""
    fresh = fresh.double()
    return score(lower + mass * below(fresh), upper + mass * below(-fresh))


def elementwise(function: Callable[..., Any], *tensors: Tensor) -> Tensor:
    """Apply an elementwise numpy function in double precision. Under vmap it gets all units at once."""

    def by_numpy(*tensors: Tensor) -> Tensor:
        with np.errstate(all="ignore"):
            result = function(*(tensor.detach().cpu().double().numpy() for tensor in tensors))
        return torch.from_numpy(np.require(result, np.float64, "W")).to(tensors[0].device)

    return _AllUnits.apply(by_numpy, False, *torch.broadcast_tensors(*tensors))


def broadcasting(function: Callable[[Any, Tensor], Tensor], item: Any, x: Tensor) -> Tensor:
    """`function(item, x)` for code that vmap cannot run but that takes leading batch dimensions, as flows do."""
    template = Template(item, Node)
    leaves = (leaf.value for leaf in template.leaves)
    return _AllUnits.apply(lambda x, *leaves: function(template.build(leaves), x), True, x, *leaves)


class _AllUnits(torch.autograd.Function):
    """Calls a function once with the units along a leading dimension. If `doubted`, that is checked on two units."""

    @staticmethod
    def forward(function: Callable[..., Tensor], doubted: bool, *tensors: Tensor) -> Tensor:
        return function(*tensors).clone() if doubted else function(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(
        info: Any, dims: Any, function: Callable[..., Tensor], doubted: bool, *tensors: Tensor
    ) -> tuple[Tensor, int]:
        pairs = list(zip(tensors, dims[2:], strict=True))
        result = function(*(tensor if dim is None else tensor.movedim(dim, 0) for tensor, dim in pairs))
        for unit in (0, -1) if doubted else ():
            alone = function(*(tensor if dim is None else tensor.select(dim, unit) for tensor, dim in pairs))
            if result.shape != (info.batch_size, *alone.shape) or not torch.allclose(
                result[unit], alone, 1e-4, 1e-5, True
            ):
                raise RuntimeError("This function mixes the units of a batch.")
        return result, 0
