"""Refuse a mean that a heavy tail leaves undefined, although the sample for it does not show that.

A sample shows a tail only if many units reach it. So a row with few units, of which one stands out, is drawn again
with more. And where a family is known for its tails, the same units are run with its noise ever farther out, to see
whether a quantity grows nearly as fast as the chance of that noise falls.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from causalppl.inference.plan import Plan, Quantity
from causalppl.inference.scouting import free_nodes, widened
from causalppl.inference.summaries import Draws, Means, evaluate, too_heavy
from causalppl.inference.tail_index import HEAVIEST_TAIL, tail_index
from causalppl.program.batch import NoiseKey

_HEAVY = ("Cauchy", "StudentT", "Pareto", "InverseGamma", "FisherSnedecor", "Transformed", "Mixture")
_FAR = 6.0, 7.0, 8.0  # One step could cross a threshold and only seem steep.
_UNITS, _LOOP_UNITS = 4000, 200
_SUSPECTS, _SUSPECT_UNITS = 8, 12_000


def refuse_heavy_tails(plan: Plan, means: Means, seed: int) -> None:
    for quantity, watch in zip(plan.quantities, means.tails, strict=True):
        if watch.is_heavy:
            raise too_heavy(quantity)
        for row, element in watch.suspects(0 if plan.engine.loops else _SUSPECTS):
            if _index_from_more_units(plan, quantity, row, element, seed) > HEAVIEST_TAIL:
                raise too_heavy(quantity)
    _refuse_heavy_families(plan, seed)


def _index_from_more_units(plan: Plan, quantity: Quantity, row: int, element: int, seed: int) -> float:
    rows, chunk, parts = torch.tensor([row]), plan.chunk(), []
    for start in range(0, _SUSPECT_UNITS, chunk):
        batch = plan.start(rows, min(chunk, _SUSPECT_UNITS - start), (seed, "suspect", row, start))
        draws = Draws(batch, rows, plan.simulate(batch))
        parts.append((*(part[0, :, element].clone() for part in evaluate(draws, quantity)), draws.weights()[0]))
    return tail_index(*map(torch.cat, zip(*parts, strict=True)))


def _refuse_heavy_families(plan: Plan, seed: int) -> None:
    free = free_nodes(plan)
    heavy = {(n.noise, *f.noise) for n in free for f in plan.families(n) if any(word in f.name for word in _HEAVY)}
    if not heavy:
        return
    plan.widened = {node.noise for node in free} - {name for name, _, _ in heavy}
    rows, chunk = plan.distinct_rows, plan.chunk()
    most = min(_LOOP_UNITS if plan.engine.loops else _UNITS, chunk)
    # A table shares a budget, but its first row still gets as many units as it would alone.
    each = min(most, max(20 if plan.engine.loops else 100, 50 * most // (plan.situation.rows or 1)))
    for some, particles in [(rows[:1], most), *((some, each) for some in rows[1:].split(chunk // each) if len(some))]:
        if (grows := _grows(plan, sorted(heavy), some, particles, seed)).any():
            raise too_heavy(plan.quantities[int(grows.any(1).int().argmax())])


def _grows(plan: Plan, keys: Sequence[NoiseKey], rows: Tensor, particles: int, seed: int) -> Tensor:
    """For each quantity and row, whether every step outward adds more to the mean than the step before."""
    grows = torch.ones(len(plan.quantities), len(rows), dtype=torch.bool)
    steps = (_far_out(plan, keys, rows, particles, z, seed) for z in _FAR)
    try:
        for (near, near_weight), (far, far_weight) in pairwise(steps):
            # Sharp evidence can favour the farther units by chance, which is no growth of the quantity.
            grows &= (far + far_weight).logsumexp(2) > (near + near_weight.maximum(far_weight)).logsumexp(2)
            if not grows.any():
                break
    except Exception:  # Far-out values may break a story that is sound for all that it really draws.
        return torch.zeros_like(grows)
    return grows


def _far_out(
    plan: Plan, keys: Sequence[NoiseKey], rows: Tensor, particles: int, z: float, seed: int
) -> tuple[Tensor, Tensor]:
    """Each quantity's log size, less the rarity of `z`, and the log weights, by row and unit.

    Each unit has one number of this noise at plus or minus `z`. The rest is widened, to reach rare branches.
    """
    device = next(iter(plan.structure.variables.values())).example.device
    batch = plan.start(rows, particles, (seed, "tails"), {})
    for turn, key in enumerate(keys):
        noise = batch.noise.get(key, device).view(batch.size, -1)[turn :: len(keys)]
        units = torch.arange(len(noise), device=device)
        noise[units, units % noise.shape[1]] = z * noise[units, units % noise.shape[1]].sign()
    with plan.engine.without_new_loop():
        draws = widened(plan, batch, rows)
    sizes = torch.stack([_size(draws, quantity).log() for quantity in plan.quantities])
    return sizes + HEAVIEST_TAIL * math.log(math.erfc(z / math.sqrt(2))), draws.weights()


def _size(draws: Draws, quantity: Quantity) -> Tensor:
    """The quantity's size by row and unit, where that is finite and more than rounding."""
    total = rounding = torch.zeros((), dtype=torch.float64)
    for sign, node in quantity:
        value = draws.batch.columns[node].value
        term = value.cpu().double().reshape(*draws.weights().shape, -1)
        total = total + sign * term
        rounding = rounding + term.abs() * (torch.finfo(value.dtype).eps if value.is_floating_point() else 0.0)
    return torch.where(total.abs() > 8 * rounding, total.abs(), 0.0).nan_to_num(0, 0).sum(2)
