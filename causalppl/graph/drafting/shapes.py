"""The shape of a column or of its noise, as a mixture of normals."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

_BINS, _LEAST_IN_TAIL, _MOST_PARTS = 18, 8, 8
#: In standard scores. A narrower part, or a far one that is narrow beside its distance, makes the likelihood rough.
_LEAST_SPREAD, _LEAST_SHARE_OF_DISTANCE = 0.08, 0.1
#: A further part must raise each row's log density by this much, however many rows there are.
_LEAST_GAIN = 0.001


class Parts(NamedTuple):
    shares: np.ndarray
    centres: np.ndarray
    spreads: np.ndarray

    def below(self, scores: np.ndarray) -> np.ndarray:
        from scipy.special import ndtr

        return np.asarray(sum(share * ndtr((scores - centre) / sd) for share, centre, sd in zip(*self, strict=True)))

    def logs(self, scores: np.ndarray) -> np.ndarray:
        """Each part's log density at each score, weighted by its share, up to a constant."""
        return np.asarray(
            np.log(self.shares / self.spreads) - ((scores[:, None] - self.centres) / self.spreads) ** 2 / 2
        )

    def spelled(self) -> list[str]:
        return [
            f"({share:.4g}, {round(centre, 2 - int(np.log10(sd))) + 0.0}, {sd:.2g})"
            for share, centre, sd in zip(*self, strict=True)
        ]


NORMAL = Parts(np.ones(1), np.zeros(1), np.ones(1))


def histogram(scores: np.ndarray) -> tuple[Parts, np.ndarray]:
    """Some ranges of standard scores, which are finer in the tails, and the cuts between them."""
    from scipy.special import ndtr

    scores = np.sort(scores)
    tail = min(_LEAST_IN_TAIL, len(scores) // 4)
    places = np.unique(
        (ndtr(np.linspace(-3, 3, _BINS - 1)) * len(scores)).astype(int).clip(tail, len(scores) - 1 - tail)
    )
    edges, times = np.unique(scores[places], return_counts=True)
    # A value that fills a whole range, as zero may, gets one of its own.
    ends = np.union1d(np.searchsorted(scores, edges), np.searchsorted(scores, edges[times > 1], "right"))
    ends = ends[(ends > 0) & (ends < len(scores))]
    least = max(np.diff(np.unique(scores)).min(initial=1) / 100, 1e-6)
    bins = [(len(part) / len(scores), part.mean(), max(part.std(), least)) for part in np.split(scores, ends)]
    return Parts(*np.array(bins).T), (scores[ends - 1] + scores[ends]) / 2


def mixture(noise: np.ndarray, rounding: float) -> Parts:
    """The mixture with the best BIC. No part is so narrow that it follows values `rounding` apart one by one."""
    values, counts = np.unique((noise * 50).round() / 50, return_counts=True)
    price, least = max(1.5 * np.log(len(noise)) / len(noise), _LEAST_GAIN), max(_LEAST_SPREAD, 0.6 * rounding)
    best, score, order = NORMAL, -np.log(np.hypot(noise.std(), 0.01)) - 0.5 - price, np.sort(noise)
    for count in range(2, _MOST_PARTS + 1):
        shares, centres = np.full(count, 1 / count), np.array([part.mean() for part in np.array_split(order, count)])
        side_by_side, nested = (centres, shares), (0 * centres, np.geomspace(0.4, 3, count))
        for start in (side_by_side, nested):
            parts, density = _improved(Parts(shares, *start), values, counts / len(noise), least)
            if density - count * price > score:
                best, score = parts, density - count * price
        if count > len(best.shares) + 1:
            break
    return best


def _improved(parts: Parts, values: np.ndarray, weights: np.ndarray, least: float) -> tuple[Parts, float]:
    """By expectation and maximisation. Also gives the mean log density, up to a constant."""
    density = -np.inf
    for _ in range(300):
        logs = parts.logs(values)
        totals = np.logaddexp.reduce(logs, 1)
        if -density + (density := float(weights @ totals)) < 1e-6 and parts.spreads.min() >= least:
            break
        held = np.exp(logs - totals[:, None]) * weights[:, None] + 1e-300
        centres = values @ held / (shares := held.sum(0))
        spreads = np.sqrt((held * (values[:, None] - centres) ** 2).sum(0) / shares)
        parts = Parts(shares, centres, np.maximum(spreads, np.maximum(least, _LEAST_SHARE_OF_DISTANCE * abs(centres))))
    return parts, density


def aligned(parts: Parts, terms: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The noise that is left once the terms' weights suit the mixture. Those of least squares blur a sharp edge."""
    from scipy.special import softmax

    for _ in range(20):
        precisions = softmax(parts.logs(noise), 1) / parts.spreads**2
        total = precisions.sum(1)
        noise = (
            noise
            - np.linalg.lstsq(terms * total @ terms.T, terms @ (total * noise - precisions @ parts.centres))[0] @ terms
        )
    return noise


def tilted(bins: Parts, waves: int, terms: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, float]:
    """Each row's chance of each bin, as the draft's `binned` would fit them to the `chosen` ones, and the BIC."""
    from scipy.special import log_softmax

    angles = np.pi * (bins.shares.cumsum() - bins.shares / 2)
    tilts = np.array([bins.centres, *(np.cos(at * angles) for at in range(1, waves + 1))])

    def at(weights: np.ndarray) -> tuple[np.ndarray, float]:
        logs = log_softmax(np.log(bins.shares) + terms.T @ weights.T @ tilts, 1)
        return np.exp(logs), float(np.square(weights).sum() / 25 - 2 * logs[np.arange(len(logs)), chosen].sum())

    chances, cost = at(weights := np.zeros((len(tilts), len(terms))))
    for _ in range(30):  # Newton's method, with the draft's prior.
        means = tilts @ chances.T
        varies = (tilts[:, None] * tilts) @ chances.T - means[:, None] * means
        curvature = np.block([[(terms * one) @ terms.T for one in row] for row in varies]) + np.eye(weights.size) / 25
        slope = ((tilts[:, chosen] - means) @ terms.T - weights / 25).ravel()
        if slope @ (step := np.linalg.solve(curvature, slope)) < 0.01:
            break
        while (tried := at(weights + step.reshape(weights.shape)))[1] > cost:
            step /= 2
        weights, (chances, cost) = weights + step.reshape(weights.shape), tried
    return chances, cost + weights.size * np.log(len(chosen))
