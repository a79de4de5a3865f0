"""Find the few terms that are worth trying next in a regression, in one pass over the rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from causalppl.stats.basis import SHAPES, Basis, Inputs, Units
from causalppl.stats.view import View

_SHORTLIST = 12
#: The share of its price that a term's rough gain must reach. The exact gain is often greater.
PROMISE = 0.8
_LEAST_BESIDE_A_STEP = 5
_NOVELTY_WORK = 200_000_000
_RECENT_STEPS = 4
_SLIVER_WIDTHS = (1, 3, 8)
#: Gives a term's values from those of the terms before it, and the units that they are for.
Recipe = Callable[[np.ndarray, Units], np.ndarray]


class Candidate(NamedTuple):
    """A term, and the gain in twice the log likelihood that it must bring.

    Attributes:
        inputs, factors: it follows these inputs, and all that these earlier terms follow.
        step: for a step, its input and last low bin.
    """

    recipe: Recipe
    price: float
    step: tuple[int, int] | None = None
    inputs: Inputs = frozenset()
    factors: tuple[int, ...] = ()


def price(rivals: int) -> float:
    """What the best of so many useless terms seldom gains."""
    return 2 * math.log(max(rivals, 2)) + 4


def products(basis: Basis, design: np.ndarray, view: View, scores: np.ndarray, closely: bool) -> list[Candidate]:
    """Curves in one input, and products of a term with another or with a curve.

    Args:
        design: the standardised terms so far at the view's rows: the constant, the inputs, and then the others.
        scores: the residuals, scaled so that a useless standardised term has a squared score of about 1.
        closely: allow for how much of each candidate the terms already hold, which is slower.
    """
    count, inputs, curved = len(design), len(basis.inputs), len(basis.curved)
    mean, variance, bend = basis.moments
    found, scores = np.zeros((count, count + len(mean)), dtype=np.float32), scores.astype(np.float32)
    for stretch, shapes in view.shapes():
        part = design[:, stretch].astype(np.float32)
        weighted = part * scores[stretch]
        found[:, :count] += weighted @ part.T
        found[:, count:] += weighted @ shapes.T
    found[:, count:] -= np.outer(found[:, 0], mean)
    gains, prices = found**2, np.full(found.shape, price(found.size))
    if closely:
        gains /= _novelty(basis, design, view.rows)
    else:
        gains[0, count:] /= bend
        gains[1:, count:] /= variance
    gains[:, :count] *= np.tri(count, k=-1, dtype=bool)
    gains[:, 0] = 0
    prices[0], prices[:, :count] = price(4 * curved), price(count * count)
    prices[1 : 1 + inputs, 1 : 1 + inputs] = price(inputs * (inputs - 1) // 2)
    merit = (gains / prices).ravel()
    promising = np.flatnonzero(merit > PROMISE)
    best = promising[np.argsort(-merit[promising])[: _SHORTLIST << closely]]
    chosen = [divmod(int(at), found.shape[1]) for at in best]
    # Curves in one input are alike, so the rough gains cannot tell which is best. All get an exact trial.
    for j in [(k - count) % curved for i, k in chosen if not i and gains[i, k] > 1.5 * prices[i, k]][:1]:
        chosen += [(0, count + kind * curved + j) for kind in range(SHAPES)]

    def product(i: int, k: int, terms: np.ndarray, units: Units) -> np.ndarray:
        return terms[i] * (terms[k] if k < count else basis.shape(k - count, units))

    def candidate(i: int, k: int) -> Candidate:
        own = Inputs() if k < count else _input(basis, (k - count) % curved)
        return Candidate(partial(product, i, k), prices[i, k], inputs=own, factors=(i, k) if k < count else (i,))

    return [candidate(i, k) for i, k in dict.fromkeys(chosen)]


def _novelty(basis: Basis, design: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The variance that the terms leave in each product, on evenly spaced rows."""
    count, mean = len(design), basis.moments[0]
    size = min(max(_NOVELTY_WORK // (count * count * (count + len(mean))), 4 * count), 2000)
    some = slice(None, None, max(len(rows) // size, 1))
    shapes = basis.shapes(rows[some]) - mean[:, None].astype(np.float32)
    values, vectors = np.linalg.eigh(design[:, some] @ design[:, some].T)
    kept = values > 1e-10 * values[-1]
    span = ((vectors[:, kept] / np.sqrt(values[kept])).T @ design[:, some]).astype(np.float32)
    factors = np.vstack([parents := design[:, some].astype(np.float32), shapes])
    whole = parents**2 @ (factors**2).T
    held = np.array([(((span * parent) @ factors.T) ** 2).sum(0) for parent in parents])
    return np.where(whole - held > 1e-4 * whole, whole - held, np.inf) / max(span.shape[1] - len(span), 1)


def steps(basis: Basis, view: View, scores: np.ndarray) -> list[Candidate]:
    """The best place for a jump in each input, from cumulative sums over its bins."""
    if not len(below := view.below):
        return []
    count, cost, sums = len(scores), price(20 * len(below)), view.totals(scores)
    sizes = below * (count - below)
    gains = (count * sums) ** 2 / np.where(
        sizes >= _LEAST_BESIDE_A_STEP * (count - _LEAST_BESIDE_A_STEP), sizes, np.inf
    )
    best = gains.max(1)
    # A line has already taken up much of any step.
    places = [(int(j), int(gains[j].argmax())) for j in np.argsort(-best)[:4] if best[j] > PROMISE * cost / 2]
    found = [Candidate(partial(_step, basis, 0, j, cut), cost, (j, cut), _input(basis, j)) for j, cut in places]
    # A step that the fit was given, or built from others, may be a little off. That leaves a sliver of large errors.
    cost, slivers = price(below.size // 2), []
    for width in _SLIVER_WIDTHS:
        gains = (sums[:, width:] - sums[:, :-width]) ** 2 / np.maximum(below[:, width:] - below[:, :-width], 3)
        j, cut = divmod(int(gains.argmax()), gains.shape[1])
        if count * gains[j, cut] > PROMISE * cost:
            slivers.append(Candidate(partial(_sliver, basis, 0, j, cut, cut + width), cost, inputs=_input(basis, j)))
    return found + slivers


def moved_steps(
    basis: Basis, design: np.ndarray, view: View, scores: np.ndarray, known: Sequence[tuple[int, int, int]]
) -> list[Candidate]:
    """A step's first place is rough, and a sliver on its wrong side is bias. Try it elsewhere, alone or within another.

    `known` holds the term, the input and the bin of each step so far.
    """
    recent, found = known[-_RECENT_STEPS:], []
    for parent in (0, *(term for term, _, _ in recent)):
        inside = design[parent] > 0
        for j, cut in {(j, cut) for term, j, cut in recent if term != parent}:
            below = np.bincount(view.bins[j], inside, basis.bins).cumsum()
            sums = np.bincount(view.bins[j], inside * scores, basis.bins).cumsum()
            gains = len(scores) * (sums - sums[cut]) ** 2 / np.maximum(np.abs(below - below[cut]), 3)
            if gains[best := int(gains.argmax())] > PROMISE * (cost := price(100)):
                found.append(
                    Candidate(partial(_sliver, basis, parent, j, cut, best), cost, None, _input(basis, j), (parent,))
                )
    return found


def _input(basis: Basis, j: int) -> Inputs:
    return Inputs([int(basis.curved[j])])


def _step(basis: Basis, parent: int, j: int, cut: int, terms: np.ndarray, units: Units) -> np.ndarray:
    return (basis.levels(units, j) > cut) & (terms[parent] > 0)


def _sliver(basis: Basis, parent: int, j: int, cut: int, other: int, terms: np.ndarray, units: Units) -> np.ndarray:
    return _step(basis, parent, j, cut, terms, units) ^ _step(basis, parent, j, other, terms, units)


def bends(coefficients: np.ndarray, design: np.ndarray) -> list[Candidate]:
    """Curves in the fit itself, for a response that is a curved function of a sum of many inputs."""
    index = coefficients @ design
    low, high, mean, spread = index.min(), index.max(), index.mean(), index.std()

    def bend(curve: Callable[[np.ndarray], np.ndarray], terms: np.ndarray, units: Units) -> np.ndarray:
        values = index if terms is design else (coefficients @ terms[: len(coefficients)]).clip(low, high)
        return curve((values - mean) / spread)

    curves = (np.square, lambda s: s * s * s, np.tanh) if spread > 1e-9 else ()
    return [Candidate(partial(bend, curve), price(8)) for curve in curves]
