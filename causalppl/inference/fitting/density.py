"""The negative log posterior and its gradient, as a function of one vector of unconstrained numbers."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from causalppl.errors import CausalError, listing
from causalppl.inference.fitting import roles
from causalppl.inference.fitting.coordinates import Coordinates, Spreads
from causalppl.inference.fitting.integral import Integral, Measured
from causalppl.inference.fitting.likelihood import Learned, Likelihood
from causalppl.inference.fitting.limits import LimitReplay
from causalppl.inference.fitting.problem import Problem
from causalppl.inference.fitting.scores import HOPELESS
from causalppl.inference.training import tracing
from causalppl.program.cases import Cases
from causalppl.program.plated import ROW
from causalppl.program.recording import Recording, Step
from causalppl.program.runtime import core
from causalppl.program.tape import vectorised
from causalppl.program.tape.nodes import FIRST_INPUT
from causalppl.program.tape.precise import PreciseReplay
from causalppl.program.unknowns import PRIOR, SPREAD, Supplied

#: Rows times points are taken this many at a time, and are traced only if there are no more.
_CHUNK = 2**17
_FEW_POINTS, _MOST_POINTS = 2**12, 2**24
#: The numbers in the largest tensor when many vectors are evaluated at once.
_BATCH_CELLS = 2**20
_SILENT_SECONDS = 30
#: What vmap raises for a story that it cannot run at several values of the unknowns.
UNBATCHABLE = (CausalError, RuntimeError, IndexError, ValueError)
#: The cells of some rows, and the flags of those that were set.
Cells = tuple[dict[str, Tensor], dict[str, Tensor]]


class _Repeated:
    """A function of `changing` tensors that runs as a trace from its second call on, if it can."""

    def __init__(self, run: Callable[[], Tensor], changing: list[Tensor], worthwhile: bool = True) -> None:
        self._run, self._changing, self._calls = run, changing, 0 if worthwhile else 2
        self._quick: Callable[[], Tensor] | None = None

    def __call__(self) -> Tensor:
        self._calls += 1
        if self._calls == 2:
            try:
                trace = tracing.trace(self._run, self._changing)
                self._quick = partial(trace.module().forward, *trace.inputs)
            except tracing.Untraceable:
                pass
        with torch.inference_mode(self._quick is not None), torch.set_grad_enabled(self._quick is None):
            return (self._quick or self._run)()


def _with_gradient(total: Tensor, vector: Tensor, *more: Tensor) -> Tensor:
    (slope,) = torch.autograd.grad(total, vector, materialize_grads=True) if total.requires_grad else (0 * vector,)
    return torch.cat([part.detach().reshape(-1) for part in (slope, total, *more)])


def _replayed(step: Step, learned: Learned) -> Tensor:
    return core(step.template.build(PreciseReplay(step.template.leaves, 0, learned)({}))).v


def _copies(rows: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Rows to integrate, and their weights. A common row has several copies, so that their errors cancel."""
    total = int(counts.sum())
    copies = -(-counts // min(max(total // 256, 1), 256)) if 8 * len(rows) < total else counts
    each = torch.arange(len(rows)).repeat_interleave(copies)
    turn = torch.arange(len(each)) - (copies.cumsum(0) - copies)[each]
    order = rows[each].argsort(stable=True)
    return rows[each][order], ((counts[each] + turn) // copies[each])[order]


class Block:
    """Some distinct rows, each with the number of times that it occurs."""

    def __init__(self, likelihood: Likelihood, rows: Tensor, weights: Tensor, of: Density, traced: bool) -> None:
        self.likelihood, self.rows, self.weights, self._of = likelihood, rows, weights, of
        self.integral = Integral(len(rows), likelihood.width, of.points, of.seed) if likelihood.width else None
        self.evenness = 1.0
        changing = [of.vector, weights, *([self.integral.mean, self.integral.factor] if self.integral else [])]
        self._run = _Repeated(self._evaluate, changing, traced)
        self._last = torch.zeros(())

    def _evaluate(self) -> Tensor:
        learned = self._of.coordinates.learned_at(self._of.vector)
        if self.integral is None:
            return _with_gradient(self.likelihood(learned)[:, 0] @ self.weights, self._of.vector)
        measured = self.integral.measure(partial(self.likelihood, learned))
        return _with_gradient(measured.log_marginal @ self.weights, self._of.vector, *measured)

    def _measure(self) -> Measured:
        size, rows, width = len(self._of.vector) + 1, len(self.rows), self.likelihood.width
        self._last = self._run().clone()
        *scalars, slope, bend = self._last[size:].split([rows, rows, rows, rows * width, rows * width**2])
        return Measured(*scalars, slope.view(rows, width), bend.view(rows, width, width))  # type: ignore[call-arg]

    def __call__(self) -> Tensor:
        """The gradient of the log likelihood, and then its value."""
        if self.integral is None:
            return self._run()
        kept = self.integral.mean.clone(), self.integral.factor.clone()
        self.evenness = float(self.integral.adapt(self._measure).evenness.mean())
        result = self._last[: len(self._of.vector) + 1]
        if not result.isfinite().all():  # A wild trial step must not spoil the start of the next.
            self.integral.mean.copy_(kept[0])
            self.integral.factor.copy_(kept[1])
        return result

    def logs(self, strict: bool) -> Tensor:
        """Each row's log density at the present values, with unseen continuous ones at their likeliest."""
        learned = self._of.coordinates.learned_at(self._of.vector)
        with torch.no_grad():
            return self.likelihood(learned, self.integral.mean[:, None] if self.integral else None, strict)[:, 0]


class Density:
    def __init__(self, problem: Problem, seed: int) -> None:
        self.problem, self.seed = problem, seed
        self.structure, supplied = problem.story.structure(), problem.story.function
        assert isinstance(supplied, Supplied)
        program = replace(problem.story, function=replace(supplied, open=False, scores_priors=True)).program
        self.cases = Cases(program, Recording(program, lambda site: site.distribution.sample()))
        self.coordinates = Coordinates(supplied.unknowns)
        self.vector = torch.tensor(self.coordinates.start, requires_grad=True)
        self._prior = _Repeated(self._evaluate_prior, [self.vector])
        self.prior_weight = 1.0
        self.replay = PreciseReplay
        self.use_points(0)
        self.progress = tqdm(
            desc=f"Fitting {problem.story.name}", unit=" trials", delay=_SILENT_SECONDS, mininterval=5, leave=False
        )

    def mind_infinities(self) -> None:
        """Change to the slower replay that has a gradient past an infinity, if only the gradient is no number."""
        start = self.coordinates.start
        for at in (start, start + 0.1 * np.sin(1 + np.arange(len(start)))):
            if math.isfinite(self(at)[0]):
                return
        if self.row_logs(at).isfinite().all():
            self.replay = LimitReplay
            self.use_points(self.points)

    def use_points(self, points: int) -> None:
        """Sort the distinct rows into those that need integrals and those that do not."""
        seen, intervened = self.problem.seen, self.problem.intervened
        cells = [part.reshape(self.problem.rows, -1).double() for part in (*seen.values(), *intervened.values())]
        table = np.ascontiguousarray(torch.cat(cells, 1).nan_to_num(math.inf).numpy())
        keys = table.view(np.dtype((np.void, table.itemsize * table.shape[1])))[:, 0]
        first, counts = map(torch.from_numpy, np.unique(keys, return_index=True, return_counts=True)[1:])
        needs = torch.zeros(self.problem.rows, dtype=torch.bool)
        found = roles.assign(self.structure, seen, intervened)
        for _, unseen in found.free.values():
            needs |= unseen
        width = sum(self.structure.variables[name].example.numel() for name in found.free)
        exact = ~needs[first]
        rest, weights = _copies(first[~exact], counts[~exact])
        least = 16 * 4 ** sum(bool((weights > size).any()) for size in (4, 64))
        self.points = max(points, least, 4 * width)
        if len(rest) * self.points * width > _MOST_POINTS:
            raise CausalError(
                f"{int(needs.sum()):,} rows with {width} unseen continuous numbers ({listing(found.free)}) need more "
                f"than {_MOST_POINTS:,} points to integrate over. Fit fewer rows."
            )
        self.is_noisy = bool(needs.any())
        self.has_latents = any(name not in seen for name in (*found.free, *found.states))
        #: Whether a discrete latent's states could change places, of which one labelling is as good as all.
        self.has_labels = any(name not in seen for name in found.states)
        #: The blocks of all rows, and those that are evaluated, which may be fewer that stand for them.
        self.whole = self.blocks = [
            *self.split(first[exact], counts[exact].double(), False),
            *self.split(rest, weights.double(), True),
        ]

    @property
    def is_small(self) -> bool:
        """Whether its integrals have so few points that a thousand evaluations take only seconds."""
        return sum(block.integral.standard.numel() for block in self.blocks if block.integral) <= _FEW_POINTS

    def cells(self, rows: Tensor) -> Cells:
        seen, intervened = self.problem.seen, self.problem.intervened
        return {n: c[rows] for n, c in seen.items()}, {n: c[rows] for n, c in intervened.items()}

    def split(self, rows: Tensor, weights: Tensor, integrated: bool, cells: Cells | None = None) -> list[Block]:
        """Blocks for these rows, with their own cells unless others are given."""
        tables, size = cells or self.cells(rows), _CHUNK // self.points if integrated else _CHUNK
        blocks = []
        for part in (slice(start, start + size) for start in range(0, len(rows), size)):
            seen, intervened = ({name: column[part] for name, column in table.items()} for table in tables)
            likelihood = Likelihood(self.structure, self.cases, seen, intervened, self.replay)
            blocks.append(Block(likelihood, rows[part], weights[part].clone(), self, len(rows) <= size))
        return blocks

    def on(self, blocks: list[Block], prior_weight: float = 1.0) -> Density:
        """The density of the same story for other rows."""
        other = copy.copy(self)
        other.blocks, other.prior_weight = blocks, prior_weight
        return other

    def hierarchical(self) -> Spreads:
        """The unknowns whose prior has an unknown scale, each with what computes its location and scale."""
        found: Spreads = {}
        for name in self.coordinates.unknowns:
            if (step := self._step(SPREAD + name)) is not None and step.mask < FIRST_INPUT:
                spread: Spreads = {name: partial(_replayed, step)}
                found |= spread if self.scales_of(spread).any() else {}
        return found

    def scales_of(self, spreads: Spreads) -> np.ndarray:
        """The coordinates that the scales of these priors depend on."""
        learned = self.coordinates.learned_at(self.vector)
        total = sum((spread(learned)[1].sum() for spread in spreads.values()), torch.zeros(()))
        return _with_gradient(total, self.vector)[:-1].numpy() != 0

    def has_hierarchy(self) -> bool:
        """Whether some unknown is the scale of others, so that the posterior may be a funnel."""
        return bool(self.coordinates.standard or self.hierarchical())

    def count_in(self, spreads: Spreads) -> None:
        """Count these unknowns in scales from a location."""
        coordinates = self.coordinates
        coordinates.standard = spreads
        coordinates.start = np.where(np.isin(coordinates.owners, list(spreads)), 0, coordinates.start)
        self._prior = _Repeated(self._evaluate_prior, [self.vector])
        self.use_points(self.points)

    def log_prior(self, free: Mapping[str, Tensor]) -> Tensor:
        learned = self.coordinates.learned(free)
        total = self.coordinates.stretch(free, learned)
        for name, unknown in self.coordinates.unknowns.items():
            if unknown.kind == "prior":
                step = self._step(PRIOR + name)
                if step is None or step.mask >= FIRST_INPUT:
                    why = "is in a branch that no row takes" if step is None else "depends on one unit's variables"
                    raise CausalError(f"The prior of {name!r} {why}. Declare the parameter at the top of the story.")
                total = total + _replayed(step, learned)
        return total

    def _step(self, name: str) -> Step | None:
        """The site in the first recorded run that has it."""
        return next((run.steps[name] for run in self.cases.recordings if name in run.steps), None)

    def _evaluate_prior(self) -> Tensor:
        return _with_gradient(self.log_prior(self.coordinates.split(self.vector)), self.vector)

    def __call__(self, at: np.ndarray, prior: bool = True) -> tuple[float, np.ndarray]:
        """The loss, infinite where it is not a number, and its gradient."""
        self.vector.detach().numpy()[:] = at
        self.progress.update()
        try:
            total = np.sum([block().numpy() for block in self.blocks], 0)
            total = total + (self.prior_weight * self._prior().numpy() if prior else 0)
        except torch.linalg.LinAlgError:
            return math.inf, np.zeros_like(at)
        if self.cases.learned_left:
            raise CausalError(
                "The story branches on an unknown, or turns one into a Python number, so it cannot be learned. "
                "Keep unknowns as tensors, and use torch.where or torch.sigmoid in place of if."
            )
        return (-total[-1], -total[:-1]) if np.isfinite(total).all() else (math.inf, np.zeros_like(at))

    def _log_posterior(self, vector: Tensor) -> Tensor:
        free = self.coordinates.split(vector)
        learned = self.coordinates.learned(free)
        logs = (block.likelihood(learned)[:, 0] @ block.weights for block in self.blocks)
        return self.prior_weight * self.log_prior(free) + sum(logs)

    def _room(self) -> int:
        """How many vectors to evaluate at once. With few rows, the cost of a kernel is in calling it."""
        return 0 if self.is_noisy else _BATCH_CELLS // sum(block.likelihood.largest for block in self.blocks)

    def losses(self, points: np.ndarray) -> np.ndarray:
        """The loss at each of many vectors."""
        if (room := self._room()) >= 32 and len(points) > 100:
            with suppress(*UNBATCHABLE), torch.no_grad():
                logs = [vectorised(self._log_posterior, part) for part in torch.from_numpy(points).split(room)]
                self.progress.update(len(points))
                return (-torch.cat(logs)).nan_to_num(math.inf, math.inf, math.inf).numpy()
        elif room < 10 and not self.is_noisy:  # With many rows, leaving out the gradient saves more than a trace does.
            with suppress(torch.linalg.LinAlgError), torch.no_grad():
                logs = [self._log_posterior(vector) for vector in torch.from_numpy(points)]
                self.progress.update(len(points))
                return -np.nan_to_num(np.array(logs), nan=-math.inf, posinf=-math.inf, neginf=-math.inf)
        return np.array([self(at)[0] for at in points])

    def batched(self, count: int) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
        """A function that gives the losses and gradients at up to `count` vectors."""
        vectors = self.vector.detach().repeat(count, 1).requires_grad_()

        def evaluate() -> Tensor:
            logs = vectorised(self._log_posterior, vectors)
            return -torch.cat([torch.autograd.grad(logs.sum(), vectors)[0], logs.detach()[:, None]], 1)

        def together(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if len(points) > 2:
                vectors.detach().numpy()[: len(points)] = points
                with suppress(torch.linalg.LinAlgError):
                    found = run().numpy()[: len(points)]
                    sound = np.isfinite(found).all(1)
                    self.progress.update(len(points))
                    return np.where(sound, found[:, -1], math.inf), np.where(sound[:, None], found[:, :-1], 0)
            return singly(points)

        def singly(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            losses, slopes = zip(*map(self, points), strict=True)
            return np.array(losses), np.array(slopes)

        run = _Repeated(evaluate, [vectors])
        if self._room() >= 8 * count:
            with suppress(*UNBATCHABLE):
                run()
                return together
        return singly

    def log_likelihood(self, values: Mapping[str, Tensor]) -> float:
        """At values that need not lie in their priors' supports, for a story with no integrals."""
        learned = self.coordinates.lookup(values)
        with torch.no_grad(), suppress(*UNBATCHABLE):
            return sum(float(block.likelihood(learned, None, True)[:, 0] @ block.weights) for block in self.blocks)
        return -math.inf

    def row_logs(self, at: np.ndarray, strict: bool = False) -> Tensor:
        self.on(self.whole)(at)
        return torch.cat([block.logs(strict) for block in self.whole])

    def check_rows(self, at: np.ndarray) -> None:
        every, exact = torch.cat([block.rows for block in self.whole]), self.row_logs(at, True)
        if len(rows := every[~(exact > -HOPELESS)]):
            row = int(rows.min())
            cells = {
                name: cells[row].squeeze().tolist()
                for name, cells in self.problem.seen.items()
                if name in self.structure.names
            }
            raise CausalError(
                f"Row {row} has probability zero under the story, or none that is a number: {str(cells)[:300]}."
                + " Check its cells, and that no chance or scale can leave its range."
                + " A cell that reaches the story only as an argument must not be empty." * (ROW in self.problem.seen)
            )
        # torch keeps a chance above 2e-16, so a row below that has not pulled on the fit.
        if exact.min() < -36 and len(rows := every[exact < self.row_logs(at).clamp(max=-35) - 1]):
            raise CausalError(
                f"Row {int(rows.min())} is so unlikely under the story that its chance is lost to rounding. Check its "
                "cells, or give the distribution logits= in place of chances."
            )
