"""Minimise by Newton's method with quasi-Newton steps in between. Every step is the same in any units."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Function = Callable[[np.ndarray], tuple[float, np.ndarray]]
_MOST_HESSIANS, _SWEEPS = 25, 8


@dataclass
class Point:
    at: np.ndarray
    loss: float
    slope: np.ndarray


@dataclass
class Optimum:
    point: Point
    #: Each coordinate's standard deviation with the others held fixed.
    scale: np.ndarray
    #: The eigenvalues and eigenvectors of the Hessian in those units.
    curvature: np.ndarray
    axes: np.ndarray
    converged: bool
    #: The least curvature that can be told from none.
    resolution: float = 1e-13
    #: Other modes that were met on the way.
    rivals: tuple[Point, ...] = ()

    @property
    def collapsed(self) -> np.ndarray:
        """The coordinates that rounding alone holds in place, as when a scale has fallen to zero."""
        return self.scale < np.maximum(1e-13 * np.abs(self.point.at), 1e-100)

    def inverse(self, floor: float) -> np.ndarray:
        basis = self.scale[:, None] * self.axes
        return basis / np.maximum(np.abs(self.curvature), floor) @ basis.T


class Newton:
    """With `noisy`, the function's values carry a small Monte Carlo error, so steps and tolerances are wider.

    No step moves a coordinate further than its `reach`.
    """

    def __init__(self, function: Function, noisy: bool, reach: np.ndarray | float = math.inf) -> None:
        self._function, self.reach = function, reach
        #: The step of a finite difference, the least curvature, and the squared distance to the optimum that counts
        #: as none, all in standard deviations; and the rise in the loss that may be error.
        self._nudge, self.floor, self._close, self._slack = (
            (0.2, 1e-3, 2e-3, 0.3) if noisy else (1e-3, 1e-12, 1e-7, 1e-7)
        )

    def point(self, at: np.ndarray) -> Point:
        return Point(at, *self._function(at))

    def minimise(self, point: Point, scale: np.ndarray | None = None) -> Optimum:
        scale = _first_scale(point) if scale is None else scale
        for _ in range(_MOST_HESSIANS):
            found = self._examine(point, scale)
            scale, inverse = found.scale, found.inverse(max(self.floor, 1e-10))
            if point.slope @ inverse @ point.slope < self._close:
                if (best := self._off_saddle(found)).loss > point.loss - 10 * self._slack:
                    found.converged = True
                    break
                point = best  # It was a saddle.
            elif (moved := self.descend(point, inverse)) is point:
                found.converged = bool(point.slope @ inverse @ point.slope < 0.02)  # Rounding allows no more.
                break
            else:
                point = moved
            if found.collapsed.any():
                break
        found.converged &= not found.collapsed.any()
        return found

    def _off_saddle(self, found: Optimum) -> Point:
        """Go along the most negative curvature for as long as the loss falls. A first step gains only about a half."""
        if found.curvature[0] > -1e-3:
            return found.point
        at, falling = found.point.at, found.scale * found.axes[:, 0] / math.sqrt(-found.curvature[0])
        best = min([found.point, *(self.point(at + step * falling) for step in (1, -1, 0.1))], key=lambda p: p.loss)
        for _ in range(0 if best is found.point else 10):
            if not (further := self.point(at + 2 * (best.at - at))).loss < best.loss - self._slack:
                break
            best = further
        return best

    def descend(self, point: Point, inverse: np.ndarray, steps: int | None = None) -> Point:
        """BFGS from this inverse Hessian."""
        for _ in range(steps or 20 + 2 * len(point.at)):
            direction = -inverse @ point.slope
            if not -direction @ point.slope > self._close / 100 or (moved := self._search(point, direction)) is None:
                break
            step, change, point = moved.at - point.at, moved.slope - point.slope, moved
            if (bend := step @ change) > 0:
                pushed = inverse @ change
                outer = np.outer(pushed, step)
                inverse = (
                    inverse + (1 + change @ pushed / bend) / bend * np.outer(step, step) - (outer + outer.T) / bend
                )
        return point

    def creep(self, point: Point) -> Point:
        """Along one coordinate at a time. In a joint step, one term's huge gain can pay for another's going astray."""
        scale = _first_scale(point)
        for _ in range(_SWEEPS):
            before = point.loss
            for i, unit in enumerate(np.eye(len(scale))):
                scale[i], _ = self._bend(point, scale[i], i)
                point = self._search(point, -point.slope[i] * scale[i] ** 2 * unit) or point
            if point.loss > before - 10:
                break
        return point

    def _search(self, point: Point, direction: np.ndarray) -> Point | None:
        longest = 1 / max(float(np.max(np.abs(direction) / self.reach)), 1e-12)
        size, fall = min(1.0, longest), direction @ point.slope
        while -size * fall > self._close / 1000:
            trial = self.point(point.at + size * direction)
            level = abs(direction @ trial.slope) < -0.9 * fall and trial.loss < point.loss + self._slack
            if trial.loss < point.loss + 1e-4 * size * fall or level:
                while 1 <= size < longest / 2 and direction @ trial.slope < 0.3 * fall:
                    if not (further := self.point(point.at + (size := 2 * size) * direction)).loss < trial.loss:
                        break
                    trial = further
                return trial
            size *= 0.3 if size > 1e-3 else 0.03
        return None

    def _examine(self, point: Point, scale: np.ndarray) -> Optimum:
        scale, hessian = map(np.array, zip(*(self._bend(point, each, i) for i, each in enumerate(scale)), strict=True))
        scaled = hessian * scale * scale[:, None]
        return Optimum(point, scale, *np.linalg.eigh(np.nan_to_num(scaled + scaled.T) / 2), converged=False)

    def _bend(self, point: Point, scale: float, i: int) -> tuple[float, np.ndarray]:
        """A coordinate's own scale, from a guess, and its row of the Hessian."""
        for _ in range(8):  # Until the step suits the curvature that it finds.
            step = self._nudge * scale * (np.arange(len(point.at)) == i)
            ahead, behind = self.point(point.at + step), self.point(point.at - step)
            finite = math.isfinite(ahead.loss + behind.loss)
            row = (ahead.slope - behind.slope) / (2 * step[i]) * finite
            # A slope with no curvature shows a step so small that rounding hid it, as in very small units.
            blind = max(scale, 1 / abs(point.slope[i])) if point.slope[i] else scale
            ratio = (abs(row[i]) ** -0.5 if row[i] else blind if finite else scale * 1e-3) / scale
            scale *= np.clip(ratio, 1e-4, 1e4)
            if (0.003 / self._nudge > 1 / ratio and ratio < 1e3) or 0.3 < ratio < 10:
                break
        return scale, row


def _first_scale(point: Point) -> np.ndarray:
    return np.maximum(np.abs(point.at), 1) * 1e-3
