"""Where each row lies among the given variables: weights that follow them, and its nearest rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations

import numpy as np

from causalppl.stats.basis import Basis, standardized
from causalppl.stats.neighbours import MOST_AXES, Neighbours

_MOST_PAIRED = 6
_WAVES = 4
_SAMPLED = 4096
#: So many times the usual number of neighbours, since the noise in their mean costs a test its power.
_CROWD = 2


class Places:
    """The rows of a basis. The last weights are kept, since a table of one stretch asks for the same each time."""

    def __init__(self, basis: Basis) -> None:
        self.basis = basis
        self._last: tuple[slice, np.ndarray] | None = None

    @cached_property
    def ranks(self) -> np.ndarray:
        """From 0 to 1, for each input of more than two values."""
        basis, units = self.basis, np.arange(self.basis.units)
        ranks = [basis.places(j, units).astype(np.float32) for j in basis.curved.tolist()]
        return np.array(ranks).reshape(-1, basis.units)

    def weights(self, stretch: slice) -> np.ndarray:
        """Each input, waves in it, and where the inputs are few, the product of each two. All are about centred."""
        if self._last is None or self._last[0] != stretch:
            ranks, lines = self.ranks[:, stretch], self.basis.linear[:, stretch].copy()
            lines[self.basis.curved] = ranks - 0.5
            pairs = [one * other for one, other in combinations(lines, 2)] if len(lines) <= _MOST_PAIRED else []
            self._last = stretch, np.vstack([lines, *(np.cos(k * np.pi * ranks) for k in range(2, _WAVES + 1)), *pairs])
        return self._last[1]

    def neighbours(self, means: Sequence[np.ndarray]) -> Neighbours | None:
        """Nearest along the inputs that these fitted means follow most."""
        if not len(self.ranks):
            return None
        some = slice(None, None, 1 + self.basis.units // _SAMPLED)
        ranks, fitted = self.ranks[:, some], standardized(np.array([mean[some] for mean in means]))
        curves = standardized(np.array([np.cos(k * np.pi * ranks) for k in range(1, _WAVES + 1)]))
        shares = np.square(curves @ np.vstack([fitted, standardized(np.abs(fitted))]).T).sum((0, 2))
        axes = np.argsort(-shares, kind="stable")[:MOST_AXES]
        return Neighbours(self.ranks[axes] / _CROWD ** (1 / len(axes)), shares[axes] ** 0.25 + 1e-6)
