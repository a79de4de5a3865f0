"""Judge from a sample whether a quantity's tails are too heavy for a mean."""

from __future__ import annotations

import math
from collections import defaultdict
from statistics import median_high

import torch
from torch import Tensor

HEAVIEST_TAIL = 0.75  # The Cauchy distribution has 1; from 0.5 on the variance is infinite.
FEWEST_JUDGED = 5000
_MOST_ELEMENTS = 16  # of one row in one batch


class TailWatch:
    """Follows one quantity. Under a heavy tail one unit holds much of the variance, so only such cells are judged."""

    def __init__(self, rows: int) -> None:
        self._indices: defaultdict[int, list[float]] = defaultdict(list)
        #: For each row, the largest share of one unit in a batch too small to judge, and the element that had it.
        self._share = torch.zeros(rows, dtype=torch.float64)
        self._element = torch.zeros(rows, dtype=torch.long)

    @property
    def is_heavy(self) -> bool:
        return any(median_high(indices) > HEAVIEST_TAIL for indices in self._indices.values())

    def add(self, rows: Tensor, value: Tensor, rounding: Tensor, log_weight: Tensor) -> None:
        """`value` and `rounding` are (row, unit, element). Even weights may be given once for each row."""
        units = value.shape[1]
        if units < 30 or not value.numel():
            return
        share = _largest_share(value, log_weight)
        share = torch.where(share > max(0.02, min(0.3, 30 / units)), share, 0)
        if units < FEWEST_JUDGED:
            share, element = share.max(1)
            self._element[rows] = torch.where(share > self._share[rows], element, self._element[rows])
            self._share[rows] = share.maximum(self._share[rows])
            return
        shares, elements = share.topk(min(_MOST_ELEMENTS, share.shape[1]), 1)
        for i, row in enumerate(rows.tolist()):
            if len(indices := self._indices[row]) < 5:
                cells = ((value[i, :, e], rounding[i, :, e]) for e in elements[i][shares[i] > 0])
                indices.append(max((tail_index(*cell, log_weight[i].expand(units)) for cell in cells), default=0.0))

    def suspects(self, most: int) -> list[tuple[int, int]]:
        """The rows, each with an element, that look heaviest among those with too few units at a time to judge."""
        share = self._share.index_fill(0, torch.tensor(list(self._indices), dtype=torch.long), 0)
        shares, rows = share.topk(min(most, len(share)))
        return [(row, int(self._element[row])) for row in rows[shares > 0].tolist()]


def _largest_share(value: Tensor, log_weight: Tensor) -> Tensor:
    if log_weight.shape[1] == 1:
        squares = (value - value.mean(1, keepdim=True)).square_()
    else:
        weight = log_weight.softmax(1)[..., None]
        squares = (value - (weight * value).sum(1, keepdim=True)).mul_(weight).square_()
    return squares.amax(1) / squares.sum(1)


def tail_index(value: Tensor, rounding: Tensor, log_weight: Tensor) -> float:
    """Hill's estimator from the largest weighted deviations, by their median spacing so that one jump is ignored.

    Where few units deviate at all, as with the revenue from a rare purchase, those deviations are the whole of a
    distribution and not its tail. So the very largest must look as heavy.
    """
    weight, count = log_weight.softmax(0).nan_to_num(), min(400, len(value) // 30)
    if weight.square().sum() > 1 / (5 * count):  # Too few units count for the tail to be the quantity's.
        return 0.0
    deviation = (value - value[:1001].median()).abs()
    deviation = torch.where(deviation > 8 * rounding, deviation, 0) * weight
    spacings = -deviation.topk(count + 1).values.log().diff().nan_to_num(0, 0, 0) * torch.arange(1, count + 1)
    largest = min(100, max(10, int((deviation > 0).sum()) // 10))
    return min(float(spacings.median()) / math.log(2), float(spacings[:largest].mean()))
