"""The functions of the inputs that a regression may choose from. None depends on a column's units."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from causalppl.stats.taming import fairly_scaled
from causalppl.stats.view import View
from causalppl.table import Column

_QUANTILES = (np.arange(128) + 0.5) / 128
_WAVES = 7
_LEAST_STEPS, _MOST_STEPS = 30, 50_000
MOST_SORTED = 20_000
#: Each takes a column that is centred on its median and scaled by its quartiles, and the column's least value.
_CURVES: tuple[Callable[[np.ndarray, np.ndarray], np.ndarray], ...] = (
    lambda w, low: w * w,
    lambda w, low: w * w * w,
    lambda w, low: np.abs(w),
    lambda w, low: np.maximum(w - 1, 0),
    lambda w, low: np.maximum(-w - 1, 0),
    lambda w, low: np.log(np.maximum(w - low, 0) + 0.02),
    lambda w, low: np.exp(np.minimum(w, 4)),
)
SHAPES = len(_CURVES) + _WAVES
Units = np.ndarray | slice
Inputs = frozenset[int]


class Term(NamedTuple):
    """Its standardised values, and the inputs that they are known to follow."""

    values: np.ndarray
    inputs: Inputs = frozenset()


def encode(columns: Sequence[Column], rows: int) -> tuple[np.ndarray, list[str]]:
    """A row of numbers for each column, cell of a vector, or category, and the name of each."""
    parts: list[np.ndarray] = []
    names = []
    for column in columns:
        for index in np.ndindex(column.values.shape[1:]):
            values, name = column.values[:, *index], f"{column.name}{list(index) or ''}"
            codes = range(len(column.states) == 2, len(column.states))
            parts += [values == code for code in codes] or [values]
            names += [f"{name}={column.states[code]}" for code in codes] or [name]
    return np.array(parts, dtype=np.float64).reshape(len(parts), rows), names


def standardized(x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Each row with mean 0 and variance 1, or zeros if it is constant."""
    x = np.subtract(x, x[..., :1].copy(), out, dtype=np.float64)  # Unlike its mean, this makes a constant exactly zero.
    x -= x.mean(-1, keepdims=True)
    x *= 1 / np.maximum(np.sqrt(np.einsum("...n,...n->...", x, x)[..., None] / x.shape[-1]), 1e-150)
    return x


def two_valued(x: np.ndarray) -> np.ndarray:
    """Which rows take no more than two values."""
    return ((x == x.min(1, keepdims=True)) | (x == x.max(1, keepdims=True))).all(1)


class Basis:
    """Inputs with one row per variable and one column per unit, and curves and steps in each.

    Args:
        x: the inputs. After the first `observed` units come whole copies of them with other values, to predict for.

    Attributes:
        linear: `x` on fair scales, standardised, and then what those scales lost.
        inputs: its rows, and any that `paired` added.
        distinct: about how many values each takes.
        profiles: the inputs that a regression found to need a free curve, and its knots. Later ones start with them.
        curved: which of them take more than two values.
        counting: those that move in many equal steps, as days do, and each unit's number of steps.
        moments: roughly, each curve's mean, its variance, and the variance that a straight line leaves in it.
    """

    def __init__(self, x: np.ndarray, observed: int | None = None) -> None:
        self.linear, self.units = standardized(fairly_scaled(x)), x.shape[1]
        self.inputs = list(self.linear)
        self.observed = self.units if observed is None else observed
        single = self.linear.astype(np.float32)
        ordered = np.sort(single[:, : self.observed : 1 + self.observed // MOST_SORTED])
        self.distinct = 1 + np.count_nonzero(ordered[:, 1:] != ordered[:, :-1], axis=1)
        self.curved = np.flatnonzero(self.distinct > 2)
        self.counting = self._counting(ordered)
        self.profiles: dict[int, int] = {}
        sample = ordered[self.curved[:, None], (_QUANTILES * ordered.shape[1]).astype(int)]
        middle = (sample[:, 63:64] + sample[:, 64:65]) / 2
        spread = (sample[:, 96:97] - sample[:, 31:32]) / 1.35
        spread = np.where(spread > 0.01, spread, 1)
        self._robust = single if len(self.curved) == len(single) else single[self.curved]
        self._robust -= middle
        self._robust /= spread
        self._low = self._robust[:, : self.observed].min(1, keepdims=True)
        self._sample = (sample - middle) / spread
        self.bins = min(max(self.observed // 4, 64), 2048)
        self.moments = self._moments()
        self._views: dict[bytes, View] = {}
        self._rates = np.clip(np.log(np.square(self._sample**2).mean(1, keepdims=True) / 3 + 1e-9) / 1.5, 0.15, 1)

    def paired(self, signs: np.ndarray) -> Basis:
        """Each unit twice, with one more input that is its sign and then the opposite."""
        both = copy.copy(self)
        both.units, both._robust = 2 * self.units, np.tile(self._robust, 2)
        both.counting = {j: np.tile(steps, 2) for j, steps in self.counting.items()}
        both.inputs = [*self.inputs, np.concatenate([signs, -signs])]
        return both

    def view(self, rows: np.ndarray) -> View:
        """At some observed rows. The last is kept, and shared with any paired basis."""
        if (key := rows.tobytes()) not in self._views:
            bare = copy.copy(self)
            bare._views = {}  # A cycle would hold large arrays until the next collection.
            self._views.clear()
            self._views[key] = View(bare, rows)
        return self._views[key]

    def shape(self, index: int, units: Units = slice(None)) -> np.ndarray:
        """One curve, about centred. Curve `s` of the `j`th curved input is `s * len(curved) + j`."""
        kind, j = divmod(index, len(self.curved))
        w = self._robust[j][units]
        values = (
            _CURVES[kind](w, self._low[j]) if kind < len(_CURVES) else np.cos((kind - len(_CURVES) + 1) * _angle(w))
        )
        return values - self.moments[0][index]

    def waves(self, j: int, count: int) -> list[np.ndarray]:
        """The slowest bounded curves in the `j`th curved input."""
        return [self.shape((len(_CURVES) + k) * len(self.curved) + j) for k in range(count)]

    def shapes(self, units: np.ndarray) -> np.ndarray:
        """All curves, not centred."""
        return self._all_shapes(self._robust.take(units, axis=1))

    def levels(self, units: Units, j: int | None = None) -> np.ndarray:
        """Each curved input, or the `j`th, cut into fine, ordered bins, between any two of which a step may lie."""
        w = self._robust.take(units, axis=1) if j is None and isinstance(units, np.ndarray) else self._robust[j][units]
        return (_angle(w) * ((self.bins - 1) / np.pi) + 0.37).astype(np.int16)

    def places(self, j: int, units: np.ndarray) -> np.ndarray:
        """A curved input on a scale from 0 to 1, along which the units are spread about evenly."""
        at = int(np.searchsorted(self.curved, j))
        scale = np.interp(np.linspace(0, np.pi, self.bins), _angle(self._sample[at]), _QUANTILES)
        return scale.take(self.levels(units, at))

    def tamed(self, units: Units) -> np.ndarray:
        """The inputs in single precision, with any long tails drawn in."""
        at = np.arange(self.units)[units]
        x = np.empty((len(self.inputs), len(at)), dtype=np.float32)
        for j in set(range(len(x))).difference(self.curved.tolist()):
            x[j] = self.inputs[j].take(at, mode="wrap")
        x[self.curved] = np.arcsinh(self._rates * self._robust.take(at, axis=1))
        return x

    def squares(self) -> np.ndarray:
        """Of the curved inputs, standardised."""
        squares = self.linear[self.curved]
        return standardized(np.square(squares, out=squares), squares)

    def _counting(self, ordered: np.ndarray) -> dict[int, np.ndarray]:
        gaps = ordered[:, 1:] - ordered[:, :-1]
        spans = (ordered[:, -1] - ordered[:, 0]) / np.where(gaps > 0, gaps, np.inf).min(1, initial=np.inf)
        found = {}
        for j in np.flatnonzero((spans >= _LEAST_STEPS) & (spans <= min(_MOST_STEPS, 10 * self.observed))).tolist():
            values = np.unique(self.linear[j, : self.observed])
            steps = (self.linear[j] - self.linear[j].min()) / np.diff(values).min()
            if np.abs(steps - (whole := steps.round())).max() < 0.01 and whole.max() <= _MOST_STEPS:
                found[j] = whole.astype(np.intp)
        return found

    def _moments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        shapes = self._all_shapes(self._sample).astype(np.float64)
        mean, line = shapes.mean(1), np.tile(standardized(self._sample.astype(np.float64)), (SHAPES, 1))
        variance = np.maximum(shapes.var(1), 1e-3)
        return mean, variance, np.maximum(variance - (shapes * line).mean(1) ** 2, 1e-2 * variance)

    def _all_shapes(self, w: np.ndarray) -> np.ndarray:
        shapes = np.empty((SHAPES, *w.shape), dtype=np.float32)
        for kind, curve in enumerate(_CURVES):
            shapes[kind] = curve(w, self._low)
        waves = shapes[len(_CURVES) :]
        np.cos(_angle(w), out=waves[0])
        twice = 2 * waves[0]
        for k in range(1, _WAVES):
            np.multiply(twice, waves[k - 1], out=waves[k])
            waves[k] -= waves[k - 2] if k > 1 else 1
        return shapes.reshape(SHAPES * len(w), w.shape[1])


def _angle(w: np.ndarray) -> np.ndarray:
    """From 0 to π, and about uniform for a bell-shaped column."""
    return (np.tanh(0.7 * w) + 1) * (np.pi / 2)
