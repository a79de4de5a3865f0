"""Find mixing that an encoder has not undone: a source whose place within its segment follows the other sources."""

from __future__ import annotations

import math
from itertools import combinations_with_replacement

import numpy as np

from causalppl.latent.linear import whitener

#: The largest correlation of a source with a function of one other, and with a function of several.
_MOST_WITH_ONE, _MOST_WITH_SEVERAL = 0.25, 0.28
#: The terms of a cubic grow fast, so it takes only this many of the others, and about this many rows.
_MOST_OTHERS, _CUBIC_ROWS = 6, 10_000


def thinned(rows: np.ndarray, about: int = 50_000) -> np.ndarray:
    return rows[:: max(1, len(rows) // about)]


def centred_ranks(column: np.ndarray) -> np.ndarray:
    """Between -1 and 1, and equal for ties. Scipy's `rankdata` takes a stable sort, which is several times slower."""
    _, place, counts = np.unique(column, return_inverse=True, return_counts=True)
    return ((2 * counts.cumsum() - counts) / len(column) - 1)[place]


def pairwise(z: np.ndarray, most: float) -> list[str]:
    """For each source, a complaint if a smooth function of it correlates with one of another by more than `most`."""
    z = thinned(z)
    (rows, count), degree = z.shape, 4
    ranks = np.array([centred_ranks(column) for column in z.T])
    powers = np.concatenate([ranks, squares := ranks * ranks, squares * ranks, squares * squares])
    blocks = np.cov(powers).reshape(degree, count, degree, count).transpose(1, 3, 0, 2)
    white = whitener(blocks[range(count), range(count)])
    strength = np.linalg.norm(white[:, None] @ blocks @ white, 2, axis=(2, 3)) * (1 - np.eye(count))
    why = "it is not independent of z{} (correlation {:.2f}), so the model does not fit"
    return [why.format(row.argmax(), row.max()) * bool(row.max() > max(most, 8 / math.sqrt(rows))) for row in strength]


def predictable(within: np.ndarray, z: np.ndarray, sound: np.ndarray) -> list[str]:
    """For each source, a complaint if it follows another along however wavy a curve, or several along a cubic.

    `within` is z standardised in each segment. Only `sound` sources count as the others, since nothing keeps the rest
    from holding a copy of this one.
    """
    bins = min(48, max(2, len(z) // 50))
    means = [[part.mean(0) for part in np.array_split(within[column.argsort()], bins)] for column in z.T]
    shares = np.square(means).mean(1).T - 2 * bins / len(z)
    ranks = np.column_stack([centred_ranks(column) for column in thinned(z, _CUBIC_ROWS).T])
    within = thinned(within, _CUBIC_ROWS)
    complaints = []
    for source, row in enumerate(shares):
        others = [other for other in np.argsort(-row) if other != source and sound[other]][:_MOST_OTHERS]
        if others and row[others[0]] > _MOST_WITH_ONE**2:
            complaints.append(_complaint(f"z{others[0]}", row[others[0]]))
        elif len(others) > 1 and (share := _cubic_share(within[:, source], ranks[:, others])) > _MOST_WITH_SEVERAL**2:
            complaints.append(_complaint("the others together", share))
        else:
            complaints.append("")
    return complaints


def _complaint(cause: str, share: float) -> str:
    return f"it is partly a function of {cause} (correlation {math.sqrt(share):.2f}), so the model does not fit"


def _cubic_share(target: np.ndarray, inputs: np.ndarray) -> float:
    """The share of the target's variance that a cubic explains, less all that chance could."""
    columns = [np.ones(len(target)), *inputs.T]
    terms = np.array([a * b * c for a, b, c in combinations_with_replacement(columns, 3)])
    moments = terms @ (target - target.mean())
    explained = moments @ np.linalg.lstsq(terms @ terms.T, moments)[0] / target.var()
    return float(explained - len(terms) - 4 * math.sqrt(2 * len(terms))) / len(target)
