"""A basis at the rows that a search is made on. Each round asks for the same arrays, and so does the next search."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from causalppl.stats.basis import Basis

_CHUNK_CELLS = 12_000  # So that all the shapes of a chunk stay in the processor's cache.
_MOST_KEPT_CELLS = 600_000


class View:
    """`bins` has the rows' bins in each curved input, and `below` how many rows lie in each bin or below it."""

    def __init__(self, basis: Basis, rows: np.ndarray) -> None:
        self._basis, self.rows = basis, rows
        self.bins = basis.levels(rows).astype(np.intp)
        self.below = self.totals(None)
        self._shapes: list[tuple[slice, np.ndarray]] = []

    def totals(self, values: np.ndarray | None) -> np.ndarray:
        """For each curved input and bin, the sum of the values in it or below."""
        sums = np.empty((len(self.bins), self._basis.bins))
        for row, at in zip(sums, self.bins, strict=True):
            row[:] = np.bincount(at, values, len(row))
        return sums.cumsum(1, out=sums)

    def shapes(self) -> Iterable[tuple[slice, np.ndarray]]:
        """All curves, not centred, for one stretch of the rows at a time."""
        size = max(256, _CHUNK_CELLS // (len(self.bins) + 1))
        stretches = (slice(start, start + size) for start in range(0, len(self.rows), size))
        parts = ((stretch, self._basis.shapes(self.rows[stretch])) for stretch in stretches)
        if not self._shapes and self.bins.size <= _MOST_KEPT_CELLS:
            self._shapes = list(parts)
        return self._shapes or parts

    @cached_property
    def tamed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tamed inputs, standardised, and the means and the spreads that they had."""
        x = self._basis.tamed(self.rows)[: len(self._basis.linear)]
        x -= (middle := x.mean(1))[:, None]
        x /= (spread := np.sqrt(np.einsum("kn,kn->k", x, x) / x.shape[1] + 1e-18))[:, None]
        return x, middle, spread
