"""Terms in several inputs at once, for a joint effect that no input shows alone.

A wave along a sum of inputs leaves some of its power at the frequency that lacks one of them. So a beam search finds
it: the strongest frequencies so far each take one more step, along any input, and the strongest of those go on.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from causalppl.stats import ridge
from causalppl.stats.basis import Basis, Units
from causalppl.stats.patterns import MOST_INPUTS, by_relevance
from causalppl.stats.screening import PROMISE, Candidate, price
from causalppl.stats.view import View

#: In radians for each standard deviation. A wave halfway between two frequencies keeps three quarters of its power.
_SPACING = 1.1
_MOST_STEPS, _BEAM = 4, 20
_NEWTON_STEPS = 5
_NOVEL = 0.1  # About the variance that curves in single inputs leave in the greatest of several.
_CLEAR = 9  # Squared standard errors.


def joint_terms(basis: Basis, design: np.ndarray, view: View, y: np.ndarray, fit: ridge.Ridge) -> list[Candidate]:
    """The strongest waves in the residuals, each tuned to them, the best product of three inputs, and extremes."""
    if len(basis.linear) < 2 or not len(basis.curved):
        return []
    x, middle, spread = view.tamed
    scores = (fit.residuals / np.sqrt(fit.residuals @ fit.residuals)).astype(np.float32)
    foremost = np.arange(len(x)) if len(x) <= MOST_INPUTS else by_relevance(x, design[1 + len(basis.inputs) :], y)
    found = _triples(x[foremost], foremost, scores) + _extremes(x, y, scores)
    for frequency, cost in _peaks(x, scores):
        tuned, phase = _tuned(frequency, x, design, fit)
        weights, used = tuned / spread, np.flatnonzero(tuned).tolist()
        wave = partial(_wave, basis, weights, phase - weights @ middle)
        found.append(Candidate(wave, cost + len(used), inputs=frozenset(used)))
    return found


def _triples(x: np.ndarray, inputs: np.ndarray, scores: np.ndarray) -> list[Candidate]:
    """Such a product has no power at any frequency in two inputs."""
    sums, weighted = np.zeros((len(x),) * 3), x * scores
    for j in range(1, len(x) - 1):
        sums[:j, j, j + 1 :] = (x[:j] * weighted[j]) @ x[j + 1 :].T
    best, cost = np.unravel_index(np.abs(sums).argmax(), sums.shape), price(math.comb(len(x), 3))
    if sums[best] ** 2 < PROMISE * cost:
        return []
    factors = (1 + inputs[list(best)]).tolist()
    return [Candidate(lambda terms, _: terms[factors].prod(0), cost, factors=tuple(factors))]


def _extremes(x: np.ndarray, y: np.ndarray, scores: np.ndarray) -> list[Candidate]:
    """The greatest and the least of the inputs that go most with the response, each turned to rise with it."""
    slopes, found = x @ y.astype(np.float32), []
    inputs, cost = np.argsort(-np.abs(slopes))[:MOST_INPUTS], price(2 * len(x))
    for signs in np.sign([slopes[inputs], -slopes[inputs]]):
        greatest = signs[:, None] * x[inputs]
        for before, row in pairwise(greatest):
            np.maximum(before, row, out=row)
        gains = (greatest[1:] @ scores) ** 2 / _NOVEL
        if gains.max() > PROMISE * cost:
            factors = (1 + inputs[: (count := 2 + int(gains.argmax()))]).tolist()
            found.append(Candidate(partial(_greatest, factors, signs[:count, None]), cost, factors=tuple(factors)))
    return found


def _greatest(factors: list[int], signs: np.ndarray, terms: np.ndarray, _: Units) -> np.ndarray:
    return (signs * terms[factors]).max(0)


def _peaks(x: np.ndarray, scores: np.ndarray) -> Iterator[tuple[np.ndarray, float]]:
    """After each step, the strongest frequency in several inputs and its price, if it stands out from chance."""
    count, beam = len(x), np.eye(len(x), dtype=np.float32)
    waves = _cosines_and_sines(beam, x)
    weighted, moves, marks = waves * scores, np.array([beam, -beam]), np.sqrt(np.arange(count) + np.e)
    for steps in range(2, _MOST_STEPS + 1):
        (cc, cs), (sc, ss) = (waves @ weighted.T).reshape(2, len(beam), 2, count).swapaxes(1, 2)
        forward, back = (cc - ss) ** 2 + (sc + cs) ** 2, (cc + ss) ** 2 + (sc - cs) ** 2
        power = 2 * np.array([forward * (beam >= 0), back * (beam <= 0)])
        best = np.argsort(-power, None)[: steps * _BEAM]
        sign, parent, j = np.unravel_index(best, power.shape)
        beam = beam[parent] + moves[sign, j]
        # Steps in another order, or all the other way, give the same wave.
        distinct = list(dict(zip(np.abs(beam @ marks).round(9).tolist(), range(len(best)), strict=True)).values())[
            :_BEAM
        ]
        beam, power = beam[distinct], power.take(best[distinct])
        # A wave has a phase as well as a size, so it gains more by chance than another term.
        cost = price(math.comb(count + steps - 1, steps) * 2 ** (steps - 1)) + 5
        power *= (beam != 0).sum(1) > 1
        if power[top := power.argmax()] > PROMISE * cost:
            yield _SPACING * beam[top].astype(np.float64), cost
        if steps < _MOST_STEPS:
            waves = _cosines_and_sines(beam, x)


def _cosines_and_sines(frequencies: np.ndarray, x: np.ndarray) -> np.ndarray:
    angles, waves = _SPACING * frequencies @ x, np.empty((2, len(frequencies), x.shape[1]), dtype=np.float32)
    np.cos(angles, out=waves[0])
    np.sin(angles, out=waves[1])
    return waves.reshape(-1, x.shape[1])


def _tuned(frequency: np.ndarray, x: np.ndarray, design: np.ndarray, fit: ridge.Ridge) -> tuple[np.ndarray, float]:
    """The frequency and the phase, by Gauss and Newton's method. An input joins the wave if it clearly belongs."""
    weights, noise = 1.0 if fit.weights is None else fit.weights, fit.noise
    phase = float(np.angle(np.exp(-1j * (frequency @ x)) @ fit.residuals))
    for _ in range(_NEWTON_STEPS):
        angles = (frequency @ x + phase).astype(np.float32)
        pushes = x @ ((falling := -np.sin(angles)) * fit.residuals)
        used = (frequency != 0) | (pushes**2 > _CLEAR * noise * np.sum(weights * falling**2))
        slopes = np.vstack([np.cos(angles), falling, falling * x[used]], dtype=np.float64)
        gram = fit.novel(slopes, design) + 1e-6 * len(angles) * np.eye(len(slopes))
        size, *step = np.linalg.solve(gram, slopes @ fit.residuals)
        move = np.array(step) / max(size, 2 * math.hypot(*step), 1e-300)
        frequency[used] += move[1:]
        phase += move[0]
    return frequency, phase


def _wave(basis: Basis, weights: np.ndarray, phase: float, terms: np.ndarray, units: Units) -> np.ndarray:
    return np.cos(weights @ basis.tamed(units)[: len(weights)] + phase)
