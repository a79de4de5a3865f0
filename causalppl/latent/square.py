"""Choose among sparse decoders by exact likelihood, where there are as many columns as sources.

There a support often fits the covariance under two rotations, with the same product of slopes, and other supports fit
it too. Only the curvature tells them apart, by less than the noise of an ELBO.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from causalppl.latent.linear import least_squares
from causalppl.latent.masked import MaskedDecoder, Solution
from causalppl.latent.rotation import disputed, support_of

#: The limits within which a decoder's weights are few beside the rows, and quick to solve for.
_MOST_SOURCES, _ROWS_PER_SOURCE = 10, 200
_SEARCH_ROWS, _MOST_ROWS = 4000, 20_000
#: A column has no density if one value fills more than this share of it, but for rounding.
_COMMONEST, _ROUNDING = 0.05, 1e-5
#: More nats than the ridges of a needless entry of the support gain by chance.
_CHANCE = 20.0
#: Where the mixing is linear, chance stays under these: the nats that a column's ridges gain, and their sum of squares.
_CURVE_GAIN, _CURVE_SIZE = 30.0, 20.0
_STEPS, _CHANGES = 15, 3


def normal_columns(x: Tensor, size: int) -> Tensor | None:
    """The standardised columns, each made normal, which keeps the support. None if `search` does not suit them."""
    from scipy.stats import rankdata

    if x.shape[1] != size or not 1 < size <= min(_MOST_SOURCES, len(x) / _ROWS_PER_SOURCE):
        return None
    ordered, gap = x.sort(0).values, math.ceil(_COMMONEST * len(x))
    if (ordered[gap:] - ordered[:-gap]).min() < _ROUNDING:
        return None
    return torch.special.ndtri((torch.from_numpy(rankdata(x.numpy(), axis=0)) - 0.5) / len(x))


def spaced(rows: int, most: int = _MOST_ROWS) -> slice:
    """At most so many rows, evenly spread."""
    return slice(None, None, math.ceil(rows / most))


def search(y: Tensor, starts: list[tuple[Tensor, Tensor]], price: float) -> tuple[Solution, list[Tensor]]:
    """The best decoder found from these pairs of a support and sources, if each entry costs `price` nats.

    With it come the sources of the others that fit as well.
    """

    def merit(solution: Solution) -> float:
        return float(solution.log_density.double().sum()) - price * int(solution.support.sum())

    some = spaced(len(y), _SEARCH_ROWS)
    tried = [_fit(support, y[some], z[some]) for support, z in starts]
    best = max(tried, key=merit)
    for _ in range(_CHANGES):
        tried += [_fit(support, y[some], best.z) for support in _neighbours(best, y[some])]
        last, best = best, max(tried, key=merit)
        if best is last:
            break
    close = [best, *(other for other in tried if not _beats(best, other) and disputed(best.z, [other.z]))]
    if len(best.z) < len(y):
        close = [_fit(one.support, y, _extended(one.z, y[some], y)) for one in close]
        best = max(close, key=merit)
    return best, [other.z for other in close if other is not best and not _beats(best, other)]


def straight(solution: Solution, y: Tensor) -> list[int]:
    """The sources that are mixed with others, with no more curvature than chance gives.

    Nothing then chooses among the rotations that keep the support, whether or not the search came upon a second.
    """
    y, z, support = y[solution.reached].double(), solution.z[solution.reached].double(), solution.support
    normal = -len(y) * (len(support) + torch.logdet(y.T.cov())) / 2
    gain = solution.log_density[solution.reached].double().sum() - normal
    weight, bias = least_squares(z, y)
    curved = ((y - z @ weight.T - bias).square().sum(0) > _CURVE_SIZE) & (gain > _CURVE_GAIN * len(support))
    shared = support & (support.sum(1, keepdim=True) > 1)
    return (shared.any(0) & ~shared[curved].any(0)).nonzero().flatten().tolist()


def _fit(support: Tensor, y: Tensor, z: Tensor) -> Solution:
    return MaskedDecoder(support | ~support.any(1, keepdim=True), y.dtype).fit(y, z, _STEPS)


def _neighbours(solution: Solution, y: Tensor) -> list[Tensor]:
    """The support without its weakest entry, without all weak ones, and with those that it would use if it could."""
    leaky = MaskedDecoder(solution.support, y.dtype, leaky=True).fit(y, solution.z, _STEPS // 2)
    slopes = solution.jacobians.square().mean(0).where(solution.support, math.inf)
    supports = [solution.support & (slopes > slopes.min()), support_of(solution.jacobians), support_of(leaky.jacobians)]
    return [support for support in torch.stack(supports).unique(dim=0) if not support.equal(solution.support)]


def _beats(best: Solution, other: Solution) -> bool:
    """Whether `best` fits better by three standard errors. Being sparser is not enough, and being denser costs."""
    lead = (best.log_density - other.log_density).double()
    extra = max(0, int(best.support.sum() - other.support.sum()))
    return float(lead.sum()) - _CHANCE * extra > max(_CHANCE, 3 * float(lead.std()) * math.sqrt(len(lead)))


def _extended(z: Tensor, known: Tensor, y: Tensor) -> Tensor:
    """A guess of the sources of all rows, from those of the nearest known row."""
    from scipy.spatial import KDTree

    nearest = torch.from_numpy(KDTree(known.numpy()).query(y.numpy())[1])
    return z[nearest] + (y - known[nearest]) @ least_squares(known, z)[0].T.to(y)
