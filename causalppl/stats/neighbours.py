"""Each row's nearest few, found in time linear in the rows: those that share its cell in some shifted grids."""

from __future__ import annotations

import numpy as np

MOST_AXES = 6
_GRIDS = 8
_NEIGHBOURS = 8
#: The multiples of these roots are spread evenly, and unlike one another's.
_SHIFTS = (np.arange(_GRIDS)[:, None, None] * np.sqrt([2, 3, 5, 7, 11, 13])[:, None] % 1).astype(np.float32)


class Neighbours:
    """`places` has a row of numbers from 0 to 1 for each axis, whose `lengths` come in falling order."""

    def __init__(self, places: np.ndarray, lengths: np.ndarray) -> None:
        cuts = _cuts(lengths, places.shape[1])
        scaled = (places[: len(cuts)] * cuts[:, None]).astype(np.float32)
        strides = np.cumprod([1, *np.floor(cuts[:-1]) + 2])
        self._cells = [(strides @ np.floor(scaled + shift[: len(cuts)])).astype(np.intp) for shift in _SHIFTS]

    def agreement(self, values: np.ndarray) -> float:
        """How far each row's value goes with its neighbours', in rough standard errors."""
        products = values * self._sums(values)
        return float(products.sum() / np.sqrt(2 * products @ products + 1e-300))

    def passed_on(self, weights: np.ndarray) -> np.ndarray:
        """What each row gets if all share out their weight among their neighbours. A lone row keeps its own."""
        return self._sums(weights / (self._sums(np.ones(len(weights))) + 1))

    def _sums(self, values: np.ndarray) -> np.ndarray:
        sums = -_GRIDS * values
        for cells in self._cells:
            sums += np.bincount(cells, values).take(cells)
        return sums


def _cuts(lengths: np.ndarray, rows: int) -> np.ndarray:
    """How many cells lie along each axis that is worth cutting. Shifting widens a cell by half along each."""
    cuts = lengths * (rows * 1.5 ** len(lengths) / _NEIGHBOURS / lengths.prod()) ** (1 / len(lengths))
    return cuts if cuts[-1] >= 1 or len(cuts) == 1 else _cuts(lengths[:-1], rows)
