"""Laws of counts on numpy arrays, with the method names of scipy.stats.

scipy's own take one chance, whose complement rounds to zero from a logit of 37 on, and its negative binomial has no
case of zero trials. These take the chances of both failure and success. Most also have `log_zero`, the log mass at 0,
and `ratio`, the mass at k over that at k - 1.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

_LARGEST_RATE = 1e18  # of numpy's Poisson sampler. The spread there is under single precision's rounding.


def _special() -> Any:
    import scipy.special

    return scipy.special


def _log_power(chance: Any, other: Any, times: Any) -> Any:
    """log(chance ** times), where the two chances add up to 1."""
    return np.where(times == 0, 0, times * np.where(chance < 0.5, np.log(chance), np.log1p(-other)))


def _beta_cdf(a: Any, b: Any, x: Any, rest: Any) -> Any:
    """The regularised incomplete beta function at x, which is 1 - `rest`."""
    result = np.array(_special().betainc(a, b, x))
    if (near := rest < 1e-6).any():
        result[near] = _special().betaincc(b[near], a[near], rest[near])
    return result


def _on_counts(k: Any, most: Any, log_mass: Any) -> Any:
    return np.where((k >= 0) & (k <= most) & (k == np.floor(k)), log_mass, -np.inf)


class Poisson:
    def cdf(self, k: Any, rate: Any) -> Any:
        return np.where(k < 0, 0, _special().pdtr(k, rate))

    def sf(self, k: Any, rate: Any) -> Any:
        return np.where(k < 0, 1, _special().pdtrc(k, rate))

    def logpmf(self, k: Any, rate: Any) -> Any:
        return _on_counts(k, np.inf, _special().xlogy(k, rate) - _special().gammaln(k + 1) - rate)

    def log_zero(self, rate: Any) -> Any:
        return -rate

    def ratio(self, k: int, rate: Any) -> Any:
        return rate / k

    def stats(self, rate: Any) -> Any:
        return rate, rate

    def rvs(self, rate: Any, size: Any, random_state: Generator) -> Any:
        return np.where(rate > _LARGEST_RATE, rate, random_state.poisson(np.minimum(rate, _LARGEST_RATE), size))


class Binomial:
    def cdf(self, k: Any, n: Any, no: Any, yes: Any) -> Any:
        return np.where((k < 0) | (k >= n), k >= 0, _beta_cdf(n - k, k + 1, no, yes))

    def sf(self, k: Any, n: Any, no: Any, yes: Any) -> Any:
        return np.where((k < 0) | (k >= n), k < 0, _beta_cdf(k + 1, n - k, yes, no))

    def logpmf(self, k: Any, n: Any, no: Any, yes: Any) -> Any:
        return _on_counts(k, n, _log_ways(n, k) + _log_power(yes, no, k) + _log_power(no, yes, n - k))

    def log_zero(self, n: Any, no: Any, yes: Any) -> Any:
        return _log_power(no, yes, n)

    def ratio(self, k: int, n: Any, no: Any, yes: Any) -> Any:
        return (n - (k - 1)) * yes / (k * no)

    def stats(self, n: Any, no: Any, yes: Any) -> Any:
        return n * yes, n * yes * no

    def rvs(self, n: Any, no: Any, yes: Any, size: Any, random_state: Generator) -> Any:
        return random_state.binomial(n.astype(np.int64), yes, size)


def _log_ways(n: Any, k: Any) -> Any:
    return np.where((k == 0) | (k == n), 0, -np.log1p(n) - _special().betaln(n - k + 1, k + 1))


class NegativeBinomial:
    """The successes before the n-th failure."""

    def cdf(self, k: Any, n: Any, no: Any, yes: Any) -> Any:
        return np.where((k < 0) | (n == 0), k >= 0, _beta_cdf(n, k + 1, no, yes))

    def sf(self, k: Any, n: Any, no: Any, yes: Any) -> Any:
        return np.where((k < 0) | (n == 0), k < 0, _beta_cdf(k + 1, n, yes, no))

    def logpmf(self, k: Any, n: Any, no: Any, yes: Any) -> Any:
        ways = np.where(k == 0, 0, -np.log(n + k) - _special().betaln(n, k + 1))
        return _on_counts(k, np.where(n == 0, 0, np.inf), ways + _log_power(no, yes, n) + _log_power(yes, no, k))

    def log_zero(self, n: Any, no: Any, yes: Any) -> Any:
        return _log_power(no, yes, n)

    def ratio(self, k: int, n: Any, no: Any, yes: Any) -> Any:
        return (n + (k - 1)) * yes / k

    def stats(self, n: Any, no: Any, yes: Any) -> Any:
        return n * yes / no, n * yes / no**2

    def rvs(self, n: Any, no: Any, yes: Any, size: Any, random_state: Generator) -> Any:
        return Poisson().rvs(random_state.gamma(n, yes / no, size), size, random_state)


class BetaBinomial:
    #: Its cdf is a sum from zero, so one such walk always beats a search.
    is_summed = True

    def cdf(self, k: Any, n: Any, a: Any, b: Any) -> Any:
        return sum(mass * (i <= k) for i, mass in self._masses(n, a, b))

    def sf(self, k: Any, n: Any, a: Any, b: Any) -> Any:
        return sum(mass * (i > k) for i, mass in self._masses(n, a, b))

    def logpmf(self, k: Any, n: Any, a: Any, b: Any) -> Any:
        return _on_counts(k, n, _log_ways(n, k) + _special().betaln(k + a, n - k + b) - _special().betaln(a, b))

    def log_zero(self, n: Any, a: Any, b: Any) -> Any:
        return self.logpmf(0 * n, n, a, b)

    def ratio(self, k: int, n: Any, a: Any, b: Any) -> Any:
        return np.where(k > n, 0, (n - (k - 1)) * (a + (k - 1)) / (k * (n - k + b)))

    def stats(self, n: Any, a: Any, b: Any) -> Any:
        return n * a / (a + b), n * a * b * (a + b + n) / ((a + b) ** 2 * (a + b + 1))

    def rvs(self, n: Any, a: Any, b: Any, size: Any, random_state: Generator) -> Any:
        return random_state.binomial(n.astype(np.int64), random_state.beta(a, b, size))

    def _masses(self, n: Any, a: Any, b: Any) -> Iterator[tuple[int, Any]]:
        log_mass = self.log_zero(n, a, b)
        for k in range(int(n.max(initial=0, where=np.isfinite(n))) + 1):
            yield k, np.exp(log_mass)
            log_mass = log_mass + np.log(self.ratio(k + 1, n, a, b))


@dataclass(frozen=True)
class ZeroInflated:
    """A law with extra zeros. Each method takes their share before the law's own arguments."""

    base: Poisson | NegativeBinomial

    def cdf(self, k: Any, gate: Any, *args: Any) -> Any:
        return gate * (k >= 0) + (1 - gate) * self.base.cdf(k, *args)

    def sf(self, k: Any, gate: Any, *args: Any) -> Any:
        return gate * (k < 0) + (1 - gate) * self.base.sf(k, *args)

    def logpmf(self, k: Any, gate: Any, *args: Any) -> Any:
        return np.logaddexp(np.log(gate * (k == 0)), np.log1p(-gate) + self.base.logpmf(k, *args))

    def stats(self, gate: Any, *args: Any) -> Any:
        return self.base.stats(*args)

    def rvs(self, gate: Any, *args: Any, size: Any, random_state: Generator) -> Any:
        return (random_state.random(size) >= gate) * self.base.rvs(*args, size=size, random_state=random_state)  # type: ignore[misc]
