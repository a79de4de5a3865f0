"""Find the coupling of a distribution, including those built from other distributions."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
import torch.distributions as td
from torch import Tensor

from causalppl.errors import CausalError
from causalppl.program.noise import continuous, discrete, laws, uncoupled
from causalppl.program.noise.composite import Point, Transformed, Wrapped, is_discrete
from causalppl.program.noise.continuous import Scipy
from causalppl.program.noise.counts import Count
from causalppl.program.noise.coupling import Coupling, below, example
from causalppl.program.noise.discrete import chances
from causalppl.program.runtime import WRAPPERS, Rows, core, seeded
from causalppl.program.structure import Family


def _fraction(noise: Tensor) -> Tensor:
    return below(noise).clamp(max=1 - 2**-24)


def _gamma_poisson(d: Any) -> tuple[Tensor, ...]:
    rate = d.rate.double()
    return d.concentration, rate / (1 + rate), 1 / (1 + rate)


_GAMMA = Scipy("gamma", lambda d: (d.concentration, 0, 1 / d.rate.double()))
_BINOMIAL = Count(laws.Binomial(), lambda d: (d.total_count, *chances(d)), most=lambda d: d.total_count)
_FALLING = "decreasing "
_USERS: list[type] = []
_REGISTRY: dict[type, Coupling] = {
    dist.Delta: Point(),
    Rows: uncoupled.Subsample(),
    td.Normal: continuous.Normal(),
    td.MultivariateNormal: continuous.MultivariateNormal(),
    td.LowRankMultivariateNormal: continuous.MultivariateNormal(),
    td.Uniform: Scipy(
        "uniform", lambda d: (d.low, d.high.double() - d.low), lambda d, z: d.low + (d.high - d.low) * _fraction(z)
    ),
    td.Exponential: Scipy("expon", lambda d: (0, 1 / d.rate.double()), lambda d, z: -_fraction(z).log() / d.rate),
    td.HalfNormal: Scipy("halfnorm", lambda d: (0, d.scale), lambda d, z: d.scale * z.abs()),
    td.HalfCauchy: Scipy("halfcauchy", lambda d: (0, d.scale)),
    td.Cauchy: Scipy("cauchy", lambda d: (d.loc, d.scale)),
    td.Laplace: Scipy(
        "laplace",
        lambda d: (d.loc, d.scale),
        lambda d, z: d.loc - d.scale * z.sign() * (2 * below(-z.abs())).log(),
        lambda x, loc, scale: -np.abs(x - loc) / scale - np.log(2 * scale),
    ),
    td.Gumbel: Scipy("gumbel_r", lambda d: (d.loc, d.scale)),
    dist.Logistic: Scipy("logistic", lambda d: (d.loc, d.scale)),
    td.StudentT: Scipy("t", lambda d: (d.df, d.loc, d.scale)),
    td.Gamma: _GAMMA,
    dist.InverseGamma: Scipy("invgamma", lambda d: (d.concentration, 0, d.rate)),
    td.Beta: Scipy("beta", lambda d: (d.concentration1, d.concentration0)),
    td.Weibull: Scipy("weibull_min", lambda d: (d.concentration, 0, d.scale)),
    td.Pareto: Scipy(
        "pareto",
        lambda d: (d.alpha, 0, d.scale),
        log_density=lambda x, a, _, s: np.where(x < s, -np.inf, np.log(a / x) - a * np.log(x / s)),
    ),
    td.FisherSnedecor: Scipy("f", lambda d: (d.df1, d.df2)),
    td.Bernoulli: discrete.Bernoulli(),
    td.Categorical: discrete.Categorical(),
    td.OneHotCategorical: discrete.OneHot(),
    dist.OrderedLogistic: discrete.Ordered(),
    td.Binomial: _BINOMIAL,
    td.Poisson: Count(laws.Poisson(), lambda d: (d.rate,)),
    td.Geometric: Count(laws.NegativeBinomial(), lambda d: (1, *chances(d)[::-1])),
    td.NegativeBinomial: Count(laws.NegativeBinomial(), lambda d: (d.total_count, *chances(d))),
    dist.GammaPoisson: Count(laws.NegativeBinomial(), _gamma_poisson),
    dist.BetaBinomial: Count(
        laws.BetaBinomial(), lambda d: (d.total_count, d.concentration1, d.concentration0), most=lambda d: d.total_count
    ),
    dist.ZeroInflatedPoisson: Count(laws.ZeroInflated(laws.Poisson()), lambda d: (d.gate, d.rate)),
    dist.ZeroInflatedNegativeBinomial: Count(
        laws.ZeroInflated(laws.NegativeBinomial()), lambda d: (d.gate, d.total_count, *chances(d.base_dist))
    ),
    td.Dirichlet: uncoupled.Dirichlet(_GAMMA),
    td.Multinomial: uncoupled.Multinomial(_BINOMIAL),
}


def register_coupling(family: type, coupling: Coupling) -> None:
    """Use `coupling` for a class of distributions, and for subclasses that draw values in the same way."""
    if not (isinstance(family, type) and issubclass(family, td.Distribution) and isinstance(coupling, Coupling)):
        raise CausalError("register_coupling takes a distribution class and an instance of a Coupling.")
    _REGISTRY[family] = coupling
    _USERS.append(family)
    _registered.cache_clear()


def check_registered(d: Any) -> None:
    """Refuse a user's coupling that does not give its family's own distribution."""
    d = core(d)
    if not any(isinstance(d, family) for family in _USERS):
        return
    from scipy.stats import ks_2samp

    coupling, device = coupling_of(d), example(d).device
    with seeded(0, device), torch.no_grad():
        given = torch.stack([coupling.value(d, torch.randn(coupling.shape(d), device=device)) for _ in range(1000)])
        own = torch.stack([d.sample() for _ in range(1000)])
    pairs = zip(*(x.double().reshape(1000, -1).T[:10].cpu() for x in (given, own)), strict=True)
    if any(ks_2samp(a, b, method="asymp").pvalue < 1e-6 for a, b in pairs):
        raise CausalError(f"The coupling registered for {type(d).__name__} does not give the values that it samples.")


def registrations() -> int:
    """A number that changes whenever the registry does."""
    return len(_USERS)


@cache
def _registered(family: type) -> Coupling | type | None:
    """The nearest registered or composite ancestor, unless a class on the way defines another law."""
    for ancestor in family.__mro__:
        if ancestor in _REGISTRY:
            return _REGISTRY[ancestor]
        if ancestor in (*WRAPPERS, td.TransformedDistribution, td.MixtureSameFamily):
            return ancestor
        if _redefines(ancestor):
            break
    return None


def _redefines(family: type) -> bool:
    """Whether a class draws values in a way of its own. Pyro's thin subclasses of torch's families do not."""
    return family.__module__ != "pyro.distributions.torch" and bool({"sample", "rsample"} & vars(family).keys())


def coupling_of(d: Any) -> Coupling:
    found = _registered(d.__class__)
    if isinstance(found, Coupling):
        return found
    if found in WRAPPERS:
        inner = coupling_of(core(d))
        return inner if isinstance(inner, uncoupled.Native) else Wrapped(inner)
    if found is td.TransformedDistribution:
        base = coupling_of(d.base_dist)
        if not isinstance(base, uncoupled.Native):
            return Transformed(base, all(transform.bijective for transform in d.transforms))
    elif found is td.MixtureSameFamily:
        component = coupling_of(d.component_distribution)
        if not isinstance(component, uncoupled.Native):
            return uncoupled.Mixture(component)
    elif _has_cdf(d):
        return continuous.FromCdf()
    return uncoupled.Native()


def _has_cdf(d: Any) -> bool:
    nearest = next(family for family in type(d).__mro__ if "cdf" in vars(family) or _redefines(family))
    if "cdf" not in vars(nearest) or nearest is td.Distribution or d.event_shape or is_discrete(d):
        return False
    try:
        d.cdf(torch.ones((), device=example(d).device) / 2)
    except NotImplementedError:
        return False
    except ValueError:
        pass  # The method exists, and 0.5 is outside the support.
    return True


def support_of(d: Any) -> Any:
    """The constraint on a value, or plain `real` if the distribution declares none."""
    if isinstance(core(d), dist.ZeroInflatedDistribution) and not is_discrete(d):
        return td.constraints.real
    # torch's mixture declares the values that all its components have, and can take those that any has.
    inherited = getattr(type(core(d)), "support", None) is td.MixtureSameFamily.support
    if inherited or isinstance(core(d), dist.Delta | dist.MaskedMixture):
        return td.constraints.real
    try:
        return core(d).support
    except NotImplementedError:
        return td.constraints.real


def family_of(d: Any) -> Family | None:
    """None for a deterministic value."""
    coupling, base = coupling_of(d), core(d)
    if isinstance(coupling, Point):
        return None
    falls = isinstance(coupling_of(base), Transformed) and _falls(base)
    return Family(
        _FALLING * falls + type(base).__name__,
        coupling.name,
        (coupling.kind, tuple(coupling.shape(d))),
        is_discrete(d),
        coupling_of(base).finite,
    )


def _falls(d: Any) -> bool:
    try:
        return bool(torch.as_tensor(td.ComposeTransform(d.transforms).sign).lt(0).any())
    except NotImplementedError:
        return False


def check_coupled(name: str, families: Collection[Family]) -> None:
    """Refuse a counterfactual that needs a variable's noise, if its families do not say what that is."""
    for family in families:
        if family.coupling is None:
            raise CausalError(
                f"This counterfactual needs the noise of {name!r}, and its family {family.name} has no standard "
                "coupling between worlds. Write its noise as separate variables, or use register_coupling."
            )
    # The base noise of a decreasing transform is the opposite of the quantile that other families keep.
    opposed = any(f.name.startswith(_FALLING) for f in families) and len({f.coupling for f in families}) > 1
    if opposed or len({family.noise for family in families}) > 1:
        described = (f"{f.name} with noise of shape {f.noise[1]}" if f.noise[1] else f.name for f in families)
        raise CausalError(
            f"This counterfactual needs the noise of {name!r}, whose branches draw from families or shapes that "
            f"share none ({', '.join(described)}). Write its noise as separate variables."
        )
