"""Effects written as `scale * parameter(name, Normal(0, 1))`, which much data leave on a thin and curved ridge.

In coordinates of the product itself, the same posterior is nearly normal.
"""

from __future__ import annotations

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from causalppl.inference.fitting import mode
from causalppl.inference.fitting.coordinates import Spreads
from causalppl.inference.fitting.density import Density
from causalppl.inference.fitting.likelihood import Learned
from causalppl.inference.fitting.newton import Optimum


def effects(density: Density) -> Spreads:
    """The arrays that reach the data only times a positive unknown, each with its location and the inverse of that."""
    coordinates, unknowns = density.coordinates, density.coordinates.unknowns
    positive = (constraints.positive, constraints.nonnegative)
    scales = [name for name, each in unknowns.items() if each.support in positive and not each.value.dim()]
    arrays = [
        name
        for name in dict.fromkeys(coordinates.owners[coordinates.signed].tolist())
        if unknowns[name].value.numel() > 2
    ]
    at = coordinates.start + np.sin(1 + np.arange(len(coordinates.start)))
    found: Spreads = {}
    for scale in scales if arrays else ():
        doubled = at + math.log(2) * (coordinates.owners == scale)
        loss, changed = (density(point, prior=False)[0] for point in (at, doubled))
        for name in arrays if math.isfinite(loss) and loss != changed else ():
            undone = density(np.where(coordinates.owners == name, doubled / 2, doubled), prior=False)[0]
            if abs(undone - loss) < 1e-6 * abs(changed - loss):
                found[name] = partial(_inverse, unknowns[scale].value)
    return found


def _inverse(scale: Tensor, learned: Learned) -> Tensor:
    return torch.stack([0 * learned(scale), 1 / learned(scale)])


def multiplied(density: Density, spreads: Spreads, rng: np.random.Generator) -> Optimum | None:
    """The mode in the products' coordinates, which the density keeps if the data say more of them than the prior."""
    coordinates = density.coordinates
    density.count_in(spreads)
    best = mode.find(density, rng)
    learned = coordinates.learned_at(torch.from_numpy(best.point.at))
    shares = (
        np.median(best.scale[coordinates.owners == n]) * float(spread(learned)[1]) for n, spread in spreads.items()
    )
    if best.converged and max(shares) < 0.6:
        return best
    density.count_in({})
    return None


def opened(density: Density, reached: np.ndarray) -> np.ndarray:
    """Count a hierarchy's effects in scales from their location, which opens its funnel, and give a start there.

    What the search has `reached` is kept if it fell into the funnel, where only the scales are wrong. Those begin
    where the data say about as much of an effect as its prior does.
    """
    coordinates = density.coordinates
    density(coordinates.start)
    spreads, was_counted = density.hierarchical(), bool(coordinates.standard)
    scales = density.scales_of(spreads)
    density.count_in(spreads)
    if was_counted or not spreads:
        return coordinates.start
    inner = np.isin(coordinates.owners, list(spreads))
    at = np.where(inner | scales, coordinates.start, reached)
    if not density(at)[0] < density(coordinates.start)[0]:
        return coordinates.start
    signs = np.resize([1.0, -1.0], len(at)) * inner
    for _ in range(40):
        bend = (density(at + 1e-3 * signs, prior=False)[1] - density(at, prior=False)[1]) @ signs / 1e-3
        if not bend > 2 * inner.sum() or not (gaps := (reached - at) * scales).any():
            break
        at = at + np.clip(gaps, -0.5, 0.5)
    return at
