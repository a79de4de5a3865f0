"""Reduce batches of weighted units to means with errors."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from causalppl.errors import CausalError
from causalppl.inference.plan import Plan, Quantity, not_drawn
from causalppl.inference.tail_index import TailWatch
from causalppl.program.batch import Batch


@dataclass
class Draws:
    """A filled batch that holds the same number of units for each of `rows`."""

    batch: Batch
    rows: Tensor
    log_weight: Tensor | None
    #: If the units are not independent, the number of equal consecutive groups that are.
    islands: int | None = None

    def weights(self) -> Tensor:
        """The log weights by row and unit."""
        return self.brief_weights().expand(-1, self.batch.size // len(self.rows))

    def brief_weights(self) -> Tensor:
        """As `weights`, but only one for each row if there is nothing to weigh by."""
        log = torch.zeros(len(self.rows), dtype=torch.float64) if self.log_weight is None else self.log_weight
        return log.reshape(len(self.rows), -1)


class Summary(Protocol):
    def add(self, draws: Draws) -> None: ...

    def forget(self, row: int) -> None: ...


class Mean(NamedTuple):
    """One quantity, with a row first."""

    value: Tensor
    stderr: Tensor
    low: Tensor
    high: Tensor


class Totals:
    """Running sums of weights, kept relative to the largest one so far."""

    def __init__(self, rows: int) -> None:
        self.top = torch.full((rows,), -1e300, dtype=torch.float64)
        self.first, self.second = torch.zeros_like(self.top), torch.zeros_like(self.top)

    def add(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """The brief weights, of whole islands if there are any, and the factor by which earlier ones have shrunk."""
        rows, log_weight = draws.rows, draws.brief_weights()
        copies = draws.batch.size // log_weight.numel()
        if draws.islands:
            log_weight, copies = draws.weights().reshape(1, draws.islands, -1).logsumexp(-1), 1
        top = torch.maximum(self.top[rows], log_weight.amax(1))
        weight, shrink = (log_weight - top[:, None]).exp_(), (self.top[rows] - top).exp()
        self.top[rows] = top
        self.first[rows] = self.first[rows] * shrink + copies * weight.sum(1)
        self.second[rows] = self.second[rows] * shrink**2 + copies * weight.square().sum(1)
        return weight, shrink

    @property
    def effective(self) -> Tensor:
        """Kish's effective sample size."""
        return (self.first**2 / self.second).nan_to_num()


class Means:
    """The self-normalised mean of each of a plan's quantities, with its delta-method error."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._rows = plan, len(plan.rows)
        self._totals = Totals(self._rows)
        #: For each quantity and row: a centre c, and the sums of w (f - c), w^2 (f - c), w^2 (f - c)^2 and w |terms|.
        self._sums: dict[int, Tensor] = {}
        self._shapes: dict[int, torch.Size] = {}
        self._whole = [True] * len(plan.quantities)
        self._binary = [True] * len(plan.quantities)
        self.tails = [TailWatch(self._rows) for _ in plan.quantities]
        self._units = torch.zeros(self._rows, dtype=torch.float64)  # for islands, the units that they are worth

    @property
    def binary(self) -> bool:
        """Whether every quantity has only been 0 or 1."""
        return all(self._binary)

    def forget(self, row: int) -> None:
        self._totals.top[row] = -1e300

    def add(self, draws: Draws) -> None:
        weight, shrink = self._totals.add(draws)
        heaviest, weight, shrink = weight.argmax(1), weight[..., None], shrink[:, None]
        squared = weight.square()
        if draws.islands:
            self._units[draws.rows] = draws.batch.size / 10
        for i, quantity in enumerate(self._plan.quantities):
            value, size = evaluate(draws, quantity)
            self._describe(draws, i, value, size)
            if draws.islands:
                within = draws.weights().reshape(1, draws.islands, -1, 1).softmax(2)
                value, size = ((x.reshape(*within.shape[:3], -1) * within).sum(2) for x in (value, size))
            sums = self._sums.setdefault(i, torch.zeros(5, self._rows, value.shape[-1], dtype=torch.float64))
            centre, first, cross, second, scale = sums[:, draws.rows]
            centre = torch.where(shrink == 0, value[torch.arange(len(value)), heaviest], centre)
            offset = value - centre[:, None]
            sums[:, draws.rows] = torch.stack(
                [
                    centre,
                    first * shrink + _total(weight, offset),
                    cross * shrink**2 + _total(squared, offset),
                    second * shrink**2 + _total(squared, offset.square_()),
                    scale * shrink + _total(weight, size),
                ]
            )

    def _describe(self, draws: Draws, index: int, value: Tensor, size: Tensor) -> None:
        """Note what kind of values a quantity has."""
        self._shapes[index] = draws.batch.columns[self._plan.quantities[index][-1][1]].value.shape[1:]
        self._whole[index] = self._whole[index] and not any(some.frac().any() for some in (value[:1, :16], value))
        self._binary[index] = self._binary[index] and self._whole[index] and torch.equal(value, value.clamp(0, 1))
        if not (self._binary[index] or self._plan.widened):  # Weights on widened noise would hide the tail.
            self.tails[index].add(draws.rows, value, size, draws.brief_weights())

    def differs_from(self, other: Means) -> Tensor:
        """For each row, whether another sample of it gives a mean that the two errors cannot account for."""
        differs = torch.zeros(self._rows, dtype=torch.bool)
        for mine, theirs in zip(self.results(), other.results(), strict=True):
            apart = (mine.value - theirs.value).abs() > 4.5 * mine.stderr.hypot(theirs.stderr)
            differs |= apart.reshape(self._rows, -1).any(1)
        return differs

    def is_tamer_than(self, other: Means) -> Tensor:
        """For each row, whether the other's units vary far more, and move its mean by more than this one's error."""
        tamer = torch.zeros(self._rows, dtype=torch.bool)
        ratio = (self._totals.effective / other._totals.effective).sqrt()[:, None]
        for mine, theirs in zip(self.results(), other.results(), strict=True):
            small, large, apart = (
                part.reshape(self._rows, -1) for part in (mine.stderr, theirs.stderr, (mine.value - theirs.value).abs())
            )
            tamer |= ((large > 10 * ratio * small) & (apart > 4.5 * small)).any(1)
        return tamer

    def results(self, exact: bool = False) -> list[Mean]:
        totals, results = self._totals, []
        weight, islands = totals.first[:, None], (self._units > 0)[:, None]
        units = torch.where(islands, self._units[:, None], totals.effective[:, None])
        freedom = (totals.effective[:, None] - 1).clamp(min=1)
        for i, (centre, first, cross, second, scale) in self._sums.items():
            shift = first / weight
            variance = (second - 2 * shift * cross + shift**2 * totals.second[:, None]).clamp(min=0) / weight**2
            value, stderr = centre + shift, (variance * (1 + 1 / freedom) + (scale / weight) ** 2).sqrt()
            if self._whole[i]:  # Units that all agree do not show that no rare one differs.
                stderr = torch.maximum(stderr, 1 / units)
            reach = (1.96 + 2.5 / freedom) * stderr  # Student's quantile, to within 1% from 9 degrees of freedom
            low, high = (
                _wilson(value, stderr, reach / stderr, units) if self._binary[i] else (value - reach, value + reach)
            )
            parts = (value, 0 * value, value, value) if exact else (value, stderr, low, high)
            results.append(Mean(*(part.reshape(self._rows, *self._shapes[i]) for part in parts)))
        return results


def evaluate(draws: Draws, quantity: Quantity) -> tuple[Tensor, Tensor]:
    """A quantity as (row, unit, element), and the size of the rounding in its terms. Units of no weight have 0."""
    log_weight, shape = draws.brief_weights(), draws.weights().shape
    ignored = ~(log_weight > log_weight.amax(1, keepdim=True) - 700)
    terms, sizes = [], []
    for sign, node in quantity:
        value, exists = draws.batch.columns[node]
        if exists is not None and not (ignored | exists.cpu().reshape(shape)).all():
            raise not_drawn(node)
        term = value.cpu().double().reshape(*shape, -1)
        term = term.masked_fill(ignored[..., None], 0) if ignored.any() else term
        if not term.sum().isfinite():
            raise CausalError(f"{node.name!r} is infinite or NaN for some units, so it has no mean.")
        terms.append(term if sign == 1 else sign * term)
        sizes.append(term.abs().mul_(torch.finfo(value.dtype).eps / 2 if value.is_floating_point() else 0.0))
    return reduce(torch.add, terms), reduce(torch.add, sizes)


def _total(weight: Tensor, x: Tensor) -> Tensor:
    """The sum over units, under brief weights."""
    return weight[:, 0] * x.sum(1) if weight.shape[1] == 1 else (weight * x).sum(1)


def too_heavy(quantity: Quantity) -> CausalError:
    return CausalError(
        f"{quantity[0][1].name!r} has tails so heavy that no error bar on its mean would hold, if it has one. "
        "Ask for a probability, or the mean of its logarithm."
    )


def _wilson(p: Tensor, stderr: Tensor, z: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
    """The score interval of a proportion, which stays honest when few units have the event."""
    p = p.clamp(0, 1)
    n = torch.where(p * (1 - p) * units > 1, p * (1 - p) / stderr**2, units)
    middle, reach = p + z**2 / (2 * n), z * (p * (1 - p) / n + (z / (2 * n)) ** 2).sqrt()
    low, high = ((middle + side * reach) / (1 + z**2 / n) for side in (-1, 1))
    return low.clamp(min=0).minimum(p), high.clamp(max=1).maximum(p)
