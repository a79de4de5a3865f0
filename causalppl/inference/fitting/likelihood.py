"""The log probability of each row as a differentiable function of the unknowns, with discrete variables summed out.

Each variable gives one factor, from the story's recorded runs. A tensor's scope lists its leading axes: the rows, the
points at which continuous latents are tried, and the variables that are summed over.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from causalppl.errors import CausalError
from causalppl.inference import elimination
from causalppl.inference.fitting import limits, roles, scores
from causalppl.inference.fitting.scores import IMPOSSIBLE
from causalppl.program.cases import CannotBatch, Cases
from causalppl.program.mechanism import LOG_WINDOW, validity
from causalppl.program.noise import is_discrete
from causalppl.program.runtime import core
from causalppl.program.structure import Structure, Variable
from causalppl.program.tape.precise import PreciseReplay, precise

ROWS, POINTS = -2, -1
_MOST_CELLS = 2**26
#: The most ways to compute a variable: with discrete causes only, and with others, where `.item()` makes one a row.
_MOST_CASES, _MOST_CONTINUOUS_CASES = 5000, 200
Learned = Callable[[Tensor], Tensor]


class Scoped(NamedTuple):
    scope: tuple[int, ...]
    tensor: Tensor

    def over(self, scope: Sequence[int]) -> Tensor:
        """With an axis, of length one if it is new, for each member of a larger sorted scope."""
        return self.tensor[tuple(slice(None) if axis in self.scope else None for axis in scope)]


def _combine(operation: Callable[..., Tensor], *parts: Scoped) -> Scoped:
    scope = tuple(sorted({axis for part in parts for axis in part.scope}))
    return Scoped(scope, operation(*(part.over(scope) for part in parts)))


def _total(part: Scoped) -> Scoped:
    """Sum over the variable's own elements."""
    return Scoped(part.scope, part.tensor.reshape(*part.tensor.shape[: len(part.scope)], -1).sum(-1))


def _standard_normal(z: Tensor) -> Tensor:
    return -(z.square() + math.log(2 * math.pi)) / 2


class Likelihood:
    def __init__(
        self,
        structure: Structure,
        cases: Cases,
        seen: Mapping[str, Tensor],
        intervened: Mapping[str, Tensor],
        replay: type[PreciseReplay],
    ) -> None:
        self.replay = replay
        self.structure, self.cases, self.seen, self.intervened = structure, cases, seen, intervened
        self.roles = roles.assign(structure, seen, intervened)
        self.rows = len(next(iter(seen.values())))
        #: The shape of the free numbers of each variable that is integrated over.
        self.shapes = {
            name: torch.Size(onto.inverse_shape(structure.variables[name].example.shape))
            for name, (onto, _) in self.roles.free.items()
        }
        self.width = sum(shape.numel() for shape in self.shapes.values())
        #: The most numbers that any step of an evaluation has held.
        self.largest = self.rows

    def __call__(self, learned: Learned, free: Tensor | None = None, strict: bool = False) -> Tensor:
        """The log density for each row and each point of `free`, which is rows by points by `width`.

        With `strict`, nothing is smoothed for the sake of gradients, and the story's equations are checked.
        """
        return _Evaluation(self, learned, free, strict).total()


class _Evaluation:
    def __init__(self, of: Likelihood, learned: Learned, free: Tensor | None, strict: bool) -> None:
        self._of, self._roles, self._learned, self._strict = of, of.roles, learned, strict
        self._sizes = {ROWS: of.rows, POINTS: 1 if free is None else free.shape[1]}
        parts = () if free is None else free.split([shape.numel() for shape in of.shapes.values()], -1)
        self._free = {
            n: part.reshape(*part.shape[:2], *of.shapes[n]) for n, part in zip(of.shapes, parts, strict=False)
        }
        self._values: dict[str, Scoped] = {}
        self._factors: list[Scoped] = [Scoped((ROWS, POINTS), torch.zeros(tuple(self._sizes.values())).double())]

    def total(self) -> Tensor:
        for name in self._roles.order:
            variable = self._of.structure.variables[name]
            if variable.families or name in self._roles.pivots:
                self._random(variable)
            else:
                self._computed(variable)
        scopes = [[axis for axis in factor.scope if axis >= 0] for factor in self._factors]
        axes, largest = elimination.order(scopes, self._sizes, ())
        self._check_size(largest * self._sizes[ROWS] * self._sizes[POINTS] // 4, "the unseen discrete variables")
        factors = self._factors
        for axis in [*axes, *(axis for axis in self._sizes if axis >= 0 and axis not in axes)]:
            scope, joint = _sum([factor for factor in factors if axis in factor.scope])
            self._of.largest = max(self._of.largest, joint.numel())
            factors = [factor for factor in factors if axis not in factor.scope]
            factors.append(Scoped(tuple(a for a in scope if a != axis), joint.logsumexp(scope.index(axis))))
        return _sum(factors).tensor

    def _check_size(self, cells: int, what: str) -> None:
        if cells > _MOST_CELLS:
            raise CausalError(f"Summing over {what} needs {cells:,} numbers at once, and the limit is {_MOST_CELLS:,}.")

    def _cells(self, variable: Variable) -> tuple[Tensor, Tensor]:
        """The variable's cells, with a harmless value in the empty ones, and which are seen."""
        blank = torch.full((self._of.rows, *variable.example.shape), math.nan, dtype=torch.float64)
        cells = self._of.seen.get(variable.name, blank)
        return torch.where(cells.isnan(), variable.example.double(), cells), ~cells.isnan()

    def _random(self, variable: Variable) -> None:
        name, (cells, known) = variable.name, self._cells(variable)
        counts = self._roles.counts[name].reshape(-1, *[1] * variable.example.dim())
        value, mask, absent = Scoped((ROWS,), cells), known & counts, lambda x: torch.full_like(x, IMPOSSIBLE)
        if name in self._roles.states:
            states, axis = self._roles.states[name].double(), len(self._sizes)
            self._sizes[axis], value = len(states), Scoped((axis,), states)
            fits = ((cells[:, None] == states) | ~known[:, None]).reshape(len(cells), -1)
            self._factors.append(Scoped((ROWS, axis), torch.where(fits, 0, IMPOSSIBLE).double()))
            mask = ~self._of.intervened.get(name, torch.zeros(len(cells), dtype=torch.bool)).view(counts.shape)
            absent = lambda x: torch.full_like(x, -math.log(len(states)))  # noqa: E731
        elif name in self._roles.free:
            value, mask = self._integrated(variable, cells, known), counts
            absent = _standard_normal
        self._values[name] = value
        if not variable.hidden and mask.any():
            each = self._solved(variable) if name in self._roles.pivots else self._density(variable, value, absent)
            if not mask.all():
                mask = mask.expand(len(mask), *variable.example.shape)
                each = _combine(lambda mask, each: torch.where(mask, each, 0), Scoped((ROWS,), mask), each)
            self._factors.append(_total(each))

    def _integrated(self, variable: Variable, cells: Tensor, known: Tensor) -> Scoped:
        """Free numbers that a row has no use for follow a standard normal, and so integrate to one."""
        onto, unseen = self._roles.free[variable.name]
        free = self._free[variable.name]
        value, use = onto(free), unseen.reshape(-1, *[1] * variable.example.dim()) & ~known
        while isinstance(onto, torch.distributions.transforms.IndependentTransform):
            onto = onto.base_transform
        stretch, unused = onto.log_abs_det_jacobian(free, value), _standard_normal(free)
        if stretch.shape == value.shape:
            each = torch.where(use[:, None], stretch, unused)
        else:
            sums = (part.reshape(*free.shape[:2], -1).sum(-1) for part in (stretch, unused))
            each = torch.where(unseen[:, None], next(sums), next(sums))
        self._factors.append(_total(Scoped((ROWS, POINTS), each)))
        return Scoped((ROWS, POINTS), torch.where(use[:, None], value, cells[:, None]))

    def _density(self, variable: Variable, value: Scoped, absent: Callable[[Tensor], Tensor]) -> Scoped:
        """The log density of each element. That of an event is spread evenly over its elements.

        Where unseen causes choose the distribution, a value need suit only one, and a mass outweighs any density.
        """
        chosen = any(axis != ROWS for parent in variable.parents for axis in self._values[parent].scope)
        has_mass = chosen and (variable.computed or variable.ever_discrete)

        def score(d: Any, x: Tensor) -> Tensor:
            base = core(d)
            if isinstance(base, dist.Delta):
                return torch.where(x == base.v, 0.0, IMPOSSIBLE).double()
            partly = (chosen or POINTS in value.scope) and (len(variable.supports) > 1 or scores.has_moving_edge(base))
            log = (scores.confined if partly else scores.log_prob)(base, x, self._strict)
            log = log + LOG_WINDOW if has_mass and not is_discrete(base) else log
            log = log.clamp_min(IMPOSSIBLE) + (0 * validity(base) if self._strict or not is_discrete(base) else 0)
            return (log / base.event_shape.numel())[(..., *[None] * len(base.event_shape))].expand(x.shape)

        return self._each(variable, value, score, absent)

    def _compute(self, variable: Variable) -> Scoped:
        blank = Scoped((), variable.example.double())
        return self._each(variable, blank, lambda d, x: core(d).v.double().expand(x.shape), lambda x: x)

    def _computed(self, variable: Variable) -> None:
        """A deterministic variable is evidence on the discrete variables behind it, and otherwise only repeats."""
        name, value = variable.name, self._compute(variable)
        if name in self._of.seen:
            cells, known = (Scoped((ROWS,), part) for part in self._cells(variable))
            if name in self._of.intervened:
                was_set = self._of.intervened[name].reshape(-1, *[1] * variable.example.dim())
                value = _combine(torch.where, Scoped((ROWS,), was_set.expand_as(cells.tensor)), cells, value)
            if POINTS in value.scope:
                raise CausalError(
                    f"{name!r} is seen, but is a deterministic function of an unseen continuous variable, so it has "
                    "no density. Draw it with pyro.sample, or leave out its column."
                )
            if self._strict or any(axis >= 0 for axis in value.scope):
                slack = 1e-4 * float(cells.tensor.abs().mean())
                fits = _combine(lambda a, b, known: torch.isclose(a, b, 1e-4, slack) | ~known, value, cells, known)
                self._factors.append(_total(Scoped(fits.scope, torch.where(fits.tensor, 0, IMPOSSIBLE).double())))
        self._values[name] = value

    def _solved(self, variable: Variable) -> Scoped:
        """The density of a + b * noise, from that of the noise."""
        noise = self._of.structure.variables[self._roles.pivots[variable.name]]
        for parent in noise.parents:
            self._values.setdefault(parent, Scoped((ROWS,), self._of.seen[parent]))

        def at(value: Scoped) -> Scoped:
            self._values[noise.name] = value
            return self._compute(variable)

        seen, (low, high) = (
            self._values[variable.name],
            (at(Scoped((), noise.example.double() * 0 + n)) for n in (1, 2)),
        )
        solved = _combine(lambda x, low, high: 1 + (x - low) / (high - low), seen, low, high)
        if self._strict and not _combine(lambda a, b: torch.isclose(a, b, 1e-6, 1e-6), at(solved), seen).tensor.all():
            raise CausalError(
                f"{variable.name!r} is seen and deterministic, so it must be linear in its noise {noise.name!r}. "
                "Otherwise draw it with pyro.sample, as from a TransformedDistribution."
            )
        density = self._density(noise, solved, _standard_normal)
        return _combine(lambda density, low, high: density - (high - low).abs().log(), density, low, high)

    def _each(
        self, variable: Variable, own: Scoped, operation: Callable[..., Tensor], absent: Callable[[Tensor], Tensor]
    ) -> Scoped:
        """`operation(distribution, own)` for every combination of the variable's inputs, in the variable's shape."""
        variables, inputs = self._of.structure.variables, {parent: self._values[parent] for parent in variable.parents}
        scope = tuple(sorted({axis for part in (own, *inputs.values()) for axis in part.scope}))
        sizes = [self._sizes[axis] for axis in scope]
        self._check_size(math.prod(sizes) * variable.example.numel(), f"the causes of {variable.name!r}")

        def flat(part: Scoped) -> Tensor:
            event = part.tensor.shape[len(part.scope) :]
            return part.over(scope).expand((*sizes, *event)).reshape(-1, *event)

        def one(made: Callable[[Any], Any], d: Any, x: Tensor) -> tuple[Tensor]:
            return (operation(made(d), x),)

        mine, columns = flat(own), {name: flat(part) for name, part in inputs.items()}
        recorded = {name: column.detach().to(variables[name].example.dtype) for name, column in columns.items()}
        self._of.largest = max(self._of.largest, mine.numel(), *(column.numel() for column in columns.values()))
        counted = all(variables[name].always_discrete for name in inputs)
        most, parts, places = _MOST_CASES if counted else _MOST_CONTINUOUS_CASES, [], []
        try:
            for case, units in self._of.cases.split(variable.name, recorded, lambda _: None, most):
                if case.step is None:
                    part = absent(mine[units])
                else:
                    leaves, made = limits.with_logits(case.step)
                    replay = self._of.replay(leaves, case.live, self._learned)
                    (part,) = case.apply(partial(one, made), columns, units, mine[units], replay=replay)
                parts.append(precise(part))
                places.append(units)
        except CannotBatch as failure:
            error = next((run.error for run in reversed(self._of.cases.recordings) if run.error), failure.__cause__)
            raise CausalError(
                f"fit cannot follow how {variable.name!r} is computed for all rows. "
                + (
                    f"The story raised {error!r}."
                    if error
                    else "Keep continuous values as tensors: .item(), float() and math make Python numbers of them."
                )
            ) from error
        result = parts[0] if isinstance(places[0], slice) else torch.cat(parts)[torch.cat(places).argsort()]  # type: ignore[arg-type]
        return Scoped(scope, result.reshape((*sizes, *variable.example.shape)))


def _sum(factors: Sequence[Scoped]) -> Scoped:
    return reduce(lambda a, b: _combine(torch.add, a, b), sorted(factors, key=lambda factor: factor.tensor.numel()))
