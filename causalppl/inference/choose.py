"""Pick the method for a query, run it, and refuse the answer if its diagnostics fail."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from causalppl.errors import CausalError, listing, unknown
from causalppl.inference.exact import Exact
from causalppl.inference.plan import Plan, Quantity
from causalppl.inference.resampling import Pool
from causalppl.inference.sampling import simulate
from causalppl.inference.situation import Situation
from causalppl.inference.summaries import Draws, Means
from causalppl.inference.tables import NotExact
from causalppl.inference.tails import refuse_heavy_tails
from causalppl.program.cases import Cases
from causalppl.program.runtime import PARAMETER
from causalppl.program.structure import Structure
from causalppl.program.tape.memory import address

METHODS = ("exact", "sampling", "weighting", "rejection", "smc", "nuts")
Ask = Callable[[Plan], Sequence[Quantity]]


@dataclass(frozen=True)
class Options:
    method: str | None = None
    n: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.method is not None and self.method not in METHODS:
            raise unknown("method", self.method, "causalppl", METHODS)
        for name, least in (("n", 1), ("seed", 0)):
            value = getattr(self, name)
            if value is not None:
                whole = hasattr(value, "__index__") or (isinstance(value, float) and value.is_integer())
                if not whole or not least <= value < 2**63:
                    raise CausalError(
                        f"{name} must be a whole number of at least {least} and below 2**63, not {value!r}."
                    )
                object.__setattr__(self, name, int(value))


class Answer(NamedTuple):
    """For each quantity its value, standard error and interval ends, each with the rows first."""

    numbers: list[np.ndarray]
    method: str
    assumptions: tuple[str, ...]


def plans(situation: Situation, ask: Ask, options: Options, apart: bool = False) -> list[Plan]:
    """One plan for each pattern of empty cells."""
    structure, recording = situation.story.current()
    clamp, recorded = options.method != "rejection", situation.recorded or Cases(situation.story.program, recording)
    return [Plan(situation, structure, rows, ask, clamp, recorded, apart) for rows in situation.patterns()]


def assumptions(plans: Sequence[Plan], jointly: bool = False) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text for plan in plans for text in plan.assumptions(jointly)))


def expectations(situation: Situation, ask: Ask, options: Options, apart: bool = False) -> Answer:
    made = plans(situation, ask, options, apart)
    refuse_data(situation, made[0].structure)
    parts, methods = zip(*(_expectations(plan, options) for plan in made), strict=True)
    numbers = parts[0]
    if len(made) > 1:
        order = np.argsort(np.concatenate([plan.rows for plan in made]))
        numbers = [np.concatenate(quantity, 1)[:, order] for quantity in zip(*parts, strict=True)]
    return Answer(numbers, max(methods, key=METHODS.index), assumptions(made))


def refuse_data(situation: Situation, structure: Structure) -> None:
    name = situation.story.name
    if unknowns := [v.removeprefix(PARAMETER) for v in structure.variables if v.startswith(PARAMETER)]:
        raise CausalError(
            f"{name} has unknown parameters ({listing(unknowns)}), so call fit(data) first. "
            "sample() gives the prior predictive."
        )
    if structure.with_data and situation.story.fit is None:
        raise CausalError(
            f"{name} holds training data (obs= at {listing(structure.with_data)}), so call fit() first. "
            "sample() gives the prior predictive. To treat the data as evidence, "
            "leave out obs= and pass it to condition()."
        )
    if structure.factors:
        raise CausalError(
            f"{name} weighs its runs with pyro.factor ({listing(structure.factors)}), which no mechanism explains. "
            "sample() ignores that; for other queries, make it a variable and pass its value to condition()."
        )


def _expectations(plan: Plan, options: Options) -> tuple[list[np.ndarray], str]:
    plan.assumptions()
    if options.method in (None, "exact"):
        try:
            return _eliminated(plan), "exact"
        except NotExact as why:
            if (numbers := _determined(plan, options)) is not None:
                return numbers, "exact"
            if options.method:
                raise _not_exact(why) from None
    means = Means(plan)
    method = simulate(plan, means, options.method, options.n, options.seed)
    if not means.binary:
        refuse_heavy_tails(plan, means, options.seed)
    return [torch.stack(mean).numpy() for mean in means.results()], method


def _not_exact(why: NotExact) -> CausalError:
    return CausalError(f"There is no exact answer, because {why}. Leave out method=.")


def _eliminated(plan: Plan) -> list[np.ndarray]:
    exact, means = Exact(plan), {}
    for node in plan.targets:
        states, p = exact.distribution(node)
        if not np.isfinite(states).all():
            raise CausalError(f"{node.name!r} is infinite for some units, so it has no mean.")
        means[node] = np.tensordot(p, states, 1)
    totals = [sum(sign * means[node] for sign, node in quantity) for quantity in plan.quantities]
    return [np.stack([total, np.zeros_like(total), total, total]) for total in totals]


def _determined(plan: Plan, options: Options) -> list[np.ndarray] | None:
    """The answer from one unit per row, if the evidence fixes all the noise that matters."""
    if not plan.is_determined():
        return None
    means, todo, turn = Means(plan), plan.all_rows, 0
    for particles in (1, 64, 4096):  # Other noise may still decide whether a unit can have the evidence.
        unmet = []
        for rows in todo.split(max(1, plan.chunk() // particles)):
            batch = plan.start(rows, particles, (options.seed, turn := turn + 1))
            batch.weighs = False
            draws = Draws(batch, rows, plan.simulate(batch))
            means.add(draws)
            unmet.append(rows[draws.weights().amax(1) == -torch.inf])
        if not plan.is_determined():  # Running has shown a policy to be random.
            return None
        if not len(todo := torch.cat(unmet)):
            return [torch.stack(mean).numpy() for mean in means.results(exact=True)]
        if plan.has_equal_weights() and not plan.pins.pivots:
            raise plan.impossible(row=int(todo[0]))
        if len(todo) * particles > 10_000:
            break
    return None


def units(plan: Plan, options: Options) -> tuple[list[Tensor], str]:
    """`options.n` equally weighted units: each target as (row, unit, ...)."""
    n, rows = options.n or 1, len(plan.rows)
    plan.assumptions(jointly=True)
    if options.method == "exact" or (plan.evidence and options.method is None):
        try:
            columns = Exact(plan).sample(plan.targets, n, [options.seed, plan.rows[0], len(plan.evidence)])
            return [column.filled().unflatten(0, (rows, n)) for column in columns], "exact"
        except NotExact as why:
            if options.method:
                raise _not_exact(why) from None
    if (not plan.evidence or options.method is None) and (direct := _directly(plan, n, options.seed)):
        return direct, "exact" if plan.evidence else "sampling"
    pool = Pool(plan, n, options.seed + int(plan.rows[0]))
    method = simulate(plan, pool, options.method, max(2 * n, 1000 // (plan.situation.rows or 1)), options.seed)
    return pool.results(), method


def _directly(plan: Plan, n: int, seed: int) -> list[Tensor] | None:
    """Units straight from the story, which is right as long as they all have the same weight."""
    chunk, parts = plan.chunk(), []
    # The evidence may be an earlier sample with the same seed, whose noise must not come up again.
    stream = (seed, len(plan.evidence)) if plan.evidence else seed
    for turn, rows in enumerate(plan.all_rows.split(max(1, chunk // n))):
        for start in range(0, n, chunk):
            if plan.evidence and not plan.has_equal_weights():
                return None
            batch = plan.start(rows, min(chunk, n - start), (stream, turn, start))
            batch.weighs = False
            draws = Draws(batch, rows, plan.simulate(batch))
            if plan.evidence and not plan.has_equal_weights():  # Running can show a policy to be random.
                return None
            if plan.evidence and (unmet := draws.weights().amin(1) == -torch.inf).any():
                if plan.pins.pivots:  # Other draws may land on an atom that these missed.
                    return None
                raise plan.impossible(row=int(rows[unmet][0]))
            parts.append([batch.columns[node].filled() for node in plan.targets])
    taken = {address(seen) for seen in plan.evidence.values()}
    return [_own(column, taken).unflatten(0, (len(plan.rows), n)) for column in zip(*parts, strict=True)]


def _own(parts: Sequence[Tensor], taken: set[int]) -> Tensor:
    """One tensor that users can write into: no view of a constant, of the evidence or of another variable."""
    if len(parts) > 1 or len(parts[0]) == 1 or not parts[0].is_contiguous() or address(parts[0]) in taken:
        return torch.cat(tuple(parts))
    taken.add(address(parts[0]))
    return parts[0]
