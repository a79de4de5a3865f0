"""Likelihood weighting: hold the evidence, draw the rest, and go on until enough units count."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from causalppl.inference.plan import Plan
from causalppl.inference.scouting import widened
from causalppl.inference.summaries import Draws, Summary, Totals
from causalppl.program.engine import LOOP_UNITS, NeedsLoop

_UNITS = 100_000  # drawn when there is no evidence
_EFFECTIVE = 20_000  # wanted under evidence
_FEWEST = 100  # Weights that are worth fewer units than this give no answer.
_MOST_DRAWS = 4_000_000


class Weighed(NamedTuple):
    """For each row: its effective sample size, whether that will do, and its log probability."""

    effective: Tensor
    enough: Tensor
    log_evidence: Tensor


class _Sizes(NamedTuple):
    """For one row: the effective units to aim for, the fewest that will do, and the draws to spend on each."""

    wanted: int
    fewest: float
    budget: int
    limit: int


def weigh(plan: Plan, summary: Summary, rows: Tensor, n: int | None, seed: object, last_resort: bool) -> Weighed:
    """Feed the summary for these rows. One is given up as soon as it is clear that its weights are too uneven."""
    totals, active, drawn, turn = Totals(len(plan.rows)), rows, 0, 0
    draws_of = torch.zeros(len(plan.rows))
    with tqdm(desc="Sampling", delay=2, leave=False, unit="unit", unit_scale=True, disable=None) as progress:
        while len(active):
            sizes, chunk = _sizes(plan, n, len(active), last_resort), plan.chunk(lean=True)
            particles = min(chunk, _still_needed(sizes, float(totals.effective[active].median()), drawn))
            try:
                for some in active.split(max(1, chunk // particles)):
                    patient = n is not None or turn > 0
                    batch = plan.start(some, particles, (seed, turn := turn + 1))
                    if plan.widened:
                        draws = widened(plan, batch, some)
                    else:
                        draws = Draws(batch, some, plan.simulate(batch, patient=patient, lean=True))
                    totals.add(draws)
                    draws_of[some] += particles
                    summary.add(draws)
                    progress.update(batch.size)
            except NeedsLoop:
                turn -= patient or batch.size <= LOOP_UNITS  # The same units again, since one may have a fault.
                continue
            drawn += particles
            effective = totals.effective[active]
            hopeful = ((effective + 3) * sizes.limit / drawn >= sizes.fewest) & (drawn < sizes.limit)
            goal = sizes.wanted if drawn < sizes.budget else sizes.fewest
            active = active[(effective < goal - 0.01) & hopeful]
    log_evidence = totals.top + (totals.first / draws_of).log()
    return Weighed(totals.effective, totals.effective >= sizes.fewest - 0.01, log_evidence)


def _still_needed(sizes: _Sizes, effective: float, drawn: int) -> int:
    if not drawn:
        return sizes.wanted
    goal = sizes.wanted if drawn < sizes.budget else sizes.fewest
    needed = math.ceil(1.05 * (goal - effective) * drawn / max(effective, 1e-3))
    return max(1, min(max(needed, drawn // 8), 3 * drawn, sizes.limit - drawn))


def _sizes(plan: Plan, n: int | None, active: int, last_resort: bool) -> _Sizes:
    loops, rows = plan.engine.loops, plan.situation.rows or 1
    if not plan.evidence:
        wanted = max(n, 10) if n else max(_FEWEST, min(LOOP_UNITS if loops else _UNITS, 100 * _UNITS // rows))
        return _Sizes(wanted, wanted, 9 * wanted, 9 * wanted)
    aim, most = (_EFFECTIVE // 10, 5 * LOOP_UNITS) if loops else (_EFFECTIVE, _MOST_DRAWS * (5 if last_resort else 1))
    wanted = max(n, _FEWEST) if n else max(2 * _FEWEST, min(aim, 200 * aim // rows))
    fewest = _FEWEST if last_resort or loops else max(_FEWEST, wanted / 10)
    share = most * len(plan.rows) // (rows * active)
    return _Sizes(wanted, fewest, max(10 * wanted, 2 * share), max(20 * wanted, min(most, 100 * share)))
