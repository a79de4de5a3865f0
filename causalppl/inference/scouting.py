"""Look where ordinary draws seldom go.

A rare state or a far tail can decide an answer although no draw shows it, and the error bar then shows nothing
either. So a second, smaller sample is drawn from widened noise and weighted back. If it tells another story, the
query is run again on such noise.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from causalppl.inference.plan import Plan
from causalppl.inference.summaries import Draws, Means, Summary, Totals
from causalppl.program.batch import Batch, Noise, NoiseKey
from causalppl.program.network import Node

_WIDTH = 3.0
_UNITS, _LOOP_UNITS = 16_000, 1000


class WideNoise(Noise):
    """Each number of the named noise is, with probability `share`, three times as wide. `log_ratio` undoes that."""

    is_plain = False

    def __init__(self, plain: Noise, names: Collection[str], share: float) -> None:
        super().__init__(plain.size, plain.seed, plain.draws)
        self._names, self._share = names, share
        self.log_ratio = torch.zeros(plain.size, dtype=torch.float64)

    def get(self, key: NoiseKey, device: torch.device) -> Tensor:
        if key not in self.draws and key[0] in self._names and 0 not in key[2]:
            z = super().get(key, device)
            chosen = np.flatnonzero(self.generator((key, "wide")).random(z.shape) < self._share)
            z.view(-1)[torch.from_numpy(chosen).to(device)] *= _WIDTH
            wide = z.double().square_().mul_(0.5 * (1 - _WIDTH**-2)).exp_().mul_(self._share / _WIDTH)
            log_ratio = wide.add_(1 - self._share).log_()
            self.log_ratio -= (log_ratio if z.dim() == 1 else log_ratio.flatten(1).sum(1)).cpu()
        return super().get(key, device)


def widened(plan: Plan, batch: Batch, rows: Tensor) -> Draws:
    """Simulate the batch on noise of which about one number per unit is wide."""
    sizes = {n.noise: math.prod(f.noise[1]) for n in plan.nodes if n.noise in plan.widened for f in plan.families(n)}
    batch.noise = noise = WideNoise(batch.noise, sizes, min(0.5, 1 / max(1, sum(sizes.values()))))
    batch.shared = {*batch.shared, *sizes}  # Quick samplers would ignore the noise.
    log_weight = plan.simulate(batch, lean=True)
    return Draws(batch, rows, noise.log_ratio if log_weight is None else noise.log_ratio + log_weight)


def doubted_rows(
    plan: Plan, summary: Summary, effective: Tensor, log_evidence: Tensor, seed: int
) -> tuple[Tensor, Tensor]:
    """Which rows widened noise sees otherwise, and its log probability of their evidence. Sets `plan.widened`."""
    free = free_nodes(plan)
    finite = [node for node in free if all(family.finite for family in plan.families(node))]
    for nodes in (free, finite):
        plan.widened = {node.noise for node in nodes}
        try:
            with plan.engine.without_new_loop():
                return _compare(plan, summary, effective, log_evidence, seed) if nodes else _none(log_evidence)
        except Exception:  # Far-out values may break a story that is sound for all that it really draws.
            continue
    plan.widened = set()
    return _none(log_evidence)


def free_nodes(plan: Plan) -> list[Node]:
    """Those whose noise can be widened."""
    return [node for node in plan.nodes if node not in plan.evidence and _has_tails(plan, node)]


def _has_tails(plan: Plan, node: Node) -> bool:
    """Whether far-out noise gives far-out values. It does not where it only seeds the family's own sampler."""
    kinds = {family.noise[0] for family in plan.families(node)}
    return bool(kinds) and "seed" not in kinds


def _none(log_evidence: Tensor) -> tuple[Tensor, Tensor]:
    return torch.zeros(len(log_evidence), dtype=torch.bool), log_evidence


def _compare(plan: Plan, summary: Summary, effective: Tensor, log_evidence: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    totals, means = Totals(len(plan.rows)), Means(plan) if isinstance(summary, Means) else None
    chunk = plan.chunk(lean=True)
    most = min(_LOOP_UNITS, int(effective.median()) // 5) if plan.engine.loops else _UNITS
    particles = min(chunk, max(100, min(most, 50 * _UNITS // (plan.situation.rows or 1))))
    for turn, rows in enumerate(plan.all_rows.split(max(1, chunk // particles))):
        draws = widened(plan, plan.start(rows, particles, (seed, "scout", turn)), rows)
        totals.add(draws)
        if means:
            means.add(draws)
    scouted = totals.top + (totals.first / particles).log()
    doubted = scouted - log_evidence > 4 * (1 / totals.effective.clamp(min=4) + 1 / effective.clamp(min=4)).sqrt()
    if means and isinstance(summary, Means):
        # A few heavy units in the far noise are just what is looked for, though their own error is large.
        differs = summary.differs_from(means) | summary.is_tamer_than(means)
        doubted |= differs & ((totals.effective > 20) | (scouted > log_evidence + 1))
    return doubted, torch.maximum(scouted, log_evidence)
