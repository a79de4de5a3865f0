"""Match recovered sources with true ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from causalppl.errors import CausalError
from causalppl.latent.data import as_numbers
from causalppl.stats.basis import standardized


def read_pair(recovered: Any, true: Any) -> tuple[np.ndarray, np.ndarray]:
    z, s = as_numbers("the recovered sources", recovered)[0], as_numbers("the true sources", true)[0]
    if z.ndim != 2 or s.ndim != 2 or len(z) != len(s) or len(z) <= s.shape[1]:
        raise CausalError(
            f"Sources need the same rows, and more rows than columns, but have shapes {z.shape} and {s.shape}."
        )
    return z, s


def match(z: np.ndarray, s: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs of a true and a recovered column with the highest total absolute correlation, and each one's."""
    from scipy.optimize import linear_sum_assignment

    first, second = (standardized(np.ascontiguousarray(part.T)) for part in (s, z))
    correlation = np.abs(first @ second.T / len(z)).clip(max=1)
    true, recovered = linear_sum_assignment(correlation, maximize=True)
    return true, recovered, correlation[true, recovered]


def mcc(recovered: Any, true: Any, rank: bool = False) -> float:
    """The mean absolute correlation of each true source with its matched estimate. One with none counts as 0.

    Args:
        rank: use Spearman's correlation, which forgives the monotone change of each source that the theorems allow.
    """
    z, s = read_pair(recovered, true)
    if rank:
        from scipy.stats import rankdata

        z, s = rankdata(z, axis=0), rankdata(s, axis=0)
    return float(match(z, s)[2].sum() / s.shape[1])
