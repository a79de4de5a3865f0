"""Unknowns at which the likelihood jumps, as a change point in `torch.where(year < k, a, b)`.

No gradient shows a jump, so the posterior is reached by annealing a wide sample, which needs only the loss.
"""

from __future__ import annotations

import math

import numpy as np

from causalppl.errors import CausalError
from causalppl.inference.fitting.density import Density
from causalppl.inference.fitting.newton import Optimum
from causalppl.inference.fitting.samplers import Unsampled, Whitened
from causalppl.program.tape.nodes import LEARNED, Node, upstream
from causalppl.program.tape.operations import name_of

_STEPS = {"floor", "ceil", "round", "trunc", "sign", "sgn", "heaviside", "floor_divide", "floordiv", "remainder", "mod"}
_MOST_UNKNOWNS, _MOST_ROWS = 20, 5000
_PARTICLES, _MOST_STAGES, _DEGREES = 500, 100, 4


def jumping(density: Density, best: Optimum) -> np.ndarray:
    """The coordinates along which the loss jumps. A comparison alone may give only a kink, as in a broken line."""
    steps = [
        run.steps[name] for run in density.cases.recordings for name in run.steps.keys() & density.structure.variables
    ]
    leaves = [leaf for step in steps for leaf in step.template.leaves]
    cuts = [node for node in upstream(leaves, _is_learned) if _is_cut(node)]
    origins = {id(node.origin) for node in upstream(cuts, _is_learned)}
    names = [name for name, unknown in density.coordinates.unknowns.items() if id(unknown.value) in origins]
    found = np.isin(density.coordinates.owners, names)
    for i in np.flatnonzero(found):
        found[i] = _jumps(density, best.point.at, 3 * best.scale * (np.arange(len(found)) == i))
    return found


def _is_learned(node: Node) -> bool:
    return bool(node.mask & LEARNED)


def _is_cut(node: Node) -> bool:
    return not node.value.is_floating_point() or (node.op is not None and name_of(node.op).strip("_") in _STEPS)


def _jumps(density: Density, at: np.ndarray, step: np.ndarray) -> bool:
    """Keep halving toward the change in the loss that its slopes do not explain."""

    def point(share: float) -> tuple[float, float, float]:
        loss, slope = density(at + share * step, prior=False)
        return share, loss, slope @ step

    def unexplained(ends: tuple[tuple[float, float, float], ...]) -> float:
        width, rise, _ = np.subtract(ends[1], ends[0])
        return float(np.nan_to_num(abs(rise - width * (ends[0][2] + ends[1][2]) / 2)))

    ends = point(-1), point(1)
    if ends[0][2] == ends[1][2] == 0:
        return True
    for _ in range(20):
        middle = point((ends[0][0] + ends[1][0]) / 2)
        ends = max((ends[0], middle), (middle, ends[1]), key=unexplained)
    return unexplained(ends) > (0.3 if density.is_noisy else 0.01)


def check(density: Density, jumps: np.ndarray, method: str | None) -> None:
    coordinates = density.coordinates
    needs = {
        "a prior on every unknown": coordinates.of_kind("prior").all(),
        "no prior with an unknown scale": not density.has_hierarchy(),
        "no unseen continuous values": not density.is_noisy,
        f"at most {_MOST_UNKNOWNS} unknown numbers": len(jumps) <= _MOST_UNKNOWNS,
        f"at most {_MOST_ROWS:,} distinct rows": sum(len(block.rows) for block in density.blocks) <= _MOST_ROWS,
        "its own choice of method": method in (None, "importance"),
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise CausalError(
            f"The story compares or rounds {coordinates.named(jumps)}, so its likelihood jumps. For that, fit needs "
            f"{' and '.join(unmet)}. Or smooth the step, as in torch.sigmoid((x - threshold) / width)."
        )


def annealed(density: Density, best: Optimum, rng: np.random.Generator) -> tuple[Whitened, np.ndarray]:
    """Draws from two separate runs that agree. They start as wide as one row's worth of uncertainty."""
    from scipy.stats import ks_2samp

    root = best.scale[:, None] * best.axes / np.sqrt(np.maximum(np.abs(best.curvature), 1e-10))
    root *= math.sqrt(max(density.problem.rows, 100))
    root /= np.where(density.coordinates.signed, 1, np.maximum(np.linalg.norm(root, axis=1) / 2, 1))[:, None]
    white = Whitened(density, best.point.at, root)
    for moves in (5 + white.size, 20 + 4 * white.size):
        runs = [_run(white, moves, rng) for _ in range(2)]
        if ks_2samp(*map(white.at, runs), method="asymp").statistic.max() < 0.15:
            return white, np.concatenate(runs)
    raise Unsampled("The fit did not converge: two runs found different thresholds. Tighten their priors.")


def _run(white: Whitened, moves: int, rng: np.random.Generator) -> np.ndarray:
    """From a Student t to the posterior, in stages that each keep half the effective sample."""

    def losses(draws: np.ndarray) -> np.ndarray:
        own = (_DEGREES + 1) / 2 * np.log1p(draws**2 / _DEGREES).sum(1)
        return np.stack([own, white.losses(draws) - own], 1)

    draws, heat = rng.standard_t(_DEGREES, (_PARTICLES, white.size)), 0.0
    now = losses(draws)
    for _ in range(_MOST_STAGES):
        gaps, rise = now[:, 1] - now[:, 1].min(), 1 - heat
        while (weights := np.exp(-rise * gaps)).sum() ** 2 < weights @ weights * (gaps < 1e20).sum() / 2:
            rise *= 0.8
        done, heat = rise == 1 - heat, heat + rise
        kept = np.searchsorted(weights.cumsum() / weights.sum(), (np.arange(_PARTICLES) + 0.5) / _PARTICLES)
        draws, now = draws[kept], now[kept]
        for _ in range(moves * (3 if done else 1)):
            then = losses(tried := draws + _differences(draws, white.basis, rng))
            taken = ((then - now) @ [1, heat] < rng.exponential(size=_PARTICLES))[:, None]
            draws, now = np.where(taken, tried, draws), np.where(taken, then, now)
        if done:
            return draws
    raise Unsampled("The fit did not converge: annealing needs too many stages. Tighten the priors.")


def _differences(draws: np.ndarray, basis: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Steps as between other draws: whole, to cross between modes, or shortened, or in a few unknowns only."""
    count, size = draws.shape
    steps = (rng.permutation(draws) - rng.permutation(draws)) * np.minimum(0.1 * 20 ** rng.random((count, 1)), 1)
    chosen = (rng.random((count, size)) < 1.5 / size) | (rng.random((count, 1)) < 0.6)
    return np.linalg.solve(basis, (steps @ basis.T * chosen).T).T
