"""Test the fitted model of sources and segments against nearest neighbours, which assume no form for what it missed.

If the model holds, its residuals are noise, and those of rows that lie close together are uncorrelated. Otherwise
their covariance estimates how much of them could have been predicted. Rows from the first half of each segment are
paired with rows from the second halves, so that rows that are alike by being close in time do not count.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from causalppl.latent.leftovers import centred_ranks
from causalppl.latent.priors import log_densities
from causalppl.stats.basis import standardized

#: The most that the others may predict of a source: the shares of variance of its value and of its size, added up.
_MOST_SHARED = 0.3
#: The most that the fit may miss of what x says about the spread of one source, and about those of all together.
_MOST_MISSED, _MOST_MISSED_OVERALL = 0.1, 0.03
#: An estimate must also be this many standard errors from zero.
_SURE = 2.5
#: Few neighbours show finer detail, and many have less noise.
_FEW, _MANY = 6, 16
_FIRST_ROWS, _SECOND_ROWS, _MOST_SEGMENTS, _BINS = 4000, 8000, 128, 20


def misfits(groups: Sequence[np.ndarray], law: str, sound: np.ndarray) -> list[str]:
    """For each `sound` source, a complaint if it is still mixed with others. `groups` has each segment's rows."""
    complaints = [""] * len(sound)
    if sound.any():
        rows = _Rows(groups[:: math.ceil(len(groups) / _MOST_SEGMENTS)])
        sources = np.flatnonzero(sound)
        residuals = _spread_residuals(rows, law, sources)
        for source, fine, broad in zip(sources, *(_missed(rows, residuals, n) for n in (_FEW, _MANY)), strict=True):
            complaints[source] = fine or broad or _shared(rows, source, sources[sources != source])
    return complaints


class _Rows:
    """A sample of the rows of these segments, in two halves."""

    def __init__(self, groups: Sequence[np.ndarray]) -> None:
        self.sizes = np.array([len(group) for group in groups])
        self.means = np.array([group.mean(0) for group in groups])
        self.spreads = np.maximum([group.std(0) for group in groups], 1e-30)
        is_first = np.concatenate([np.arange(size) < size // 2 for size in self.sizes])
        halves = (np.flatnonzero(is_first), _FIRST_ROWS), (np.flatnonzero(~is_first), _SECOND_ROWS)
        first, second = (half[:: math.ceil(len(half) / most)] for half, most in halves)
        taken, self._cut = np.concatenate([first, second]), len(first)
        self.z, self.segment = np.concatenate(groups)[taken], np.repeat(np.arange(len(groups)), self.sizes)[taken]

    def covariances(self, places: np.ndarray, residuals: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Each column's covariance between a row and its `count` nearest, and the standard error of that."""
        from sklearn.neighbors import NearestNeighbors

        search = NearestNeighbors(n_neighbors=count, algorithm="kd_tree" if places.shape[1] < 6 else "brute")
        near = search.fit(places[self._cut :]).kneighbors(places[: self._cut], return_distance=False)
        products = residuals[: self._cut] * residuals[self._cut :][near].mean(1)
        return products.mean(0), products.std(0) * math.sqrt(2 / self._cut)  # Rows share their neighbours.


def _shared(rows: _Rows, source: int, others: np.ndarray) -> str:
    """Given its segment, the others should say nothing of a source's value or size."""
    from scipy.special import ndtri

    if not len(others):
        return ""
    within = (rows.z[:, source] - rows.means[rows.segment, source]) / rows.spreads[rows.segment, source]
    scores = ndtri((centred_ranks(within) + 1) / 2)
    places = rows.z[:, others]
    shares, errors = rows.covariances(places, standardized(np.array([scores, np.abs(scores), *places.T])).T, _MANY)
    # Among many sources even the nearest rows are far apart. They would show only this much of a cubic dependence.
    seen = shares[2:].mean() ** 3
    if shares[:2].sum() <= max(_MOST_SHARED * seen, _SURE * np.linalg.norm(errors[:2])):
        return ""
    return "the other sources predict {:.0%} of its value and {:.0%} of its size, so it is still mixed".format(*shares)


def _spread_residuals(rows: _Rows, law: str, sources: np.ndarray) -> np.ndarray:
    """The fit predicts from a row the log spreads of its segment. Its errors, in units of the predictions' spread."""
    log_spreads = np.log(rows.spreads)
    z, loc, log_deviation, log_sizes = map(torch.from_numpy, (rows.z, rows.means, log_spreads, np.log(rows.sizes)))
    logits = log_densities(z, loc, log_deviation, float(law == "laplace")) + log_sizes[:, None]
    predicted = logits.softmax(0).numpy().T @ log_spreads[:, sources]
    residuals = log_spreads[rows.segment][:, sources] - predicted
    for residual, column in zip(residuals.T, rows.z.T[sources], strict=True):
        for part in np.array_split(column.argsort(), _BINS):  # A source of another shape than the law's is no misfit.
            residual[part] -= residual[part].mean()
    return residuals / np.maximum(predicted.std(0), 1e-30)


def _missed(rows: _Rows, residuals: np.ndarray, count: int) -> list[str]:
    """Nothing else in a row should improve on those predictions."""
    found, errors = rows.covariances(rows.z, residuals, count)
    poor = found.mean() > max(_MOST_MISSED_OVERALL, _SURE * np.linalg.norm(errors) / len(errors))
    why = "x says more about {} than the fit has found ({:.0%} more), so mixing is left over"
    overall = why.format("the sources' spreads", found.mean()) if poor else ""
    return [
        why.format("its spread", share) if share > max(_MOST_MISSED, _SURE * error) else overall
        for share, error in zip(found, errors, strict=True)
    ]
