"""Find the posterior's highest mode, or say why there is none."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from causalppl.errors import CausalError, listing
from causalppl.inference.fitting import condensed, search
from causalppl.inference.fitting.density import Density
from causalppl.inference.fitting.mirrors import RIVAL
from causalppl.inference.fitting.newton import Newton, Optimum, Point
from causalppl.inference.fitting.ridges import Ridges
from causalppl.inference.fitting.samplers import Whitened
from causalppl.inference.fitting.scores import HOPELESS
from causalppl.program.plated import ROW

_MOST_POINTS, _MOST_SMOOTHED = 1024, 40
#: The pull of the data against a prior, in standard errors, beyond which one of them must be wrong.
_CONFLICT = 6.0
_WIDEN = "Widen the prior to suit the data's units, or pass trust_story=True if it is meant."


def find(density: Density, rng: np.random.Generator) -> Optimum:
    if density.is_noisy:
        condensed.condense(density)
    best, *others = search.optima(density, rng)
    if not condensed.holds(density, [best.point.at, best.point.at + best.scale * np.resize([2, -2], len(best.scale))]):
        best, *others = search.optima(density, rng)
    if search.in_funnel(density, best):
        return best
    newton = search.newton_for(density)
    if not (density.is_noisy or best.collapsed.any()) and (not best.converged or _on_kink(density, best)):
        _check_edge(density, best)
        best.converged &= bool(best.curvature[0] > -1e-4)
        best = (len(best.scale) <= _MOST_SMOOTHED and _smoothed(newton, best, rng)) or best
    close = [each.point for each in others if each.converged and each.point.loss < best.point.loss + RIVAL]
    rivals = tuple(point for point in close if not _is_permuted(density, point.at, best.point.at))
    if best.converged:
        best = _refined(density, newton, best) if density.is_noisy else _rebased(density, best)
    return best if density.has_labels else replace(best, rivals=rivals)


def _is_permuted(density: Density, at: np.ndarray, other: np.ndarray) -> bool:
    """Whether each unknown has the same values in another order, as when two topics have changed places."""
    values = density.coordinates.at(np.stack([at, other])).values()
    ordered = (np.sort(pair.reshape(2, -1).numpy()) for pair in values)
    return all(
        np.abs(first - second).max() <= 0.1 * np.ptp(first) + 0.01 * np.abs(first).max() for first, second in ordered
    )


def _check_edge(density: Density, best: Optimum) -> None:
    """Refuse a best value that lies against values under which some row is impossible."""
    at, slope = best.point.at, best.point.slope
    steps = np.diag(-np.sign(slope) * 1e-4 * np.maximum(np.abs(at), 1e-2))
    if (blocked := density.losses(at + steps) > HOPELESS).any():
        names = density.coordinates.named(blocked)
        raise CausalError(
            f"The best value of {names} lies at an edge, beyond which some row is impossible, as for an end of a "
            "Uniform. fit needs a smooth peak. Fix the edge at a known value, or use a distribution with soft tails."
        )


def _rebased(density: Density, best: Optimum) -> Optimum:
    """Minimise again along the curvature's own axes, where rounding hid the least one, as for times in seconds."""
    if best.curvature[0] > 1e-9:
        return best
    at, root = best.point.at, best.scale[:, None] * best.axes
    for _ in range(4):
        white = Whitened(density, at, root)
        newton = Newton(white.with_slope, noisy=True)
        found = newton.minimise(newton.point(np.zeros(len(at))), np.ones(len(at)))
        at, root = white.at(found.point.at), root @ (found.scale[:, None] * found.axes)
        if found.converged and found.curvature[0] > 0.01:
            axes, widths, _ = np.linalg.svd(root / np.sqrt(found.curvature) / best.scale[:, None])
            rebased = Optimum(Point(at, *density(at)), best.scale, widths**-2, axes, True, resolution=1e-24)
            if not Ridges(density, rebased).flat.any():
                return rebased
            break
    lower = Point(at, *density(at))
    return best if not lower.loss < best.point.loss - 1 else replace(best, point=lower, converged=False)


def _on_kink(density: Density, best: Optimum) -> bool:
    """Whether the loss rises far less than its curvature says, as at a corner of a Laplace likelihood."""
    for step in np.diag(best.scale):
        rise = density(best.point.at + step)[0] + density(best.point.at - step)[0] - 2 * best.point.loss
        if 1e-6 < rise < 0.3:
            return True
    return False


def _smoothed(newton: Newton, best: Optimum, rng: np.random.Generator) -> Optimum | None:
    """Newton's method on the loss averaged over a normal of the posterior's own width, which has no kinks."""
    at, root, size = best.point.at, np.diag(np.minimum(best.scale, 1e-3 * (1 + np.abs(best.point.at)))), len(best.scale)
    offsets = np.linalg.qr(rng.normal(size=(2 * size + 10, size)))[0] * math.sqrt(2 * size + 10)
    offsets = np.concatenate([offsets, -offsets])

    def around(centre: np.ndarray) -> tuple[float, np.ndarray]:
        points = [newton.point(centre + root @ offset) for offset in offsets]
        return float(np.mean([p.loss for p in points])), np.array([p.slope for p in points]) @ root

    for _ in range(80):
        loss, slopes = around(at)
        if not loss < HOPELESS:
            return None
        bends, axes = np.linalg.eigh((offsets.T @ slopes + slopes.T @ offsets) / (2 * len(offsets)))
        step = -axes @ (slopes.mean(0) @ axes / np.maximum(np.abs(bends), 1e-2))
        if step @ step < 0.01 and bends[0] > 0.7 and bends[-1] < 1.4:
            inverse = np.linalg.inv(root)
            hessian = inverse.T @ (axes * bends) @ axes.T @ inverse
            scale = hessian.diagonal() ** -0.5
            return Optimum(newton.point(at), scale, *np.linalg.eigh(hessian * scale * scale[:, None]), converged=True)
        tries = (at + 0.25**n * root @ step for n in range(6))
        at = next((moved for moved in tries if around(moved)[0] < loss), at)
        root = root @ (axes / np.clip(np.abs(bends), 1 / 16, 1e4) ** 0.35) @ axes.T
    return None


def check_spike(density: Density, best: Optimum) -> None:
    """Refuse a story that fits some data with no error at all, where the likelihood has no bound."""
    at, stuck = best.point.at, best.collapsed
    nudged = at + stuck * 1e-7 * np.maximum(np.abs(at), 1) * np.linspace(1, 2, len(at))
    if stuck.any() and not density(nudged, prior=False)[0] < density(at, prior=False)[0] + 100:
        names = density.coordinates.named(stuck)
        raise CausalError(
            f"The fit did not converge: at one value of {names} the story matches some data exactly, so a scale falls "
            "to zero. Look for a constant or copied column, or for too few rows."
        )


def check_enough_cells(density: Density) -> None:
    """For a mode in a funnel, which is how a story looks that can match its few cells exactly."""
    cells = sum(int((~column.isnan()).sum()) for name, column in density.problem.seen.items() if name != ROW)
    if cells <= len(density.coordinates.start) and not density.hierarchical():
        raise CausalError(
            f"There are too few rows: {len(density.coordinates.start)} unknown numbers can match {cells} cells "
            "exactly, so a scale falls to zero. Add rows, or fix the scale."
        )


def _refined(density: Density, newton: Newton, best: Optimum) -> Optimum:
    """Take four times the points for the integrals, until that no longer moves the optimum."""
    density(best.point.at)
    while min(block.evenness for block in density.blocks) < 0.9999:
        if density.points * 4 > _MOST_POINTS:
            raise CausalError(
                f"The integrals over {listing(density.blocks[-1].likelihood.shapes)} do not settle, since their "
                "posterior in a row is far from normal. Give the data more measurements of them, or simplify the story."
            )
        coarse = density.points, density.whole, density.blocks
        old, inverse = best.point.at, best.inverse(newton.floor)
        density.use_points(density.points * 4)
        point = newton.point(old)
        if point.loss < HOPELESS and _deviations(best, inverse @ point.slope) < 0.2:
            density.points, density.whole, density.blocks = coarse
            break
        best = newton.minimise(newton.descend(point, inverse), best.scale)
        if _deviations(best, best.point.at - old) < 0.5 or not best.converged:
            break
    return best


def _deviations(best: Optimum, move: np.ndarray) -> float:
    """The length of a move along the axis on which it is longest, in standard deviations."""
    return float(np.abs(best.axes.T @ (move / best.scale) * np.sqrt(np.abs(best.curvature))).max())


def check_priors(density: Density, best: Optimum) -> None:
    """Refuse a prior that holds its parameter far from the data, as one meant for other units does."""
    has_prior = density.coordinates.of_kind("prior")
    _, slope = density(best.point.at, prior=False)
    for i in np.flatnonzero(has_prior & ~density.coordinates.signed & (np.abs(slope) > 0.5) & (best.scale > 0.5))[:20]:
        if not density.is_noisy and _gain_past_edge(density, best.point.at, i, -np.sign(slope[i])):
            raise CausalError(
                f"The prior of {density.coordinates.owners[i].item()!r} ends over {_CONFLICT:.0f} standard errors "
                f"short of where the data put it. {_WIDEN}"
            )
    pulls = np.abs(slope) * best.scale * has_prior
    for i in np.argsort(-pulls)[:20]:
        if slope[i] and has_prior[i]:
            step = -np.sign(slope[i]) * 0.1 * best.scale[i] * (np.arange(len(slope)) == i)
            bend = (density(best.point.at + step, prior=False)[1][i] - slope[i]) / step[i]
            if bend > 0 and slope[i] ** 2 / bend > _CONFLICT**2 and _gain(density, best, i, -slope[i] / bend):
                raise CausalError(
                    f"The prior of {density.coordinates.owners[i].item()!r} holds it {abs(slope[i]) / bend**0.5:.0f} "
                    f"standard errors from where the data put it. {_WIDEN}"
                )


def _gain(density: Density, best: Optimum, i: int, step: float) -> bool:
    """Whether the likelihood really does rise that much, since a flat tail can look like a steep parabola."""
    at, unit = best.point.at, np.arange(len(best.scale)) == i
    moved = min(density(at + share * step * unit, prior=False)[0] for share in (1, 0.3, 0.1))
    return density(at, prior=False)[0] - moved > _CONFLICT**2 / 3


def _gain_past_edge(density: Density, at: np.ndarray, i: int, way: float) -> bool:
    """Whether the data press an unknown against an end of its prior, beyond which the story runs and fits far better.

    At such a mode, the likelihood gains about one by going the rest of the way to the end.
    """
    coordinates, name = density.coordinates, density.coordinates.owners[i].item()
    step = way * (np.arange(len(at)) == i)
    values, near, end = (coordinates.at(at + size * step) for size in (0, 10, 20))
    rest, bounded = (
        end[name] - values[name],
        (end[name] - near[name]).abs().max() < (near[name] - values[name]).abs().max(),
    )
    if not bounded or coordinates.standard or rest.count_nonzero() != 1:
        return False
    wanted = _CONFLICT**2 / 2
    base = density.log_likelihood(values)
    gains = (density.log_likelihood(values | {name: end[name] + n * wanted * rest}) - base for n in (1.2, 2, 5))
    return any(gain > wanted for gain in gains)
