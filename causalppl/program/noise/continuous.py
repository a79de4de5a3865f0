"""Continuous families: each keeps its quantile, or the noise of its base distribution."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causalppl.program.noise.coupling import Coupling, below, elementwise, example, score

QUANTILE = "keeps its quantile"
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Normal(Coupling):
    name = QUANTILE
    one_to_one = everywhere = True

    def value(self, d: Any, noise: Tensor) -> Tensor:
        return d.loc + (d.scale * noise).to(d.loc.dtype)

    def noise(self, d: Any, value: Tensor, fresh: Tensor) -> Tensor:
        return (value - d.loc) / d.scale

    def log_prob(self, d: Any, value: Tensor) -> Tensor:
        return self.noise(d, value.double(), value).square() * -0.5 - (d.scale.double().log() + _LOG_ROOT_TWO_PI)


class MultivariateNormal(Coupling):
    name = "keeps the noise of its Cholesky factor"

    def value(self, d: Any, noise: Tensor) -> Tensor:
        return d.loc + (d.scale_tril @ noise.to(d.loc.dtype)[..., None])[..., 0]

    def noise(self, d: Any, value: Tensor, fresh: Tensor) -> Tensor:
        offset = (value.double() - d.loc)[..., None]
        return torch.linalg.solve_triangular(d.scale_tril.double(), offset, upper=False)[..., 0]


@dataclass(frozen=True)
class Scipy(Coupling):
    """A family that scipy.stats has, with the arguments that `parameters` reads off the distribution."""

    family: Any  # its name there, or an object with the same methods
    parameters: Callable[[Any], tuple[Tensor | float, ...]]
    quick: Callable[[Any, Tensor], Tensor] | None = None
    #: In place of a `logpdf` that takes the log of a density which has already underflowed.
    log_density: Callable[..., Any] | None = None
    name = QUANTILE

    def value(self, d: Any, noise: Tensor) -> Tensor:
        return self._rounded(d, self._apply(self._quantile, d, noise))

    def noise(self, d: Any, value: Tensor, fresh: Tensor) -> Tensor:
        z = score(self._apply(self._law.cdf, d, value), self._apply(self._law.sf, d, value))
        # At the edge of the support the noise is rightly infinite. Elsewhere the tail has underflowed.
        edge = self._apply(lambda x, *args: np.equal(x, self._law.support(*args)).any(0), d, value)
        return torch.where(z.isinf() & (edge == 0), math.nan, z)

    def log_prob(self, d: Any, value: Tensor) -> Tensor:
        return self._apply(self.log_density or self._law.logpdf, d, value)

    def draw(self, d: Any, noise: Tensor, rng: np.random.Generator) -> Tensor:
        if self.quick:
            return self._rounded(d, self.quick(d, noise))
        return self._rounded(d, self._apply(partial(self._sample, rng), d, noise))

    def _sample(self, rng: np.random.Generator, z: np.ndarray, *args: np.ndarray) -> Any:
        try:
            return self._law.rvs(*args, size=z.shape, random_state=rng)
        except ValueError:  # Some unit has a bad parameter, which the engine reports in the story's own terms.
            return self._quantile(z, *args)

    @property
    def _law(self) -> Any:
        if not isinstance(self.family, str):
            return self.family
        import scipy.stats

        return getattr(scipy.stats, self.family)

    def _apply(self, function: Callable[..., Any], d: Any, x: Tensor) -> Tensor:
        args = (torch.as_tensor(arg, device=x.device) for arg in self.parameters(d))
        return elementwise(partial(_once_if_alike, function), x, *args)

    def _quantile(self, z: np.ndarray, *args: np.ndarray) -> np.ndarray:
        from scipy.special import ndtr

        result, low = np.empty(z.shape), z < 0
        for side, inverse in ((low, self._law.ppf), (~low, self._law.isf)):
            if side.any():
                result[side] = inverse(ndtr(-np.abs(z[side])), *(arg[side] for arg in args))
        return result

    def _rounded(self, d: Any, value: Tensor) -> Tensor:
        """In the story's precision, without rounding onto an edge that torch's own samplers avoid."""
        value = value.to(example(d).dtype)
        limits = torch.finfo(value.dtype)
        if self.family == "beta":
            return value.clamp(limits.tiny, 1 - limits.eps / 2)
        return value.clamp(min=limits.tiny) if self.family in ("gamma", "expon") else value


def _once_if_alike(function: Callable[..., Any], *arrays: np.ndarray) -> Any:
    """Where a variable and its parents are all seen, every unit asks scipy the same."""
    wide = np.broadcast_arrays(*arrays)
    if wide[0].size > 100 and all((a[0] == a[-1]).all() and (a == a[0]).all() for a in wide):
        return np.broadcast_to(function(*(a[:1] for a in wide)), wide[0].shape)
    return function(*wide)


class FromCdf(Coupling):
    """Any scalar family with a `cdf`. Its tails are only as accurate as that is."""

    name = QUANTILE

    def value(self, d: Any, noise: Tensor) -> Tensor:
        level = below(noise.double())
        try:
            return d.icdf(level.clamp(1e-300, 1 - 1e-16)).to(example(d).dtype)
        except NotImplementedError:
            return self._bisect(d, level).to(example(d).dtype)

    def noise(self, d: Any, value: Tensor, fresh: Tensor) -> Tensor:
        level = d.cdf(value.double()).double()
        resolved = torch.minimum(level, 1 - level) > 1e-12
        return torch.where(resolved, score(level, 1 - level), math.nan)

    def _bisect(self, d: Any, level: Tensor) -> Tensor:
        into_support = torch.distributions.biject_to(d.support)
        low, high = torch.full_like(level, -50.0), torch.full_like(level, 50.0)
        for _ in range(56):
            middle = (low + high) / 2
            short = d.cdf(into_support(middle.sinh())) < level
            low, high = torch.where(short, middle, low), torch.where(short, high, middle)
        return into_support(high.sinh())
