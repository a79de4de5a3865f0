"""Many narrow functions of one variable, which cost little to try: single values, tails and quick waves."""

from __future__ import annotations

import numpy as np

from causalppl.stats.contingency import Codes, as_codes
from causalppl.stats.products import best_of

_BINS = 64
_WAVES = np.arange(3, 13)
_TAILS = np.array([1, 2, 4, 8]) / _BINS
_SAMPLED = 20_000


class Marks:
    """`functions` has a row for each, and a column for each of the variable's `codes`."""

    def __init__(self, codes: Codes, ordered: bool) -> None:
        self.codes = codes[0].astype(np.min_scalar_type(codes[1]))
        self.shares = np.bincount(self.codes) / len(self.codes)
        self.functions = np.eye(codes[1])
        if ordered:
            rank = self.shares.cumsum() - self.shares / 2
            waves, tails = np.cos(np.pi * np.outer(_WAVES, rank)), _TAILS[:, None]
            self.functions = np.vstack([waves, rank < tails, 1 - rank < tails, self.functions])

    @classmethod
    def of_numbers(cls, values: np.ndarray) -> Marks:
        sample = np.sort(values[:: 1 + len(values) // _SAMPLED])
        if len(edges := np.unique(sample)) > _BINS:
            edges = sample[np.arange(1, _BINS) * len(sample) // _BINS]
        return cls(as_codes(np.searchsorted(edges, values)), True)

    def best(self, residuals: np.ndarray) -> tuple[float, np.ndarray]:
        """The function that goes most with another variable's residuals, and its p-value among them all."""
        centred = self.functions - (self.functions @ self.shares)[:, None]
        squares = np.bincount(self.codes, residuals**2)
        variances = np.maximum(centred**2 @ squares, centred**2 @ self.shares * squares.sum())
        scores = centred @ np.bincount(self.codes, residuals) / np.sqrt(variances + 1e-9)
        pvalue, _, at = best_of(scores, len(scores))
        return pvalue, self.functions[at]
