"""Look for the posterior's modes: from the story's start, from jumps, and from dips along each coordinate.

A large table is searched on a sketch of its rows, and only what is found there meets them all.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import torch

from causalppl.errors import CausalError
from causalppl.inference.fitting.density import Density
from causalppl.inference.fitting.mirrors import RIVAL
from causalppl.inference.fitting.newton import Newton, Optimum, Point
from causalppl.inference.fitting.scores import HOPELESS

_JUMPS, _JUMPS_WITH_LABELS = 3, 9
#: The most coordinates that are scanned, dips that are descended from, and times that this starts over.
_MOST_SCANNED, _MOST_DIPS, _MOST_ROUNDS = 60, 8, 8
#: A sketch has this many rows, and this many for each unknown number. Rows with integrals cost more.
_SKETCH, _NOISY_SKETCH = (2000, 50), (300, 15)
_MOST_POLISHED = 3


def newton_for(density: Density) -> Newton:
    # The integrals are slow to follow a wild step in the log of a scale.
    return Newton(density, density.is_noisy, np.where(density.coordinates.signed | (not density.is_noisy), np.inf, 2))


def first_point(density: Density, newton: Newton, rng: np.random.Generator) -> Point:
    """The story's own start. If large inputs make that overflow, one nearer to zero."""
    start = density.coordinates.start
    for at in (start, start * 1e-3, start * 0, *(start + 2.0**n * rng.normal(size=len(start)) for n in range(-1, 5))):
        if (point := newton.point(at)).loss < HOPELESS:
            return point
    density.check_rows(start)
    raise CausalError("The story's log probability or its gradient is not finite at the unknowns' initial values.")


def optima(density: Density, rng: np.random.Generator) -> list[Optimum]:
    """Those that were reached, the best first."""
    least, each = _NOISY_SKETCH if density.is_noisy else _SKETCH
    size = max(least, each * len(density.coordinates.start))
    rows = sum(len(block.rows) for block in density.blocks)
    large = density.blocks is density.whole and rows > (3 if density.has_latents or density.is_noisy else 15) * size
    found = _from_sketch(density, size, rng) if large else []
    return found if found and (found[0].converged or in_funnel(density, found[0])) else _Search(density, rng).run()


def in_funnel(density: Density, best: Optimum) -> bool:
    """Whether it fell into the funnel at a scale of zero, as any other start would."""
    return not best.converged and not density.is_noisy and density.has_hierarchy()


def _rank(optimum: Optimum) -> tuple[bool, float]:
    return not optimum.converged, optimum.point.loss


def _from_sketch(density: Density, size: int, rng: np.random.Generator) -> list[Optimum]:
    """The rows that a first fit suits worst are all kept, since a rare kind of row may call for a mode of its own."""
    newton = newton_for(density)
    start = first_point(density, newton, rng)
    rough = newton_for(_sketch(density, size, np.zeros(0, dtype=int), rng))
    logs = density.row_logs(rough.minimise(rough.point(start.at)).point.at).numpy()
    sketch = _sketch(density, size, np.argsort(np.nan_to_num(logs, nan=-math.inf))[: size // 4], rng)
    # Chance in the choice of rows can put the best mode about this far behind.
    near = _Search(sketch, rng, margin := 2 * math.sqrt(size)).run()
    found: list[Optimum] = []
    for each in near[:_MOST_POLISHED]:
        if each.converged and each.point.loss < near[0].point.loss + margin:
            point = newton.descend(newton.point(each.point.at), each.inverse(1e-3) * sketch.prior_weight)
            if point.loss < min((other.point.loss + RIVAL for other in found), default=HOPELESS):
                found.append(newton.minimise(point, each.scale * math.sqrt(sketch.prior_weight)))
    return sorted(found, key=_rank)


def _sketch(density: Density, size: int, kept: np.ndarray, rng: np.random.Generator) -> Density:
    """The `kept` distinct rows and a sample of the others. Its loss is the whole one's, as if that had `size` rows."""
    weights = torch.cat([block.weights for block in density.whole]).numpy()
    others = weights * ~np.isin(np.arange(len(weights)), kept)
    share = size / others.sum()
    drawn = torch.from_numpy(rng.multinomial(size, others / others.sum()) + (weights - others) * share)
    rows = torch.cat([block.rows for block in density.whole])
    needs = torch.cat([torch.full_like(block.rows, bool(block.integral), dtype=torch.bool) for block in density.whole])
    parts = ((kind, (needs == kind) & (drawn > 0)) for kind in (False, True))
    return density.on([block for kind, part in parts for block in density.split(rows[part], drawn[part], kind)], share)


class _Search:
    """With a `margin`, modes that are at most so much worse than the best are kept too."""

    def __init__(self, density: Density, rng: np.random.Generator, margin: float = 0.0) -> None:
        self._density, self._rng, self._margin, self._newton = density, rng, margin, newton_for(density)
        start = first_point(density, self._newton, rng)
        self._found = [first := self._newton.minimise(start)]
        if not first.converged and not in_funnel(density, first):
            again = self._newton.minimise(self._newton.creep(start))
            self._found = [min(first, again, key=_rank)]

    @property
    def _best(self) -> Optimum:
        return min(self._found, key=_rank)

    @property
    def _base(self) -> Optimum:
        return self._best if self._best.converged else self._found[0]

    def run(self) -> list[Optimum]:
        density = self._density
        if in_funnel(density, self._best):
            return self._found
        for attempt in range(_JUMPS_WITH_LABELS if density.has_labels and not density.is_noisy else _JUMPS):
            base = self._base
            at = _relabelled(density, base.point.at, attempt // 3) if attempt % 3 == 2 else None
            jump = (0.3, 1.0)[attempt % 2] * self._jump(base) * self._rng.normal(size=len(base.scale))
            self._try(base.point.at + jump if at is None else at)
        for _ in range(0 if density.is_noisy else _MOST_ROUNDS):
            base = self._base
            if not base.converged or not any(map(self._try, self._dips(base))):
                break
        return sorted(self._found, key=_rank)

    def _jump(self, base: Optimum) -> np.ndarray:
        """One row's worth of uncertainty is a natural size for a jump, in any units."""
        rows = max(self._density.problem.rows * self._density.prior_weight, 100)
        size = np.minimum(base.scale * math.sqrt(rows), 10 * (np.abs(base.point.at) + base.scale * 10) + 1)
        return np.minimum(size, self._newton.reach / 2)

    def _try(self, at: np.ndarray) -> bool:
        """Descend from here, and keep what is better or a rival. Returns whether the best has changed."""
        density, best, scale = self._density, self._best, self._base.scale
        if not (start := self._newton.point(at)).loss < HOPELESS:
            return False
        point = self._newton.descend(start, np.diag(scale**2), 40 + len(at) if density.has_latents else 25)
        close = point.loss < best.point.loss + max(RIVAL, self._margin)
        if density.has_labels:  # Another labelling has the same loss.
            rival = close and self._margin and all(abs(point.loss - each.point.loss) > 0.05 for each in self._found)
        else:
            rival = close and best.curvature[0] > 5e-3 and all(_is_apart(each, point) for each in self._found)
        if rival or point.loss < best.point.loss - 0.5 or not best.converged:
            self._found.append(self._newton.minimise(point, scale))
        return self._best.point.loss < best.point.loss - 0.5

    def _dips(self, base: Optimum) -> Iterator[np.ndarray]:
        """The lowest other minima along single coordinates, such as a wave's frequency or a spare component's mean."""
        at, jump = base.point.at, self._jump(base)
        scanned = self._rng.permutation(len(at))[:_MOST_SCANNED]
        rises = self._along(at, scanned, np.outer(jump[scanned], [-1, 1])) - base.point.loss
        scanned = scanned[~np.isclose(rises, (jump / base.scale)[scanned, None] ** 2 / 2, 1e-3).all(1)]  # Parabolas.
        far = np.maximum(100 * jump, 10 * np.abs(at))
        near = np.minimum(2 * base.scale, far / 100)
        coarse = np.array([_both_ways(near[i], far[i], 12) for i in scanned]).reshape(-1, 25)
        dips = []
        for i, steps, losses in zip(scanned, coarse, self._along(at, scanned, coarse), strict=True):
            slopes = np.diff(losses) / np.diff(steps)
            if (np.diff(slopes) < -1e-3 * np.abs(slopes[1:])).any():  # A convex loss has no other minimum.
                dips += [(loss, i, step) for loss, step in self._minima(at, i, _both_ways(near[i], far[i], 50))]
        return (at + step * (np.arange(len(at)) == i) for _, i, step in sorted(dips)[:_MOST_DIPS])

    def _minima(self, at: np.ndarray, i: int, steps: np.ndarray, again: bool = True) -> list[tuple[float, float]]:
        """Where there are many, as for a wave, the deepest may lie between the steps, and even steps look again."""
        (losses,) = self._along(at, np.array([i]), steps[None])
        lowest = np.flatnonzero((losses[1:-1] < np.minimum(losses[:-2], losses[2:]) - 1e-3) & (steps[1:-1] != 0)) + 1
        found = list(zip(losses[lowest].tolist(), steps[lowest].tolist(), strict=True))
        if again and len(found) >= 6:
            reach = np.abs(steps[losses < np.median(losses[lowest]) + 10]).max()
            return self._minima(at, i, reach * np.arange(-1500, 1501) / 1500, again=False)
        return found

    def _along(self, at: np.ndarray, coordinates: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The loss at each of a row of steps, for each of these coordinates."""
        moves = steps[..., None] * (coordinates[:, None] == np.arange(len(at)))[:, None]
        return self._density.losses(at + moves.reshape(-1, len(at))).reshape(steps.shape)


def _both_ways(near: float, far: float, count: int) -> np.ndarray:
    steps = np.geomspace(near, far, count)
    return np.concatenate([-steps[::-1], [0], steps])


def _is_apart(optimum: Optimum, point: Point) -> bool:
    """Whether the curvature at the optimum says that the point should fit far worse."""
    moves = optimum.axes.T @ ((point.at - optimum.point.at) / optimum.scale)
    return bool(moves**2 @ np.abs(optimum.curvature) > 25)


def _relabelled(density: Density, at: np.ndarray, turn: int) -> np.ndarray | None:
    """The same values with a latent's states rotated or reversed. Few stories treat all states quite alike."""
    roles, coordinates = density.whole[0].likelihood.roles, density.coordinates
    sizes = sorted({len(states) for name, states in roles.states.items() if name not in density.problem.seen})
    if not sizes:
        return None
    values, size = coordinates.at(at), sizes[turn % len(sizes)]
    for name, value in values.items():
        for axis in (axis for axis, length in enumerate(value.shape) if length == size):
            values[name] = values[name].roll(turn, axis) if turn % size else values[name].flip(axis)
    return coordinates.vector(values)
